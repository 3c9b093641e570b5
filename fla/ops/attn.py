"""Causal softmax attention with an optional forget gate, window and sink."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla.ops.softmax.blockwise import Block, average, walk, with_sink
from fla.ops.softmax.sdpa import fused
from fla.ops.softmax.varlen import check_optional, checked_heads, resolved_scale, run
from fla.utils.checks import check_counts, check_offsets
from fla.utils.precision import widen

__all__ = ["attn_decoding_one_step", "naive_parallel_attn", "parallel_attn"]


def gated_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    first: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    sink_bias: Tensor | None = None,
    causal: bool = True,
    with_max: bool = False,
) -> Any:
    if g is None and sink_bias is None and not with_max:
        if causal and first is None and q.shape[1] == k.shape[1] <= (window or k.shape[1]):
            return fused(q, k, v, causal=True, scale=resolved_scale(scale, q)).to(q.dtype)
        return walk(Block.attend, (q,), (k, v), first, scale, window, causal)

    def formula(block: Block, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None) -> Any:
        scores = block.scores(q, k) if g is None else block.scores(q, k) + block.gate_sums(g)
        scores = with_sink(block.masked(scores), sink_bias)
        return (average(scores, v), scores.amax(-1)) if with_max else average(scores, v)

    return walk(formula, (q,), (k, v, g), first, scale, window, causal)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    window_size: int | None,
    cu_seqlens: Any,
    sink_bias: Tensor | None,
    **options: Any,
) -> Any:
    q, k, v = checked_heads(q, k, v)
    check_optional(q, (*k.shape[:2], q.shape[2]), g=g)
    check_optional(q, (q.shape[2],), sink_bias=sink_bias)
    check_counts(window_size=window_size)
    return run(partial(gated_rows, window=window_size, sink_bias=sink_bias, **options), (q,), (k, v, g), cu_seqlens)


def parallel_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    window_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    *,
    sink_bias: Tensor | None = None,
) -> Tensor:
    """The softmax of scale * q_t . k_s + g_{s+1} + ... + g_t over the last `window_size` keys up to t.

    q is [B, T, H, K], k and v are [B, S, H_kv, ·] and g is [B, S, H]. The queries are the last T of the S tokens.
    `sink_bias` [H] is one more logit, with no value. `chunk_indices` is a hint that no result depends on.
    """
    return _attend(q, k, v, g, window_size, cu_seqlens, sink_bias, scale=scale)


def naive_parallel_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    window_size: int | None = None,
    causal: bool = True,
    *,
    g: Tensor | None = None,
    sink_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Also returns each query's largest logit, [B, T, H]. Without `causal` there is no window either."""
    return _attend(q, k, v, g, window_size, None, sink_bias, scale=scale, causal=causal, with_max=True)


def attn_decoding_one_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    do_gate_scale: bool = False,
    *,
    sink_bias: Tensor | None = None,
) -> Tensor:
    """One query for each packed sequence of keys: q is [1, N, H, K]. `do_gate_scale` multiplies g by `scale`."""
    q, k, v = checked_heads(q, k, v)
    if cu_seqlens is None or check_offsets(cu_seqlens, k) != q.shape[1]:
        raise ValueError(f"`cu_seqlens` must give the keys of each of the {q.shape[1]} queries")
    check_optional(q, (*k.shape[:2], q.shape[2]), g=g)
    if do_gate_scale and g is not None:
        g = widen(g) * resolved_scale(scale, q)
    return _attend(
        q, k, v, g, None, (torch.arange(q.shape[1] + 1, device=q.device), cu_seqlens), sink_bias, scale=scale
    )
