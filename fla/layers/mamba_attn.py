"""The mixer of Falcon-H1 (Zuo et al., 2025): Mamba-2 and attention side by side."""

from typing import Any

from torch import Tensor

from fla.layers.attn import Attention
from fla.layers.base.mixer import Mixer
from fla.layers.base.plan import TensorParallelPlan
from fla.layers.mamba2 import Mamba2
from fla.state.protocol import MixerState

__all__ = ["ParallelMambaAttention"]


class ParallelMambaAttention(Mixer):
    """Adds the outputs of a `Mamba2` and an `Attention` that read the same input. Both share one entry of the cache.

    Args:
        hidden_size: Channels of the input and the output.
        mamba: Further arguments of `Mamba2`.
        attention: Further arguments of `Attention`.
        mamba_in: A constant factor on the input of `Mamba2`.
        mamba_out: The same on its output.
        attention_in: A constant factor on the input of `Attention`.
        attention_out: The same on its output.
        layer_idx: Index of the layer's entry in a cache.
    """

    context_parallel = True

    def __init__(
        self,
        hidden_size: int = 2048,
        mamba: dict[str, Any] | None = None,
        attention: dict[str, Any] | None = None,
        mamba_in: float = 1.0,
        mamba_out: float = 1.0,
        attention_in: float = 1.0,
        attention_out: float = 1.0,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(layer_idx)
        self.hidden_size = hidden_size
        self.mamba = Mamba2(hidden_size=hidden_size, **mamba or {})
        self.attention = Attention(hidden_size=hidden_size, **attention or {})
        self.mamba_in, self.mamba_out = mamba_in, mamba_out
        self.attention_in, self.attention_out = attention_in, attention_out

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        recurrent = self.mamba(x * self.mamba_in, state=state)[0]
        attended = self.attention(x * self.attention_in, state=state)[0]
        return (recurrent * self.mamba_out).add(attended, alpha=self.attention_out)

    def tp_plan(self) -> TensorParallelPlan:
        return TensorParallelPlan(mixers=["mamba", "attention"])
