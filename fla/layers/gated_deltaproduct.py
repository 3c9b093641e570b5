"""DeltaProduct: Improving State-Tracking in Linear RNNs via Householder Products (Siems et al., 2025)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, split_heads
from fla.layers.base.linear import MultiHeadMixer, gated_output, init_decay, log_decay, short_conv
from fla.layers.base.mixer import whole_size
from fla.modules.fused_blocks import linears
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.gated_delta_product import GATED_DELTA_PRODUCT
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["GatedDeltaProduct"]


class GatedDeltaProduct(MultiHeadMixer):
    """Several steps of the delta rule for each token, whose transitions multiply to a product of Householder matrices.

    The state is [N, HV, K, V]. `LinearMixer` describes the shared arguments.

    Args:
        use_forget_gate: Whether the state decays before each token, as in `GatedDeltaNet`.
        num_householder: Steps for each token. Each has its own key, value and beta.
    """

    context_parallel = True

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_output_gate: bool = True,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        use_forget_gate: bool = True,
        allow_neg_eigval: bool = True,
        num_householder: int = 2,
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_head_dim(head_dim, num_heads, expand_v, num_v_heads)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        self.head_dim, self.expand_v, self.num_v_heads = head_dim, expand_v, heads.num_v_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.use_output_gate, self.use_forget_gate = use_output_gate, use_forget_gate
        self.allow_neg_eigval, self.norm_eps = allow_neg_eigval, norm_eps
        self.num_householder = steps = whole_size("`num_householder`", num_householder)

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, steps * self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, steps * self.value_dim, bias=False)
        self.b_proj = nn.Linear(self.hidden_size, steps * self.num_v_heads, bias=False)
        if use_forget_gate:
            self.a_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)
            self.A_log = nn.Parameter(torch.empty(self.num_v_heads))
            self.dt_bias = nn.Parameter(torch.empty(self.num_v_heads))
            init_decay(self)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(steps * self.key_dim, conv_size, conv_bias)
            self.v_conv1d = short_conv(steps * self.value_dim, conv_size, conv_bias)
        if use_output_gate:
            self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.o_norm = (FusedRMSNormGated if use_output_gate else RMSNorm)(self.head_v_dim, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def project(self, x: Tensor, state: MixerState) -> list[Tensor]:
        """Returns q [B, T, H, K], k [B, T, steps, H, K] and v [B, T, steps, HV, V]."""
        convolutions = (self.q_conv1d, self.k_conv1d, self.v_conv1d) if self.use_short_conv else ()
        projected = linears(x, (self.q_proj, self.k_proj, self.v_proj), convolutions, state)
        q, k, v = projected if convolutions else map(F.silu, projected)
        k = k.unflatten(-1, (self.num_householder, self.num_heads, self.head_k_dim))
        v = v.unflatten(-1, (self.num_householder, self.num_v_heads, self.head_v_dim))
        return [split_heads(q, self.head_k_dim), k, v]

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        g = log_decay(self.a_proj(x), self.A_log, self.dt_bias) if self.use_forget_gate else None
        beta = widen(self.b_proj(x)).sigmoid().unflatten(-1, (self.num_householder, self.num_v_heads))
        beta = 2 * beta if self.allow_neg_eigval else beta
        q, k, v = self.project(x, state)
        o = state.recur(GATED_DELTA_PRODUCT, q, k, v, g, beta, use_qk_l2norm_in_kernel=True)
        return self.output(o, x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return gated_output(o, self.g_proj(x) if self.use_output_gate else None, self.o_norm, self.o_proj)
