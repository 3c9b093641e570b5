"""Parallax (Zuo et al., 2026): softmax attention with a first-order correction along a second query."""

from torch import Tensor, nn

from fla.layers.base.softmax import SoftmaxMixer, rotary_or_none
from fla.modules.norm import RMSNorm
from fla.ops.parallax import parallax_attention
from fla.state.protocol import MixerState

__all__ = ["Parallax"]


class Parallax(SoftmaxMixer):
    """Softmax attention with a first-order correction along a second query r, which is made as q is.

    The KV cache holds k and v. `SoftmaxMixer` describes the arguments.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        window_size: int | None = None,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(hidden_size, num_heads, num_kv_heads, layer_idx, window_size=window_size, qk_norm=qk_norm)
        self.q_proj = nn.Linear(hidden_size, self.q_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(self.q_dim, hidden_size, bias=False)
        if qk_norm:
            self.q_norm, self.k_norm = RMSNorm(self.head_dim), RMSNorm(self.head_dim)
        self.rotary = rotary_or_none(self.head_dim, rope_theta)
        self.r_proj = nn.Linear(hidden_size, hidden_size, bias=qkv_bias)
        self.r_norm = RMSNorm(self.head_dim) if qk_norm else None

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        r = self.split_heads(self.r_proj(x), self.r_norm)
        if self.rotary is not None:
            r = self.rotary.rotate(r, r[:, :, :1], state.positions(x))[0]
        view = state.kv_view((k, v), self.window_size, gathers_prefill=True)
        return self.o_proj(parallax_attention(q, r, view, window=self.window_size).flatten(-2))
