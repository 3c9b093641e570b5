"""Native Sparse Attention (Yuan et al., 2025)."""

from functools import partial

from torch import Tensor, nn

from fla.layers.attn import SoftmaxMixer
from fla.layers.base.mixer import whole_size
from fla.ops.nsa import nsa_rows
from fla.state.protocol import MixerState

__all__ = ["NativeSparseAttention"]


class NativeSparseAttention(SoftmaxMixer):
    """A gated sum of attention to block means, to `block_counts` blocks, and to a window unless that is 0 or None."""

    replayable = False

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 64,
        num_kv_heads: int | None = 4,
        head_dim: int = 64,
        qkv_bias: bool = False,
        block_size: int = 64,
        block_counts: int = 16,
        window_size: int | None = 512,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(layer_idx)
        sizes = (hidden_size, num_heads, num_kv_heads, qkv_bias, window_size or None)
        self.build_heads(*sizes, head_dim=head_dim, rope_theta=rope_theta)
        self.block_size = whole_size("`block_size`", block_size)
        self.block_counts = whole_size("`block_counts`", block_counts)
        self.g_proj = nn.Linear(hidden_size, 3 * self.num_heads, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        gates = self.g_proj(x).sigmoid().unflatten(-1, (-1, 3)).unbind(-1)
        rows = partial(nsa_rows, count=self.block_counts, size=self.block_size, window=self.window_size)
        return self.o_proj(state.attend_with(rows, (q, *gates, None, None), (k, v)).flatten(-2))
