"""Gated DeltaNet-2: Decoupling Erase and Write in Linear Attention (Hatamizadeh, Choi and Kautz, 2026)."""

from typing import Any

from torch import Tensor

from fla.layers.base.linear import LinearMixer, repeat_heads
from fla.ops.gdn2 import GDN2
from fla.state.protocol import MixerState

__all__ = ["GatedDeltaNet2"]


class GatedDeltaNet2(LinearMixer):
    """KDA with separate gates, by channel, for what is erased and written. The state is [N, value heads, K, V]."""

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1.0,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        self.size_by_head()
        self.add_inputs("always")
        self.add_convolutions()
        self.f_proj = self.low_rank(self.head_v_dim, self.key_dim)
        self.b_proj, self.w_proj = self.linear(self.key_dim), self.linear(self.value_dim)
        self.add_decay(self.num_heads, self.head_k_dim, lowest_rate=1)
        self.add_low_rank_output()

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        erase = self.b_proj(x).sigmoid().view_as(k)
        erase = 2 * erase if self.allow_neg_eigval else erase
        g, erase = repeat_heads(self.num_v_heads, self.f_proj(x).view_as(k), erase)
        group = self.num_v_heads // self.num_heads
        A_log, dt_bias = (p.view(self.num_heads, -1).repeat(1, group).flatten() for p in (self.A_log, self.dt_bias))
        o = state.recur(
            GDN2,
            q,
            k,
            v,
            g,
            erase,
            self.w_proj(x).sigmoid().view_as(v),
            A_log=A_log,
            dt_bias=dt_bias,
            use_gate_in_kernel=True,
            use_qk_l2norm_in_kernel=True,
        )
        return self.output(o, x)
