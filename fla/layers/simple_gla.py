"""Gated linear attention with one decay for each head."""

import torch.nn.functional as F
from torch import Tensor

from fla.layers.gla import DecayingAttention
from fla.ops.simple_gla import SIMPLE_GLA
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["SimpleGatedLinearAttention"]


class SimpleGatedLinearAttention(DecayingAttention):
    """The state is [N, H, V, K]."""

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        expand_k: float = 1.0,
        expand_v: float = 1.0,
        num_heads: int = 4,
        num_kv_heads: int | None = None,
        feature_map: str | None = None,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        gate_fn: str = "swish",
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        gate_logit_normalizer: float = 16,
        fuse_norm: bool = True,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(locals())
        self.gk_proj = self.linear(self.num_heads, bias=True)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        g = F.logsigmoid(widen(self.gk_proj(x))) / self.gate_logit_normalizer
        return self.output(state.recur(SIMPLE_GLA, *self.project(x, state), g, state_v_first=True), x)
