"""Parallax: softmax attention with a first-order correction along a second query."""

from functools import partial

import torch
from torch import Tensor

from fla.ops.core.arguments import check_head_first
from fla.ops.core.higher_derivatives import twice_differentiable
from fla.ops.softmax.blockwise import Block, grouped_matmul, rows_of
from fla.ops.softmax.checks import checked_view
from fla.ops.softmax.kv import DenseKV, KVView
from fla.ops.softmax.torch_backend import on_layout
from fla.ops.softmax.variants import parallax as kernels
from fla.ops.softmax.variants.decoding import decode, decodes
from fla.ops.softmax.variants.layout import block_operands, layout_of
from fla.ops.softmax.varlen import checked_heads, resolved_scale, run
from fla.utils.checks import INTEGERS, check_counts, check_tensor
from fla.utils.precision import widen

__all__ = ["naive_parallax", "parallax_decode", "parallax_decode_one_step", "parallel_parallax"]


def _formula(block: Block, q: Tensor, r: Tensor, k: Tensor, v: Tensor) -> Tensor:
    weights = block.masked(block.scores(q, k)).softmax(-1)
    tilted = weights * grouped_matmul(r.to(widen(q).dtype), k.mT)
    return (1 + tilted.sum(-1, keepdim=True)) * grouped_matmul(weights, v) - grouped_matmul(tilted, v)


def parallax_attention(
    q: Tensor, r: Tensor, view: KVView, scale: float | None = None, window: int | None = None
) -> Tensor:
    """`parallel_parallax` on keys in any layout."""
    scale = resolved_scale(scale, q)
    if decodes(q, view, r):
        return decode(q, view, scale, window, r=r)[0]
    in_pytorch = partial(on_layout, rows_of(_formula, 2, scale=scale, window=window), window=window)
    if operands := block_operands(q, view):
        o = kernels.attend(*operands, r, layout_of(view), scale, window)
        return twice_differentiable(o, in_pytorch, (q, r), view)
    return in_pytorch((q, r), view)


def _checked(q: Tensor, r: Tensor, k: Tensor, v: Tensor, window_size: int | None) -> tuple[Tensor, ...]:
    q, k, v = checked_heads(q, k, v)
    check_tensor("r", r, q.shape, q.device)
    check_counts(window_size=window_size)
    return q, k, v


def parallel_parallax(
    q: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    window_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> Tensor:
    """Computes the sum of p_s (1 + mean(a) - a_s) v_s, where p is the attention of q, a_s = r . k_s, and p weighs the
    mean.

    `parallel_attn` describes the other arguments.

    Args:
        r: A second query [B, T, H, K].

    Returns:
        o [B, T, H, V].
    """
    check_head_first(head_first)
    q, k, v = _checked(q, r, k, v, window_size)
    return parallax_attention(q, r, checked_view(q, k, v, cu_seqlens), scale, window_size)


def naive_parallax(
    q: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    window_size: int | None = None,
    causal: bool = True,
) -> Tensor:
    """Computes `parallel_parallax` in PyTorch. Without `causal` there is no window either."""
    q, k, v = _checked(q, r, k, v, window_size)
    return run(rows_of(_formula, 2, scale=scale, window=window_size, causal=causal), (q, r), (k, v))


def parallax_decode(
    q: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    window_size: int | None = None,
    cache_start: Tensor | None = None,
) -> Tensor:
    """Computes `parallel_parallax` for the last queries of left-padded sequences.

    Args:
        cache_start: [B], the position of each sequence's first key. A query before it gives 0.
    """
    q, k, v = _checked(q, r, k, v, window_size)
    view = checked_view(q, k, v, None)
    if cache_start is not None:
        check_tensor("cache_start", cache_start, (len(q),), q.device, INTEGERS)
        if not decodes(q, view, r):  # which reads no padding
            real = (torch.arange(k.shape[1], device=q.device) >= cache_start[:, None])[..., None, None]
            k, v = k.where(real, 0), v.where(real, 0)
        view = KVView(DenseKV(k, v, (k.shape[1] - cache_start).clamp_min(0)))
    return parallax_attention(q, r, view, scale, window_size)


parallax_decode_one_step = parallax_decode
