"""A cache's states, moved into a pool for the decode steps of one `generate`, and moved back afterwards."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla._compat.torch_internals import copy_all
from fla.state.batch import Batch
from fla.state.layer_cache import KEYS, FLALayer
from fla.state.pool import RINGS, LayerTensors, StateLayout, StatePool
from fla.state.slots import SlotBatch
from fla.utils.tree import clone_tensors, tensors_in

_SMALLEST_RING = 256


class Headroom(NamedTuple):
    """What a pool's rings must hold beyond the tokens that a cache has.

    Attributes:
        tokens: The new tokens that fit before a larger pool is needed.
        tentative: The tokens that a step writes before it knows which of them stay.
    """

    tokens: int = 1
    tentative: int = 0

    def ring_size(self, layer: FLALayer) -> int:
        """A power of two, so that a growing history needs few pools, until it reaches the window."""
        size = max(_SMALLEST_RING, 1 << (layer.steps + self.tokens + self.tentative - 1).bit_length())
        return size if layer.window is None else min(size, layer.window + self.tentative)

    def grows(self, layer: FLALayer) -> bool:
        return bool(layer.steps) and self.ring_size(layer) - self.tentative != layer.window


def _without_rings(states: Iterable[LayerTensors]) -> list[LayerTensors]:
    return [{**state, RINGS: None} for state in states]


def pool_key(layers: list[FLALayer], sequences: int, device: torch.device, headroom: Headroom) -> Hashable | None:
    """A key that is equal for caches that fit the same pool, or None if these layers fit no pool of that size."""
    shapes: list[Any] = [sequences]
    for layer in layers:
        if layer.seen != layers[0].seen:
            return None
        if layer.steps and layer.steps < min(layer.seen, layer.window or layer.seen):
            return None  # a ring would need keys that this cache never got
        for key, value in layer.state.items():
            ring = (headroom.ring_size(layer), layer.window) if key == RINGS else None
            for x in tensors_in(value):
                if x.shape[:1] != (sequences,) or x.device != device:
                    return None
                shapes.append((x.dtype, ring, x.shape[2 if ring else 1 :]))
    # A block without a mixer has no state, but some layer must have one.
    return (device, *shapes) if any(layer.is_initialized for layer in layers) else None


class LoanedStates:
    """The `Borrower` of a cache. Sequence n has slot n, and each KV cache is a ring.

    Attributes:
        where: The `SlotBatch` of every step.
        steps: The steps since `take`, which the caller counts.
        most_steps: Any more would overwrite a key that is still needed.
    """

    def __init__(self, like: list[FLALayer], sequences: int, device: torch.device, headroom: Headroom) -> None:
        self.pool = StatePool(StateLayout(like, headroom.ring_size), sequences)
        self.seen = torch.zeros(sequences, dtype=torch.long, device=device)
        longest = max((headroom.ring_size(layer) for layer in like if layer.steps), default=0)
        self.where = SlotBatch(Batch(sequences, headroom.tentative or 1), self.seen, longest, advances_seen=True)
        self.steps = 0
        self.most_steps = 0.0
        self._guests: Sequence[FLALayer] = ()
        self._is_padded = False
        self._held: list[int] = []  # the columns of each layer's KV cache at `take`

    def take(self, layers: list[FLALayer], headroom: Headroom, guests: Sequence[FLALayer] = ()) -> None:
        """Moves in a cache's `layers`, and then a drafter's. Together they must have this pool's `pool_key`."""
        layers, self._guests = [*layers, *guests], guests
        lengths = next((layer.lengths for layer in layers if layer.lengths is not None), None)
        self.seen[:] = layers[0].seen if lengths is None else lengths
        self._is_padded, self._held = lengths is not None, [layer.steps for layer in layers]
        free = [headroom.ring_size(layer) - layer.steps for layer in layers if headroom.grows(layer)]
        self.steps, self.most_steps = 0, min(free, default=float("inf"))
        copy_all(tensors_in(_without_rings(self.pool.states)), tensors_in(_without_rings(x.state for x in layers)))
        for pooled, layer in zip(self.pool.states, layers, strict=True):
            if pooled[RINGS]:
                cells = self._last_cells(layer.steps, pooled[RINGS][0].shape[1])
                for ring, x in zip(pooled[RINGS], layer.state[RINGS], strict=True):
                    ring.zero_()[cells] = x  # a gathered history reads the other cells as padding
            layer.state.update(dict.fromkeys(KEYS))
            layer.room = None

    def give_back(self, layers: list[FLALayer]) -> None:
        layers, self._guests = [*layers, *self._guests], ()
        clones = clone_tensors(_without_rings(self.pool.states))
        for pooled, clone, layer, held in zip(self.pool.states, clones, layers, self._held, strict=True):
            layer.state.update(clone)
            layer.seen += self.steps
            if pooled[RINGS]:
                size = pooled[RINGS][0].shape[1]
                cells = self._last_cells(min(held + self.steps, size), size)
                layer.keep(tuple(ring[cells] for ring in pooled[RINGS]), layer.window)
            if layer.lengths is not None:
                layer.lengths = self.seen.clone()

    def reorder(self, indices: Tensor) -> bool:
        if indices.shape != self.seen.shape or indices.dtype == torch.bool:
            return False
        indices = indices.to(self.seen.device)
        for x in tensors_in((self.pool.states, self.seen if self._is_padded else None)):
            x.copy_(x.index_select(0, indices))
        return True

    def _last_cells(self, count: int, ring_size: int) -> tuple[Tensor, Tensor]:
        """Indexes each sequence's last `count` positions in a ring. Left padding lands on cells that are not in use."""
        slots = torch.arange(len(self.seen), device=self.seen.device)[:, None]
        return slots, (self.seen[:, None] + torch.arange(-count, 0, device=self.seen.device)) % ring_size
