"""Parallax (Zuo et al., 2026): softmax attention with a first-order correction along a second query."""

from torch import Tensor, nn

from fla.layers.attn import SoftmaxMixer
from fla.modules.norm import RMSNorm
from fla.ops.parallax import parallax_rows
from fla.state.protocol import MixerState

__all__ = ["Parallax"]


class Parallax(SoftmaxMixer):
    """The second query r is made as q is. The cache holds k and v."""

    replayable = False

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
        super().__init__(layer_idx)
        sizes = (hidden_size, num_heads, num_kv_heads, qkv_bias, window_size)
        self.build_heads(*sizes, rope_theta=rope_theta, norm="head" if qk_norm else None)
        self.r_proj = nn.Linear(hidden_size, hidden_size, bias=qkv_bias)
        self.r_norm = RMSNorm(self.head_dim) if qk_norm else None

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        r = self.split_heads(self.r_proj(x), self.r_norm)
        if self.rotary is not None:
            r = self.rotary.rotate(r, r[:, :, :1], state.positions(x))[0]
        o = state.attend_with(parallax_rows(window=self.window_size), (q, r), (k, v), self.window_size)
        return self.o_proj(o.flatten(-2))
