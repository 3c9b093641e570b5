"""The `MixerState` over a `StatePool`, for `generate`'s CUDA graph and for the engine.

A decode step, with one token for each sequence, updates the pool in place and never waits for the GPU. A prefill, with
packed tokens, works on copies of its slots and stores them at the end, so that it can start from another slot's state.

A decode step with several tokens for each sequence is tentative: it verifies drafts. It writes only the KV cache, where
later tokens overwrite the rejected ones. `finish` then replays the accepted tokens into the other states.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla.ops.core.library import on_kernels
from fla.ops.core.recurrence import Recurrence
from fla.ops.softmax import triton_backend
from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import DenseKV, KVView, Mask, PackedKV, PagedKV
from fla.ops.softmax.varlen import RowFunction, Tensors, each
from fla.state.batch import Batch, locate_tokens, token_positions
from fla.state.forms import attend_to_history, choose_states, run_recurrence
from fla.state.packed import join, pick
from fla.state.pool import RINGS, SPARE_PAGE, StatePool
from fla.state.protocol import History
from fla.utils.checks import check_tensor
from fla.utils.hardware import uses_kernels
from fla.utils.tree import map_tensors, tensors_in


class SlotBatch(NamedTuple):
    """The places in the pool of one call's N sequences. Tensors are on its device.

    Attributes:
        batch: [N, T] tokens for a decode step, or packed ones for a prefill.
        seen: int64 [N]. Each sequence's tokens before this call.
        max_length: No sequence is longer after this call. It sizes any gathered history.
        sources: int64 [N]. The slots to start from. None, in a decode step, means every slot in order.
        targets: int64 [N]. The slots to write. A decode step needs them equal to `sources`, but for padding.
        page_table: int32 [N, columns]. Each sequence's pages, if the pool has any.
        is_fresh: Whether `seen` is all zeros, in a prefill.
        advances_seen: Whether a decode step adds its accepted tokens to `seen`, if any layer has read it.
    """

    batch: Batch
    seen: Tensor
    max_length: int
    sources: Tensor | None = None
    targets: Tensor | None = None
    page_table: Tensor | None = None
    is_fresh: bool = False
    advances_seen: bool = False


class HistoryCells(NamedTuple):
    """Indices into a flattened ring or page tensor, for a history whose sequences are right-aligned."""

    read: Tensor  # [N, S]
    write: Tensor  # [N, at most T], for the last columns
    is_new: Tensor  # [N, T, 1]


class RingCells(NamedTuple):
    """For a prefill: indices into the flattened rings, which the new tokens follow."""

    read: Tensor  # [S], each sequence's window and then its new tokens, packed
    cu_seqlens: Tensor  # [N + 1], of `read`
    after: Tensor  # [N, ring size], what the rings hold after the call


class SlotStates:
    """The `StateProvider` for one call of a model. It works out once what all layers share. End with `finish`.

    Attributes:
        host_reason: Why this call cannot be replayed, as far as registered ops hide it from the capture.
        gathers_history: Whether the call's cost followed `max_length`, and not each sequence's own length.
    """

    def __init__(self, pool: StatePool, where: SlotBatch) -> None:
        self.pool, self.where, self.batch = pool, where, where.batch
        self.is_decode = where.batch.cu_seqlens is None
        self.is_tentative = self.is_decode and where.batch.length > 1
        if self.is_decode:
            self.states = pool.states
        else:
            assert where.sources is not None
            self.states = pool.gather(where.sources)
        self.new_states = [dict(state) for state in self.states]  # a prefill's results
        self.host_reason: str | None = None
        self.gathers_history = False
        self._has_counted = False
        self._replays: list[Callable[[Tensor], object]] = []
        self._token_cells: dict[int | None, Tensor] = {}
        self._history_cells: dict[tuple[int | None, int | None], HistoryCells] = {}
        self._ring_cells: dict[tuple[int | None, int], RingCells] = {}

    def open_layer(self, layer_idx: int, batch: Batch, keep: bool) -> "SlotState":
        return SlotState(self, layer_idx)

    def on_acceptance(self, replay: Callable[[Tensor], object]) -> None:
        """Has `finish` call `replay(accepted)`, which writes a state that a tentative step has left alone."""
        self._replays.append(replay)

    def finish(self, accepted: Tensor | None = None) -> None:
        """Stores the new states. Of a tentative step it keeps each sequence's first `accepted` [N] tokens, or all."""
        if accepted is not None:
            if not self.is_tentative:
                raise ValueError("`accepted` needs a decode step with more than one token for each sequence")
            check_tensor("accepted", accepted, [self.batch.rows], self.where.seen.device, (torch.long,))
        if self.is_tentative:
            accepted = (
                torch.full_like(self.where.seen, self.batch.length) if accepted is None else accepted.contiguous()
            )
            # An ordinary launch starts after all before it have ended. So the fused replays need not wait for any.
            torch.zeros_like(accepted)
            while self._replays:
                self._replays.pop()(accepted)
        if not self.is_decode:
            assert self.where.targets is not None
            self.pool.scatter(self.where.targets, self.new_states)
        elif self.where.advances_seen and self._has_counted:
            self.where.seen.add_(1 if accepted is None else accepted)

    @property
    def seen(self) -> Tensor:
        self._has_counted = True
        return self.where.seen

    @cached_property
    def lengths(self) -> Tensor:
        """int32 [N]: each sequence's tokens after this call."""
        cu_seqlens = self.batch.cu_seqlens
        return (self.seen + (self.batch.length if cu_seqlens is None else cu_seqlens.diff())).int()

    @cached_property
    def step_positions(self) -> Tensor:
        """[N, T]: the positions of a decode step's tokens."""
        first = self.seen[:, None]
        return first + torch.arange(self.batch.length, device=first.device) if self.is_tentative else first

    @cached_property
    def ring_slots(self) -> Tensor:
        """[N]: each sequence's index in the rings of `states`."""
        if self.is_decode and self.where.targets is not None:
            return self.where.targets
        return torch.arange(len(self.seen), device=self.seen.device)

    @cached_property
    def ring_table(self) -> Tensor:
        """The page table under which a ring is its sequence's only page."""
        return self.ring_slots.int()[:, None]

    @property
    def page_table(self) -> Tensor:
        assert self.where.page_table is not None
        return self.where.page_table

    def token_cells(self, ring_size: int | None) -> Tensor:
        """Each new token's index in the flattened pages, or in a decode step in flattened rings of that size."""
        if ring_size not in self._token_cells:
            self._token_cells[ring_size] = self._locate_new_tokens(ring_size)
        return self._token_cells[ring_size]

    def _locate_new_tokens(self, ring_size: int | None) -> Tensor:
        cu_seqlens, page_size = self.batch.cu_seqlens, self.pool.page_size
        if ring_size is not None:
            return torch.add(self.step_positions % ring_size, self.ring_slots[:, None], alpha=ring_size).flatten()
        if cu_seqlens is None:
            pages = self.page_table.gather(1, self.step_positions // page_size)
            return torch.add(self.step_positions % page_size, pages, alpha=page_size).flatten()
        sequence, place = locate_tokens(cu_seqlens, self.batch.length)
        positions = self.seen[sequence] + place
        is_real = positions < self.lengths[sequence]
        pages = self.page_table[sequence, positions.where(is_real, 0) // page_size].where(is_real, SPARE_PAGE)
        return torch.add(positions % page_size, pages, alpha=page_size)

    def ring_cells(self, window: int | None, ring_size: int) -> RingCells:
        if (window, ring_size) not in self._ring_cells:
            self._ring_cells[window, ring_size] = self._locate_in_rings(window, ring_size)
        return self._ring_cells[window, ring_size]

    def _locate_in_rings(self, window: int | None, ring_size: int) -> RingCells:
        cu_seqlens, seen, first_new = self.batch.cu_seqlens, self.seen, len(self.seen) * ring_size
        assert cu_seqlens is not None
        reach = 0 if self.where.is_fresh else ring_size if window is None else window - 1
        at = join(seen.clamp_max(reach), len(seen) * reach, cu_seqlens, self.batch.length)
        old = at.sequence * ring_size + (seen[at.sequence] + at.offset) % ring_size
        place, last = torch.arange(ring_size, device=seen.device), self.lengths[:, None] - 1
        newest = last - (last - place) % ring_size - seen[:, None]  # the offset of each cell's latest token
        own = self.ring_slots[:, None] * ring_size + place
        after = torch.where(newest < 0, own, first_new + cu_seqlens[:-1, None] + newest)
        return RingCells(torch.where(at.offset < 0, old, first_new + at.new_token), at.cu_seqlens, after)

    def history_cells(self, window: int | None, ring_size: int | None) -> HistoryCells:
        if (window, ring_size) not in self._history_cells:
            self._history_cells[window, ring_size] = self._locate_history(window, ring_size)
        return self._history_cells[window, ring_size]

    def _locate_history(self, window: int | None, ring_size: int | None) -> HistoryCells:
        tokens, columns = self.batch.longest, self.where.max_length
        if window is not None:
            columns = min(columns, window - 1 + tokens)
        self.gathers_history = True
        positions = self.lengths[:, None].long() + torch.arange(-columns, 0, device=self.seen.device)
        is_new = positions >= self.seen[:, None]
        if ring_size is None:
            page_size = self.pool.page_size
            pages = self.page_table.gather(1, positions.clamp_min(0) // page_size)
            cells = torch.add(positions % page_size, pages, alpha=page_size)
            read = cells.masked_fill(is_new | (positions < 0), self.pool.zero_cell)
            write = cells.masked_fill(~is_new, SPARE_PAGE * page_size)[:, -tokens:]
        else:  # a token that has left the ring reads as a later one, but it has left the window too
            read = self.ring_slots[:, None] * ring_size + positions % ring_size
            write = read[:, -min(tokens, ring_size) :]
        return HistoryCells(read, write.contiguous(), is_new[:, -tokens:, None])


class SlotState:
    """One layer's `MixerState` during a call of `SlotStates`."""

    is_blank = False

    def __init__(self, call: SlotStates, layer_idx: int) -> None:
        self.call, self.batch = call, call.batch
        self.old, self.new = call.states[layer_idx], call.new_states[layer_idx]
        self.window = call.pool.windows[layer_idx]
        rings: tuple[Tensor, ...] = self.old[RINGS] or ()
        self.ring_size = rings[0].shape[1] if rings else None
        self.kv_cache = rings or call.pool.pages[layer_idx]  # each [slots or pages, tokens, width]
        self.conv_states: list[Tensor] = []

    @property
    def kv_entries(self) -> int:
        return len(self.kv_cache)

    def commit(self) -> None:
        """`SlotStates.finish` stores all layers at once."""

    def next_convolution_pool(self, alone: bool = False) -> Tensor:
        """The states [slots, C, W] of the layer's next convolution, which counts as called."""
        old = self.old["conv_state"] if alone else self.old["conv_state"][len(self.conv_states)]
        self.conv_states.append(old)
        return old

    def conv(self, convolution: nn.Module, x: Tensor, alone: bool = False) -> Tensor:
        old = self.next_convolution_pool(alone)
        if self.call.is_decode:
            return self._step_convolution(convolution, x, old)
        y, new = convolution(x, cache=old, output_final_state=True, cu_seqlens=self.batch.cu_seqlens)
        self.conv_states[-1] = new
        self.new["conv_state"] = new if alone else tuple(self.conv_states)
        return y

    def _step_convolution(self, convolution: Any, x: Tensor, pooled: Tensor) -> Tensor:
        slots = self.call.where.targets
        if self.call.is_tentative:
            self.call.on_acceptance(partial(self._replay_convolution, x, pooled))
            return convolution(x, cache=self._read(pooled), output_final_state=False, cu_seqlens=None)[0]
        if slots is not None and hasattr(convolution, "can_step_slots") and convolution.can_step_slots(x):
            return convolution.step_slots(x, pooled, slots)
        y, new = convolution(x, cache=self._read(pooled), output_final_state=True, cu_seqlens=None)
        self._write(pooled, new)
        return y

    def _replay_convolution(self, x: Tensor, pooled: Tensor, accepted: Tensor) -> None:
        kept = accepted[:, None, None] + torch.arange(pooled.shape[2], device=x.device)
        self._write(pooled, torch.cat([self._read(pooled), x.mT], 2).take_along_dim(kept, 2))

    def recur(self, recurrence: Recurrence, *inputs: Any, initial_state: Any = None, **options: Any) -> Any:
        if initial_state is not None and not self.call.is_decode:  # new slots would keep its value of the start
            raise NotImplementedError("the engine cannot serve a layer that gives `state.recur` an `initial_state`")
        if inputs[0].ndim == 4 and not on_kernels(inputs[0]):  # PyTorch's path sends its schedule from the host
            self.call.host_reason = "a recurrence that has no kernel for these inputs"
        old = recurrence.read(self.old.__getitem__)
        if self.call.is_decode:
            return self._step_recurrence(recurrence, old, inputs, options)
        o, new = run_recurrence(recurrence, old, self.batch, inputs, options, keep=True, in_place=True)
        self.new.update(recurrence.entries(new))
        return o

    def _step_recurrence(self, recurrence: Recurrence, pooled: Any, inputs: tuple, options: dict[str, Any]) -> Any:
        slots = self.call.where.targets
        if self.call.is_tentative:
            self.call.on_acceptance(partial(self._replay_recurrence, recurrence, pooled, inputs, options))
            old = self._read(pooled)
            return run_recurrence(recurrence, old, self.batch, inputs, options, keep=False, in_place=False)[0]
        if recurrence.step is not None and recurrence.takes_slots and not self.call.pool.narrows_states:
            return recurrence.step(*inputs, state=pooled, slots=slots, **options)
        o, new = run_recurrence(recurrence, self._read(pooled), self.batch, inputs, options, keep=True, in_place=True)
        self._write(pooled, new)
        return o

    def _replay_recurrence(
        self, recurrence: Recurrence, pooled: Any, inputs: tuple, options: dict[str, Any], accepted: Tensor
    ) -> None:
        """Goes token by token, since only the GPU knows how many each sequence keeps."""
        state, single = self._read(pooled), Batch(self.batch.rows, 1)
        for index in range(self.batch.length):
            token, its_options = map_tensors(partial(_token_at, index), (inputs, options))
            _, new = run_recurrence(recurrence, state, single, token, its_options, keep=True, in_place=False)
            state = choose_states(accepted > index, new, state)
        self._write(pooled, state)

    def _read(self, pooled: Any) -> Any:
        """The batch's states, for a decode step that cannot address slots."""
        sources = self.call.where.sources
        states = pooled if sources is None else map_tensors(lambda x: x.index_select(0, sources), pooled)
        if not self.call.pool.narrows_states:
            return states
        pairs = zip(tensors_in(states), tensors_in(pooled), strict=True)
        widened = (x.float() if self.call.pool.is_narrowed(buffer) else x for x, buffer in pairs)
        return map_tensors(lambda _: next(widened), pooled)

    def _write(self, pooled: Any, new: Any) -> None:
        targets = self.call.where.targets
        for buffer, x in zip(tensors_in(pooled), tensors_in(new), strict=True):
            if targets is not None:
                buffer.index_copy_(0, targets, x.to(buffer.dtype))
            elif x is not buffer:
                buffer.copy_(x)

    def positions(self, x: Tensor) -> Tensor:
        if self.call.is_decode:
            return self.call.step_positions
        return token_positions(x, self.call.seen, self.batch.cu_seqlens)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        return self.keys(k, v, window)(q)

    def keys(self, k: Tensor, v: Tensor, window: int | None = None) -> Callable[[Tensor], Tensor]:
        call, mask, cu_seqlens = self.call, Mask(window=window), self.batch.cu_seqlens
        self.check_window(window)
        if self.ring_size is not None and not call.is_decode:
            joined = self._join_to_rings((k, v), window, append=True)
            return lambda q: attention(q, joined.kv, mask, cu_seqlens=cu_seqlens)
        self._store_in_place((k, v))

        def read(q: Tensor) -> Tensor:
            if call.where.is_fresh and cu_seqlens is not None:
                return attention(q, PackedKV(k, v, cu_seqlens), mask)
            if q.dtype == k.dtype == v.dtype:  # or else autocast would convert every page
                keys, values = (store.unflatten(2, x.shape[2:]) for store, x in zip(self.kv_cache, (k, v), strict=True))
                table = call.page_table if self.ring_size is None else call.ring_table
                paged = PagedKV(keys, values, table, call.lengths)
                call.gathers_history |= self.ring_size is None and not triton_backend.supports(q, paged, None, None)
                return attention(q, paged, mask, cu_seqlens=cu_seqlens)
            keys, values = self._gather((k, v), window, append=False)
            return attention(q, DenseKV(keys, values, call.lengths), mask, cu_seqlens=cu_seqlens)

        return read

    def attend_with(
        self, function: RowFunction, queries: Tensors, steps: Tensors, window: int | None = None, append: bool = True
    ) -> Tensor:
        return attend_to_history(function, queries, steps, self._history(steps, window, append), self.batch)

    def kv_view(
        self,
        entries: Tensors,
        window: int | None = None,
        append: bool = True,
        gathers_prefill: bool = False,
        follows_longest: bool = False,
    ) -> KVView:
        call, cu_seqlens = self.call, self.batch.cu_seqlens
        self.check_window(window)
        is_fresh = call.where.is_fresh and cu_seqlens is not None
        if self.ring_size is not None and not call.is_decode:
            return self._join_to_rings(entries, window, append)
        in_place = call.is_decode or is_fresh or not gathers_prefill
        tensors = self._store_in_place(entries) if in_place else self._gather(entries, window, append)
        k, v, *extras = entries if is_fresh else tensors
        if is_fresh and cu_seqlens is not None:
            return KVView(PackedKV(k, v, cu_seqlens), tuple(extras))
        if not in_place:
            return KVView(DenseKV(k, v, call.lengths), tuple(extras), cu_seqlens)
        table = call.page_table if self.ring_size is None else call.ring_table
        if self.ring_size is None and (follows_longest or not uses_kernels(k)):
            call.gathers_history, table = True, table[:, : -(-call.where.max_length // call.pool.page_size) or None]
        return KVView(PagedKV(k, v, table, call.lengths), tuple(extras), cu_seqlens)

    def _join_to_rings(self, entries: Tensors, window: int | None, append: bool) -> KVView:
        """A ring cannot hold a window and a chunk at once, so a prefill packs the two into a copy."""
        assert self.ring_size is not None
        cells, rings = self.call.ring_cells(window, self.ring_size), iter(self.kv_cache)

        def extend(x: Tensor) -> Tensor:
            ring = next(rings)
            joined = pick(ring, x.flatten(2), cells.read)
            if append:
                ring.copy_(pick(ring, x.flatten(2), cells.after))
            return joined[None].unflatten(2, x.shape[2:])

        k, v, *extras = each(extend, entries)
        return KVView(PackedKV(k, v, cells.cu_seqlens), tuple(extras), self.batch.cu_seqlens)

    def _store_in_place(self, entries: Tensors) -> list[Any]:
        """Writes `entries` to the pages or rings, and returns those with the heads of `entries`."""
        cells, stores = self.call.token_cells(self.ring_size), iter(self.kv_cache)

        def write(x: Tensor) -> Tensor:
            store = next(stores)
            store.flatten(0, 1).index_copy_(0, cells, x.flatten(2).flatten(0, 1))
            return store.unflatten(2, x.shape[2:])

        return each(write, entries)

    def history(self, entries: Tensors, window: int | None = None) -> History | None:
        return self._history(entries, window, append=True)

    def _history(self, entries: Tensors, window: int | None, append: bool) -> History | None:
        self.check_window(window)
        tensors = self._gather(entries, window, append)
        return None if self.call.where.is_fresh else History(tensors, self.call.lengths.long())

    def _gather(self, entries: Tensors, window: int | None, append: bool) -> list[Any]:
        """Copies out the tokens that this call can see, followed by `entries`, and right-aligned."""
        cells, stores = self.call.history_cells(window, self.ring_size), iter(self.kv_cache)

        def extend(x: Tensor) -> Tensor:
            store, new = next(stores).flatten(0, 1), self.batch.to_padded(x.flatten(2))
            history = store.index_select(0, cells.read.flatten()).unflatten(0, cells.read.shape)
            tail = history[:, -new.shape[1] :]
            tail.copy_(new if self.call.is_decode else torch.where(cells.is_new, new, tail))
            if append:
                store.index_copy_(0, cells.write.flatten(), history[:, -cells.write.shape[1] :].flatten(0, 1))
            return history.unflatten(2, x.shape[2:])

        return each(extend, entries)

    def check_window(self, window: int | None) -> None:
        if window != self.window:
            raise ValueError(f"the cache was filled with a window of {self.window}, but this layer's is {window}")
        if self.call.is_tentative and window is not None and self.ring_size is not None:
            needed = window + self.batch.length - 1
            if window <= self.ring_size < needed:  # a smaller ring is one that has not wrapped yet
                raise ValueError(f"drafts would overwrite the window: its ring has {self.ring_size} of {needed} places")


def _token_at(index: int, x: Tensor) -> Tensor:
    return x[:, index : index + 1] if x.ndim >= 3 else x
