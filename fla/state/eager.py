"""The `MixerState` whose tensors are never overwritten, so that gradients, rollback and offloading work."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla.ops.core.custom_op import infers_on_host
from fla.ops.core.recurrence import Recurrence
from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import DenseKV, KVView, Mask, PackedKV
from fla.ops.softmax.sdpa import attend_to_all
from fla.ops.softmax.varlen import RowFunction, Tensors, each, on_sequences
from fla.state.batch import Batch, token_positions
from fla.state.documents import match_documents
from fla.state.forms import attend_to_history, for_each_sequence, restart_sequences, run_recurrence
from fla.state.layer_cache import FLALayer
from fla.state.packed import PackedCache
from fla.state.protocol import History
from fla.utils.precision import cast
from fla.utils.tree import map_tensors, tensors_in


class Move(NamedTuple):
    """One change of state, which `method(state, *args, **kwargs)` repeats. The arguments are [B, T, ...]."""

    method: Callable[..., Any]
    args: tuple[Tensor, ...]
    kwargs: dict[str, Tensor]


class Call(NamedTuple):
    """A recorded call of a layer."""

    before: FLALayer
    mask: Tensor | None
    moves: list[Move]


class EagerState:
    """`conv`, `recur` and `attend` each read the old state, choose a kernel and note the new state.

    Tensors are in the layout of `batch`. Nothing reaches the cache before `commit`.
    """

    def __init__(
        self,
        batch: Batch,
        layer: FLALayer | None = None,
        keep: bool = False,
        record: bool = False,
        in_place: bool = False,
        after_commit: Callable[[FLALayer], None] | None = None,
    ) -> None:
        self.after_commit = after_commit
        self.in_place = in_place  # nothing else needs the old recurrent state
        self.batch, self.layer, self.keep = batch, layer, keep and layer is not None
        self.past = FLALayer() if layer is None else layer
        self.is_new: Tensor | None = None  # [N], the documents that continue nothing although the cache is filled
        if batch.keeps_cache_packed and self.past.steps:
            self.past = self.past.fork()
            self.past.pack()
        if batch.restarts is not None:
            self._match_documents()
        self.next = self.past.fork()
        self.convolutions: list[Tensor] = []
        can_be_undone = self.keep and not batch.documents and self.past is layer
        self.moves: list[Move] | None = [] if record and can_be_undone else None

    def _match_documents(self) -> None:
        """Gives `past` one sequence for each document of the call."""
        held = self.past.sequences
        matched = None if held is None else match_documents(self.batch, held, self.past.documents_per_row)
        if matched is not None:
            device = tensors_in((self.past.state, self.past.packed))[0].device
            sources = torch.tensor(matched.sources, device=device)
            self.past = self.past.fork()
            self.past.apply(lambda x: x.index_select(0, sources) if x.ndim else x)
            self.is_new = torch.tensor(matched.is_new, device=device) if any(matched.is_new) else None
            if self.past.packed is not None:
                self.past.packed = self.past.packed.continued(sources, self.is_new, self.past.window)

    @property
    def is_blank(self) -> bool:
        """Whether `conv` has no past to read and none to keep. Subclasses have theirs elsewhere."""
        return type(self) is EagerState and not self.keep and self._old("conv_state") is None

    @property
    def kv_entries(self) -> int | None:
        """See `MixerState.kv_entries`."""
        old = self.past.kv_cache
        return len(old or ()) if self.keep or old is not None else None

    def conv(self, convolution: nn.Module, x: Tensor, alone: bool = False) -> Tensor:
        """Runs a `ShortConvolution`. The n-th call owns entry n of `conv_state`; one that is `alone`, all of it."""
        self._record(EagerState.conv, (x,), {"alone": alone}, convolution)
        number = len(self.convolutions)
        old = self.past.state["conv_state"] if number else self._old("conv_state")  # the first call checks them all
        if old is not None and not alone:
            if number >= len(old):
                raise ValueError(f"the cache holds {len(old)} convolution states for a layer with more convolutions")
            old = old[number]
        y, new = self._convolve(convolution, x, old)
        self.convolutions.append(new)
        self.next.state["conv_state"] = new if alone else tuple(self.convolutions)
        return y

    def _convolve(self, convolution: Any, x: Tensor, old: Tensor | None) -> tuple[Tensor, Tensor]:
        if old is not None:
            may_step = self._is_plain_step(x) and hasattr(convolution, "step_on_host")
            if may_step and (stepped := convolution.step_on_host(x, old)) is not None:
                return stepped
            if not torch.is_grad_enabled():
                old = old.clone()  # the one-token route writes in place
            if self.is_new is not None:
                old = old.masked_fill(self.is_new[:, None, None], 0)
        return convolution(x, cache=old, output_final_state=self.keep, cu_seqlens=self.batch.cu_seqlens)

    def recur(self, recurrence: Recurrence, *inputs: Any, initial_state: Any = None, **options: Any) -> Any:
        """Runs a recurrence. Among `options`, tensors with three or more axes are per token, like `inputs`.

        A parameter with that many axes must be bound into the recurrence's functions instead.
        """
        self._record(partial(EagerState.recur, initial_state=initial_state), inputs, options, recurrence)
        old = recurrence.read(self._old)
        if old is not None and self.is_new is not None:
            old = restart_sequences(recurrence, old, self.is_new, inputs, options, initial_state)
        elif old is None and initial_state is not None:
            old = for_each_sequence(initial_state, self.batch.sequences)
        o, new = run_recurrence(recurrence, old, self.batch, inputs, options, self.keep, self.in_place)
        self.next.state.update(recurrence.entries(new))
        return o

    def positions(self, x: Tensor) -> Tensor:
        """For each token of `x`, the real tokens before it in its sequence, cached ones included: [B or 1, T]."""
        if self.moves is not None:
            self._record(EagerState.positions, (x.flatten(2)[..., :1],), {})
        return token_positions(x, self._count_tokens(), self.batch.cu_seqlens)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """Causal softmax attention over the cached and the new keys. All are [B, T, heads, width]."""
        if window is None and self._is_plain_step(q) and self._continues_kv_cache(q, k, v):
            keys, values = self.next.append((k.flatten(2), v.flatten(2)), None)
            shape = (*keys.shape[:2], *k.shape[2:])
            return cast(attend_to_all(q, keys.view(shape), values.view(shape), q.shape[3] ** -0.5), q.dtype)
        return self.keys(k, v, window)(q)

    def _is_plain_step(self, x: Tensor) -> bool:
        """Whether a CPU decodes one token of each row, where the general path would cost more than the arithmetic."""
        if not infers_on_host(x) or type(self) is not EagerState or x.shape[:2] != (self.batch.rows, 1):
            return False
        return self.batch.cu_seqlens is None and self.is_new is None and x.numel() > 0

    def _continues_kv_cache(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        """Whether q sees all of a KV cache without padding, and fits k and v. The general path explains a misfit."""
        past, old = self.past, self.past.state["attn_state"]
        if old is None or self.moves is not None or past.packed is not None or past.window is not None:
            return False
        if past.lengths is not None or self.batch.real_before is not None or not q.dtype == k.dtype == v.dtype:
            return False
        if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or k.numel() == 0:
            return False
        rows, _, heads, width = q.shape
        return k.shape == (rows, 1, k.shape[2], width) and heads % k.shape[2] == 0 and old[0].shape[0] == rows

    def keys(self, k: Tensor, v: Tensor, window: int | None = None) -> Callable[[Tensor], Tensor]:
        """The first half of `attend`: stores k and v, and returns a function that any number of queries may call."""
        batch, (kv, _, cu_seqlens), mask = self.batch, self.kv_view((k, v), window), Mask(window=window)

        def read(q: Tensor) -> Tensor:
            if q.shape[1] == 0:
                return q.new_zeros(*q.shape[:3], v.shape[3])
            if isinstance(kv, PackedKV):
                return attention(q, kv, mask, cu_seqlens=cu_seqlens)
            return batch.from_padded(attention(batch.to_padded(q), kv, mask), q.shape[1])

        return read

    def attend_with(
        self, function: RowFunction, queries: Tensors, steps: Tensors, window: int | None = None, append: bool = True
    ) -> Tensor:
        """See `MixerState.attend_with`."""
        state = self if append else EagerState(self.batch, self.layer)
        if state.past.packed is not None:
            tensors, cu_keys = state._extend_packed(steps, window)
            return on_sequences(function, queries, tensors, self.batch.host_cu_seqlens, cu_keys.tolist())
        return attend_to_history(function, queries, steps, state.history(steps, window), self.batch)

    def kv_view(
        self,
        entries: Tensors,
        window: int | None = None,
        append: bool = True,
        gathers_prefill: bool = False,
        follows_longest: bool = False,
    ) -> KVView:
        """See `MixerState.kv_view`."""
        state, cu_seqlens = self if append else EagerState(self.batch, self.layer), self.batch.cu_seqlens
        if state.past.packed is not None:
            (k, v, *extras), cu_keys = state._extend_packed(entries, window)
            return KVView(PackedKV(k, v, cu_keys), tuple(extras), cu_seqlens)
        history = state.history(entries, window)
        if history is None:
            k, v, *extras = entries
            return KVView(DenseKV(k, v) if cu_seqlens is None else PackedKV(k, v, cu_seqlens), tuple(extras))
        k, v, *extras = history.tensors
        return KVView(DenseKV(k, v, history.lengths), tuple(extras), cu_seqlens)

    def history(self, entries: Tensors, window: int | None = None) -> History | None:
        if self.past.packed is not None:
            self.past.unpack()
            self.next.state["attn_state"], self.next.packed = self.past.state["attn_state"], None
        tensors = self._history(entries, window)
        return None if tensors is None else History(tensors, self.next.lengths)

    def keys_for_last_tokens(self, k: Tensor, v: Tensor) -> Callable[[Tensor], Tensor]:
        """After `positions` and any `keys(k, v)`: attends with one query [N, 1, heads, width] for each sequence."""
        layer = self.next.fork()
        layer.unpack()
        stored = layer.state["attn_state"]
        k, v = [x.unflatten(2, k.shape[2:]) for x in stored] if stored else [self.batch.to_padded(x) for x in (k, v)]
        return lambda q: attention(q, DenseKV(k, v, self.next.lengths), Mask())

    def overwrite(self, **states: Any) -> None:
        """Stores states that were computed elsewhere. Their inputs are unknown, so this call cannot be cropped."""
        self.next.state.update(states)
        self.moves = None

    def commit(self) -> None:
        if self.layer is not None and self.keep:
            self._store(self.layer)
        if self.layer is not None and self.after_commit is not None:
            self.after_commit(self.layer)

    def _store(self, layer: FLALayer) -> None:
        self.next.seen += self.batch.length
        self.next.documents_per_row = self.batch.documents_per_row
        if self.moves is None:
            self.next.tape = ()
        else:
            before = layer.fork()
            before.tape = ()
            self.next.tape += (Call(before, self.batch.mask, self.moves),)
        layer.restore(self.next)

    def _old(self, key: str) -> Any:
        old = self.past.state[key]
        if old is None and self.past.is_initialized and (key == "attn_state") != (self.past.kv_cache is not None):
            raise ValueError(f"the cache holds no `{key}` for this layer: another kind of layer filled it")
        return map_tensors(self._check_sequences, old)

    def _check_sequences(self, x: Tensor) -> Tensor:
        if x.shape[0] != self.batch.sequences:
            raise ValueError(f"the cache holds {x.shape[0]} sequences, but the input has {self.batch.sequences}")
        return x

    def _count_tokens(self) -> Tensor | int:
        """Notes the real tokens of each sequence after this call, and returns those before it."""
        earlier: Tensor | int = self.past.seen
        if self.past.lengths is not None:
            earlier = self._check_sequences(self.past.lengths)
        elif self.batch.real_before is not None:  # entries that came through `update` carry no lengths
            earlier = self.batch.real_before
        if self.is_new is not None:
            earlier = torch.where(self.is_new, 0, earlier)
        if self.batch.cu_seqlens is not None:
            self.next.lengths = earlier + self.batch.cu_seqlens.diff().long()
        elif isinstance(earlier, Tensor):
            self.next.lengths = earlier + self.batch.length
        return earlier

    def _history(self, entries: Tensors, window: int | None) -> list[Any] | None:
        """Appends `entries`, and returns them behind the cached ones, or None if there are no cached ones."""
        has_history = self._old("attn_state") is not None
        if has_history:
            self._check_window(window)
        if not has_history and not self.keep:
            return None
        new = tuple(x.flatten(2) for x in entries if x is not None)
        if not has_history and self.batch.keeps_cache_packed:
            self._keep_packed(new, window)
            return None
        joined = iter(self._extend(*new, window=window))
        return each(lambda x: next(joined).unflatten(2, x.shape[2:]), entries) if has_history else None

    def _keep_packed(self, new: tuple[Tensor, ...], window: int | None) -> None:
        assert self.batch.cu_seqlens is not None
        self._count_tokens()
        self.next.window = window
        self.next.packed = PackedCache.of_documents(new, self.batch.cu_seqlens)

    def _extend_packed(self, entries: Tensors, window: int | None) -> tuple[list[Any], Tensor]:
        """Appends `entries` to a packed KV cache, and returns all of it with its `cu_seqlens`."""
        assert self.past.packed is not None and self.batch.cu_seqlens is not None
        new = tuple(x.flatten(2) for x in entries if x is not None)
        self._check_sequences(self.past.packed.counts)
        self._check_window(window)
        self.past.check_attention(new, window)
        self._count_tokens()
        packed, cu_keys = self.past.packed.extended(new, self.batch.cu_seqlens, window)
        self.next.packed, self.next.window, joined = packed, window, iter(packed.tensors)
        return each(lambda x: next(joined).unflatten(2, x.shape[2:]), entries), cu_keys

    def _check_window(self, window: int | None) -> None:
        if self.past.window not in (None, window):
            raise ValueError(f"the cache was cut to a window of {self.past.window}, but this layer's is {window}")

    def _extend(self, *new: Tensor, window: int | None) -> tuple[Tensor, ...]:
        """Extends the KV cache, and returns the old and the new tokens, right-aligned."""
        self._record(EagerState._extend, new, {"window": window})
        self._count_tokens()
        new, cu_seqlens = tuple(self.batch.to_padded(x) for x in new), self.batch.cu_seqlens
        if cu_seqlens is None or self.past.steps == 0:
            return self.next.append(new, window)
        # Sequences that got fewer tokens than the longest shift their history right, to close the gap.
        self.past.check_attention(new, window)
        total, width = self.past.steps + new[0].shape[1], new[0].shape[1]
        column, counts = torch.arange(total, device=cu_seqlens.device), cu_seqlens.diff()[:, None]
        source = torch.where(column >= total - counts, column, column - width + counts).clamp_min(0)
        pairs = zip(self.past.state["attn_state"], new, strict=True)
        joined = tuple(torch.cat(pair, 1).take_along_dim(source[:, :, None], 1) for pair in pairs)
        self.next.keep(joined, window)
        return joined

    def _record(self, method: Callable[..., Any], inputs: tuple[Tensor, ...], options: dict, *fixed: Any) -> None:
        if self.moves is not None:
            per_token = {name: x for name, x in options.items() if isinstance(x, Tensor) and x.ndim >= 3}
            settings = {name: x for name, x in options.items() if name not in per_token}
            args, kwargs = map_tensors(self.batch.unpack, (inputs, per_token))
            self.moves.append(Move(partial(_repeat, method, fixed, settings), args, kwargs))


LayerState = EagerState  # its earlier public name


def _repeat(method: Callable[..., Any], fixed: tuple, settings: dict, state: EagerState, /, *a: Any, **k: Any) -> None:
    method(state, *fixed, *a, **settings, **k)
