"""Gated linear attention with one decay for each head."""

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape
from fla.layers.base.linear import QKV_PLAN, check_choice, check_positive, short_conv
from fla.layers.base.plan import TensorParallelPlan
from fla.layers.gla import DecayingAttention
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.simple_gla import SIMPLE_GLA
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["SimpleGatedLinearAttention"]


class SimpleGatedLinearAttention(DecayingAttention):
    """Linear attention with one data-dependent decay for each head.

        S <- exp(g) S + v k^T;    o = S q / sqrt(K);    g = logsigmoid(gk_proj(x)) / gate_logit_normalizer

    The state is [N, H, V, K]. `DecayingAttention` and `LinearMixer` describe the arguments.
    """

    context_parallel = True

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
        heads = HeadShape.from_hidden_size(hidden_size, num_heads, expand_k, expand_v, num_kv_heads)
        super().__init__(hidden_size, heads, layer_idx, mode)
        self.expand_k, self.expand_v, self.num_kv_heads = expand_k, expand_v, heads.num_kv_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.elementwise_affine, self.norm_eps, self.fuse_norm = elementwise_affine, norm_eps, fuse_norm
        self.feature_map = check_choice("feature_map", feature_map, (None, *self.activations))
        self.gate_fn = check_choice("gate_fn", gate_fn, self.activations)
        self.gate_logit_normalizer = check_positive("gate_logit_normalizer", gate_logit_normalizer)
        self.use_output_gate, self.fused_gate = True, fuse_norm and gate_fn == "swish"
        k_dim, v_dim = self.num_kv_heads * self.head_k_dim, self.num_kv_heads * self.head_v_dim

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, k_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, v_dim, bias=False)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(k_dim, conv_size, conv_bias)
            self.v_conv1d = short_conv(v_dim, conv_size, conv_bias)
        self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        if self.fused_gate:
            self.g_norm_swish_gate = FusedRMSNormGated(self.head_v_dim, elementwise_affine, eps=norm_eps)
        else:
            self.g_norm = RMSNorm(self.head_v_dim, elementwise_affine, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)
        self.gk_proj = nn.Linear(self.hidden_size, self.num_heads, bias=True)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        g = F.logsigmoid(widen(self.gk_proj(x))) / self.gate_logit_normalizer
        q, k, v = self.project(x, state)
        return self.output(state.recur(SIMPLE_GLA, q, k, v, g, state_v_first=True), x)

    def tp_plan(self) -> TensorParallelPlan:
        return QKV_PLAN.extended(
            counts=["num_kv_heads"], by_head=["g_proj", "gk_proj"], replicated=["g_norm", "g_norm_swish_gate"]
        )
