"""Attention by blocks of queries. The backward pass computes each block again, so memory is linear in the length.

A formula sees its tensors with the heads first: queries [N, H, T, ...] and KV entries [N, H or H_kv, S, ...].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fla._compat.torch_internals import in_func_transform
from fla.ops.core.custom_op import may_carry_tangents
from fla.ops.softmax.sdpa import attend_visible
from fla.ops.softmax.varlen import RowFunction, Tensors, each, resolved_scale
from fla.utils.precision import widen

FEWEST_QUERIES, MOST_QUERIES = 64, 512  # in a block
_MOST_SCORES = 2**27  # in a block that has more than the fewest queries


@dataclass
class Block:
    """Some queries, and the keys from the oldest that one of them sees to the last one's own. Both are columns."""

    queries: range
    keys: range
    first: Tensor | None
    window: int | None
    causal: bool
    scale: float
    device: torch.device
    earlier: tuple[Any, ...]  # the formula's results for the blocks before

    @property
    def past(self) -> int:
        """The number of keys before the first query."""
        return self.queries.start - self.keys.start

    def positions(self, columns: range) -> Tensor:
        """[N or 1, 1, columns]: how far each is from the start of its row. Pads are negative."""
        index = torch.arange(columns.start, columns.stop, device=self.device)
        return index[None, None] if self.first is None else index - self.first[:, None, None]

    def visible(self, own: bool = True) -> Tensor:
        """[N or 1, 1, T, S]. With `own`, a query sees its own key."""
        t, s = self.positions(self.queries)[..., None], self.positions(self.keys)[..., None, :]
        if not self.causal:
            return (s >= 0).expand(-1, -1, len(self.queries), -1)
        oldest = t.clamp_max(0) if self.window is None else t.clamp_max(0).maximum(t - self.window + 1)
        return (s >= oldest) & (s <= t if own else s < t)

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        return grouped_matmul(widen(q) * self.scale, k.mT)

    def masked(self, scores: Tensor, own: bool = True) -> Tensor:
        return hide(scores, self.visible(own))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, chosen: Tensor | None = None) -> Tensor:
        """Plain attention in one kernel, over the visible keys that are also `chosen`."""
        visible = self.visible() if chosen is None else self.visible() & chosen
        q, k, v = (x.to(q.dtype).transpose(1, 2) for x in (q, k, v))
        return attend_visible(q, k, v, visible, self.scale).transpose(1, 2)

    def gate_sums(self, g: Tensor) -> Tensor:
        """g[s + 1] + ... + g[t] for g [N, H, S]. No totals are subtracted, so a gate may be huge or -inf."""
        g = widen(g)
        if not self.causal:
            totals = g.cumsum(-1)
            return totals[..., self.past : self.past + len(self.queries), None] - totals[..., None, :]
        old, new = g[..., : self.past], g[..., self.past :]
        across = new.cumsum(-1)[..., None] + sums_after(old, -1)[..., None, :]
        within = new[..., None].expand(*new.shape, new.shape[-1]).tril(-1).cumsum(-2)
        return torch.cat([across, within], -1)


def walk(
    formula: Callable[..., Any],
    queries: Tensors,
    entries: Tensors,
    first: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    causal: bool = True,
    size: int | None = None,
) -> Any:
    """Joins `formula(block, *queries, *entries)` over the blocks. A first result of floats takes the queries' dtype."""
    q, total = queries[0], entries[0].shape[1]
    scale, window, past = resolved_scale(scale, q), window if causal else None, total - q.shape[1]
    if size is None:
        per_query = len(q) * q.shape[2] * min(total, (window or total) + MOST_QUERIES)
        size = min(max(1 << (_MOST_SCORES // per_query).bit_length() >> 1, FEWEST_QUERIES), MOST_QUERIES)

    def compute(block: Block, *tensors: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast(q.device.type, enabled=False):
            result = formula(block, *each(lambda x: x.transpose(1, 2), tensors))
        o, *others = (result,) if isinstance(result, Tensor) else result
        return o.to(q.dtype) if o.is_floating_point() else o, *others

    results: list[Any] = []
    for start in range(past, total, size):
        stop = min(start + size, total)
        keys = range(0 if window is None else max(start - window + 1, 0), stop if causal else total)
        block = Block(range(start, stop), keys, first, window, causal, scale, q.device, tuple(results))
        parts = (*_columns(queries, start - past, stop - past), *_columns(entries, keys.start, keys.stop))
        # `torch.func` refuses checkpoints, and so does forward mode in older releases of torch.
        if torch.is_grad_enabled() and not (in_func_transform() or may_carry_tangents()):
            results.append(checkpoint(compute, block, *parts, use_reentrant=False, preserve_rng_state=False))
        else:
            results.append(compute(block, *parts))
    joined = tuple(
        torch.cat([x.transpose(1, 2) for x in parts], 1).contiguous() for parts in zip(*results, strict=True)
    )
    return joined[0] if len(joined) == 1 else joined


def rows_of(formula: Callable[..., Any], queries: int, **options: Any) -> RowFunction:
    """`walk` as a row function, whose first `queries` arguments are the queries."""
    return lambda *tensors, first: walk(formula, tensors[:queries], tensors[queries:], first, **options)


def _columns(tensors: Tensors, start: int, stop: int) -> list[Any]:
    return each(lambda x: x[:, start:stop], tensors)


def grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    """a [N, H, T, X] times b [N, H_kv, X, Y] in the dtype of a, with no copy of b for each head of a group."""
    rows, heads, length = a.shape[:3]
    folded = a.reshape(rows, b.shape[1], heads // b.shape[1] * length, a.shape[3])
    return (folded @ b.to(a.dtype)).view(rows, heads, length, b.shape[3])


def hide(scores: Tensor, visible: Tensor) -> Tensor:
    """The lowest finite score where not `visible`, so that a softmax over nothing is no NaN."""
    return scores.where(visible, torch.finfo(scores.dtype).min)


def sums_after(x: Tensor, dim: int) -> Tensor:
    """For each entry along a negative `dim`, the sum of the later ones."""
    later = F.pad(x, (0, 0) * (-dim - 1) + (0, 1)).narrow(dim, 1, x.shape[dim])
    return later.flip(dim).cumsum(dim).flip(dim)


def with_sink(scores: Tensor, sink_bias: Tensor | None) -> Tensor:
    """One more column of scores, if there is a sink."""
    if sink_bias is None:
        return scores
    return torch.cat([scores, sink_bias.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)


def average(scores: Tensor, v: Tensor) -> Tensor:
    """The values under the softmax of masked scores. A sink has no value."""
    weights = scores.softmax(-1)
    return grouped_matmul(weights if scores.shape[3] == v.shape[2] else weights[..., :-1], v)
