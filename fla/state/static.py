"""States at fixed addresses, stepped in place with no decision on the host, so that a CUDA graph can replay a step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fla.ops.core.library import on_kernels
from fla.ops.core.recurrence import Recurrence
from fla.ops.softmax.sdpa import attend_visible
from fla.state.batch import Batch
from fla.state.eager import EagerState
from fla.state.layer_cache import KEYS, FLALayer
from fla.utils.tree import map_tensors, tensors_in

_SMALLEST_RING = 256


def _ring_size(layer: FLALayer) -> int:
    """A power of two, so that a growing history needs few graphs, until it reaches the window."""
    size = max(_SMALLEST_RING, 1 << layer.steps.bit_length())
    return min(size, layer.window or size)


def layout(layers: list[FLALayer]) -> tuple:
    """For each tensor, its rows, its device and more. Caches with equal layouts fit the same buffers."""
    shapes: list[Any] = []
    for layer in layers:
        for key, value in layer.state.items():
            ring = (_ring_size(layer), layer.window) if key == "attn_state" else None
            shapes += [(len(x), x.device, x.dtype, ring, x.shape[2 if ring else 1 :]) for x in tensors_in(value)]
    return tuple(shapes)


def lacks_kernel(q: Tensor) -> bool:
    """Whether a recurrence falls back to PyTorch, which sends its schedule from the host."""
    return q.ndim == 4 and not on_kernels(q)


class InPlaceState(EagerState):
    """Takes one token of each row, and overwrites the tensors of `state`."""

    state: dict[str, Any]
    used, falls_back = 0, False

    def conv(self, convolution: nn.Module, x: Tensor, alone: bool = False) -> Tensor:
        self.used += 1
        buffer = self.state["conv_state"] if alone else self.state["conv_state"][self.used - 1]
        return convolution.step(x, None, buffer)[0]  # type: ignore[operator]

    def recur(self, recurrence: Recurrence, *inputs: Any, **options: Any) -> Any:
        self.falls_back = self.falls_back or lacks_kernel(inputs[0])
        state = recurrence.read(self.state.__getitem__)
        if recurrence.step is not None:
            return recurrence.step(*inputs, state=state, **options)
        form = recurrence.recurrent or recurrence.chunk
        o, new = form(*inputs, initial_state=state, output_final_state=True, cu_seqlens=None, **options)
        for buffer, x in zip(tensors_in(state), tensors_in(new), strict=True):
            buffer.copy_(x)
        return o


class StaticLayer(InPlaceState):
    """One layer's buffers. Attention steps lie in a ring, whose order does not matter to a softmax."""

    def __init__(self, like: FLALayer) -> None:
        self.state = map_tensors(lambda x: x.new_empty(x.shape), {**like.state, "attn_state": None})
        self.window, self.counts_tokens = like.window, False
        self.rings = tuple(x.new_empty(len(x), _ring_size(like), *x.shape[2:]) for x in like.state["attn_state"] or ())
        sample = tensors_in(like.state)[0]
        self.lengths = sample.new_empty(len(sample), dtype=torch.long)
        if self.rings:
            self.cursor = self.lengths.new_empty(1)
            self.columns = torch.arange(_ring_size(like), device=self.cursor.device)

    def take(self, layer: FLALayer) -> None:
        for buffer, x in zip(tensors_in(self.state), tensors_in({**layer.state, "attn_state": None}), strict=True):
            buffer.copy_(x)
        self.held, self.padded = layer.steps, layer.lengths is not None
        if self.rings:
            for ring, x in zip(self.rings, layer.state["attn_state"], strict=True):
                ring[:, : self.held] = x
                ring[:, self.held :] = 0  # a masked NaN would still spread
            self.cursor.fill_(self.held % len(self.columns))
        self.lengths[:] = layer.seen if layer.lengths is None else layer.lengths
        layer.state.update(dict.fromkeys(KEYS))
        layer.room = None

    def free_steps(self) -> float:
        return float("inf") if not self.rings or len(self.columns) == self.window else len(self.columns) - self.held

    def give_back(self, layer: FLALayer, steps: int) -> None:
        layer.state.update(map_tensors(torch.clone, self.state))
        layer.seen += steps
        if self.rings:
            size, end = len(self.columns), self.held + steps
            order = torch.arange(max(end - size, 0), end, device=self.cursor.device) % size
            layer.keep(tuple(ring.index_select(1, order) for ring in self.rings), self.window)
        layer.lengths = self.lengths.clone() if self.padded else None

    def positions(self, x: Tensor) -> Tensor:
        self.counts_tokens = True
        return self.lengths[:, None]

    def keys(self, k: Tensor, v: Tensor, window: int | None = None) -> Callable[[Tensor], Tensor]:
        if window != self.window:
            raise ValueError(f"the cache was filled with a window of {self.window}, but this layer's is {window}")
        for ring, x in zip(self.rings, (k, v), strict=True):
            ring.index_copy_(1, self.cursor, x.flatten(2))
        age = (self.cursor - self.columns) % len(self.columns)
        k, v = (ring.unflatten(2, x.shape[2:]) for ring, x in zip(self.rings, (k, v), strict=True))
        visible = age <= self.lengths[:, None, None]
        return lambda q: attend_visible(q, k, v, visible)

    def attend_with(self, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError("a ring forgets the order of its steps: set `replayable = False` on the layer")

    def commit(self) -> None:
        if self.rings or self.counts_tokens:
            self.lengths.add_(1)
        if self.rings:
            self.cursor.add_(1).remainder_(len(self.columns))


class StaticStates:
    """Borrows the states of a cache, and stands in for it in the blocks."""

    def __init__(self, like: list[FLALayer]) -> None:
        self.layers = [StaticLayer(layer) for layer in like]
        self.rows = tensors_in(like[0].state)[0].shape[0]
        self.steps, self.free_steps = 0, 0.0

    def take(self, layers: list[FLALayer]) -> None:
        for static, layer in zip(self.layers, layers, strict=True):
            static.take(layer)
        self.steps, self.free_steps = 0, min(static.free_steps() for static in self.layers)

    def give_back(self, layers: list[FLALayer]) -> None:
        for static, layer in zip(self.layers, layers, strict=True):
            static.give_back(layer, self.steps)

    def falls_back(self) -> bool:
        """Whether the last step ran a recurrence without its kernel."""
        return any(static.falls_back for static in self.layers)

    def reorder(self, indices: Tensor) -> bool:
        if indices.shape != (self.rows,) or indices.dtype == torch.bool:
            return False
        for static in self.layers:
            for x in tensors_in((static.state, static.rings, static.lengths if static.padded else None)):
                x.copy_(x.index_select(0, indices.to(x.device)))
        return True

    def open_layer(self, layer_idx: int, batch: Batch, keep: bool) -> EagerState:
        static = self.layers[layer_idx]
        static.batch, static.used = batch, 0
        return static
