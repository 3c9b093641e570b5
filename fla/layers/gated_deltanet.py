"""Gated Delta Networks: Improving Mamba2 with Delta Rule (Yang, Kautz and Hatamizadeh, 2024)."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape
from fla.layers.base.linear import (
    QKV_PLAN,
    RAW_INPUTS,
    MultiHeadMixer,
    check_choice,
    gated_output,
    init_decay,
    short_conv,
)
from fla.layers.base.plan import TensorParallelPlan
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.gated_delta_rule import GATED_DELTA_RULE
from fla.state.protocol import MixerState

__all__ = ["GatedDeltaNet"]


class GatedDeltaNet(MultiHeadMixer):
    """The gated delta rule: each token decays the state, then moves its value for the key k toward v.

        S <- exp(g) S;    S <- S + beta (v - S k) k^T;    o = S q / sqrt(K)

    q and k have unit length, g = -exp(A_log) softplus(a_proj(x) + dt_bias) and beta = sigmoid(b_proj(x)). The state is
    float32 [N, HV, V, K]. `LinearMixer` describes the shared arguments.

    Args:
        output_gate_activation: "swish" (also "silu") or "sigmoid".
    """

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
        use_gate: bool = True,
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        output_gate_activation: str = "swish",
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_head_dim(head_dim, num_heads, expand_v, num_v_heads)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        self.head_dim, self.expand_v, self.num_v_heads = head_dim, expand_v, heads.num_v_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.use_gate, self.allow_neg_eigval, self.norm_eps = use_gate, allow_neg_eigval, norm_eps
        self.output_gate_activation = check_choice(
            "output_gate_activation", output_gate_activation, ("swish", "silu", "sigmoid")
        )

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.a_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)
        self.b_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)
        self.A_log = nn.Parameter(torch.empty(self.num_v_heads))
        self.dt_bias = nn.Parameter(torch.empty(self.num_v_heads))
        init_decay(self)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.v_conv1d = short_conv(self.value_dim, conv_size, conv_bias)
        if use_gate:
            self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
            self.o_norm: nn.Module = FusedRMSNormGated(self.head_v_dim, eps=norm_eps, activation=output_gate_activation)
        else:
            self.o_norm = RMSNorm(self.head_v_dim, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        if self.use_gate:
            q, k, v, g, beta, gate = self.project_with(x, state, self.a_proj, self.b_proj, self.g_proj)
        else:
            q, k, v, g, beta = self.project_with(x, state, self.a_proj, self.b_proj)
            gate = None
        o = state.recur(
            GATED_DELTA_RULE,
            q,
            k,
            v,
            g=g,
            beta=beta,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            allow_neg_eigval=self.allow_neg_eigval,
            state_v_first=True,
            **RAW_INPUTS,
        )
        return self.output(o, x, gate)

    def output(self, o: Tensor, x: Tensor, gate: Tensor | None = None) -> Tensor:
        """`gate` is `g_proj(x)`, if that is known already."""
        if gate is None and self.use_gate:
            gate = self.g_proj(x)
        return gated_output(o, gate, self.o_norm, self.o_proj)

    def tp_plan(self) -> TensorParallelPlan:
        return QKV_PLAN.extended(
            counts=["num_v_heads"], by_head=["a_proj", "b_proj", "A_log", "dt_bias", "g_proj"], replicated=["o_norm"]
        )
