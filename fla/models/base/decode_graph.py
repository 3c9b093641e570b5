"""Replays the decode step of `generate` as a CUDA graph, so that the host's work per token does not grow with depth.

A graph reads and writes fixed addresses. So it owns state buffers, borrows a cache's states for one `generate`,
and is kept for the next call unless the model has changed.
"""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fla.models.base.cache import Cache
from fla.models.base.capture import capture
from fla.models.base.fingerprint import fingerprint
from fla.state.batch import check_mask
from fla.state.static import StaticStates, layout

GRAPH_DEVICES = {"cuda"}
_KEPT_GRAPHS = 3  # each holds a full set of states

# For each model, its fingerprint and its idle graphs by layout, least recently used first.
_idle: WeakKeyDictionary[nn.Module, tuple[Any, dict[tuple, "DecodeGraph"]]] = WeakKeyDictionary()
_lock = threading.Lock()


def release(model: nn.Module) -> None:
    _idle.pop(model, None)


class DecodeGraph:
    def __init__(self, cache: Cache, key: tuple, input_ids: Tensor) -> None:
        self.key, self.states, self.input_ids = key, StaticStates(cache.layers), input_ids.clone()
        self.replay: Callable[[], Tensor] | None = None
        self.tried = False

    def step(self, model: Any, input_ids: Tensor) -> Tensor:
        self.input_ids.copy_(input_ids)
        if self.replay is not None:
            logits = self.replay()
        elif self.tried:
            logits = model._decode_step(self.input_ids, self.states)
        else:
            ids, states = self.input_ids, self.states
            logits, self.replay = capture(lambda: model._decode_step(ids, states), ids.device, states.falls_back)
            self.tried = True
        self.states.steps += 1
        return logits


class GraphSteps:
    """The one-token steps of one `generate` call. While it uses a graph, no other thread can."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.graph: DecodeGraph | None = None
        self.cache: Cache | None = None
        self.fingerprint: Any = None
        self.hook_count = -1

    def __enter__(self) -> "GraphSteps":
        return self

    def __exit__(self, *exception: Any) -> None:
        self._put_away()

    def step(self, input_ids: Tensor | None, attention_mask: Tensor | None, cache: Any) -> Tensor | None:
        """The logits for one new token in each row, or None if the ordinary forward pass has to run."""
        if input_ids is None or input_ids.shape[1] != 1 or input_ids.device.type not in GRAPH_DEVICES:
            return None
        if not isinstance(cache, Cache) or cache._origin != self.model.get_decoder()._shape:
            return None  # not yet filled and checked by this model
        if cache.offloading or cache._recording or torch.compiler.is_compiling():
            return None
        if self.hook_count != RemovableHandle.next_id:  # the first step, or a hook has been added somewhere since
            self._put_away()
            self.hook_count, self.fingerprint = RemovableHandle.next_id, fingerprint(self.model, input_ids.device)
        if self.fingerprint is None:
            return None
        if attention_mask is not None:
            check_mask(attention_mask, len(input_ids), cache.get_seq_length(), 1)
            if not attention_mask[:, -1].all():
                return None
        graph = self.graph
        if graph is None or cache._borrower is not graph.states or graph.states.steps >= graph.states.free_steps:
            graph = self._borrow(cache, input_ids)
        return None if graph is None else graph.step(self.model, input_ids)

    def _borrow(self, cache: Cache, input_ids: Tensor) -> DecodeGraph | None:
        self._put_away()
        cache.prefetch()
        key = layout(cache.layers)
        if not cache.is_initialized or any(rows != len(input_ids) or at != input_ids.device for rows, at, *_ in key):
            return None  # the ordinary pass explains what is wrong
        with _lock:
            graph = self._idle_graphs().pop(key, None)
        self.graph, self.cache = graph or DecodeGraph(cache, key, input_ids), cache
        self.graph.states.take(cache.layers)
        cache._borrower = self.graph.states
        return self.graph

    def _put_away(self) -> None:
        if self.graph is None or self.cache is None:
            return
        self.cache._reclaim()
        with _lock:
            graphs = self._idle_graphs()
            graphs[self.graph.key] = self.graph
            if len(graphs) > _KEPT_GRAPHS:
                del graphs[next(iter(graphs))]
        self.graph = self.cache = None

    def _idle_graphs(self) -> dict[tuple, DecodeGraph]:
        if self.model not in _idle or _idle[self.model][0] != self.fingerprint:
            _idle[self.model] = (self.fingerprint, {})
        return _idle[self.model][1]
