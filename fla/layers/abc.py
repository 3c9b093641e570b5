"""ABC: Attention with Bounded-memory Control (Peng et al., 2021)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fla.layers.gsa import SlotMixer
from fla.modules.rotary import RotaryEmbedding
from fla.ops.abc import ABC
from fla.state.protocol import MixerState

__all__ = ["ABCAttention"]


class ABCAttention(SlotMixer):
    """Each slot averages keys and values under a softmax over time, whose log sums are the state's third part.

    `gate_low_rank_dim` and `gate_logit_normalizer` have no effect.
    """

    def __init__(
        self,
        hidden_size: int = 1024,
        expand_k: float = 0.5,
        expand_v: float = 1.0,
        num_heads: int = 4,
        use_short_conv: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        num_slots: int | None = None,
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        gate_low_rank_dim: int = 16,
        gate_logit_normalizer: float = 16,
        use_rope: bool = True,
        use_input_gate: bool = False,
        use_output_gate: bool = True,
        use_norm: bool = True,
        clamp_min: float | None = -32,
        clamp_max: float | None = 32,
        layer_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        self.s_proj = self.linear(self.num_heads * self.num_slots)
        self.rotary = RotaryEmbedding(self.head_k_dim) if use_rope else None
        self.add_output("g_norm" if use_norm else None, self.linear(self.value_dim) if use_output_gate else None)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = (F.silu(y) if self.use_input_gate else y for y in self.project(x, state))
        if self.rotary is not None:
            q, k = self.rotary.rotate(q, k, state.positions(x))
        s = self.by_slot(self.s_proj(x))
        if self.clamp_min is not None or self.clamp_max is not None:
            s = s.clamp(self.clamp_min, self.clamp_max)
        return self.output(state.recur(ABC, q, k, v, s), x)
