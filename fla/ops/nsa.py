"""Native Sparse Attention (Yuan et al., 2025): attention to block means, to the best blocks and to a window."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla.ops.attn import gated_rows
from fla.ops.core.arguments import check_head_first
from fla.ops.softmax import sparse
from fla.ops.softmax.attention import attention
from fla.ops.softmax.blockwise import Block, grouped_matmul, hide, walk
from fla.ops.softmax.checks import checked_view
from fla.ops.softmax.gated_sum import gated_sum
from fla.ops.softmax.kv import KVView, Mask
from fla.ops.softmax.topk import best, block_means, chosen_keys, filled
from fla.ops.softmax.triton_backend import layout_of
from fla.ops.softmax.varlen import checked_heads, resolved_scale, run
from fla.utils.checks import INTEGERS, check_counts, check_optional, check_tensor
from fla.utils.precision import widen

__all__ = ["naive_nsa", "parallel_nsa"]


def nsa_rows(
    q: Tensor,
    g_cmp: Tensor | None,
    g_slc: Tensor | None,
    g_swa: Tensor | None,
    indices: Tensor | None,
    quotas: Tensor | None,
    k: Tensor,
    v: Tensor,
    first: Tensor | None = None,
    *,
    count: int,
    size: int,
    window: int | None,
    scale: float | None = None,
    with_indices: bool = False,
) -> Any:
    """`count` is the largest of the `quotas`. The indices that it returns are one too high, so that 0 is none."""
    means = [] if g_cmp is None else [block_means(x, first, size) for x in (k, v)]

    def formula(
        block: Block, q: Tensor, g_cmp: Any, g_slc: Any, indices: Any, quotas: Any, k: Tensor, v: Tensor
    ) -> Any:
        t, compressed = block.positions(block.queries)[..., None], 0
        if g_cmp is not None:
            mean_k, mean_v = (x[:, :, : block.keys.stop // size] for x in means)
            number = torch.arange(mean_k.shape[2] + 1, device=q.device)  # the last block may be incomplete
            complete = number[:-1] < (t + 1) // size
            weights = hide(block.scores(q, mean_k), complete).softmax(-1) * complete
            compressed = g_cmp[..., None] * grouped_matmul(weights, mean_v)
        if indices is None:
            importance = filled(weights.detach().unflatten(1, (k.shape[1], -1)).sum(2), len(number))
            forced = (number == 0) | (number >= t // size - 1)
            importance = importance.where(~forced, q.shape[1] + 1 + number)  # above any sum of weights, newest first
            indices = filled(best(importance, number <= t // size, count), count)
        if quotas is not None:
            indices = indices.where(torch.arange(indices.shape[-1], device=q.device) < quotas[..., None], -1)
        selected = widen(block.attend(q, k, v, chosen_keys(block, indices, size)))
        o = compressed + (selected if g_slc is None else g_slc[..., None] * selected)
        return (o, indices + 1) if with_indices else o

    result = walk(formula, (q, g_cmp, g_slc, indices, quotas), (k, v), first, scale)
    o = result[0] if with_indices else result
    if window and g_swa is not None:
        o = o.addcmul(g_swa[..., None], gated_rows(q, k, v, None, first, scale, window)).to(q.dtype)
    return (o, result[1]) if with_indices else o


def has_nsa_kernels(q: Tensor, k: Tensor, v: Tensor, count: int) -> bool:
    return sparse.supports(q, k, v) and count <= sparse.MOST_BLOCKS


def nsa_on_kernels(
    q: Tensor,
    g_cmp: Tensor | None,
    g_slc: Tensor | None,
    g_swa: Tensor | None,
    indices: Tensor | None,
    quotas: Tensor | None,
    view: KVView,
    *,
    count: int,
    size: int,
    window: int | None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`nsa_rows` for keys in any layout. Also returns the indices, in which -1 is none."""
    kv, scale, is_given = view.kv, resolved_scale(scale, q), indices is not None
    compressed = windowed = None
    if g_cmp is not None:
        mean_k, mean_v = (sparse.block_means(x, kv, size) for x in (kv.keys, kv.values))
        compressed = sparse.attend_to_means(q, view, mean_k, mean_v, size, scale)
    if window and g_swa is not None:
        windowed = attention(q, kv, Mask(window=window), scale=scale, cu_seqlens=view.cu_seqlens)
    if indices is None:
        indices = sparse.choose_blocks(q, view, mean_k, size, count, scale)
    if quotas is not None:
        indices = indices.where(torch.arange(indices.shape[-1], device=q.device) < quotas[..., None], -1)
    choice = sparse.as_choice(indices, sparse.key_tokens(kv) // size + 1) if is_given else indices
    selected, cu_queries = sparse.attend_to_blocks(q, view, choice, size, scale), layout_of(kv, view.cu_seqlens)[0]
    if is_given and cu_queries is not None:
        indices = indices.where(torch.arange(q.shape[1], device=q.device)[:, None, None] < cu_queries[-1], -1)
    return gated_sum(selected, compressed, windowed, g_slc, g_cmp, g_swa if window else None, cu_queries), indices


def naive_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor | None = None,
    g_slc: Tensor | None = None,
    g_swa: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_counts: Tensor | int = 16,
    block_size: int = 64,
    window_size: int | None = 0,
    scale: float | None = None,
    cu_seqlens: Any = None,
    return_block_indices: bool = False,
    *,
    head_first: bool = False,
) -> Any:
    """Computes `parallel_nsa`.

    With `return_block_indices` it also returns the chosen blocks: [B, T, H_kv, count], best first and then -1.
    """
    check_head_first(head_first)
    q, k, v = checked_heads(q, k, v)
    check_optional("g_cmp", g_cmp, q.shape[:3], q.device)
    check_optional("g_slc", g_slc, q.shape[:3], q.device)
    check_optional("g_swa", g_swa, q.shape[:3], q.device)
    check_counts(block_size=block_size)
    check_counts(0, window_size=window_size)
    choosers, quotas, count = (*q.shape[:2], k.shape[2]), None, block_counts
    if block_indices is not None:
        check_tensor("block_indices", block_indices, (*choosers, "S"), q.device, INTEGERS)
    elif g_cmp is None:
        raise ValueError("give `block_indices`, or `g_cmp` to choose the blocks by their compressed attention")
    if window_size and g_swa is None:
        raise ValueError("a `window_size` needs its gate `g_swa`")
    if isinstance(count, Tensor):
        check_tensor("block_counts", count, choosers, q.device, INTEGERS)
        quotas, count = count, max(int(count.max()), 1) if block_indices is None and count.numel() else 1
    if block_indices is None:
        check_counts(block_counts=count)
    queries = q, g_cmp, g_slc, g_swa, block_indices, quotas
    options: dict[str, Any] = {"count": count, "size": block_size, "window": window_size, "scale": scale}
    has_choices = block_indices is None or block_indices.shape[3] > 0
    if has_choices and has_nsa_kernels(q, k, v, count if block_indices is None else 1):
        o, indices = nsa_on_kernels(*queries, checked_view(q, k, v, cu_seqlens), **options)
        return (o, indices.long() if block_indices is None else indices) if return_block_indices else o
    result = run(partial(nsa_rows, **options, with_indices=return_block_indices), queries, (k, v), cu_seqlens)
    return (result[0], result[1] - 1) if return_block_indices else result


def parallel_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor | None = None,
    g_slc: Tensor | None = None,
    g_swa: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_counts: Tensor | int = 16,
    block_size: int = 64,
    window_size: int | None = 0,
    scale: float | None = None,
    cu_seqlens: Any = None,
    *,
    head_first: bool = False,
) -> Tensor:
    """Computes native sparse attention: a gated sum of attention to block means, to chosen blocks and to a window.

    Each key head of a token chooses its first block, its last two, and then its most attended ones. `parallel_attn`
    describes the other arguments.

    Args:
        g_cmp, g_slc, g_swa: The gates [B, T, H] of those three. A missing `g_slc` is 1.
        block_indices: [B, T, H_kv, S], a set of blocks to use in place of that choice.
        block_counts: Blocks that a token reads: one number, or [B, T, H_kv], which also limits `block_indices`.
            Without those, the host waits for a tensor's largest value.
        block_size: Tokens in a block.
        window_size: Keys in the window. 0 means no window.
        cu_seqlens: It may be a pair: that of the queries, and that of the keys.

    Returns:
        o [B, T, H, V].
    """
    check_head_first(head_first)
    gates, blocks = (g_cmp, g_slc, g_swa), (block_indices, block_counts, block_size)
    return naive_nsa(q, k, v, *gates, *blocks, window_size, scale, cu_seqlens)
