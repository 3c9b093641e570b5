"""MDN: Parallelizing Stepwise Momentum for Delta Linear Attention (Huang et al., 2026)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.linear import log_decay, repeat_heads
from fla.layers.delta_net import DeltaMixer
from fla.modules import init
from fla.ops.momentum_delta_rule import MOMENTUM_DELTA_RULE
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["MomentumDeltaNet"]


class MomentumDeltaNet(DeltaMixer):
    """The gated delta rule with momentum. The state is [N, 2, value heads, K, V]: the memory, then its momentum."""

    no_weight_decay = ("A_log", "dt_bias", "Mu_log", "mu_bias", "log_factor", "D_log")
    replayable = False  # its op runs in PyTorch, from a schedule made on the host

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
        super().__init__(locals())
        self.size_by_head()
        self.add_qkv()
        self.b_proj, self.a_proj, self.m_proj, self.e_proj = (self.linear(self.num_v_heads) for _ in range(4))
        self.add_parameter("A_log", init.decay_rate, self.num_heads)
        self.add_parameter("dt_bias", init.step_bias, self.num_v_heads)
        self.mu_bias = nn.Parameter(torch.empty(self.num_v_heads))
        self.add_parameter("Mu_log", init.decay_rate, self.num_heads)
        self.add_parameter("log_factor", partial(init.decay_rate, high=4), self.num_heads)
        if use_output_correction:
            self.add_parameter("D_log", partial(init.decay_rate, high=1), self.num_heads)
        self.add_convolutions()
        self.add_delta_output(use_gate)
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
