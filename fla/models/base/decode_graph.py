"""Replays the decode step of `generate` as a CUDA graph, so that the host's work per token does not grow with depth.

A graph reads and writes fixed addresses. So it owns state buffers, borrows a cache's states for one `generate`,
and is kept for the next call unless the model has changed.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fla.models.base.cache import Cache
from fla.runtime.cuda_graph import capture
from fla.runtime.model_guard import fingerprint
from fla.state.batch import Batch, check_mask
from fla.state.static import StaticStates, layout

GRAPH_DEVICES = {"cuda"}
_KEPT_GRAPHS = 3  # each holds a full set of states

_lock = threading.Lock()


class DecodeGraphs:
    """A model's idle graphs by layout, least recently used first. A copy of the model starts with none."""

    def __init__(self) -> None:
        self.fingerprint: Any = None
        self.idle: dict[tuple, DecodeGraph] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DecodeGraphs, ()

    def clear(self) -> None:
        self.idle = {}

    @contextmanager
    def attached(self, model: nn.Module, cache: Cache) -> Iterator[None]:
        steps = GraphSteps(model, cache, self)
        outer, cache.graph_steps = cache.graph_steps, steps.step
        try:
            yield
        finally:
            cache.graph_steps = outer
            steps.put_away()


def _decode_step(model: Any, input_ids: Tensor, states: StaticStates) -> Tensor:
    return model.lm_head(model.get_decoder().run_tokens(input_ids, Batch(*input_ids.shape), states))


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
            logits = _decode_step(model, self.input_ids, self.states)
        else:
            ids, states = self.input_ids, self.states
            logits, self.replay = capture(lambda: _decode_step(model, ids, states), ids.device, states.falls_back)
            self.tried = True
        self.states.steps += 1
        return logits


class GraphSteps:
    """The one-token steps of one `generate` call. While it uses a graph, no other thread can."""

    def __init__(self, model: Any, cache: Cache, graphs: DecodeGraphs) -> None:
        self.model, self.cache, self.graphs = model, cache, graphs
        self.graph: DecodeGraph | None = None
        self.fingerprint: Any = None
        self.hook_count = -1

    def step(self, model: Any, input_ids: Tensor | None, attention_mask: Tensor | None) -> Tensor | None:
        """The logits for one new token in each row, or None if the ordinary forward pass has to run."""
        cache = self.cache
        if input_ids is None or input_ids.shape[1] != 1 or input_ids.device.type not in GRAPH_DEVICES:
            return None
        if model is not self.model or cache.origin != self.model.get_decoder().cache_origin:
            return None  # not yet filled and checked by this model
        if cache.offloading or cache.is_recording or torch.compiler.is_compiling():
            return None
        if self.hook_count != RemovableHandle.next_id:  # the first step, or a hook has been added somewhere since
            self.put_away()
            self.hook_count, self.fingerprint = RemovableHandle.next_id, fingerprint(self.model, input_ids.device)
        if self.fingerprint is None:
            return None
        if attention_mask is not None:
            check_mask(attention_mask, len(input_ids), cache.get_seq_length(), 1)
            if not attention_mask[:, -1].all():
                return None
        graph = self.graph
        if graph is None or not cache.is_lent_to(graph.states) or graph.states.steps >= graph.states.free_steps:
            graph = self._borrow(cache, input_ids)
        return None if graph is None else graph.step(self.model, input_ids)

    def _borrow(self, cache: Cache, input_ids: Tensor) -> DecodeGraph | None:
        self.put_away()
        cache.prefetch()
        key = layout(cache.layers)
        if not cache.is_initialized or any(rows != len(input_ids) or at != input_ids.device for rows, at, *_ in key):
            return None  # the ordinary pass explains what is wrong
        with _lock:
            graph = self._idle_graphs().pop(key, None)
        self.graph = graph or DecodeGraph(cache, key, input_ids)
        self.graph.states.take(cache.layers)
        cache.lend(self.graph.states)
        return self.graph

    def put_away(self) -> None:
        if self.graph is None:
            return
        self.cache.reclaim()
        with _lock:
            graphs = self._idle_graphs()
            graphs[self.graph.key] = self.graph
            if len(graphs) > _KEPT_GRAPHS:
                del graphs[next(iter(graphs))]
        self.graph = None

    def _idle_graphs(self) -> dict[tuple, DecodeGraph]:
        if self.graphs.fingerprint != self.fingerprint:
            self.graphs.fingerprint, self.graphs.idle = self.fingerprint, {}
        return self.graphs.idle
