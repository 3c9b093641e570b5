"""Parallax: softmax attention with a first-order correction along a second query."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.softmax.blockwise import Block, grouped_matmul, rows_of
from fla.ops.softmax.varlen import RowFunction, checked_heads, run
from fla.utils.checks import INTEGERS, check_counts, check_tensor
from fla.utils.precision import widen

__all__ = ["naive_parallax", "parallax_decode", "parallax_decode_one_step", "parallel_parallax"]


def _formula(block: Block, q: Tensor, r: Tensor, k: Tensor, v: Tensor) -> Tensor:
    weights = block.masked(block.scores(q, k)).softmax(-1)
    tilted = weights * grouped_matmul(r.to(widen(q).dtype), k.mT)
    return (1 + tilted.sum(-1, keepdim=True)) * grouped_matmul(weights, v) - grouped_matmul(tilted, v)


def parallax_rows(**options: Any) -> RowFunction:
    return rows_of(_formula, 2, **options)


def _checked(q: Tensor, r: Tensor, k: Tensor, v: Tensor, window_size: int | None) -> tuple[Any, Any]:
    q, k, v = checked_heads(q, k, v)
    check_tensor("r", r, q.shape, q.device)
    check_counts(window_size=window_size)
    return (q, r), (k, v)


def parallel_parallax(
    q: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    window_size: int | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """The sum of p_s (1 + mean(a) - a_s) v_s, where p is the attention of q, a_s = r . k_s, and p weighs the mean."""
    rows = parallax_rows(scale=scale, window=window_size)
    return run(rows, *_checked(q, r, k, v, window_size), cu_seqlens)


def naive_parallax(
    q: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    window_size: int | None = None,
    causal: bool = True,
) -> Tensor:
    """Without `causal` there is no window either."""
    rows = parallax_rows(scale=scale, window=window_size, causal=causal)
    return run(rows, *_checked(q, r, k, v, window_size))


def parallax_decode(
    q: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    window_size: int | None = None,
    cache_start: Tensor | None = None,
) -> Tensor:
    """For the last queries of rows whose keys begin at column `cache_start` [B]. A query before that gives 0."""
    queries, entries = _checked(q, r, k, v, window_size)
    rows = parallax_rows(scale=scale, window=window_size)
    if cache_start is None:
        return run(rows, queries, entries)
    check_tensor("cache_start", cache_start, (len(q),), q.device, INTEGERS)
    real = (torch.arange(k.shape[1], device=q.device) >= cache_start[:, None])[..., None, None]
    entries = [x.where(real, 0) for x in entries]
    return run(lambda *tensors, first: rows(*tensors, first=cache_start if q.numel() else None), queries, entries)


parallax_decode_one_step = parallax_decode
