"""From dense or packed tokens to one batch entry for each sequence, and the checks that the attention ops share.

A row function works on that layout, in which a row is one sequence. It is called as
`function(*queries, *entries, first=first)`, and returns a tensor [N, T, ...] or several.
- `entries` are [N, S, ...]: the keys, the values, and whatever else a KV cache holds for each token.
- `queries` are [N, T, ...], and stand for the last T columns of the entries. All but the first may be None.
- Row n begins at column `first[n]`, or at 0 if `first` is None. The columns before it are finite, and to be ignored.
- Queries that are only padding hold zeros, and their results are dropped.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fla.ops.core.arguments import autocast
from fla.utils.checks import INTEGERS, check_cu_seqlens, check_cu_seqlens_values, check_tensor

Tensors = Sequence[Any]  # tensors, or None for an absent one
RowFunction = Callable[..., Any]


def each(function: Callable[[Tensor], Any], tensors: Tensors) -> list[Any]:
    return [None if x is None else function(x) for x in tensors]


def checked_heads(q: Tensor, k: Tensor, v: Tensor, history: bool = True) -> tuple[Tensor, ...]:
    """Checks q, k and v, and returns them in one dtype. With `history` there may be more keys than queries."""
    q, k, v = autocast(q, k, v)
    check_tensor("q", q, ("B", "T", "H", "K"))
    check_tensor("k", k, (len(q), "S" if history else q.shape[1], "H_kv", q.shape[3]), q.device, (q.dtype,))
    check_tensor("v", v, (*k.shape[:3], "V"), q.device, (q.dtype,))
    if 0 in (*q.shape[2:], *v.shape[2:]):
        raise ValueError(f"`q` and `v` need heads and channels, got shapes {list(q.shape)} and {list(v.shape)}")
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"`q` has {q.shape[2]} heads, which is no multiple of the {k.shape[2]} heads of `k`")
    return q, k, v


def resolved_scale(scale: float | None, q: Tensor) -> float:
    if isinstance(scale, bool) or not isinstance(scale, int | float | None):
        raise TypeError(f"`scale` must be a number or None, got {type(scale).__name__}")
    return q.shape[-1] ** -0.5 if scale is None else float(scale)


def run(function: RowFunction, queries: Tensors, entries: Tensors, cu_seqlens: Any = None) -> Any:
    """Applies a row function to [B, T, ...] tokens. `cu_seqlens` may be a pair: for the queries and for the keys."""
    q, k = queries[0], entries[0]
    if cu_seqlens is None:
        if q.shape[1] > k.shape[1]:
            raise ValueError(f"`q` has {q.shape[1]} tokens, more than the {k.shape[1]} of `k`")
        return on_sequences(function, queries, entries)
    if not isinstance(cu_seqlens, tuple | list) or len(cu_seqlens) != 2:
        if q.shape[1] != k.shape[1]:
            raise ValueError(f"with `cu_seqlens`, `q` and `k` need one length, got {q.shape[1]} and {k.shape[1]}")
        return on_sequences(function, queries, entries, read_cu_seqlens(cu_seqlens, q))
    cu_queries, cu_keys = read_cu_seqlens(cu_seqlens[0], q), read_cu_seqlens(cu_seqlens[1], k)
    if len(cu_queries) != len(cu_keys):
        raise ValueError(f"`cu_seqlens` has {len(cu_queries)} values for the queries and {len(cu_keys)} for the keys")
    return on_sequences(function, queries, entries, cu_queries, cu_keys)


def read_cu_seqlens(cu_seqlens: Any, x: Tensor) -> list[int]:
    check_tensor("cu_seqlens", cu_seqlens, dtypes=INTEGERS)
    check_cu_seqlens(cu_seqlens, x)
    on_host = cu_seqlens.tolist()
    check_cu_seqlens_values("cu_seqlens", on_host, x.shape[1])
    return on_host


def on_sequences(
    function: RowFunction,
    queries: Tensors,
    entries: Tensors,
    cu_queries: list[int] | None = None,
    cu_keys: list[int] | None = None,
) -> Any:
    """Packed sequences of like length become rows, padded on the right, where causality hides the pads.

    A token outside every sequence, or in one without keys, gives 0.
    """
    shape, device = queries[0].shape[:2], queries[0].device
    if cu_queries is None and 0 not in shape:
        return function(*queries, *entries, first=None)
    groups = defaultdict(list)
    for (start, end), (low, high) in zip(
        pairwise(cu_queries or ()), pairwise(cu_keys or cu_queries or ()), strict=True
    ):
        length, past = end - start, high - low - (end - start)
        if length and high > low:
            if past < 0:
                raise ValueError(f"`cu_seqlens` gives a sequence {length} queries, but only {high - low} keys")
            groups[(length - 1).bit_length(), past.bit_length()].append((start, length, low, past))
    queries, entries = each(_after_zero, queries), each(_after_zero, entries)
    results, places, taken = [], torch.zeros(shape.numel() + 1, dtype=torch.long, device="cpu"), 1
    for spans in groups.values() or [[(0, 0, 0, 0)]]:  # even with no token, the results need their shapes
        starts, lengths, lows, pasts = torch.tensor(spans, device="cpu").unsqueeze(2).unbind(1)
        longest, held = max(int(lengths.max()), 1), int(pasts.max())
        column = torch.arange(-held, longest, device="cpu")
        index = (starts + column[held:] + 1) * (column[held:] < lengths)
        key_index = (lows + pasts + column + 1) * ((column >= -pasts) & (column < lengths))
        first = None if held == pasts.min() else (held - pasts[:, 0]).to(device)
        rows = function(*_gather(queries, index.to(device)), *_gather(entries, key_index.to(device)), first=first)
        results.append((rows,) if isinstance(rows, Tensor) else rows)
        places[index.flatten()] = torch.arange(taken, taken + index.numel(), device="cpu")
        taken += index.numel()
    joined = _gather([_after_zero(*parts) for parts in zip(*results, strict=True)], places[1:].view(shape).to(device))
    return joined[0] if isinstance(rows, Tensor) else tuple(joined)


def _after_zero(*parts: Tensor) -> Tensor:
    """A zero token, and then all tokens of `parts`."""
    return torch.cat([parts[0].new_zeros(1, *parts[0].shape[2:]), *(x.flatten(0, 1) for x in parts)])


def _gather(tensors: Tensors, index: Tensor) -> list[Any]:
    return each(lambda x: x.index_select(0, index.flatten()).unflatten(0, index.shape), tensors)
