"""Preconditioned DeltaNet (Tumma, Loo and Rus, 2026): the write key is scaled by each channel's running curvature."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape
from fla.layers.base.linear import RAW_INPUTS, MultiHeadMixer, constant, gated_output, init_decay, log_decay, short_conv
from fla.modules import init
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.precond_gated_delta_rule import PRECOND_GATED_DELTA_RULE
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["PrecondGatedDeltaNet"]


class Preconditioned(MultiHeadMixer):
    """Base of the delta rules with a key preconditioner. `fla.ops.atk` gives its formulas.

    Args:
        squash_x: Largest factor by which a key channel is scaled up or down.
        squash_eps: Added to the curvature before its logarithm is taken.
        log_atk_scale_init: Initial log curvature at which a channel is left as it is.
    """

    no_weight_decay = ("A_log", "dt_bias", "A_log_atk", "dt_bias_atk", "log_atk_scale")
    silu_without_conv = True
    squash_x: float
    squash_eps: float
    b_atk_proj: nn.Module
    A_log_atk: nn.Parameter
    dt_bias_atk: nn.Parameter
    log_atk_scale: nn.Parameter

    def preconditioner(self, x: Tensor, decay_proj: nn.Module) -> dict[str, Any]:
        """Returns the op's keywords for the preconditioner."""
        return {
            "g_atk": log_decay(decay_proj(x), self.A_log_atk, self.dt_bias_atk),
            "x": self.squash_x,
            "beta_atk": widen(self.b_atk_proj(x)).sigmoid(),
            "eps": self.squash_eps,
            "log_atk_scale": self.log_atk_scale,
        }


class PrecondGatedDeltaNet(Preconditioned):
    """`GatedDeltaNet` whose write key is damped in the channels that recent keys have used most.

    The state is the memory [N, HV, K, V] and the curvature [N, H, K]. `Preconditioned` and `LinearMixer` describe the
    arguments.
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
        use_gate: bool = True,
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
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
        self.head_dim, self.expand_v, self.num_v_heads = head_dim, expand_v, heads.num_v_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.use_gate, self.allow_neg_eigval, self.norm_eps = use_gate, allow_neg_eigval, norm_eps
        self.squash_x, self.squash_eps, self.log_atk_scale_init = squash_x, squash_eps, log_atk_scale_init

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.a_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)
        self.b_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)
        self.A_log = nn.Parameter(torch.empty(self.num_v_heads))
        self.dt_bias = nn.Parameter(torch.empty(self.num_v_heads))
        init_decay(self)
        self.a_atk_proj = nn.Linear(self.hidden_size, self.num_heads, bias=False)
        self.b_atk_proj = nn.Linear(self.hidden_size, self.num_heads, bias=False)
        self.A_log_atk = nn.Parameter(torch.empty(self.num_heads))
        self.dt_bias_atk = nn.Parameter(torch.empty(self.num_heads))
        init_decay(self, A_log="A_log_atk", dt_bias="dt_bias_atk")
        self.log_atk_scale = nn.Parameter(torch.empty(self.num_heads))
        init.starts_as(self, log_atk_scale=constant(log_atk_scale_init))
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.v_conv1d = short_conv(self.value_dim, conv_size, conv_bias)
        if use_gate:
            self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.o_norm = (FusedRMSNormGated if use_gate else RMSNorm)(self.head_v_dim, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        o = state.recur(
            PRECOND_GATED_DELTA_RULE,
            q,
            k,
            v,
            self.a_proj(x),
            self.b_proj(x),
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            allow_neg_eigval=self.allow_neg_eigval,
            **self.preconditioner(x, self.a_atk_proj),
            **RAW_INPUTS,
        )
        return self.output(o, x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return gated_output(o, self.g_proj(x) if self.use_gate else None, self.o_norm, self.o_proj)
