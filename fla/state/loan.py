"""A cache's states, moved into a pool for the decode steps of one `generate`, and moved back afterwards."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fla.state.batch import Batch
from fla.state.layer_cache import KEYS, FLALayer
from fla.state.pool import RINGS, LayerTensors, StateLayout, StatePool
from fla.state.slots import SlotBatch
from fla.utils.tree import map_tensors, tensors_in

_SMALLEST_RING = 256


def _ring_size(layer: FLALayer) -> int:
    """A power of two, so that a growing history needs few pools, until it reaches the window."""
    size = max(_SMALLEST_RING, 1 << layer.steps.bit_length())
    return min(size, layer.window or size)


def _without_rings(state: LayerTensors) -> LayerTensors:
    return {**state, RINGS: None}


def pool_key(layers: list[FLALayer], sequences: int, device: torch.device) -> Hashable | None:
    """A key that is equal for caches that fit the same pool, or None if these layers fit no pool of that size."""
    shapes: list[Any] = [sequences]
    for layer in layers:
        if layer.seen != layers[0].seen:
            return None
        if layer.steps and layer.steps < min(layer.seen, layer.window or layer.seen):
            return None  # a ring would need keys that this cache never got
        for key, value in layer.state.items():
            ring = (_ring_size(layer), layer.window) if key == RINGS else None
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
    """

    def __init__(self, like: list[FLALayer], sequences: int, device: torch.device) -> None:
        self.pool = StatePool(StateLayout(like, _ring_size), sequences)
        self.seen = torch.zeros(sequences, dtype=torch.long, device=device)
        longest = max((_ring_size(layer) for layer in like if layer.steps), default=0)
        self.where = SlotBatch(Batch(sequences, 1), self.seen, longest, advances_seen=True)
        self.steps = 0
        self._most_steps = 0.0
        self._is_padded = False
        self._held: list[int] = []  # the columns of each layer's KV cache at `take`

    @property
    def is_full(self) -> bool:
        """Whether another step would overwrite a key that is still needed."""
        return self.steps >= self._most_steps

    def take(self, layers: list[FLALayer]) -> None:
        """Moves in the states of `layers`, which must have the `pool_key` of those that this was made for."""
        lengths = next((layer.lengths for layer in layers if layer.lengths is not None), None)
        self.seen[:] = layers[0].seen if lengths is None else lengths
        self._is_padded, self._held = lengths is not None, [layer.steps for layer in layers]
        growing = [layer for layer in layers if layer.steps and _ring_size(layer) != layer.window]
        self.steps = 0
        self._most_steps = min((_ring_size(layer) - layer.steps for layer in growing), default=float("inf"))
        for pooled, layer in zip(self.pool.states, layers, strict=True):
            buffers, tensors = tensors_in(_without_rings(pooled)), tensors_in(_without_rings(layer.state))
            for buffer, x in zip(buffers, tensors, strict=True):
                buffer.copy_(x)
            if pooled[RINGS]:
                cells = self._last_cells(layer.steps, pooled[RINGS][0].shape[1])
                for ring, x in zip(pooled[RINGS], layer.state[RINGS], strict=True):
                    ring.zero_()[cells] = x  # a gathered history reads the other cells as padding
            layer.state.update(dict.fromkeys(KEYS))
            layer.room = None

    def give_back(self, layers: list[FLALayer]) -> None:
        for pooled, layer, held in zip(self.pool.states, layers, self._held, strict=True):
            layer.state.update(map_tensors(torch.clone, _without_rings(pooled)))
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
