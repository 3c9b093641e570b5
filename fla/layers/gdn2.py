"""Gated DeltaNet-2: Decoupling Erase and Write in Linear Attention (Hatamizadeh, Choi and Kautz, 2026)."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, repeat_heads
from fla.layers.base.linear import QKV_PLAN, MultiHeadMixer, gated_output, init_decay, low_rank, short_conv
from fla.layers.base.plan import TensorParallelPlan
from fla.modules.norm import FusedRMSNormGated
from fla.ops.gdn2 import GDN2
from fla.state.protocol import MixerState

__all__ = ["GatedDeltaNet2"]


class GatedDeltaNet2(MultiHeadMixer):
    """KDA in which beta becomes two gates: one erases by key channel, and one writes by value channel.

    The state is [N, HV, K, V]. `LinearMixer` describes the arguments.
    """

    silu_without_conv = True
    context_parallel = True

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1.0,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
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
        self.allow_neg_eigval, self.norm_eps = allow_neg_eigval, norm_eps

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.v_conv1d = short_conv(self.value_dim, conv_size, conv_bias)
        self.f_proj = low_rank(self.hidden_size, self.head_v_dim, self.key_dim)  # the decay
        self.b_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)  # the erase gate
        self.w_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)  # the write gate
        self.A_log = nn.Parameter(torch.empty(self.num_heads))
        self.dt_bias = nn.Parameter(torch.empty(self.key_dim))
        init_decay(self, lowest_rate=1)
        self.g_proj = low_rank(self.hidden_size, self.head_v_dim, self.value_dim, bias=True)
        self.o_norm = FusedRMSNormGated(self.head_v_dim, eps=norm_eps, activation="sigmoid")
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        erase = self.b_proj(x).sigmoid().view_as(k)
        erase = 2 * erase if self.allow_neg_eigval else erase
        g, erase = repeat_heads(self.num_v_heads, self.f_proj(x).view_as(k), erase)
        group = self.num_v_heads // self.num_heads
        A_log, dt_bias = (p.view(self.num_heads, -1).repeat(1, group).flatten() for p in (self.A_log, self.dt_bias))
        o = state.recur(
            GDN2,
            q,
            k,
            v,
            g,
            erase,
            self.w_proj(x).sigmoid().view_as(v),
            A_log=A_log,
            dt_bias=dt_bias,
            use_gate_in_kernel=True,
            use_qk_l2norm_in_kernel=True,
        )
        return self.output(o, x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return gated_output(o, self.g_proj(x), self.o_norm, self.o_proj)

    def tp_plan(self) -> TensorParallelPlan:
        return QKV_PLAN.extended(
            counts=["num_v_heads"],
            by_head=["f_proj.1", "b_proj", "w_proj", "A_log", "dt_bias", "g_proj.1"],
            replicated=["f_proj.0", "g_proj.0", "o_norm"],
        )
