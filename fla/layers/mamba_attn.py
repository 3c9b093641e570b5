"""The mixer of Falcon-H1 (Zuo et al., 2025): Mamba-2 and attention side by side."""

from typing import Any

from torch import Tensor

from fla.layers.attn import Attention
from fla.layers.base.linear import LinearMixer, check_choice
from fla.layers.base.mixer import Mixer
from fla.layers.base.plan import TensorParallelPlan
from fla.layers.gated_deltanet import GatedDeltaNet
from fla.layers.gla import GatedLinearAttention
from fla.layers.kda import KimiDeltaAttention
from fla.layers.mamba2 import Mamba2
from fla.state.protocol import MixerState
from fla.state.shared import SharedState

__all__ = ["ParallelMambaAttention"]

_ATTENTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (Attention, GatedDeltaNet, KimiDeltaAttention, GatedLinearAttention, Mamba2)
}


class ParallelMambaAttention(Mixer):
    """Adds the outputs of a `Mamba2` and an `Attention` that read the same input. Both share one entry of the cache.

    Args:
        hidden_size: Channels of the input and the output.
        mamba: Further arguments of `Mamba2`.
        attention: Further arguments of `Attention`. Its key `type` names linear attention in place of that:
            "GatedDeltaNet", "KimiDeltaAttention", "GatedLinearAttention" or "Mamba2". The cache keeps that mixer's
            recurrent state as `ffn_state`.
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
        options = dict(attention or {})
        kind = check_choice("attention['type']", options.pop("type", "Attention"), _ATTENTIONS)
        self.attention = _ATTENTIONS[kind](hidden_size=hidden_size, **options)
        self.mamba_in, self.mamba_out = mamba_in, mamba_out
        self.attention_in, self.attention_out = attention_in, attention_out

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        states: tuple[Any, Any] = state, state
        if isinstance(self.attention, LinearMixer):
            states = SharedState(state, "recurrent_state"), SharedState(state, "ffn_state")
        recurrent = self.mamba(hidden_states=x * self.mamba_in, state=states[0])[0]
        attended = self.attention(hidden_states=x * self.attention_in, state=states[1])[0]
        return (recurrent * self.mamba_out).add(attended, alpha=self.attention_out)

    def tp_plan(self) -> TensorParallelPlan:
        return TensorParallelPlan(mixers=["mamba", "attention"])
