"""Wall attention: softmax attention in which each channel of a key decays at a rate of its own."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.core.arguments import check_head_first
from fla.ops.core.higher_derivatives import twice_differentiable
from fla.ops.softmax.blockwise import Block, average, rows_of, sums_after, walk, with_sink
from fla.ops.softmax.checks import checked_view
from fla.ops.softmax.kv import KVView
from fla.ops.softmax.torch_backend import on_layout
from fla.ops.softmax.variants import carried
from fla.ops.softmax.variants.decoding import decode, decodes
from fla.ops.softmax.variants.layout import block_operands, layout_of
from fla.ops.softmax.varlen import checked_heads, resolved_scale, run
from fla.utils.checks import check_counts, check_optional, check_tensor
from fla.utils.precision import widen

__all__ = [
    "build_wall_kv_cache",
    "naive_wall_attn",
    "parallel_wall_attn",
    "parallel_wall_attn_decode",
    "parallel_wall_attn_decoding",
]


def _across(q: Tensor, query_gates: Tensor, k: Tensor, key_gates: Tensor) -> Tensor:
    """The scores of a run of queries for the run of keys just before. Both decay to the border, so none overflows."""
    return (q * query_gates.cumsum(-2).exp()) @ (k * sums_after(key_gates, -2).exp()).mT


def _within(q: Tensor, k: Tensor, g: Tensor) -> Tensor:
    """The scores of a run of tokens for itself. Neighbouring runs merge until one is left."""
    length = q.shape[2]
    q, k, g = (F.pad(x, (0, 0, 0, (1 << (length - 1).bit_length()) - length)) for x in (q, k, g))
    scores = (q * k).sum(-1)[..., None, None]
    while scores.shape[2] > 1:
        half = scores.shape[3]
        (_, q_late), (k_early, _), (g_early, g_late), (early, late) = (
            x.reshape(*q.shape[:2], -1, 2, half, x.shape[-1]).unbind(3) for x in (q, k, g, scores)
        )
        below = torch.cat([_across(q_late, g_late, k_early, g_early), late], -1)
        scores = torch.cat([F.pad(early, (0, half)), below], -2)
    return scores[:, :, 0, :length, :length]


def _rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    g_scalar: Tensor | None,
    first: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    sink_bias: Tensor | None = None,
) -> Tensor:
    def formula(block: Block, q: Tensor, k: Tensor, v: Tensor, g: Tensor, g_scalar: Tensor | None) -> Tensor:
        q, k = widen(q) * block.scale, k.repeat_interleave(q.shape[1] // k.shape[1], 1)
        (k_old, k_new), (g_old, g_new) = (x.to(q.dtype).split([block.past, q.shape[2]], 2) for x in (k, g))
        scores = torch.cat([_across(q, g_new, k_old, g_old), _within(q, k_new, g_new)], -1)
        if g_scalar is not None:
            scores = scores + block.gate_sums(g_scalar)
        return average(with_sink(block.masked(scores), sink_bias), v)

    return walk(formula, (q,), (k, v, g, g_scalar), first, scale, window)


def wall_attention(
    q: Tensor, view: KVView, scale: float | None = None, window: int | None = None, sink: Tensor | None = None
) -> Tensor:
    """`parallel_wall_attn` on keys in any layout. The view's extras are g and `g_scalar`."""
    (g, g_scalar), scale = view.extras, resolved_scale(scale, q)
    if decodes(q, view, sink):
        return decode(q, view, scale, window, channel_gate=g, gate=g_scalar, sink=sink)[0]
    if operands := block_operands(q, view):
        o = carried.attend(*operands, layout_of(view), scale, window, channel_gate=g, gate=g_scalar, sink=sink)
        return twice_differentiable(o, _in_pytorch, q, view, scale, window, sink)
    return _in_pytorch(q, view, scale, window, sink)


def _in_pytorch(q: Tensor, view: KVView, scale: float, window: int | None, sink: Tensor | None) -> Tensor:
    return on_layout(partial(_rows, scale=scale, window=window, sink_bias=sink), (q,), view, window)


def parallel_wall_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    *,
    g_scalar: Tensor | None = None,
    sink_bias: Tensor | None = None,
    scale: float | None = None,
    window_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
) -> Tensor:
    """`parallel_attn` with the gate `g_scalar` [B, T, H], on keys that are multiplied by exp(g_{s+1} + ... + g_t).

    g is a log decay for each query head and channel, [B, T, H, K].
    """
    check_head_first(head_first)
    q, k, v = checked_heads(q, k, v)
    check_tensor("g", g, (*k.shape[:2], *q.shape[2:]), q.device)
    check_optional("g_scalar", g_scalar, g.shape[:3], q.device)
    check_optional("sink_bias", sink_bias, (q.shape[2],), q.device)
    check_counts(window_size=window_size)
    return wall_attention(q, checked_view(q, k, v, cu_seqlens, (g, g_scalar)), scale, window_size, sink_bias)


def naive_wall_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    *,
    scale: float | None,
    window_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    sink_bias: Tensor | None = None,
    g_scalar: Tensor | None = None,
) -> Tensor:
    """Computes `parallel_wall_attn`, under upstream FLA's name for its reference."""
    return parallel_wall_attn(
        q, k, v, g, g_scalar=g_scalar, sink_bias=sink_bias, scale=scale, window_size=window_size, cu_seqlens=cu_seqlens
    )


def build_wall_kv_cache(
    k: Tensor, g_cumsum: Tensor, chunk_size: int, *, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Scales each key back to the first token of its chunk. Keys grow by their chunk's decay, which must fit the dtype.

    Args:
        k: [B, T, H_kv, K].
        g_cumsum: [B, T, H, K], the running sum of g in base 2.
        chunk_size: Tokens in a chunk.
        out_dtype: Of the scaled keys.

    Returns:
        The scaled keys [B, T, H, K], and `g_cumsum` at the first token of each chunk.
    """
    check_tensor("k", k, ("B", "T", "H_kv", "K"))
    check_tensor("g_cumsum", g_cumsum, (*k.shape[:2], "H", k.shape[3]), k.device)
    check_counts(chunk_size=chunk_size)
    if not k.shape[2] or g_cumsum.shape[2] % k.shape[2]:
        raise ValueError(f"`g_cumsum` has {g_cumsum.shape[2]} heads, which is no multiple of the {k.shape[2]} of `k`")
    anchors = widen(g_cumsum[:, ::chunk_size]).contiguous()
    growth = (anchors.repeat_interleave(chunk_size, 1)[:, : k.shape[1]] - g_cumsum).exp2()
    return (k.repeat_interleave(g_cumsum.shape[2] // k.shape[2], 2) * growth).to(out_dtype or k.dtype), anchors


def parallel_wall_attn_decode(
    q: Tensor,
    v: Tensor,
    p_curr: Tensor,
    k_tilde: Tensor,
    r_cache: Tensor,
    sink_bias: Tensor | None,
    scale: float | None,
    cache_chunk_size: int,
    g_scalar_cumsum: Tensor | None = None,
    window_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `parallel_wall_attn` for the last queries, from a cache.

    Args:
        p_curr: The queries' own `g_cumsum`, [B, T, H, K].
        k_tilde, r_cache: The results of `build_wall_kv_cache`, [B, S, H, K] and [B, chunks, H, K].
        cache_chunk_size: Its `chunk_size`.
        g_scalar_cumsum: [B, S, H], the running sum of `g_scalar` in base 2.

    Returns:
        o [B, T, H, V], and the base-2 log-sum-exp [B, T, H].
    """
    check_tensor("q", q, ("B", "T", "H", "K"))
    check_tensor("k_tilde", k_tilde, (len(q), "S", *q.shape[2:]), q.device)
    check_tensor("v", v, (*k_tilde.shape[:2], "H_kv", "V"), q.device)
    check_counts(cache_chunk_size=cache_chunk_size, window_size=window_size)
    if not v.shape[2] or q.shape[2] % v.shape[2]:
        raise ValueError(f"`q` has {q.shape[2]} heads, which is no multiple of the {v.shape[2]} heads of `v`")
    size, chunks = cache_chunk_size, -(-v.shape[1] // cache_chunk_size)
    check_tensor("p_curr", p_curr, q.shape, q.device)
    check_tensor("r_cache", r_cache, (len(q), chunks, *q.shape[2:]), q.device)
    check_optional("g_scalar_cumsum", g_scalar_cumsum, k_tilde.shape[:3], q.device)
    check_optional("sink_bias", sink_bias, (q.shape[2],), q.device)

    def formula(block: Block, q: Tensor, p: Tensor, k: Tensor, v: Tensor, totals: Tensor | None) -> Any:
        q, skipped, low = widen(q) * block.scale, block.keys.start % size, block.keys.start // size
        k = F.pad(k, (0, 0, skipped, -block.keys.stop % size)).to(q.dtype).unflatten(2, (-1, size))
        anchors = r_cache[:, low : low + k.shape[2]].transpose(1, 2)
        starts = torch.arange(low, low + k.shape[2], device=q.device)[:, None] * size
        begun = (starts <= block.positions(block.queries))[..., None]
        decay = (p.to(q.dtype)[:, :, None] - anchors[:, :, :, None]).where(begun, 0).exp2().to(q.dtype)
        scores = ((q[:, :, None] * decay) @ k.mT).transpose(2, 3).flatten(3)[..., skipped : skipped + len(block.keys)]
        if totals is not None:
            scores = scores + math.log(2) * (widen(totals)[..., block.past :, None] - totals[..., None, :])
        scores = with_sink(block.masked(scores), sink_bias)
        return average(scores, v), scores.logsumexp(-1) / math.log(2)

    return run(rows_of(formula, 2, scale=scale, window=window_size), (q, p_curr), (k_tilde, v, g_scalar_cumsum))


parallel_wall_attn_decoding = parallel_wall_attn_decode
