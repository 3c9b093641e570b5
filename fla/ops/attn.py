"""Causal softmax attention with an optional forget gate, window and sink."""

from functools import partial

import torch
from torch import Tensor

from fla.ops.core.arguments import check_head_first
from fla.ops.forgetting_attn import parallel_forgetting_attn
from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import DenseKV, Mask, PackedKV
from fla.ops.softmax.torch_backend import attend_padded
from fla.ops.softmax.varlen import checked_heads, resolved_scale, run
from fla.utils.checks import check_counts, check_cu_seqlens, check_optional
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
) -> Tensor:
    """`attention` as a row function: see `fla.ops.softmax.varlen`."""
    lengths = None if first is None else k.shape[1] - first
    return attention(q, DenseKV(k.to(q.dtype), v.to(q.dtype), lengths), Mask(window=window), scale=scale, gate=g)


def _checked(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, window_size: int | None, sink_bias: Tensor | None
) -> tuple[Tensor, ...]:
    q, k, v = checked_heads(q, k, v)
    check_optional("g", g, (*k.shape[:2], q.shape[2]), q.device)
    check_optional("sink_bias", sink_bias, (q.shape[2],), q.device)
    if not _sees_only_sink(window_size, sink_bias):
        check_counts(window_size=window_size)
    return q, k, v


def _sees_only_sink(window_size: int | None, sink_bias: Tensor | None) -> bool:
    return type(window_size) is int and window_size == 0 and sink_bias is not None


def _zeroed(x: Tensor) -> Tensor:
    """Zeros that pass a gradient of zero to whatever computed `x`."""
    return x.masked_fill(x.new_ones((), dtype=torch.bool), 0)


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
    head_first: bool = False,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes causal softmax attention, with the logits scale * q_t . k_s + g_{s+1} + ... + g_t.

    The other softmax ops take these arguments in the same sense.

    Args:
        q: Queries [B, T, H, K], of the last T of the S tokens.
        k: Keys [B, S, H_kv, K]. H_kv divides H.
        v: Values [B, S, H_kv, V].
        g: Log forget gates [B, S, H], or None.
        scale: None means K^-1/2.
        window_size: A query sees this many keys, its own included. None means all.
        cu_seqlens: [N + 1] boundaries that cut a batch of one into sequences.
        chunk_indices: A hint that no result depends on.
        sink_bias: [H], one more logit that has no value. With it `window_size` may be 0, which gives zeros.
        head_first: Must be False.
        output_dtype: That of q, or float32, in which the whole attention then runs.

    Returns:
        o [B, T, H, V].
    """
    check_head_first(head_first)
    q, k, v = _checked(q, k, v, g, window_size, sink_bias)
    if output_dtype not in (None, q.dtype):
        if output_dtype != torch.float32:
            raise ValueError(f"`output_dtype` must be {q.dtype}, as `q` is, or torch.float32, got {output_dtype}")
        with torch.autocast(q.device.type, enabled=False):
            q, k, v = q.float(), k.float(), v.float()
            return parallel_attn(q, k, v, g, scale, window_size, cu_seqlens, sink_bias=sink_bias)
    if _sees_only_sink(window_size, sink_bias):
        return _zeroed(parallel_attn(q, k, v, g, scale, 1, cu_seqlens, sink_bias=sink_bias))
    if g is not None and sink_bias is None:
        return parallel_forgetting_attn(q, k, v, g, scale, window_size, cu_seqlens)
    of_queries = None
    if isinstance(cu_seqlens, tuple | list) and len(cu_seqlens) == 2:
        of_queries, cu_seqlens = cu_seqlens
    kv = DenseKV(k, v) if cu_seqlens is None else PackedKV(k, v, cu_seqlens)
    return attention(q, kv, Mask(window=window_size), scale=scale, gate=g, sink=sink_bias, cu_seqlens=of_queries)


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
    """Computes `parallel_attn` in PyTorch. Without `causal` there is no window either.

    Returns:
        o [B, T, H, V], and each query's largest logit [B, T, H].
    """
    q, k, v = _checked(q, k, v, g, window_size, sink_bias)
    if causal and sink_bias is not None and _sees_only_sink(window_size, sink_bias):
        o, largest = naive_parallel_attn(q, k, v, scale, 1, g=g, sink_bias=sink_bias)
        return _zeroed(o), _zeroed(largest) + sink_bias.to(largest.dtype)
    mask, scale = Mask(causal, window_size if causal else None), resolved_scale(scale, q)
    return run(partial(attend_padded, mask=mask, scale=scale, sink=sink_bias, with_max=True), (q,), (k, v, g))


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
    """Computes `parallel_attn` for one query in each packed sequence of keys.

    Args:
        q: [1, N, H, K].
        cu_seqlens: [N + 1] boundaries of the keys.
        do_gate_scale: Multiplies g by `scale`.

    Returns:
        o [1, N, H, V].
    """
    q, k, v = _checked(q, k, v, g, None, sink_bias)
    if cu_seqlens is None or check_cu_seqlens(cu_seqlens, k) != q.shape[1]:
        raise ValueError(f"`cu_seqlens` must give the keys of each of the {q.shape[1]} queries")
    if do_gate_scale and g is not None:
        g = widen(g) * resolved_scale(scale, q)
    one_each = torch.arange(q.shape[1] + 1, device=q.device)
    return attention(q, PackedKV(k, v, cu_seqlens), Mask(), scale=scale, gate=g, sink=sink_bias, cu_seqlens=one_each)
