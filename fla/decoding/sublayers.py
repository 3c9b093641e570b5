"""The entry point of the fused step, and the table of the sublayers that have one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fla.decoding import attention, feed_forward, recurrent, rwkv7
from fla.decoding.parts import read_norm
from fla.decoding.step import Step
from fla.kernels.decoding.norm import NO_NORM, normalize
from fla.layers.attn import Attention
from fla.layers.gated_deltanet import GatedDeltaNet
from fla.layers.gla import GatedLinearAttention
from fla.layers.kda import KimiDeltaAttention
from fla.layers.mamba2 import Mamba2
from fla.layers.rwkv7 import RWKV7Attention, RWKV7FeedForward
from fla.modules.mlp import GatedMLP
from fla.modules.moe import MoE
from fla.modules.ungated_mlp import UngatedMLP
from fla.state.slots import SlotState
from fla.utils.modules import is_unmodified

# By exact class, since a subclass may compute something else.
FUSED_STEPS: dict[type, Callable[[Any, Step], Tensor | None]] = {
    Attention: attention.attention,
    GatedDeltaNet: recurrent.gated_deltanet,
    GatedLinearAttention: recurrent.gla,
    GatedMLP: feed_forward.gated_mlp,
    KimiDeltaAttention: recurrent.kda,
    Mamba2: recurrent.mamba2,
    MoE: feed_forward.mixture,
    RWKV7Attention: rwkv7.time_mix,
    RWKV7FeedForward: rwkv7.channel_mix,
    UngatedMLP: feed_forward.ungated_mlp,
}


class FusedSublayers:
    """Runs one block's sublayers on `state`. Its methods return None, with nothing done, for what they cannot fuse.

    Args:
        state: Of a decode step that `fla.decoding.choice.can_fuse`.
        carried: The tensors that earlier mixers have handed on.
        produced: Takes those that this block's mixer hands on.
    """

    def __init__(self, state: SlotState, carried: dict[str, Tensor], produced: dict[str, Tensor]) -> None:
        self.state, self.carried, self.produced = state, carried, produced

    def run(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        """`layer(x)`, for `x` [N, T, D]."""
        return self._run(layer, Step(self.state, _rows(x), NO_NORM, None, 1.0, self.carried, self.produced))

    def add(self, norm: nn.Module, layer: nn.Module, x: Tensor, scale: float) -> Tensor | None:
        """`x + scale * layer(norm(x))`."""
        found, rows = read_norm(norm, x), _rows(x)
        if found is None:
            return None
        return self._run(layer, Step(self.state, rows, found, rows, scale, self.carried, self.produced))

    @staticmethod
    def knows_norm(norm: nn.Module, x: Tensor) -> bool:
        return read_norm(norm, x) is not None

    def _run(self, layer: nn.Module, step: Step) -> Tensor | None:
        fused = FUSED_STEPS.get(type(layer))
        if fused is None or not is_unmodified(layer) or _has_replaced_methods(layer):
            return None
        output = fused(layer, step)
        return None if output is None else step.by_sequence(output)


def final_norm(norm: nn.Module, x: Tensor) -> Tensor:
    """`norm(x)`, as a link of the step's chain of kernels if it can be."""
    found = read_norm(norm, x)
    return norm(x) if found is None else normalize(_rows(x), found).view(x.shape)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, 1).contiguous()


def _has_replaced_methods(layer: nn.Module) -> bool:
    return any(callable(value) and hasattr(type(layer), name) for name, value in vars(layer).items())
