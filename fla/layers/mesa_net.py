"""MesaNet: Sequence Modeling by Locally Optimal Test-Time Training (von Oswald et al., 2025)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, split_heads
from fla.layers.base.linear import (
    MultiHeadMixer,
    constant,
    gated_output,
    short_conv,
    warn_ignored,
)
from fla.modules import init
from fla.modules.fused_blocks import linears
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.mesa_net import MESA_NET
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["MesaNet"]


class MesaNet(MultiHeadMixer):
    """Each token reads a ridge regression of the earlier values on their keys, solved by conjugate gradients.

    The state is the decayed sums of k k^T and of k v^T, both [N, H, K, K]. `LinearMixer` describes the shared
    arguments.

    Args:
        use_short_conv: Has no effect. q and k always have convolutions, as in every checkpoint.
        lambda_lower_bound: Lower bound of the learned ridge penalty, in [0, 1).
        max_cg_step_training: Conjugate-gradient steps for training and prompts.
        max_cg_step_decoding: Conjugate-gradient steps for decoding.
    """

    no_weight_decay = ("lambda_params",)

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 16,
        head_dim: int = 128,
        mode: str = "chunk",
        use_output_gate: bool = False,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        lambda_lower_bound: float = 0.25,
        max_cg_step_training: int = 30,
        max_cg_step_decoding: int = 30,
        **kwargs: Any,
    ) -> None:
        super().__init__(hidden_size, HeadShape.from_head_dim(head_dim, num_heads), layer_idx, mode, kwargs)
        if not 0 <= lambda_lower_bound < 1:
            raise ValueError(f"`lambda_lower_bound` must lie in [0, 1), got {lambda_lower_bound}")
        self.use_short_conv = use_short_conv
        warn_ignored(self, use_short_conv=True)
        self.use_short_conv, self.conv_size, self.conv_bias = True, conv_size, conv_bias
        self.head_dim, self.expand_v, self.num_v_heads = head_dim, 1, self.num_heads
        self.use_output_gate, self.norm_eps, self.lambda_lower_bound = use_output_gate, norm_eps, lambda_lower_bound
        self.max_cg_step_training, self.max_cg_step_decoding = max_cg_step_training, max_cg_step_decoding

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.a_proj = nn.Linear(self.hidden_size, self.num_heads, bias=True)
        self.b_proj = nn.Linear(self.hidden_size, self.num_heads, bias=True)
        self.lambda_params = nn.Parameter(torch.empty(self.key_dim))
        init.starts_as(self, lambda_params=constant(math.log(math.expm1(1 - lambda_lower_bound))))  # a penalty of 1
        self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
        self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
        if use_output_gate:
            self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.o_norm = (FusedRMSNormGated if use_output_gate else RMSNorm)(self.head_v_dim, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def project(self, x: Tensor, state: MixerState) -> list[Tensor]:
        """Returns q and k [B, T, H, K]."""
        q, k = linears(x, (self.q_proj, self.k_proj), (self.q_conv1d, self.k_conv1d), state)
        return [split_heads(q, self.head_k_dim), split_heads(k, self.head_k_dim)]

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        g, beta = F.logsigmoid(widen(self.a_proj(x))), widen(self.b_proj(x)).sigmoid()
        ridge = F.softplus(widen(self.lambda_params)).view(self.num_heads, self.head_k_dim) + self.lambda_lower_bound
        q, k = self.project(x, state)
        v = split_heads(self.v_proj(x), self.head_v_dim)
        o = state.recur(
            MESA_NET,
            q,
            k,
            v,
            g,
            beta,
            lamb=ridge,
            max_CG_iteration=self.max_cg_step_training,
            decoding_iterations=self.max_cg_step_decoding,
        )
        return self.output(o, x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return gated_output(o, self.g_proj(x) if self.use_output_gate else None, self.o_norm, self.o_proj)
