"""Comba: Improving Bilinear RNNs with Closed-loop Control (Hu et al., 2025)."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape
from fla.layers.base.linear import QKV_PLAN, RAW_INPUTS, MultiHeadMixer, constant, gated_output, init_decay, short_conv
from fla.layers.base.plan import TensorParallelPlan
from fla.modules import init
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.comba import COMBA
from fla.state.protocol import MixerState

__all__ = ["Comba"]


class Comba(MultiHeadMixer):
    """A gated delta rule that reads the state before it decays, along a read key p, and corrects its query by p.

    The state is [N, HV, K, V]. `LinearMixer` describes the shared arguments.

    Args:
        use_output_correction: Whether the query becomes q - D p, with a learned D for each head.
        use_inner_decay: Whether p is sigmoid(decay) k, with a learned `decay` for each head. Otherwise it is k.
        correction_factor: Initial value of D.
    """

    no_weight_decay = ("A_log", "dt_bias", "D")
    silu_without_conv = True
    context_parallel = True

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        use_output_gate: bool = True,
        use_output_correction: bool = True,
        use_inner_decay: bool = True,
        correction_factor: float = 1.0,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_head_dim(head_dim, num_heads, expand_v, num_v_heads)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        self.head_dim, self.expand_v, self.num_v_heads = head_dim, expand_v, heads.num_v_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.use_output_correction, self.correction_factor = use_output_correction, correction_factor
        self.use_output_gate, self.use_inner_decay, self.norm_eps = use_output_gate, use_inner_decay, norm_eps

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.a_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)
        self.b_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)
        if use_inner_decay:
            self.decay = nn.Parameter(torch.empty(self.num_heads))
            init.starts_as(self, decay=constant(1))
        if use_output_correction:
            self.D = nn.Parameter(torch.empty(self.num_heads))
            init.starts_as(self, D=constant(correction_factor))
        self.A_log = nn.Parameter(torch.empty(self.num_v_heads))
        self.dt_bias = nn.Parameter(torch.empty(self.num_v_heads))
        init_decay(self)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.v_conv1d = short_conv(self.value_dim, conv_size, conv_bias)
        if use_output_gate:
            self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
            self.o_norm: nn.Module = FusedRMSNormGated(self.head_v_dim, eps=norm_eps, activation="sigmoid")
        else:
            self.o_norm = RMSNorm(self.head_v_dim, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        p = k * self.decay.sigmoid().to(k.dtype)[:, None] if self.use_inner_decay else k
        if self.use_output_correction:
            q = torch.addcmul(q, p, self.D.to(k.dtype)[:, None], value=-1)
        g, beta = self.a_proj(x), self.b_proj(x)
        o = state.recur(COMBA, q, k, v, p, g=g, beta=beta, A_log=self.A_log, dt_bias=self.dt_bias, **RAW_INPUTS)
        return self.output(o, x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return gated_output(o, self.g_proj(x) if self.use_output_gate else None, self.o_norm, self.o_proj)

    def tp_plan(self) -> TensorParallelPlan:
        return QKV_PLAN.extended(
            counts=["num_v_heads"],
            by_head=["a_proj", "b_proj", "decay", "D", "A_log", "dt_bias", "g_proj"],
            replicated=["o_norm"],
        )
