"""Stands in for the cache in the blocks, so that every layer works on the pools through `EagerState`."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.ops.core.recurrence import Recurrence
from fla.ops.softmax.varlen import Tensors, each
from fla.serving.pages import SPARE_PAGE
from fla.state.pool import RINGS, Pools
from fla.state.batch import Batch
from fla.state.eager import EagerState
from fla.state.layer_cache import FLALayer
from fla.state.static import InPlaceState, lacks_kernel


class Cells(NamedTuple):
    """Where the attention steps of one call lie, each sequence at the end of its row."""

    read: Tensor  # [N, S]
    write: Tensor  # [N, at most T], for the last columns
    is_new: Tensor  # [N, T, 1]


class PooledStates:
    """One call's states. `before` [N] counts each sequence's earlier tokens, and `table` [N, P] lists its pages.

    No sequence will be longer than `longest`. With `fresh`, none has earlier tokens.
    """

    def __init__(
        self,
        pools: Pools,
        states: list[dict[str, Any]],
        batch: Batch,
        before: Tensor,
        table: Tensor,
        longest: int,
        fresh: bool = False,
    ) -> None:
        self.pools, self.batch, self.before, self.table, self.longest, self.fresh = (
            pools,
            batch,
            before,
            table,
            longest,
            fresh,
        )
        self.after = before + (batch.length if batch.cu_seqlens is None else batch.cu_seqlens.diff())
        kind = DecodeState if batch.cu_seqlens is None else PrefillState
        self.layers = [kind(self, *parts) for parts in zip(states, pools.pages, strict=True)]
        self._cells: dict[int | None, Cells] = {}

    def cells(self, window: int | None) -> Cells:
        if window not in self._cells:
            tokens, size = self.batch.longest, self.pools.capacity.page_size
            steps = self.longest if window is None else min(self.longest, window - 1 + tokens)
            positions = self.after[:, None] + torch.arange(-steps, 0, device=self.after.device)
            is_new = positions >= self.before[:, None]
            if window is None:
                cells = self.table.gather(1, positions.clamp_min(0) // size) * size + positions % size
                read = cells.masked_fill(is_new | (positions < 0), self.pools.cells - 1)
                write = cells.masked_fill(~is_new, SPARE_PAGE * size)[:, -tokens:]
            else:  # a step that has left the ring reads as a later one, but it has left the window too
                read = torch.arange(len(positions), device=positions.device)[:, None] * window + positions % window
                write = read[:, -min(tokens, window) :]
            self._cells[window] = Cells(read, write.contiguous(), is_new[:, -tokens:, None])
        return self._cells[window]

    def finish(self) -> bool:
        """Whether a recurrence ran without its kernel. Lets go of the layers, which point back here."""
        layers, self.layers = self.layers, []
        return any(layer.falls_back for layer in layers)

    def open_layer(self, layer_idx: int, batch: Batch, keep: bool) -> EagerState:
        return self.layers[layer_idx]


class PooledState(EagerState):
    """Attention steps lie in pages, or in a ring if there is a window. A call sees them in order, as rows."""

    falls_back = False

    def __init__(self, call: PooledStates, state: dict[str, Any], pages: tuple[Tensor, ...]) -> None:
        layer = FLALayer()
        layer.state = self.state = state
        super().__init__(call.batch, layer, keep=True, in_place=True)
        self.call, self.next.lengths = call, call.after
        self.stores = pages or tuple(ring.flatten(0, 1) for ring in state[RINGS] or ())

    def commit(self) -> None:
        """The runner stores the states of all layers at once."""

    def _count_tokens(self) -> Tensor:
        return self.call.before

    def _read_only(self) -> EagerState:
        other = copy.copy(self)
        other.keep = False
        return other

    def _history(self, steps: Tensors, window: int | None) -> list[Any] | None:
        (read, write, is_new), stores = self.call.cells(window), iter(self.stores)

        def extend(x: Tensor) -> Tensor:
            store, new = next(stores), self._to_rows(x.flatten(2))
            rows = store.index_select(0, read.flatten()).unflatten(0, read.shape)
            tail = rows[:, -new.shape[1] :]
            tail.copy_(new if self.batch.cu_seqlens is None else torch.where(is_new, new, tail))
            if self.keep:
                store.index_copy_(0, write.flatten(), rows[:, -write.shape[1] :].flatten(0, 1))
            return rows.unflatten(2, x.shape[2:])

        history = each(extend, steps)
        return None if self.call.fresh else history


class DecodeState(PooledState, InPlaceState):
    """On the pool's own rows."""


class PrefillState(PooledState):
    """On copies of the rows. The new states are in `next`."""

    def recur(self, recurrence: Recurrence, *inputs: Any, **options: Any) -> Any:
        self.falls_back = self.falls_back or lacks_kernel(inputs[0])
        return super().recur(recurrence, *inputs, **options)
