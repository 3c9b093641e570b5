"""Isotropic Kalman delta networks (arXiv 2609.07816)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, split_heads
from fla.layers.base.linear import (
    QKV_PLAN,
    MultiHeadMixer,
    check_positive,
    constant,
    gated_output,
    init_decay,
    low_rank,
    short_conv,
)
from fla.layers.base.plan import TensorParallelPlan
from fla.modules import init
from fla.modules.norm import FusedRMSNormGated
from fla.ops.iso_kdn import ISO_KDN
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["IsotropicKalmanDeltaNetwork"]
_LEAST_FIRST_PRECISION = 0.1


class IsotropicKalmanDeltaNetwork(MultiHeadMixer):
    """KDA whose write strength is a Kalman gain, from a precision that each head keeps beside its matrix.

    The state is that matrix [N, HV, V, K] and the precision [N, HV], whose first value is learned. `LinearMixer`
    describes the shared arguments.

    Args:
        omega_min: The least process noise, which is `omega_min` + softplus(omega_proj(x) + omega_bias).
        r_min: The same for the observation noise r. It must be positive.
        info_scale: Scales the precision that a token adds. None means `head_dim`.
    """

    no_weight_decay = ("A_log", "dt_bias", "omega_bias", "r_bias", "initial_precision_param")
    silu_without_conv = True

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        omega_min: float = 0.0,
        r_min: float = 0.01,
        info_scale: float | None = None,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_head_dim(head_dim, num_heads, expand_v, num_v_heads)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        if not omega_min >= 0:
            raise ValueError(f"`omega_min` must not be negative, got {omega_min}")
        self.head_dim, self.expand_v, self.num_v_heads = head_dim, expand_v, heads.num_v_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.omega_min, self.r_min, self.norm_eps = omega_min, check_positive("r_min", r_min), norm_eps
        self.info_scale = None if info_scale is None else check_positive("info_scale", info_scale)

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.v_conv1d = short_conv(self.value_dim, conv_size, conv_bias)
        self.f_proj = low_rank(self.hidden_size, self.head_v_dim, self.num_v_heads * self.head_k_dim)
        self.omega_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)
        self.r_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)
        self.omega_bias = nn.Parameter(torch.empty(self.num_v_heads))
        self.r_bias = nn.Parameter(torch.empty(self.num_v_heads))
        self.A_log = nn.Parameter(torch.empty(self.num_v_heads))
        self.dt_bias = nn.Parameter(torch.empty(self.num_v_heads * self.head_k_dim))
        self.initial_precision_param = nn.Parameter(torch.empty(self.num_v_heads))
        init_decay(self, lowest_rate=1)
        one = constant(math.log(math.expm1(1 - _LEAST_FIRST_PRECISION)))
        init.starts_as(self, omega_bias=Tensor.zero_, r_bias=Tensor.zero_, initial_precision_param=one)
        self.g_proj = low_rank(self.hidden_size, self.head_v_dim, self.value_dim, bias=True)
        self.o_norm = FusedRMSNormGated(self.head_v_dim, eps=norm_eps, activation="sigmoid")
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v, omega, r = self.project_with(x, state, self.omega_proj, self.r_proj)
        o = state.recur(
            ISO_KDN,
            q,
            k,
            v,
            split_heads(self.f_proj(x), self.head_k_dim),
            self.omega_min + F.softplus(widen(omega) + self.omega_bias),
            self.r_min + F.softplus(widen(r) + self.r_bias),
            first_precision=_LEAST_FIRST_PRECISION + F.softplus(widen(self.initial_precision_param)),
            info_scale=self.info_scale,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            use_qk_l2norm_in_kernel=True,
            state_v_first=True,
        )
        return gated_output(o, self.g_proj(x), self.o_norm, self.o_proj)

    def tp_plan(self) -> TensorParallelPlan:
        return QKV_PLAN.extended(
            counts=["num_v_heads"],
            by_head=["f_proj.1", "omega_proj", "r_proj", "g_proj.1", *self.no_weight_decay],
            replicated=["f_proj.0", "g_proj.0", "o_norm"],
        )
