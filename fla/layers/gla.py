"""Gated Linear Attention Transformers with Hardware-Efficient Training (Yang et al., 2023)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fla.layers.base.linear import LinearMixer, repeat_heads
from fla.ops.gla import GLA
from fla.state.protocol import MixerState

__all__ = ["GatedLinearAttention"]


class DecayingAttention(LinearMixer):
    """All of GLA, simple GLA and retention but their decays."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__({"use_output_gate": True} | arguments)
        self.check_choice("feature_map", (None, *self.activations))
        self.check_choice("gate_fn", self.activations)
        self.size_by_ratio()
        self.add_inputs("with_conv")
        self.add_convolutions()
        fuse = self.gate_fn == "swish" and self.fuse_norm and self.use_output_gate
        gate = self.linear(self.value_dim) if self.use_output_gate else None
        self.add_output("g_norm_swish_gate" if fuse else "g_norm", gate, self.gate_fn, fuse=fuse)

    def project(self, x: Tensor, state: MixerState) -> list[Tensor]:
        q, k, v = super().project(x, state)
        if self.feature_map is not None:
            q, k = self.activations[self.feature_map](q), self.activations[self.feature_map](k)
        return repeat_heads(self.num_heads, q, k, v)


class GatedLinearAttention(DecayingAttention):
    """Linear attention with a decay for each key channel. The state is [N, H, V, K]."""

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        expand_k: float = 0.5,
        expand_v: float = 1.0,
        num_heads: int = 4,
        num_kv_heads: int | None = None,
        feature_map: str | None = None,
        use_short_conv: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        use_output_gate: bool = True,
        gate_fn: str = "swish",
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        gate_logit_normalizer: float = 16,
        gate_low_rank_dim: int = 16,
        clamp_min: float | None = None,
        fuse_norm: bool = True,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(locals())
        self.gk_proj = self.low_rank(gate_low_rank_dim, self.num_kv_heads * self.head_k_dim, bias=True)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        g = F.logsigmoid(self.gk_proj(x)).unflatten(-1, self.shapes["k"]) / self.gate_logit_normalizer
        g = g if self.clamp_min is None else g.clamp_min(self.clamp_min)
        o = state.recur(GLA, *self.project(x, state), *repeat_heads(self.num_heads, g), state_v_first=True)
        return self.output(o, x)
