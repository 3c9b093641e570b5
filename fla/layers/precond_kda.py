"""KDA whose write key is scaled by a running estimate of each channel's curvature."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, repeat_heads, split_heads
from fla.layers.base.linear import RAW_INPUTS, constant, gated_output, init_decay, low_rank, short_conv
from fla.layers.kda import check_gate_bound
from fla.layers.precond_gated_deltanet import Preconditioned
from fla.modules import init
from fla.modules.norm import FusedRMSNormGated
from fla.ops.precond_kda import PRECOND_KDA
from fla.state.protocol import MixerState

__all__ = ["PrecondKDA"]


class PrecondKDA(Preconditioned):
    """`KimiDeltaAttention` whose write key is damped in the channels that recent keys have used most.

    The state is the memory [N, HV, K, V] and the curvature [N, HV, K]. `Preconditioned` and `LinearMixer` describe the
    shared arguments.

    Args:
        safe_gate: As in `KimiDeltaAttention`.
        lower_bound: As in `KimiDeltaAttention`.
    """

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
        squash_x: float = 1.5,
        squash_eps: float = 1e-6,
        log_atk_scale_init: float = -0.2,
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_head_dim(head_dim, num_heads, expand_v, num_v_heads)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        check_gate_bound(safe_gate, lower_bound)
        self.head_dim, self.expand_v, self.num_v_heads = head_dim, expand_v, heads.num_v_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.safe_gate, self.lower_bound = safe_gate, lower_bound
        self.allow_neg_eigval, self.norm_eps = allow_neg_eigval, norm_eps
        self.squash_x, self.squash_eps, self.log_atk_scale_init = squash_x, squash_eps, log_atk_scale_init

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
        init.starts_as(self, dt_bias=Tensor.zero_)
        self.a_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)  # the curvature's decay
        self.b_proj = nn.Linear(self.hidden_size, self.num_heads, bias=False)
        self.b_atk_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)
        self.A_log_atk = nn.Parameter(torch.empty(self.num_v_heads))
        self.dt_bias_atk = nn.Parameter(torch.empty(self.num_v_heads))
        init_decay(self, lowest_rate=1, A_log="A_log_atk", dt_bias="dt_bias_atk")
        self.log_atk_scale = nn.Parameter(torch.empty(self.num_v_heads))
        init.starts_as(self, log_atk_scale=constant(log_atk_scale_init))
        self.g_proj = low_rank(self.hidden_size, self.head_v_dim, self.value_dim, bias=True)
        self.o_norm = FusedRMSNormGated(self.head_v_dim, eps=norm_eps, activation="sigmoid")
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        (beta,) = repeat_heads(self.num_v_heads, self.b_proj(x))
        g = split_heads(self.f_proj(x), self.head_k_dim)
        preconditioner = self.preconditioner(x, self.a_proj)
        q, k, v = self.project(x, state)
        o = state.recur(
            PRECOND_KDA,
            q,
            k,
            v,
            beta=beta,
            g=g,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            safe_gate=self.safe_gate,
            lower_bound=self.lower_bound,
            allow_neg_eigval=self.allow_neg_eigval,
            **preconditioner,
            **RAW_INPUTS,
        )
        return self.output(o, x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return gated_output(o, self.g_proj(x), self.o_norm, self.o_proj)
