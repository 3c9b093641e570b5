"""References of one step of attention, and of the three parts of native sparse attention."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla import ops
from fla._compat.upstream.references.exact import in_pytorch, off_kernels
from fla.ops.softmax.varlen import checked_heads, read_cu_seqlens, resolved_scale
from fla.utils.checks import INTEGERS, check_counts, check_cu_seqlens, check_tensor
from fla.utils.precision import widen


def naive_attn_decoding(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    do_gate_scale: bool = False,
    *,
    window_size: int | None = None,
    sink_bias: Tensor | None = None,
) -> Tensor:
    """`attn_decoding_one_step`, with a window."""
    q, k, v = checked_heads(q, k, v)
    if cu_seqlens is None or check_cu_seqlens(cu_seqlens, k) != q.shape[1]:
        raise ValueError(f"`cu_seqlens` must give the keys of each of the {q.shape[1]} queries")
    if do_gate_scale and g is not None:
        g = off_kernels(g) * resolved_scale(scale, q)
    boundaries = (torch.arange(q.shape[1] + 1, device=q.device), cu_seqlens)
    return in_pytorch(ops.parallel_attn, v, q, k, v, g, scale, window_size, boundaries, sink_bias=sink_bias)


def naive_nsa_selection(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int = 64,
    scale: float | None = None,
    cu_seqlens: Any = None,
) -> Tensor:
    """Computes causal attention over the blocks `block_indices` [B, T, H_kv, S]. Negative ones are skipped."""
    options = {"block_indices": block_indices, "block_size": block_size, "scale": scale, "cu_seqlens": cu_seqlens}
    return in_pytorch(ops.naive_nsa, v, q, k, v, **options)


def naive_nsa_compression(
    q: Tensor, k_cmp: Tensor, v_cmp: Tensor, block_size: int, scale: float | None, cu_seqlens: Any = None
) -> tuple[Tensor, Tensor]:
    """Computes attention over the blocks that are complete at each token.

    Args:
        q: [B, T, H, K].
        k_cmp: [B, blocks, H_kv, K], as `mean_pooling` gives it.
        v_cmp: [B, blocks, H_kv, V].
        cu_seqlens: Counts tokens, not blocks. It may be a pair: that of the queries, and that of the keys.

    Returns:
        o [B, T, H, V], and the float32 log-sum-exp [B, T, H]. Without a complete block they are 0 and -inf.
    """
    q, k_cmp, v_cmp = checked_heads(q, k_cmp, v_cmp)
    values = widen(v_cmp).repeat_interleave(q.shape[2] // v_cmp.shape[2], 2)
    o, lse = values.new_zeros(*q.shape[:3], values.shape[3]), values.new_full(q.shape[:3], -torch.inf)
    for part in _compressed_attention(q, k_cmp, block_size, scale, cu_seqlens):
        o[:, part.queries] = torch.einsum("bthc,bchv->bthv", part.weights, values[:, part.blocks])
        lse[:, part.queries] = part.lse
    return o.to(v_cmp.dtype), lse


@torch.no_grad()
def naive_nsa_topk(
    q: Tensor, k_cmp: Tensor, block_counts: int | Tensor, block_size: int, scale: float | None, cu_seqlens: Any = None
) -> Tensor:
    """Chooses the blocks that `parallel_nsa` reads. The arguments are those of `naive_nsa_compression`.

    Args:
        block_counts: How many to choose: one number, or [B, T, H_kv].

    Returns:
        int64 [B, T, H_kv, the largest count]: the best first, and then -1.
    """
    q, k_cmp, _ = checked_heads(q, k_cmp, k_cmp)
    choosers = (*q.shape[:2], k_cmp.shape[2])
    if not isinstance(block_counts, Tensor):
        check_counts(block_counts=block_counts)
        block_counts = torch.full(choosers, block_counts, device=q.device)
    check_tensor("block_counts", block_counts, choosers, q.device, INTEGERS)
    count = int(block_counts.max()) if block_counts.numel() else 0
    indices = torch.full((*choosers, count), -1, device=q.device)
    for part in _compressed_attention(q, k_cmp, block_size, scale, cu_seqlens):
        importance = F.pad(part.weights.unflatten(2, (choosers[2], -1)).sum(3), (0, 1))  # the incomplete block
        number, own = torch.arange(importance.shape[3], device=q.device), part.positions // block_size
        forced = (number == 0) | (number >= own - 1)
        importance = importance.where(~forced, q.shape[2] + 1 + number).where(number <= own, -1)  # the newest first
        ranked, best = (x[..., :count] for x in importance.sort(dim=-1, descending=True, stable=True))
        indices[:, part.queries, :, : best.shape[3]] = best.where(ranked >= 0, -1)
    return indices.where(torch.arange(count, device=q.device) < block_counts[..., None], -1)


class _Sequence(NamedTuple):
    queries: slice
    blocks: slice  # the complete ones
    positions: Tensor  # [T, 1, 1]
    weights: Tensor  # [B, T, H, blocks]
    lse: Tensor  # [B, T, H]


def _compressed_attention(
    q: Tensor, k_cmp: Tensor, size: int, scale: float | None, cu_seqlens: Any
) -> Iterator[_Sequence]:
    check_counts(block_size=size)
    if cu_seqlens is None:
        query_edges = key_edges = [0, q.shape[1]]
    elif isinstance(cu_seqlens, tuple | list):
        query_edges, key_edges = read_cu_seqlens(cu_seqlens[0], q), cu_seqlens[1].tolist()
    else:
        query_edges = key_edges = read_cu_seqlens(cu_seqlens, q)
    keys, first = widen(k_cmp).repeat_interleave(q.shape[2] // k_cmp.shape[2], 2), 0
    for (start, end), (low, high) in zip(pairwise(query_edges), pairwise(key_edges), strict=True):
        length = high - low
        blocks = slice(first, first + length // size)
        if blocks.stop > k_cmp.shape[1]:
            raise ValueError(f"`k_cmp` has {k_cmp.shape[1]} blocks, but the tokens need at least {blocks.stop}")
        positions = torch.arange(length - (end - start), length, device=q.device)[:, None, None]
        complete = torch.arange(length // size, device=q.device) < (positions + 1) // size
        scores = torch.einsum("bthk,bchk->bthc", widen(q[:, start:end]), keys[:, blocks]) * resolved_scale(scale, q)
        scores = scores.where(complete, torch.finfo(scores.dtype).min)  # -inf would give NaN where none is complete
        lse = scores.logsumexp(-1).where(complete.any(-1), -torch.inf)
        yield _Sequence(slice(start, end), blocks, positions, scores.softmax(-1) * complete, lse)
        first += -(-length // size)
