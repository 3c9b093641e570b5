"""Cyclic flow attention: softmax attention over slots on a ring, which a learned clock turns."""

from typing import Any

import torch
from torch import Tensor

from fla.layers.base.linear import LinearMixer, log_decay
from fla.layers.base.mixer import whole_size
from fla.modules import init
from fla.modules.norm import RMSNorm
from fla.ops.cyfa import CYFA
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["CyclicFlowAttention"]


class CyclicFlowAttention(LinearMixer):
    """With M = `num_slots`, the state is the keys [N, H, K, M], the values [N, H, M, V] and the clock [N, H]."""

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
        super().__init__(locals())
        self.size_by_head()
        self.period = 2 * whole_size("`num_slots` / 2", num_slots / 2) - 1
        self.add_inputs("never")
        self.a_proj = self.linear(self.num_heads)
        self.d_proj, self.b_proj = self.linear(self.num_heads, bias=True), self.linear(self.num_heads, bias=True)
        self.add_decay(self.num_heads)
        self.add_parameter("readout", _identities, self.num_heads, self.period, self.period)
        self.q_norm, self.k_norm = RMSNorm(self.head_k_dim, eps=norm_eps), RMSNorm(self.head_k_dim, eps=norm_eps)
        self.add_convolutions()
        self.add_low_rank_output()

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        g = log_decay(self.a_proj(x), self.A_log, self.dt_bias)
        delta, beta = widen(self.d_proj(x.detach())).sigmoid(), widen(self.b_proj(x)).sigmoid()
        o = state.recur(
            CYFA,
            *self.project(x, state),
            g,
            delta,
            beta,
            readout=self.readout.flatten(0, 1),
            q_norm_weight=self.q_norm.weight,
            k_norm_weight=self.k_norm.weight,
            q_norm_eps=self.q_norm.eps,
            k_norm_eps=self.k_norm.eps,
        )
        return self.output(self.period * o, x)


def _identities(readout: Tensor) -> None:
    init.fill(readout, torch.eye(readout.shape[-1], device=readout.device))
