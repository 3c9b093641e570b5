"""MoBA: Mixture of Block Attention for Long-Context LLMs (Lu et al., 2025)."""

from functools import partial

import torch
from torch import Tensor

from fla.ops.attn import gated_rows
from fla.ops.core.arguments import check_head_first
from fla.ops.softmax import sparse
from fla.ops.softmax.attention import attention
from fla.ops.softmax.blockwise import Block, walk
from fla.ops.softmax.checks import checked_view
from fla.ops.softmax.kv import KVView, Mask
from fla.ops.softmax.topk import best, block_means, chosen_keys
from fla.ops.softmax.varlen import checked_heads, run
from fla.utils.checks import check_counts

__all__ = ["parallel_moba"]


def moba_rows(q: Tensor, k: Tensor, v: Tensor, first: Tensor | None = None, *, size: int, topk: int) -> Tensor:
    if k.shape[1] <= size * topk:  # every block is chosen
        return gated_rows(q, k, v, None, first)
    means = block_means(k.detach(), first, size)

    def formula(block: Block, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        own = block.positions(block.queries)[..., None].clamp_min(0) // size
        others = best(block.scores(q.detach(), means), torch.arange(means.shape[2], device=q.device) < own, topk - 1)
        index = torch.cat([others, own.expand(*q.shape[:3], 1)], -1)
        return block.attend(q, k, v, chosen_keys(block, index, size))

    return walk(formula, (q,), (k, v), first)


def has_moba_kernels(q: Tensor, k: Tensor, v: Tensor, topk: int) -> bool:
    return sparse.supports(q, k, v) and topk <= sparse.MOST_BLOCKS


def moba_on_kernels(q: Tensor, view: KVView, size: int, topk: int) -> Tensor:
    """`moba_rows` for keys in any layout."""
    if sparse.key_tokens(view.kv) <= size * topk:
        return attention(q, view.kv, Mask(), cu_seqlens=view.cu_seqlens)
    means = sparse.block_means(view.kv.keys.detach(), view.kv, size)
    choice = sparse.choose_blocks(q, view, means, size, topk, scale=None)
    return sparse.attend_to_blocks(q, view, choice, size, q.shape[3] ** -0.5)


def parallel_moba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None,
    max_seqlen: int | None,
    chunk_size: int,
    topk: int,
    *,
    head_first: bool = False,
) -> Tensor:
    """Computes mixture-of-block attention. `parallel_attn` describes the other arguments.

    Each head of a token attends to its own block, and to the earlier ones whose mean keys score highest.

    Args:
        max_seqlen: A hint that no result depends on.
        chunk_size: Tokens in a block.
        topk: Blocks that a token reads, its own included.

    Returns:
        o [B, T, H, V].
    """
    check_head_first(head_first)
    q, k, v = checked_heads(q, k, v)
    check_counts(chunk_size=chunk_size, topk=topk)
    if has_moba_kernels(q, k, v, topk):
        return moba_on_kernels(q, checked_view(q, k, v, cu_seqlens), chunk_size, topk)
    return run(partial(moba_rows, size=chunk_size, topk=topk), (q,), (k, v), cu_seqlens)
