"""Keeps a model's CUDA graphs between calls of `generate`, and lends each to one call at a time."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

import torch

from fla.runtime.device_io import Arrival
from fla.runtime.model_guard import Fingerprint
from fla.utils.lru import LRUCache

Graph = TypeVar("Graph")


class IdleGraphs(Generic[Graph]):
    """The `capacity` latest graphs that no call is using. They hold no reference to the model."""

    def __init__(self, capacity: int) -> None:
        self._lock = threading.Lock()
        self._model: Fingerprint | None = None
        self._graphs: LRUCache[tuple[Graph, Arrival]] = LRUCache(capacity)

    def clear(self) -> None:
        self._graphs = LRUCache(self._graphs.capacity)

    def take(self, model: Fingerprint, key: Hashable) -> Graph | None:
        with self._lock:
            idle = self._valid_for(model).pop(key)
        if idle is None:
            return None
        graph, last_use = idle
        last_use.hold_stream()  # that call may have run on another stream, and has not waited for its last launches
        return graph

    def put(self, model: Fingerprint, key: Hashable, graph: Graph, device: torch.device) -> None:
        with self._lock:
            self._valid_for(model).put(key, (graph, Arrival(device)))

    def _valid_for(self, model: Fingerprint) -> LRUCache[tuple[Graph, Arrival]]:
        if model != self._model:
            self.clear()
        self._model = model  # the next comparison with this very object is instant
        return self._graphs
