"""Gated Linear Attention Transformers with Hardware-Efficient Training (Yang et al., 2023)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, repeat_heads, split_heads
from fla.layers.base.linear import (
    QKV_PLAN,
    MultiHeadMixer,
    check_choice,
    check_positive,
    gated_output,
    low_rank,
    short_conv,
)
from fla.layers.base.mixer import whole_size
from fla.layers.base.plan import TensorParallelPlan
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.gla import GLA
from fla.state.protocol import MixerState

__all__ = ["GatedLinearAttention"]


class DecayingAttention(MultiHeadMixer):
    """Base of GLA, simple GLA and retention, which differ in their decays.

    With a fused gate, checkpoints call the output norm `g_norm_swish_gate`, and otherwise `g_norm`.

    Args:
        feature_map: Name of an activation for q and k, or None.
    """

    feature_map: str | None
    use_output_gate: bool
    gate_fn: str
    fused_gate: bool
    g_proj: nn.Module
    g_norm_swish_gate: FusedRMSNormGated
    g_norm: RMSNorm
    o_proj: nn.Module

    def project(self, x: Tensor, state: MixerState) -> list[Tensor]:
        """Returns q, k and v, each with `num_heads` heads."""
        q, k, v = super().project(x, state)
        if self.feature_map is not None:
            q, k = self.activations[self.feature_map](q), self.activations[self.feature_map](k)
        return repeat_heads(self.num_heads, q, k, v)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        if not self.use_output_gate:
            return self.o_proj(self.g_norm(o).flatten(2))
        gate = self.g_proj(x)
        if self.fused_gate:
            return gated_output(o, gate, self.g_norm_swish_gate, self.o_proj)
        return self.o_proj(self.g_norm(o).flatten(2) * self.activations[self.gate_fn](gate))


class GatedLinearAttention(DecayingAttention):
    """GLA: linear attention with a data-dependent decay for each key channel.

        S <- S Diag(exp g) + v k^T;    o = S q / sqrt(K);    g = logsigmoid(gk_proj(x)) / gate_logit_normalizer

    The state is [N, H, V, K]. `DecayingAttention` and `LinearMixer` describe the shared arguments.

    Args:
        clamp_min: Lower bound of g, or None.
    """

    context_parallel = True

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
        heads = HeadShape.from_hidden_size(hidden_size, num_heads, expand_k, expand_v, num_kv_heads)
        super().__init__(hidden_size, heads, layer_idx, mode)
        self.expand_k, self.expand_v, self.num_kv_heads = expand_k, expand_v, heads.num_kv_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.elementwise_affine, self.norm_eps, self.fuse_norm = elementwise_affine, norm_eps, fuse_norm
        self.use_output_gate, self.clamp_min = use_output_gate, clamp_min
        self.feature_map = check_choice("feature_map", feature_map, (None, *self.activations))
        self.gate_fn = check_choice("gate_fn", gate_fn, self.activations)
        self.gate_logit_normalizer = check_positive("gate_logit_normalizer", gate_logit_normalizer)
        self.gate_low_rank_dim = whole_size("`gate_low_rank_dim`", gate_low_rank_dim)
        self.fused_gate = use_output_gate and fuse_norm and gate_fn == "swish"
        k_dim, v_dim = self.num_kv_heads * self.head_k_dim, self.num_kv_heads * self.head_v_dim

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, k_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, v_dim, bias=False)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(k_dim, conv_size, conv_bias)
            self.v_conv1d = short_conv(v_dim, conv_size, conv_bias)
        if use_output_gate:
            self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        if self.fused_gate:
            self.g_norm_swish_gate = FusedRMSNormGated(self.head_v_dim, elementwise_affine, eps=norm_eps)
        else:
            self.g_norm = RMSNorm(self.head_v_dim, elementwise_affine, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)
        self.gk_proj = low_rank(self.hidden_size, self.gate_low_rank_dim, k_dim, bias=True)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        g = split_heads(F.logsigmoid(self.gk_proj(x)), self.head_k_dim) / self.gate_logit_normalizer
        g = g if self.clamp_min is None else g.clamp_min(self.clamp_min)
        q, k, v = self.project(x, state)
        o = state.recur(GLA, q, k, v, *repeat_heads(self.num_heads, g), state_v_first=True)
        return self.output(o, x)

    def tp_plan(self) -> TensorParallelPlan:
        return QKV_PLAN.extended(
            counts=["num_kv_heads"],
            by_head=["g_proj", "gk_proj.1"],
            replicated=["gk_proj.0", "g_norm", "g_norm_swish_gate"],
        )
