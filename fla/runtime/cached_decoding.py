"""Replays one-token steps on a cache as a CUDA graph, so that the host's work per token does not grow with depth.

A graph reads and writes fixed addresses. So it owns a pool, borrows a cache's states for one decoding loop, and is
kept for the next loop unless the model has changed.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla.runtime.cuda_graph import has_graphs
from fla.runtime.decode_runner import DecodeRunner, Forward, SlotCall
from fla.runtime.idle_graphs import IdleGraphs
from fla.runtime.model_guard import Fingerprint, ModelClasses, count_hooks, fingerprint
from fla.state.batch import check_mask
from fla.state.loan import Headroom, LoanedStates, pool_key
from fla.state.store import StateStore


class PooledGraph(NamedTuple):
    """A pool for caches of one `pool_key`, and the graph that steps it."""

    key: Hashable
    states: LoanedStates
    runner: DecodeRunner
    loop: Any = None  # the buffers of a graph that also chooses the tokens


class CachedDecoding:
    """The one-token steps of one decoding loop on `cache`. While it uses a graph, no other thread can.

    Args:
        model: Watched for changes that a graph would miss.
        classes: Tells the watcher which of the model's classes are known.
        forward: The step to capture.
        cache: Lends its states until it is read, or until `close`.
        idle: Where graphs are taken from and returned to.
    """

    def __init__(
        self,
        model: nn.Module,
        classes: ModelClasses,
        forward: Forward,
        cache: StateStore,
        idle: IdleGraphs[PooledGraph],
    ) -> None:
        self._model, self._classes, self._forward, self._cache, self._idle = model, classes, forward, cache, idle
        self._graph: PooledGraph | None = None
        self._fingerprint = Fingerprint([], replayable=False)
        self._hooks = -1

    def watch(self, device: torch.device) -> Fingerprint | None:
        """Returns the model's fingerprint if its next call on `device` may be a replay."""
        if not has_graphs(device) or self._cache.offloading or self._cache.is_recording:
            return None
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return None
        if self._hooks != count_hooks():  # the first call, or a hook has been added somewhere since
            self.close()
            self._hooks = count_hooks()
            self._fingerprint = fingerprint(self._model, device, self._classes, is_called=True)
        return self._fingerprint if self._fingerprint.replayable else None

    def step(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor | None:
        """Returns the output for `input_ids` [B, 1], or None if the ordinary forward pass has to run."""
        cache = self._cache
        if input_ids.shape[1:] != (1,) or self.watch(input_ids.device) is None:
            return None
        if attention_mask is not None:
            check_mask(attention_mask, len(input_ids), cache.get_seq_length(), 1)
            if not attention_mask[:, -1].all():
                return None
        graph = self._graph
        if graph is None or not self._continues(graph.states, input_ids):
            graph = self._borrow(input_ids)
        if graph is None:
            return None
        where = graph.states.where
        output = graph.runner.run(None, input_ids, lambda tokens: SlotCall(self._forward, tokens, where))
        graph.states.steps += 1
        cache.log_tokens(input_ids)
        return output

    def close(self) -> None:
        """Gives the cache its states back, and the graph to the next loop."""
        if self._graph is not None:
            self._cache.reclaim()
            self._cache.copy_logged_tokens()
            self._idle.put(self._fingerprint, self._graph.key, self._graph, self._graph.runner.graphs.device)
            self._graph = None

    def _continues(self, states: LoanedStates, input_ids: Tensor) -> bool:
        has_room = states.steps < states.most_steps
        return self._cache.is_lent_to(states) and has_room and len(input_ids) == states.where.batch.rows

    def _borrow(self, input_ids: Tensor) -> PooledGraph | None:
        self.close()
        self._cache.prefetch()
        layers, sequences, device = self._cache.layers, len(input_ids), input_ids.device
        key = pool_key(layers, sequences, device, Headroom())
        if key is None:
            return None
        graph = self._idle.take(self._fingerprint, key)
        if graph is None:
            states = LoanedStates(layers, sequences, device, Headroom())
            graph = PooledGraph(key, states, DecodeRunner(states.pool, device))
        self._graph = graph
        graph.states.take(layers, Headroom())
        self._cache.lend(graph.states)
        return graph
