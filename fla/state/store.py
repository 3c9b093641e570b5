"""The states of all layers. `fla.models.utils.Cache` adds what transformers asks of a cache."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from fla.state import offload as transfer
from fla.state.batch import Batch, shapes_are_fixed
from fla.state.eager import Call, EagerState
from fla.state.layer_cache import FLALayer
from fla.state.origin import Origin
from fla.state.rollback import roll_back
from fla.state.token_log import UNKNOWN, TokenLog
from fla.utils.checks import INTEGERS, check_tensor
from fla.utils.tree import map_tensors, tensors_in


class Borrower(Protocol):
    """Holds a store's states in buffers of its own, and has advanced them by `steps` tokens."""

    steps: int

    def give_back(self, layers: list[FLALayer]) -> None: ...

    def reorder(self, indices: Tensor) -> bool: ...


class StateStore:
    """The `StateProvider` that keeps each layer's past in an `FLALayer`."""

    _tokens = TokenLog()
    advances_by_default = False  # whether a call that leaves `use_cache` open stores its tokens, even in training

    def __init__(self, seen_tokens: int = 0, offloading: bool = False) -> None:
        if isinstance(seen_tokens, bool) or not isinstance(seen_tokens, int) or seen_tokens < 0:
            raise ValueError(f"`seen_tokens` must be a count of tokens, got {seen_tokens!r}")
        self.offloading = offloading
        self._layers: list[FLALayer] = []
        self._start = seen_tokens
        self._recording = False
        self._origin: Origin | None = None
        self._borrower: Borrower | None = None
        self._copying_on: set[torch.device] = set()
        self._ahead: FLALayer | None = None  # being prefetched

    @property
    def layers(self) -> list[FLALayer]:
        self.reclaim()
        for layer in self._layers:
            layer.unpack()
        return self._layers

    @property
    def is_recording(self) -> bool:
        """Whether calls are recorded for `crop`: see `activate_past_recording`."""
        return self._recording

    @property
    def origin(self) -> Origin | None:
        """Describes the model that filled this cache, if that is known."""
        return self._origin

    def set_origin(self, origin: Origin) -> None:
        self._origin = origin

    def check_origin(self, origin: Origin, layers: int) -> None:
        """Raises unless the model that `origin` describes, which stores `layers` layers, can continue this cache."""
        if self._origin is not None:
            origin.check_continues(self._origin)
        elif self.get_seq_length() > self._start and len(self) != layers:
            raise ValueError(f"the cache comes from another model: it has {len(self)} layers, not {layers}")

    def log_input(self, input_ids: Tensor | None, batch: Batch) -> None:
        """Remembers the ids [B, T] that a model has just read, if it was given any, for `check_history`."""
        if batch.documents:
            self._tokens = TokenLog()
        elif input_ids is not None and not shapes_are_fixed(input_ids):
            ids = input_ids.to(torch.long, copy=True)
            self.log_tokens(ids if batch.mask is None else ids.where(batch.mask.to(ids.device), UNKNOWN))

    def log_tokens(self, ids: Tensor) -> None:
        """`log_input` without a copy, for real tokens. They must not change before `copy_logged_tokens`."""
        self._tokens = self._tokens.extended(ids, max(self.get_seq_length() - ids.shape[1], 0))

    def copy_logged_tokens(self) -> None:
        self._tokens = self._tokens.map(lambda x: x)

    def check_history(self, input_ids: Tensor, attention_mask: Tensor) -> None:
        """Raises if `input_ids`, the last columns of `attention_mask`, differ from what this cache has read."""
        self._tokens.cropped(self.get_seq_length()).check_history(input_ids, attention_mask)

    def lend(self, borrower: Borrower) -> None:
        """Notes that `borrower` has taken the states. Any read of them ends the loan."""
        self._borrower = borrower

    def is_lent_to(self, borrower: Borrower) -> bool:
        return self._borrower is borrower

    def reclaim(self) -> None:
        """Ends a loan, if there is one."""
        if self._borrower is not None:
            borrower, self._borrower = self._borrower, None
            borrower.give_back(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, layer_idx: int) -> dict[str, Any]:
        if not -len(self) <= layer_idx < len(self):
            raise KeyError(f"the cache has {len(self)} layers, so there is no layer {layer_idx}")
        return self.layers[layer_idx].state

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (layer.state for layer in self.layers)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_layers": self.layers, "_borrower": None}

    def __copy__(self) -> "StateStore":
        """An independent cache. Gradients flow from its states to whatever computed ours."""
        other = object.__new__(type(self))
        vars(other).update(self.__getstate__(), _copying_on=set())
        other._layers = [layer.fork() for layer in other._layers]
        other._map_states(torch.clone)
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "StateStore":
        if any(not x.is_leaf for layer in self.layers for x in tensors_in(layer.state)):
            raise RuntimeError(
                "cannot deep-copy a cache that was filled with gradients on: fill it under `torch.no_grad()`, "
                "or use `copy.copy`, which is independent too"
            )
        other = memo[id(self)] = object.__new__(type(self))
        vars(other).update(copy.deepcopy(self.__getstate__(), memo))
        return other

    def get_seq_length(self, layer_idx: int | None = 0, cache_position: Any = None) -> int:
        """Tokens seen, padding included."""
        if (layer_idx or 0) >= len(self):
            return self._start
        return self._layers[layer_idx or 0].seen + (0 if self._borrower is None else self._borrower.steps)

    def update(
        self,
        recurrent_state: Any = None,
        attn_state: Sequence[Tensor] | None = None,
        conv_state: Any = None,
        ffn_state: Any = None,
        layer_idx: int = 0,
        offset: int | None = 1,
        cache_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """For layers that manage their own state: see `FLALayer.update`."""
        if self.offloading:
            raise NotImplementedError("`offloading=True` needs layers built on `Mixer`; call `offload` and `prefetch`")
        layers = len(self)
        try:
            return self.layer(layer_idx).update(
                recurrent_state, attn_state, conv_state, ffn_state, offset, cache_kwargs
            )
        except Exception:
            del self._layers[layers:]
            raise

    def layer(self, layer_idx: int) -> FLALayer:
        """Returns one layer's entry, and adds empty ones up to it if the cache is shorter."""
        layer = self._entry(layer_idx)
        layer.unpack()
        return layer

    def _entry(self, layer_idx: int) -> FLALayer:
        """`layer`, which may be packed."""
        if not isinstance(layer_idx, int) or layer_idx < 0:
            raise ValueError(f"a layer that uses a cache needs a `layer_idx` of 0 or more, got {layer_idx}")
        self.reclaim()
        while len(self._layers) <= layer_idx:
            self._layers.append(FLALayer(self._start))
        return self._layers[layer_idx]

    def open_layer(self, layer_idx: int, batch: Batch, keep: bool) -> EagerState:
        """See `StateProvider`."""
        layer = self._entry(layer_idx) if batch.keeps_cache_packed else self.layer(layer_idx)
        fetched = layer.home is not None or layer is self._ahead  # so its snapshots hold the host's copy
        if self.offloading:
            self._finish_copies()  # a host that ran ahead would claim memory for every layer
        layer.prefetch()
        if self.offloading and layer_idx + 1 < len(self) and self._layers[layer_idx + 1].home is not None:
            self._ahead = self._layers[layer_idx + 1]
            self._note_copy(self._ahead.home)
            self._ahead.prefetch(wait=False)
        in_place = fetched and keep and not self._recording
        return EagerState(batch, layer, keep, self._recording, in_place, self._send_home if self.offloading else None)

    def _send_home(self, layer: FLALayer) -> None:
        layer.offload(wait=False)
        self._note_copy(layer.home)

    def _note_copy(self, device: torch.device | None) -> None:
        if device is not None:
            self._copying_on.add(device)

    def _finish_copies(self) -> None:
        self._ahead = None
        while self._copying_on:
            transfer.finish(self._copying_on.pop())

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Undoes its body's changes if the body fails. Afterwards no copy to the host is still in flight."""
        if torch.compiler.is_compiling():  # a compiled call changes objects only once it has succeeded
            yield
            return
        self.reclaim()
        origin, tokens, before = self._origin, self._tokens, [layer.fork() for layer in self._layers]
        try:
            yield
        except BaseException:
            self._origin, self._tokens, self._borrower = origin, tokens, None
            del self._layers[len(before) :]
            for layer, fork in zip(self._layers, before, strict=True):
                layer.restore(fork)
            raise
        finally:
            self._finish_copies()

    def reset(self) -> None:
        self.reclaim()
        self._start, self._origin, self._tokens = 0, None, TokenLog()
        for layer in self._layers:
            layer.reset()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._borrower is None or not self._borrower.reorder(beam_idx):
            self.batch_select_indices(beam_idx)
        else:
            self._tokens = self._tokens.map(lambda x: x.index_select(0, beam_idx.to(x.device)))

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        """Keeps the sequences that `indices` lists, in that order, or those for which it is true."""
        chosen = torch.as_tensor(indices).cpu()
        check_tensor("indices", chosen, ["N"], dtypes=(*INTEGERS, torch.bool))
        if self.batch_size is not None:
            chosen = torch.arange(self.batch_size, device="cpu")[chosen]  # out of range fails here, not on a GPU
            chosen_on = cache(lambda device: chosen.to(device))
            self._along_sequences(lambda x: x.index_select(0, chosen_on(x.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if repeats < 1:
            raise ValueError(f"`repeats` must be positive, got {repeats}")
        self._along_sequences(lambda x: x.repeat_interleave(repeats, 0))

    def _along_sequences(self, change: Callable[[Tensor], Tensor]) -> None:
        with self.transaction():
            self._map_states(lambda x: change(x) if x.ndim else x)
            self._tokens = self._tokens.map(change)
            for layer in self._layers:
                layer.documents_per_row = None

    def _map_states(self, function: Callable[[Tensor], Tensor], is_elementwise: bool = False) -> None:
        """Replaces every tensor of the states and of the recorded calls. An elementwise function needs no padding."""
        self.reclaim()
        for layer in self._layers if is_elementwise else self.layers:
            layer.apply(function)
            layer.packed = map_tensors(function, layer.packed)
            tape = tuple(Call(call.before.fork(), *map_tensors(function, call[1:])) for call in layer.tape)
            for call in tape:
                call.before.apply(function)
            layer.tape = tape

    @property
    def batch_size(self) -> int | None:
        """The number of sequences, or None while there is no state."""
        self.reclaim()
        return next((layer.sequences for layer in self._layers if layer.sequences is not None), None)

    def activate_past_recording(self, **hints: Any) -> None:
        """From now on `crop` can go back to this point, or to the previous `crop`. No size hint is needed."""
        self._recording = True

    def deactivate_past_recording(self) -> None:
        self._recording = False
        for layer in self.layers:
            layer.tape = ()

    def crop(self, max_length: int) -> None:
        """Keeps the first `max_length` tokens. Zero or less drops that many of the newest."""
        length, seen = int(max_length), self.get_seq_length()
        if length < -seen:
            raise ValueError(f"cannot drop {-length} tokens from a cache of {seen}")
        with self.transaction():
            for layer in self.layers:
                roll_back(layer, length if length > 0 else max(layer.seen + length, 0))
                layer.tape = ()
            if self.offloading:
                self.offload()
        self._tokens = self._tokens.cropped(self.get_seq_length())
        self._start = min(self._start, length if length > 0 else seen + length)

    def offload(self, layer_idx: int | None = None, only_non_sliding: bool = False) -> None:
        """Moves one layer's states, or all, to pinned host memory. A later call of the model fetches them."""
        for layer in self._chosen(layer_idx, only_non_sliding):
            layer.offload()

    def prefetch(self, layer_idx: int | None = None, only_non_sliding: bool = False) -> None:
        for layer in self._chosen(layer_idx, only_non_sliding):
            layer.prefetch()

    def _chosen(self, layer_idx: int | None, only_non_sliding: bool) -> list[FLALayer]:
        if layer_idx is not None:
            self[layer_idx]  # raises for an unknown layer
        layers = self.layers if layer_idx is None else [self._layers[layer_idx]]
        return [layer for layer in layers if not (only_non_sliding and layer.is_sliding)]
