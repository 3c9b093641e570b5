"""Shifts and running totals along time that stop at the ends of sequences, without leaving the device."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.core.custom_op import Op
from fla.utils.allocation import allocate_like
from fla.utils.precision import widen

LOGIT_FLOOR = -1e30  # stands for -inf, which cannot be subtracted from itself


class Sequences:
    """The layout of a batch's sequences. Per-token tensors are [B, T, H, D], and per-sequence ones [N, H, D]."""

    def __init__(self, x: Tensor, cu_seqlens: Tensor | None) -> None:
        """`x` is any per-token tensor."""
        batch, length = x.shape[:2]
        self.packed, device = cu_seqlens is not None, x.device
        edges = torch.arange(batch + 1, device=device) * length if cu_seqlens is None else cu_seqlens.long()
        self.edges = edges.clamp(0, batch * length)
        tokens = torch.arange(batch * length, device=device).view(batch, length)
        self.owner = (torch.searchsorted(self.edges, tokens, right=True) - 1).clamp(0, max(edges.shape[0] - 2, 0))
        self.is_first = (tokens == self.edges[self.owner])[..., None, None]
        self.is_used = (tokens < self.edges[-1])[..., None, None]

    def used(self, x: Tensor) -> Tensor:
        """Zeroes the rows past the last offset, which may hold anything."""
        return x.where(self.is_used, 0) if self.packed else x

    def spread(self, x: Tensor) -> Tensor:
        """Gives each token the row of its sequence."""
        return x[self.owner] if self.packed else x[:, None]

    def previous(self, x: Tensor, start: Tensor | None = None) -> Tensor:
        """Each token's predecessor. Before the first is `start`, or zero."""
        return F.pad(x, (0, 0, 0, 0, 1, 0))[:, :-1].where(~self.is_first, 0 if start is None else self.spread(start))

    def following(self, x: Tensor) -> Tensor:
        """Each token's successor. After the last is zero."""
        return F.pad(x.where(~self.is_first, 0), (0, 0, 0, 0, 0, 1))[:, 1:]

    def first(self, x: Tensor) -> Tensor:
        """The first row of each sequence, or zero if it is empty."""
        return self._pick(x, self.edges[:-1], x.new_zeros(len(self.edges) - 1, *x.shape[2:]))

    def last(self, x: Tensor, if_empty: Tensor) -> Tensor:
        return self._pick(x, self.edges[1:] - 1, if_empty)

    def _pick(self, x: Tensor, index: Tensor, if_empty: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        if rows.shape[0] == 0:
            return if_empty.clone()
        return rows[index.clamp(0, rows.shape[0] - 1)].where((self.edges.diff() > 0)[:, None, None], if_empty)

    def running_sum(self, x: Tensor, keep: Tensor | None = None) -> Tensor:
        """h = keep h + x, from zero in each sequence. `keep` broadcasts over heads and channels, and defaults to 1."""
        if keep is None and not self.packed:
            return x.cumsum(1)
        return _SUM(self.used(x), (~self.is_first).to(x.dtype) if keep is None else keep.where(~self.is_first, 0))

    def running_softmax(self, logits: Tensor, start: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The weights and log decays that make a state the average of its writes, under a softmax over time.

        `start` and the third result are the log of the softmax's denominator before and after, [N, 1, H, D].
        """
        x = self.used(widen(logits)).clamp(min=LOGIT_FLOOR)
        if self.packed:
            top = _MAXIMUM(x.detach(), (~self.is_first).to(x.dtype))
            z = top + self.running_sum((x - top).exp(), (self.previous(top) - top).exp()).where(self.is_used, 1).log()
        else:
            z = x.logcumsumexp(1)
        start = x.new_full((len(self.edges) - 1, *x.shape[2:]), -torch.inf) if start is None else start[:, 0].to(x)
        z = torch.logaddexp(z, self.spread(start))
        before = self.previous(z, start)
        decay = (before - z).where(before != -torch.inf, 0)
        return self.used((x - z).exp().to(logits.dtype)), self.used(decay), self.last(z, start)[:, None]


def _accumulate(h: Tensor, keep: Tensor, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """In place. It joins neighbours and recurses, so the work is linear. Not even a NaN passes a `keep` of zero."""

    def advance(later: slice, earlier: slice) -> None:
        h[:, later] = join(h[:, later], keep[:, later] * h[:, earlier]).where(keep[:, later] != 0, h[:, later])

    if h.shape[1] > 1:
        advance(slice(1, None, 2), slice(0, -1, 2))
        _accumulate(h[:, 1::2], (keep[:, 1::2] * keep[:, :-1:2]).where(keep[:, 1::2] != 0, 0), join)
        advance(slice(2, None, 2), slice(1, -1, 2))
    return h


def _running(name: str, join: Callable[[Tensor, Tensor], Tensor]) -> Op:
    """An op, so that a compiled graph does not depend on the length."""

    def run(x: Tensor, keep: Tensor) -> Tensor:
        return _accumulate(allocate_like(x).copy_(x), keep, join)

    return Op(f"running_{name}", "(Tensor x, Tensor keep) -> Tensor", run, lambda x, keep: allocate_like(x))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    _, keep = inputs
    ctx.save_for_backward(keep, output)


def _differentiate(ctx: Any, dh: Tensor | None) -> tuple[Tensor, ...]:
    if dh is None:
        return ()
    keep, h = ctx.saved_tensors
    reversed_keep, before = (F.pad(t, (0, 0, 0, 0, 1, 0))[:, :-1] for t in (keep.flip(1), h))
    dx = _SUM(dh.flip(1), reversed_keep).flip(1)
    return dx, (dx * before).sum_to_size(keep.shape)


_SUM, _MAXIMUM = _running("sum", torch.add), _running("maximum", torch.maximum)
_SUM.register_autograd(_differentiate, _save)
