"""One layer's states between calls."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.state import offload as transfer
from fla.state.packed import PackedCache
from fla.utils.tree import map_tensors, tensors_in

KEYS = ("recurrent_state", "attn_state", "conv_state", "ffn_state")
_SPARE_TOKENS = 16


class Room(NamedTuple):
    """Buffers with free space after `end`. They count only while `shown`, a view of them, is the KV cache."""

    shown: tuple[Tensor, ...]
    buffers: tuple[Tensor, ...]
    end: int


class FLALayer:
    """One layer's states and token count.

    No stored value is ever overwritten: a call replaces tensors, or appends to free room after them. So `fork` is
    a snapshot that copies nothing, which is what undoes a failed call and rolls back rejected tokens.

    Args:
        seen_tokens: The count that it starts from.
    """

    is_compileable = False
    documents_per_row: tuple[int, ...] | None = None  # how the last call's rows were divided into these sequences
    packed: PackedCache | None = None  # stands for `attn_state` until `unpack`

    def __init__(self, seen_tokens: int = 0) -> None:
        self.state: dict[str, Any] = dict.fromkeys(KEYS)
        self.seen = seen_tokens  # with padding, and with tokens that have left the window
        self.window: int | None = None
        # Real tokens seen by each sequence, if not `seen`. They are right-aligned in the KV cache.
        self.lengths: Tensor | None = None
        self.room: Room | None = None
        self.tape: tuple[Any, ...] = ()  # the recorded calls that `crop` can undo, oldest first
        self.home: torch.device | None = None  # where offloaded states belong

    def update(
        self,
        recurrent_state: Any = None,
        attn_state: Sequence[Tensor] | None = None,
        conv_state: Any = None,
        ffn_state: Any = None,
        offset: int | None = 1,
        cache_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Appends `attn_state`, replaces the other states unless they are None, and returns the live dict."""
        self.prefetch()
        if attn_state is not None:
            self.append(attn_state, (cache_kwargs or {}).get("window_size", self.window))
            offset = attn_state[0].shape[1]
            self.lengths = None if self.lengths is None else self.lengths + offset
        given = {"recurrent_state": recurrent_state, "conv_state": conv_state, "ffn_state": ffn_state}
        self.state.update({key: value for key, value in given.items() if value is not None})
        self.seen += offset or 0
        self.tape = ()  # the inputs behind these states are unknown
        return self.state

    def append(self, new: Sequence[Tensor], window: int | None) -> tuple[Tensor, ...]:
        """Extends the KV cache and keeps its last `window` tokens. Returns all of it, as it was before that cut."""
        self.check_attention(new, window)
        held, added = self.steps, new[0].shape[1]
        old, room = self.state["attn_state"] if held else None, self.room
        overflows = window is not None and added > max(window, _SPARE_TOKENS)
        # Autograd and the compiler need their inputs left alone.
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or overflows:
            joined = tuple(new) if old is None else tuple(torch.cat(pair, 1) for pair in zip(old, new, strict=True))
            self.keep(joined, window)
            return joined
        if room is None or room.shown is not old or not _has_space(room, added):
            capacity = (held + added) * 3 // 2 + _SPARE_TOKENS
            buffers = tuple(x.new_empty(x.shape[0], capacity, *x.shape[2:]) for x in new)
            for buffer, x in zip(buffers, old or (), strict=False):
                buffer[:, :held] = x
            room = Room((), buffers, held)
        end = room.end + added
        for buffer, x in zip(room.buffers, new, strict=True):
            buffer.narrow(1, room.end, added).copy_(x)
        joined = tuple(buffer.narrow(1, room.end - held, held + added) for buffer in room.buffers)
        shown = joined if window is None else tuple(x[:, -window:] for x in joined)
        self.state["attn_state"], self.window, self.room = shown, window, Room(shown, room.buffers, end)
        return joined

    def keep(self, steps: tuple[Tensor, ...], window: int | None) -> None:
        """Makes the last `window` tokens of `steps`, each [N, S, width], the KV cache."""
        if window is not None and steps[0].shape[1] > window:
            steps = tuple(x[:, -window:].clone() for x in steps)  # a view would keep a whole prompt alive
        self.state["attn_state"], self.window, self.room = steps, window, None

    def check_attention(self, new: Sequence[Tensor], window: int | None) -> None:
        if not isinstance(new, tuple | list) or not new or not all(isinstance(x, Tensor) and x.ndim > 1 for x in new):
            raise TypeError("`attn_state` must be a tuple of tensors, each [sequences, tokens, ...]")
        if any(x.shape[:2] != new[0].shape[:2] for x in new):
            raise ValueError(f"the tensors of `attn_state` differ in sequences or tokens: {[x.shape for x in new]}")
        if window is not None and window < 1:
            raise ValueError(f"`window_size` must be positive, got {window}")
        old = self.kv_cache
        if old is not None and old[0].shape[1] and _describe(old) != _describe(new):
            raise ValueError(f"the cache holds attention state {_describe(old)}, which {_describe(new)} cannot extend")

    @property
    def kv_cache(self) -> tuple[Tensor, ...] | None:
        """The tensors of the KV cache, whether it is packed or not."""
        return self.state["attn_state"] if self.packed is None else self.packed.tensors

    @property
    def steps(self) -> int:
        """The number of tokens in the KV cache."""
        return 0 if self.state["attn_state"] is None else self.state["attn_state"][0].shape[1]

    @property
    def is_initialized(self) -> bool:
        return self.packed is not None or any(value is not None for value in self.state.values())

    @property
    def is_sliding(self) -> bool:
        return self.window is not None

    @property
    def is_croppable(self) -> bool:
        """Whether tokens can be dropped by slicing alone."""
        only_attention = all(value is None for key, value in self.state.items() if key != "attn_state")
        return not self.is_initialized or (only_attention and self.lengths is None and self.steps == self.seen)

    def get_seq_length(self, cache_position: Any = None) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return self.window or -1

    get_max_cache_shape = get_max_length

    def get_mask_sizes(self, query_length: int | Tensor) -> tuple[int, int]:
        """Returns the number of keys that a call of that many tokens attends to, and the position of the first."""
        new = query_length.shape[0] if isinstance(query_length, Tensor) else query_length
        old = self.seen if self.window is None else min(self.seen, self.window - 1)
        return old + new, self.seen - old

    @property
    def sequences(self) -> int | None:
        """The number of sequences, or None while there is no state."""
        if self.packed is not None:
            return len(self.packed.counts)
        return next((x.shape[0] for x in tensors_in(self.state) if x.ndim), None)

    def fork(self) -> "FLALayer":
        other = FLALayer()
        other.restore(self)
        return other

    def restore(self, other: "FLALayer") -> None:
        self.state.update(other.state)  # callers may hold the dict
        # Field by field, as torch 2.11 compiles neither `copy.copy` nor an update of `vars`.
        self.seen, self.window, self.lengths = other.seen, other.window, other.lengths
        self.room, self.tape, self.home = other.room, other.tape, other.home
        self.documents_per_row, self.packed = other.documents_per_row, other.packed

    def pack(self) -> None:
        """The inverse of `unpack`."""
        if self.state["attn_state"] is not None:
            self.packed = PackedCache.of_padded(self.state["attn_state"], self.lengths)
            self.state["attn_state"], self.room = None, None

    def unpack(self) -> None:
        """Pads `packed` documents to the longest one. That can take far more memory, so it waits for a reader."""
        if self.packed is not None:
            with torch.set_grad_enabled(any(x.requires_grad for x in self.packed.tensors)):
                self.keep(self.packed.padded(self.window), self.window)
            self.packed = None

    def apply(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replaces every tensor of the states, but not those of `packed`."""
        state, self.lengths = map_tensors(function, (self.state, self.lengths))
        self.state.update(state)
        self.room = None

    def reset(self) -> None:
        self.restore(FLALayer())

    def offload(self, wait: bool = True) -> None:
        """Moves the states to pinned host memory. Unless `wait`, they may not be read before `transfer.finish`."""
        self.unpack()
        device = next((x.device for x in tensors_in(self.state) if not x.is_cpu), None)
        if device is not None:
            with transfer.side_stream(device):
                self.apply(transfer.to_host)
            self.home = device
            if wait:
                transfer.finish(device)

    def prefetch(self, wait: bool = True) -> None:
        """Brings offloaded states back. Unless `wait`, they may not be used before `transfer.join`."""
        device = self.home
        if device is not None:
            with transfer.side_stream(device) as consumer:
                self.apply(lambda x: transfer.to_device(x, device, consumer))
            self.home = None
            if wait:
                transfer.join(device)


def _has_space(room: Room, added: int) -> bool:
    writable = torch.is_inference_mode_enabled() or not room.buffers[0].is_inference()
    return writable and room.end + added <= room.buffers[0].shape[1]


def _describe(entries: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [([x.shape[0], "tokens", *x.shape[2:]], x.dtype, x.device) for x in entries]
