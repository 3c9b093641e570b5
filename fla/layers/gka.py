"""Gated KalmaNet (arXiv 2511.21016)."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, repeat_heads, split_heads
from fla.layers.base.linear import (
    QKV_PLAN,
    MultiHeadMixer,
    check_positive,
    gated_output,
    init_decay,
    log_decay,
    short_conv,
)
from fla.layers.base.mixer import whole_size
from fla.layers.base.plan import TensorParallelPlan
from fla.modules.fused_blocks import linears
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.gka import GKA
from fla.ops.nn.l2norm import l2_normalize
from fla.state.protocol import MixerState
from fla.utils.checks import check_counts
from fla.utils.precision import widen

__all__ = ["GatedKalmaNet"]
_LEAST_BETA = 1e-6  # keeps the first key, and with it the ridge, away from zero


class GatedKalmaNet(MultiHeadMixer):
    """Each token reads a ridge regression of the earlier values on their keys, solved by the Chebyshev iteration.

    The state is the decayed sums of k k^T and of k v^T, [N, H, K, K] and [N, H, K, V], where H is the largest count of
    heads. `LinearMixer` describes the shared arguments, of which `num_kv_heads` excludes `num_v_heads`.

    Args:
        use_beta_gate: Whether a gate for each head multiplies both k and v.
        use_alpha_connection: Whether a gate mixes the solution with the plain query.
        use_v_conv: Whether v has a convolution with SiLU. q and k always have.
        use_forgetting_gate: Whether the sum of k v^T decays.
        use_forgetting_gate_kk: Whether the sum of k k^T decays with it.
        gla_rescale: Whether the output is scaled by K^-1/2.
        ridge_ratio: The ridge over the Frobenius norm of the sum of k k^T.
        num_iter: Steps of the iteration.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1.0,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        num_kv_heads: int | None = None,
        mode: str = "chunk",
        use_beta_gate: bool = True,
        use_alpha_connection: bool = True,
        use_v_conv: bool = True,
        use_forgetting_gate: bool = True,
        use_forgetting_gate_kk: bool = True,
        gla_rescale: bool = True,
        ridge_ratio: float = 0.02,
        num_iter: int = 30,
        use_gate: bool = True,
        conv_size: int = 4,
        layer_idx: int | None = None,
        norm_eps: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_head_dim(head_dim, num_heads, expand_v, num_v_heads)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        self.num_kv_heads = self.num_heads if num_kv_heads is None else whole_size("`num_kv_heads`", num_kv_heads)
        whole_size("`num_heads` / `num_kv_heads`", self.num_heads / self.num_kv_heads)
        if self.num_kv_heads != self.num_heads != heads.num_v_heads:
            raise ValueError("only one of `num_kv_heads` and `num_v_heads` may differ from `num_heads`")
        check_counts(0, num_iter=num_iter)
        self.head_dim, self.expand_v, self.num_v_heads = head_dim, expand_v, heads.num_v_heads
        self.use_beta_gate, self.use_alpha_connection, self.use_gate = use_beta_gate, use_alpha_connection, use_gate
        self.use_forgetting_gate, self.use_forgetting_gate_kk = use_forgetting_gate, use_forgetting_gate_kk
        self.use_short_conv, self.use_v_conv, self.conv_size = True, use_v_conv, conv_size
        self.ridge_ratio, self.num_iter = check_positive("ridge_ratio", ridge_ratio), num_iter
        self.gla_rescale, self.norm_eps = gla_rescale, norm_eps

        group = self.num_heads // self.num_kv_heads
        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim // group, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim // group, bias=False)
        if use_beta_gate:
            self.b_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=True)
        if use_alpha_connection:
            self.alpha_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=True)
        if use_forgetting_gate:
            self.a_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)
            self.A_log = nn.Parameter(torch.empty(self.num_v_heads))
            self.dt_bias = nn.Parameter(torch.empty(self.num_v_heads))
            init_decay(self)
        self.q_conv1d = short_conv(self.key_dim, conv_size, False)
        self.k_conv1d = short_conv(self.key_dim // group, conv_size, False)
        if use_v_conv:
            self.v_conv1d = short_conv(self.value_dim // group, conv_size, False)
        if use_gate:
            self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.o_norm = (FusedRMSNormGated if use_gate else RMSNorm)(self.head_v_dim, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def project(self, x: Tensor, state: MixerState) -> list[Tensor]:
        """Returns unit q and k, and v, each repeated to the largest count of heads."""
        convolutions = (self.q_conv1d, self.k_conv1d, *([self.v_conv1d] if self.use_v_conv else []))
        q, k, v = linears(x, (self.q_proj, self.k_proj, self.v_proj), convolutions, state)
        q, k = (l2_normalize(split_heads(t, self.head_k_dim)) for t in (q, k))
        return repeat_heads(self.num_v_heads, q, k, split_heads(v, self.head_v_dim))

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        if self.use_beta_gate:
            beta = (widen(self.b_proj(x)).sigmoid() + _LEAST_BETA).to(k.dtype)[..., None]
            k, v = beta * k, beta * v
        g = log_decay(self.a_proj(x), self.A_log, self.dt_bias) if self.use_forgetting_gate else None
        o = state.recur(
            GKA,
            q,
            k,
            v,
            g=g,
            gk=g if self.use_forgetting_gate_kk else None,
            alpha=widen(self.alpha_proj(x)).sigmoid() if self.use_alpha_connection else None,
            scale=None if self.gla_rescale else 1.0,
            ridge_ratio=self.ridge_ratio,
            num_iter=self.num_iter,
        )
        return gated_output(o, self.g_proj(x) if self.use_gate else None, self.o_norm, self.o_proj)

    def tp_plan(self) -> TensorParallelPlan:
        return QKV_PLAN.extended(
            counts=["num_v_heads", "num_kv_heads"],
            by_head=["b_proj", "alpha_proj", "a_proj", "A_log", "dt_bias", "g_proj"],
            replicated=["o_norm"],
        )
