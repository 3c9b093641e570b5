"""Kimi Linear: An Expressive, Efficient Attention Architecture (Kimi Team, 2025)."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, split_heads
from fla.layers.base.linear import QKV_PLAN, RAW_INPUTS, MultiHeadMixer, gated_output, init_decay, low_rank, short_conv
from fla.layers.base.plan import TensorParallelPlan
from fla.modules import init
from fla.modules.norm import FusedRMSNormGated
from fla.ops.kda import KDA
from fla.state.protocol import MixerState

__all__ = ["KimiDeltaAttention"]


class KimiDeltaAttention(MultiHeadMixer):
    """KDA: the gated delta rule with a decay for each key channel.

    The log decay is -exp(A_log) softplus(f_proj(x) + dt_bias). The state is [N, HV, V, K]. `LinearMixer` describes the
    shared arguments.

    Args:
        safe_gate: Requires a `lower_bound` of at least -5, and starts `A_log` at zero.
        lower_bound: A negative number. The log decay is then lower_bound sigmoid(exp(A_log) (f_proj(x) + dt_bias)).
        output_gate_bias: Whether the output gate's projection has a bias.
    """

    silu_without_conv = True
    context_parallel = True

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        safe_gate: bool = False,
        lower_bound: float | None = None,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        *,
        output_gate_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_head_dim(head_dim, num_heads, expand_v, num_v_heads)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        check_gate_bound(safe_gate, lower_bound)
        self.head_dim, self.expand_v, self.num_v_heads = head_dim, expand_v, heads.num_v_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.safe_gate, self.lower_bound = safe_gate, lower_bound
        self.allow_neg_eigval, self.norm_eps = allow_neg_eigval, norm_eps

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.v_conv1d = short_conv(self.value_dim, conv_size, conv_bias)
        self.f_proj = low_rank(self.hidden_size, self.head_v_dim, self.num_v_heads * self.head_k_dim)
        self.A_log = nn.Parameter(torch.empty(self.num_v_heads))
        self.dt_bias = nn.Parameter(torch.empty(self.num_v_heads * self.head_k_dim))
        init_decay(self, lowest_rate=1)
        if safe_gate:
            init.starts_as(self, A_log=Tensor.zero_)
        self.b_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)
        self.g_proj = low_rank(self.hidden_size, self.head_v_dim, self.value_dim, bias=output_gate_bias)
        self.o_norm = FusedRMSNormGated(self.head_v_dim, eps=norm_eps, activation="sigmoid")
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        o = state.recur(
            KDA,
            q,
            k,
            v,
            beta=self.b_proj(x),
            g=split_heads(self.f_proj(x), self.head_k_dim),
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            safe_gate=self.safe_gate,
            lower_bound=self.lower_bound,
            allow_neg_eigval=self.allow_neg_eigval,
            state_v_first=True,
            **RAW_INPUTS,
        )
        return self.output(o, x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return gated_output(o, self.g_proj(x), self.o_norm, self.o_proj)

    def tp_plan(self) -> TensorParallelPlan:
        return QKV_PLAN.extended(
            counts=["num_v_heads"],
            by_head=["f_proj.1", "A_log", "dt_bias", "b_proj", "g_proj.1"],
            replicated=["f_proj.0", "g_proj.0", "o_norm"],
        )


def check_gate_bound(safe_gate: bool, lower_bound: float | None) -> None:
    if safe_gate and (lower_bound is None or lower_bound < -5):
        raise ValueError(f"`safe_gate` needs a `lower_bound` of at least -5, got {lower_bound}")
    if lower_bound is not None and not lower_bound < 0:
        raise ValueError(f"`lower_bound` is the log of a decay, so it must be negative, got {lower_bound}")
