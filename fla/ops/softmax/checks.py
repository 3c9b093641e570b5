"""Argument checks of `attention`. Values are checked where they are on the host, since reading a GPU would stall it."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.softmax.kv import KV, DenseKV, KVView, Mask, PackedKV, PagedKV
from fla.utils.checks import INTEGERS, check_counts, check_cu_seqlens, check_optional, check_tensor
from fla.utils.hardware import is_on_host


def check_attention(
    q: Tensor, kv: KV, mask: Mask, gate: Tensor | None, sink: Tensor | None, cu_seqlens: Tensor | None
) -> None:
    """Raises unless the arguments of `attention` fit each other."""
    check_counts(window_size=mask.window)
    if mask.window is not None and not mask.causal:
        raise ValueError("`mask` has a window, which needs `causal`")
    check_tensor("q", q, ("B", "T", "H", "K"))
    check_tensor("keys", kv.keys, ("N", "S", "H_kv", q.shape[3]), q.device, (q.dtype,))
    check_tensor("values", kv.values, (*kv.keys.shape[:2], "H_kv", "V"), q.device, (q.dtype,))
    if 0 in (*q.shape[2:], kv.keys.shape[2], *kv.values.shape[2:]):
        raise ValueError(f"`q` and `values` need heads and channels, got {list(q.shape)} and {list(kv.values.shape)}")
    if q.shape[2] % kv.keys.shape[2]:
        raise ValueError(f"`q` has {q.shape[2]} heads, which is no multiple of the {kv.keys.shape[2]} heads of `keys`")
    if kv.values.shape[2] not in (kv.keys.shape[2], q.shape[2]):  # DeltaFormer has a value for each query head
        raise ValueError(f"`values` must have the heads of `keys` or of `q`, got {kv.values.shape[2]}")
    check_optional("gate", gate, (*kv.keys.shape[:2], q.shape[2]), q.device)
    check_optional("sink", sink, (q.shape[2],), q.device)
    if isinstance(kv, PackedKV):
        _check_packed(q, kv, cu_seqlens)
    elif isinstance(kv, DenseKV):
        _check_dense(q, kv, cu_seqlens)
    else:
        _check_paged(q, kv, mask, cu_seqlens)


def checked_view(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Any, extras: tuple[Any, ...] = ()) -> KVView:
    """The keys of an op whose `cu_seqlens` may be None, or a pair: for the queries and for the keys."""
    of_queries = None
    if isinstance(cu_seqlens, tuple | list) and len(cu_seqlens) == 2:
        of_queries, cu_seqlens = cu_seqlens
    kv = DenseKV(k, v) if cu_seqlens is None else PackedKV(k, v, cu_seqlens)
    check_attention(q, kv, Mask(), None, None, of_queries)
    return KVView(kv, extras, of_queries)


def _check_packed(q: Tensor, kv: PackedKV, cu_seqlens: Tensor | None) -> None:
    check_tensor("cu_seqlens", kv.cu_seqlens, dtypes=INTEGERS)
    sequences = check_cu_seqlens(kv.cu_seqlens, kv.keys)
    if cu_seqlens is None:
        if q.shape[:2] != kv.keys.shape[:2]:
            shapes = f"{list(q.shape[:2])} and {list(kv.keys.shape[:2])}"
            raise ValueError(f"with one `cu_seqlens`, the queries and the keys need one length, got {shapes}")
        return
    if check_cu_seqlens(cu_seqlens, q) != sequences:
        raise ValueError(f"`cu_seqlens` has {len(cu_seqlens)} values for the queries and {sequences + 1} for the keys")
    if is_on_host(cu_seqlens):
        for queries, keys in zip(cu_seqlens.diff().tolist(), kv.cu_seqlens.diff().tolist(), strict=True):
            if 0 < keys < queries:
                raise ValueError(f"`cu_seqlens` gives a sequence {queries} queries, but only {keys} keys")


def _check_dense(q: Tensor, kv: DenseKV, cu_seqlens: Tensor | None) -> None:
    sequences = check_cu_seqlens(cu_seqlens, q)
    if kv.keys.shape[0] != sequences:
        raise ValueError(f"`keys` holds {kv.keys.shape[0]} sequences, but `q` has {sequences}")
    if cu_seqlens is None and q.shape[1] > kv.keys.shape[1]:
        raise ValueError(f"`q` has {q.shape[1]} tokens, more than the {kv.keys.shape[1]} keys")
    if kv.lengths is not None:
        _check_lengths(kv.lengths, sequences, q.device)


def _check_lengths(lengths: Tensor, sequences: int, device: torch.device) -> None:
    check_tensor("lengths", lengths, (sequences,), device, INTEGERS)
    if is_on_host(lengths) and min(lengths.tolist(), default=0) < 0:
        raise ValueError(f"`lengths` must not be negative, got {int(lengths.min())}")


def _check_paged(q: Tensor, kv: PagedKV, mask: Mask, cu_seqlens: Tensor | None) -> None:
    sequences = check_cu_seqlens(cu_seqlens, q)
    check_tensor("page_table", kv.page_table, (sequences, "columns"), q.device, INTEGERS)
    _check_lengths(kv.lengths, sequences, q.device)
    if 0 in (*kv.keys.shape[:2], kv.page_table.shape[1]):
        shapes = f"{list(kv.keys.shape)} and {list(kv.page_table.shape)}"
        raise ValueError(f"`keys` and `page_table` need at least one page, got shapes {shapes}")
    if is_on_host(kv.lengths):
        counts = [q.shape[1]] * sequences if cu_seqlens is None else cu_seqlens.diff().tolist()
        check_page_table(kv, counts, mask.window)


def check_page_table(kv: PagedKV, query_counts: list[int], window: int | None) -> None:
    """Raises unless the table holds every key that the queries see. On a GPU this waits for the device."""
    (pages, page_size), columns = kv.keys.shape[:2], kv.page_table.shape[1]
    entries = zip(kv.page_table.tolist(), kv.lengths.tolist(), query_counts, strict=True)
    for sequence, (table, length, queries) in enumerate(entries):
        if queries == 0 or length == 0:
            continue
        oldest = 0 if window is None else max(length - queries - window + 1, 0)
        if length - oldest > columns * page_size:
            raise ValueError(
                f"`page_table` has room for {columns * page_size} tokens, "
                f"but the queries of sequence {sequence} see {length - oldest}"
            )
        for column in range(oldest // page_size, (length - 1) // page_size + 1):
            if not 0 <= (page := table[column % columns]) < pages:
                raise ValueError(f"`page_table` gives sequence {sequence} page {page}, but the pool has {pages} pages")
