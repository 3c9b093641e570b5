"""MoBA: Mixture of Block Attention for Long-Context LLMs (Lu et al., 2025)."""

from functools import partial

from torch import Tensor, nn

from fla.layers.base.linear import low_rank
from fla.layers.base.mixer import whole_size
from fla.layers.base.softmax import SoftmaxMixer, rotary_or_none
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.moba import has_moba_kernels, moba_on_kernels, moba_rows
from fla.state.protocol import MixerState

__all__ = ["MoBA"]

ALL_BLOCKS = 2**31  # as `moba_topk`: more than any sequence has


class MoBA(SoftmaxMixer):
    """Softmax attention in which each query reads its own block and the earlier blocks whose mean keys score best.

    `SoftmaxMixer` describes the shared arguments.

    Args:
        window_size: Must be None.
        moba_chunk_size: Tokens in a block.
        moba_topk: Blocks that a query reads, its own included.
        use_flash_moba: Has no effect.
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
        moba_chunk_size: int = 256,
        moba_topk: int = 4,
        use_output_gate: bool = False,
        use_flash_moba: bool = False,
    ) -> None:
        super().__init__(hidden_size, num_heads, num_kv_heads, layer_idx, qk_norm=qk_norm)
        if window_size is not None:
            raise ValueError(f"`window_size` must be None, as MoBA chooses among all blocks, got {window_size}")
        self.moba_chunk_size = whole_size("`moba_chunk_size`", moba_chunk_size)
        self.moba_topk, self.use_output_gate = whole_size("`moba_topk`", moba_topk), use_output_gate

        self.q_proj = nn.Linear(hidden_size, self.q_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(self.q_dim, hidden_size, bias=False)
        if qk_norm:
            self.q_norm, self.k_norm = RMSNorm(self.head_dim), RMSNorm(self.head_dim)
        self.rotary = rotary_or_none(self.head_dim, rope_theta)
        if use_output_gate:
            self.o_norm: nn.Module = FusedRMSNormGated(self.head_dim, eps=1e-6, activation="sigmoid")
            self.g_proj = low_rank(hidden_size, self.head_dim, hidden_size)
        else:
            self.o_norm = RMSNorm(self.head_dim, eps=1e-6)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        size, topk = self.moba_chunk_size, self.moba_topk
        if topk >= ALL_BLOCKS:
            o = state.attend(q, k, v)
        elif has_moba_kernels(q, k, v, topk):
            o = moba_on_kernels(q, state.kv_view((k, v), follows_longest=True), size, topk)
        else:
            o = state.attend_with(partial(moba_rows, size=size, topk=topk), (q,), (k, v))
        o = self.o_norm(o, self.split_heads(self.g_proj(x))) if self.use_output_gate else self.o_norm(o)
        return self.o_proj(o.flatten(-2))
