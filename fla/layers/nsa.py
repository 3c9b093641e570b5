"""Native Sparse Attention (Yuan et al., 2025)."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from fla.layers.base.mixer import whole_size
from fla.layers.base.softmax import SoftmaxMixer, rotary_or_none
from fla.ops.nsa import has_nsa_kernels, nsa_on_kernels, nsa_rows
from fla.state.protocol import MixerState

__all__ = ["NativeSparseAttention"]


class NativeSparseAttention(SoftmaxMixer):
    """A gated sum of three attentions: to the means of blocks, to the best blocks' tokens, and to a sliding window.

    `SoftmaxMixer` describes the shared arguments.

    Args:
        block_size: Tokens in a block.
        block_counts: Blocks that each query selects.
        window_size: Keys in the sliding window. 0 or None leaves that attention out.
    """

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
        super().__init__(
            hidden_size, num_heads, num_kv_heads, layer_idx, head_dim=head_dim, window_size=window_size or None
        )
        self.block_size = whole_size("`block_size`", block_size)
        self.block_counts = whole_size("`block_counts`", block_counts)

        self.q_proj = nn.Linear(hidden_size, self.q_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(self.q_dim, hidden_size, bias=False)
        self.rotary = rotary_or_none(self.head_dim, rope_theta)
        self.g_proj = nn.Linear(hidden_size, 3 * self.num_heads, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        g_cmp, g_slc, g_swa = self.g_proj(x).sigmoid().unflatten(-1, (-1, 3)).unbind(-1)
        options: dict[str, Any] = {"count": self.block_counts, "size": self.block_size, "window": self.window_size}
        if has_nsa_kernels(q, k, v, self.block_counts):
            view = state.kv_view((k, v), follows_longest=True)
            o, _ = nsa_on_kernels(q, g_cmp, g_slc, g_swa, None, None, view, **options)
        else:
            o = state.attend_with(partial(nsa_rows, **options), (q, g_cmp, g_slc, g_swa, None, None), (k, v))
        return self.o_proj(o.flatten(-2))
