"""Cyclic flow attention: softmax attention over slots on a ring, which a learned clock turns."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape
from fla.layers.base.linear import MultiHeadMixer, gated_output, init_decay, log_decay, low_rank, short_conv
from fla.layers.base.mixer import whole_size
from fla.modules import init
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.cyfa import CYFA
from fla.state.protocol import MixerState
from fla.utils.modules import is_plain
from fla.utils.precision import widen

__all__ = ["CyclicFlowAttention"]


class CyclicFlowAttention(MultiHeadMixer):
    """Softmax attention over M memory slots on a ring. A learned clock turns the ring at each token.

    The state is the slots' keys [N, H, K, M], their values [N, H, M, V] and the clock [N, H]. `LinearMixer` describes
    the shared arguments.

    Args:
        num_slots: M, an even number.
        checkpoint_level: Has no effect.
    """

    def __init__(
        self,
        hidden_size: int = 1024,
        expand_k: float = 1.0,
        expand_v: float = 1.0,
        head_dim: int = 256,
        num_heads: int = 4,
        mode: str = "chunk",
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        num_slots: int = 128,
        checkpoint_level: int = 0,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_head_dim(head_dim, num_heads, expand_v, expand_k=expand_k)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        self.head_dim, self.expand_k, self.expand_v, self.num_v_heads = head_dim, expand_k, expand_v, heads.num_v_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.num_slots, self.checkpoint_level, self.norm_eps = num_slots, checkpoint_level, norm_eps
        self.period = 2 * whole_size("`num_slots` / 2", num_slots / 2) - 1

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.a_proj = nn.Linear(self.hidden_size, self.num_heads, bias=False)
        self.d_proj = nn.Linear(self.hidden_size, self.num_heads, bias=True)
        self.b_proj = nn.Linear(self.hidden_size, self.num_heads, bias=True)
        self.A_log = nn.Parameter(torch.empty(self.num_heads))
        self.dt_bias = nn.Parameter(torch.empty(self.num_heads))
        init_decay(self)
        self.readout = nn.Parameter(torch.empty(self.num_heads, self.period, self.period))
        init.starts_as(self, readout=_identities)
        self.q_norm = RMSNorm(self.head_k_dim, eps=norm_eps)
        self.k_norm = RMSNorm(self.head_k_dim, eps=norm_eps)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias, activation=None)
            self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias, activation=None)
            self.v_conv1d = short_conv(self.value_dim, conv_size, conv_bias, activation=None)
        self.g_proj = low_rank(self.hidden_size, self.head_v_dim, self.value_dim, bias=True)
        self.o_norm = FusedRMSNormGated(self.head_v_dim, eps=norm_eps, activation="sigmoid")
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        g = log_decay(self.a_proj(x), self.A_log, self.dt_bias)
        delta, beta = widen(self.d_proj(x.detach())).sigmoid(), widen(self.b_proj(x)).sigmoid()
        q, k, v = self.project(x, state)
        fuses = is_plain(self.q_norm, RMSNorm) and is_plain(self.k_norm, RMSNorm)  # not offloaded, say
        o = state.recur(
            CYFA,
            q if fuses else self.q_norm(q),
            k if fuses else self.k_norm(k),
            v,
            g,
            delta,
            beta,
            readout=self.readout.flatten(0, 1),
            q_norm_weight=self.q_norm.gain() if fuses else None,
            k_norm_weight=self.k_norm.gain() if fuses else None,
            q_norm_eps=self.q_norm.eps,
            k_norm_eps=self.k_norm.eps,
        )
        return self.output(self.period * o, x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return gated_output(o, self.g_proj(x), self.o_norm, self.o_proj)


def _identities(readout: Tensor) -> None:
    init.fill(readout, torch.eye(readout.shape[-1], device=readout.device))
