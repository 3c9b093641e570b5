"""MDN: Parallelizing Stepwise Momentum for Delta Linear Attention (Huang et al., 2026)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, repeat_heads
from fla.layers.base.linear import check_choice, gated_output, init_decay, log_decay, short_conv
from fla.layers.delta_net import QK_ACTIVATIONS, DeltaMixer
from fla.modules import init
from fla.modules.feature_map import named_feature_map
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.momentum_delta_rule import MOMENTUM_DELTA_RULE
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["MomentumDeltaNet"]


class MomentumDeltaNet(DeltaMixer):
    """The gated delta rule with momentum: updates gather in a second state, which moves the memory.

    The state is [N, 2, HV, K, V]: the memory, then its momentum. `DeltaMixer` and `LinearMixer` describe the shared
    arguments.

    Args:
        use_p_times_alpha: Whether the read key is multiplied by the token's decay.
        use_output_correction: Whether the query becomes q - exp(D_log) k.
        min_log_mu: Lower bound of the momentum's log decay, or None.
        tau_factor: Scales the logits of the step size eta by sqrt(tau_factor / hidden_size).
    """

    no_weight_decay = ("A_log", "dt_bias", "Mu_log", "mu_bias", "log_factor", "D_log")
    replayable = False  # with keys wider than 256 its op runs in PyTorch, from a schedule made on the host

    def __init__(
        self,
        mode: str = "chunk",
        d_model: int | None = None,
        hidden_size: int = 1024,
        expand_k: float = 1.0,
        expand_v: float = 2.0,
        num_heads: int = 4,
        head_dim: int = 256,
        num_v_heads: int | None = None,
        use_beta: bool = True,
        use_gate: bool = True,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        allow_neg_eigval: bool = False,
        layer_idx: int | None = None,
        qk_activation: str = "silu",
        qk_norm: str = "l2",
        norm_eps: float = 1e-5,
        use_p_times_alpha: bool = True,
        use_output_correction: bool = True,
        min_log_mu: float | None = -2.0,
        tau_factor: float = 1,
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_head_dim(head_dim, num_heads, expand_v, num_v_heads, expand_k)
        super().__init__(hidden_size if d_model is None else d_model, heads, layer_idx, mode, kwargs)
        self.head_dim, self.expand_k, self.expand_v, self.num_v_heads = head_dim, expand_k, expand_v, heads.num_v_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.use_beta, self.allow_neg_eigval = use_beta, allow_neg_eigval
        self.d_model, self.use_gate, self.norm_eps = d_model, use_gate, norm_eps
        self.use_p_times_alpha, self.use_output_correction = use_p_times_alpha, use_output_correction
        self.min_log_mu, self.tau_factor = min_log_mu, tau_factor
        self.qk_activation = check_choice("qk_activation", qk_activation, QK_ACTIVATIONS)
        self.qk_norm = check_choice("qk_norm", qk_norm, ("l2", "sum"))
        qk_silu = "silu" if qk_activation == "silu" else None

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.feature_map = None if qk_silu else named_feature_map(qk_activation, self.head_k_dim)
        self.b_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)  # beta
        self.a_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)  # the memory's decay
        self.m_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)  # the momentum's decay
        self.e_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False)  # the step size eta
        self.A_log = nn.Parameter(torch.empty(self.num_heads))
        self.dt_bias = nn.Parameter(torch.empty(self.num_v_heads))
        init_decay(self)
        self.mu_bias = nn.Parameter(torch.empty(self.num_v_heads))
        self.Mu_log = nn.Parameter(torch.empty(self.num_heads))
        init.starts_as(self, Mu_log=init.decay_rate)
        self.log_factor = nn.Parameter(torch.empty(self.num_heads))
        init.starts_as(self, log_factor=partial(init.decay_rate, high=4))
        if use_output_correction:
            self.D_log = nn.Parameter(torch.empty(self.num_heads))
            init.starts_as(self, D_log=partial(init.decay_rate, high=1))
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias, activation=qk_silu)
            self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias, activation=qk_silu)
            self.v_conv1d = short_conv(self.value_dim, conv_size, conv_bias)
        if use_gate:
            self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.o_norm = (FusedRMSNormGated if use_gate else RMSNorm)(self.head_v_dim, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.mu_bias.copy_(self.dt_bias)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        if self.use_output_correction:
            q = (q - widen(self.D_log).exp()[:, None] * k).to(k.dtype)
        group = self.num_v_heads // self.num_heads
        A_log, Mu_log, log_factor = (p.repeat_interleave(group) for p in (self.A_log, self.Mu_log, self.log_factor))
        eta = 1 + (widen(self.e_proj(x)) * (self.tau_factor / self.hidden_size) ** 0.5).tanh()
        rho_squared = (eta * widen(log_factor).exp()).square()
        beta = (2 if self.allow_neg_eigval else 1) * rho_squared / (1 + rho_squared)
        beta = beta * widen(self.b_proj(x)).sigmoid() if self.use_beta else beta
        log_alpha = log_decay(self.a_proj(x), A_log, self.dt_bias) - rho_squared.log1p()
        log_mu = log_decay(self.m_proj(x), Mu_log, self.mu_bias)
        log_mu = log_mu if self.min_log_mu is None else log_mu.clamp_min(self.min_log_mu)
        o = state.recur(
            MOMENTUM_DELTA_RULE,
            *repeat_heads(self.num_v_heads, q, k),
            v,
            log_alpha,
            log_mu,
            beta=beta,
            eta=eta,
            use_qk_l2norm_in_kernel=self.qk_norm == "l2",
            use_p_times_alpha=self.use_p_times_alpha,
        )
        return self.output(o, x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return gated_output(o, self.g_proj(x) if self.use_gate else None, self.o_norm, self.o_proj)
