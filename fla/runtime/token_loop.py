"""The host's part of `generate`'s loop. It starts a step before it reads the last one's tokens."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fla.ops.nn.sampling import NOT_FINITE
from fla.runtime.cached_decoding import PooledGraph
from fla.runtime.decode_runner import DecodeRunner, SlotCall, Verified
from fla.runtime.device_io import Arrival, download, upload
from fla.runtime.drafters import REJECTED, Drafter
from fla.runtime.idle_graphs import IdleGraphs
from fla.runtime.loop_state import LoopRules, LoopShape, LoopState
from fla.runtime.model_guard import Fingerprint
from fla.state.batch import Batch
from fla.state.layer_cache import FLALayer
from fla.state.loan import Headroom, LoanedStates, pool_key
from fla.state.protocol import StateProvider
from fla.state.slots import SlotStates
from fla.state.store import StateStore

_HEADROOM = 1024  # a pool is sized for this many new tokens, or all that are wanted if those are fewer
# Drafts make a step a third longer. So after 8 steps without a right one, only every third step has any.
_PATIENCE, _PAUSE = 8, 3


class NoPool(Exception):
    """The cache's states fit no pool. The loop has not chosen a token."""


class LoopModel(NamedTuple):
    """What a loop runs, and where it keeps its graphs.

    Attributes:
        decoder: Maps token ids to hidden states.
        fingerprint: The model's.
        drafter_fingerprint: That of the drafter's weights, if it has any.
    """

    decoder: Callable[[Tensor, Batch, StateProvider], Tensor]
    head: Callable[[Tensor], Tensor]
    idle: IdleGraphs[PooledGraph]
    fingerprint: Fingerprint
    uses_graphs: bool = True
    drafter: Drafter | None = None
    drafter_fingerprint: Fingerprint | None = None


class _Buffers(NamedTuple):
    state: LoopState
    drafter_fingerprint: Fingerprint | None


class _Step(NamedTuple):
    """A step that has been started."""

    tokens: Tensor  # [N, T], on their way to the host
    logits: Tensor | None
    arrival: Arrival
    is_first: bool  # its logits came from the prompt, so it has read no token


class TokenLoop:
    """Extends `sequences` [N, length], of which `cache` has read all. With a drafter, N is 1.

    Args:
        drafter_layers: The drafter's states after `sequences`.
        on_tokens: Gets each step's tokens [N, count], on the CPU.
        runs_ahead: Whether a step may start before the last one's tokens are known. Without a drafter, the cache can
            then end one token too far.
        pauses_drafts: Whether plain steps may replace those whose drafts keep failing. The drafter must have no
            states, and a stop token can then leave the cache one token too far.

    Attributes:
        logits: Those [N, V] before each new token, if the rules keep them.
    """

    def __init__(
        self,
        model: LoopModel,
        rules: LoopRules,
        cache: StateStore,
        sequences: Tensor,
        drafter_layers: Sequence[FLALayer] = (),
        on_tokens: Callable[[Tensor], None] | None = None,
        runs_ahead: bool = True,
        pauses_drafts: bool = False,
    ) -> None:
        self.sequences, self.logits = sequences, list[Tensor]()
        self._model, self._rules, self._cache, self._drafter_layers = model, rules, cache, drafter_layers
        self._on_tokens, self._most_pending = on_tokens, 2 if runs_ahead else 1
        self._width = 1 if model.drafter is None else model.drafter.count + 1
        self._length, self._has_stopped = sequences.shape[1], [False] * len(sequences)
        self._new: list[Tensor] = []  # the tokens that `sequences` lacks
        self._pending: deque[_Step] = deque()
        self._pauses_drafts = pauses_drafts
        self._misses = 0  # the latest steps that have each given only one token

    def run(self, logits: Tensor) -> None:
        """Runs to the end, from the `logits` [N, 1, V] after the prompt. It may overwrite them."""
        first: Tensor | None = logits
        while not self._is_done:
            with self._borrowed() as graph:
                state: LoopState = graph.loop.state
                state.load(self._rules, self.sequences, self._has_stopped)
                if first is not None:
                    state.noise[: len(first)].exponential_()
                    self._send(state, state.advance(first), is_first=True)
                    first = None
                self._run_on(graph)

    @property
    def _is_done(self) -> bool:
        return self._length >= self._rules.max_length or all(self._has_stopped)

    @contextmanager
    def _borrowed(self) -> Iterator[PooledGraph]:
        """Moves the states into a pool, and back."""
        model, cache, (count, length), device = self._model, self._cache, self.sequences.shape, self.sequences.device
        ahead = min(self._rules.max_length - length, _HEADROOM)
        headroom = Headroom(ahead, 0 if model.drafter is None else self._width)
        cache.prefetch()
        layers = [*cache.layers, *self._drafter_layers]
        if (pool := pool_key(layers, count, device, headroom)) is None:
            raise NoPool
        shape = LoopShape.of(self._rules, count, self._width, length + ahead)
        key = (pool, shape, model.uses_graphs, model.drafter and model.drafter.key)
        graph = model.idle.take(model.fingerprint, key)
        if graph is None or graph.loop.drafter_fingerprint != model.drafter_fingerprint:
            states, buffers = LoanedStates(layers, count, device, headroom), LoopState(shape, device)
            runner = DecodeRunner(states.pool, device, model.uses_graphs)
            graph = PooledGraph(key, states, runner, _Buffers(buffers, model.drafter_fingerprint))
        graph.states.take(cache.layers, headroom, self._drafter_layers)
        cache.lend(graph.states)
        try:
            yield graph
            if self._new:
                self.sequences = torch.cat([self.sequences, upload(torch.cat(self._new, 1), device)], 1)
                self._new = []
            if graph.states.steps:
                cache.log_tokens(self.sequences[:, -1 - graph.states.steps : -1].clone())
        finally:
            cache.reclaim()
            model.idle.put(model.fingerprint, key, graph, device)

    def _run_on(self, graph: PooledGraph) -> None:
        """Steps until the end, or until the pool is full or a reader of the cache has ended the loan."""
        states, history, pending = graph.states, graph.loop.state.shape.history, self._pending
        while not self._is_done and self._cache.is_lent_to(states):
            reach = (len(pending) + 1) * self._width  # the most tokens that the pending steps and one more can add
            fits = states.steps + reach <= states.most_steps and not 0 < history <= self._length + reach
            if fits and len(pending) < self._most_pending and self._length + len(pending) < self._rules.max_length:
                is_paused = self._pauses_drafts and self._misses >= _PATIENCE and self._misses % _PAUSE != 0
                # Unlike one with drafts, a plain step would go on after a pending one has reached `max_length`.
                is_plain = is_paused and self._length + reach <= self._rules.max_length
                self._start_step(graph, None if is_plain else self._model.drafter)
            elif pending:
                self._receive(pending.popleft(), states)
            else:
                return
        pending.clear()

    def _start_step(self, graph: PooledGraph, drafter: Drafter | None) -> None:
        model, state, where, pool = self._model, graph.loop.state, graph.states.where, graph.states.pool

        def forward(tokens: Tensor, batch: Batch, states: SlotStates) -> Tensor | Verified:
            hidden = model.decoder(tokens, batch, states)
            if drafter is None:
                return state.advance(model.head(hidden))
            drafter.follow(tokens, hidden, batch, states)
            return state.verify(tokens, model.head(hidden))

        def make_call(_: Tensor) -> SlotCall:
            if drafter is None:
                newest = state.last if model.drafter is None else state.ring.recent(None, state.newest, 1)
                return SlotCall(forward, newest, where._replace(batch=Batch(len(newest), 1)))
            recent = state.ring.recent(None, state.newest, min(drafter.context, state.ring.size))
            return SlotCall(forward, drafter.propose(recent, pool, where), where)

        if state.shape.sampler.samples:
            state.noise.exponential_()
        self._send(state, graph.runner.run(drafter is None, state.no_inputs, make_call))

    def _send(self, state: LoopState, tokens: Tensor, is_first: bool = False) -> None:
        logits = state.logits.clone() if state.shape.keeps_logits else None
        self._pending.append(_Step(download(tokens), logits, Arrival(state.device), is_first))

    def _receive(self, step: _Step, states: LoanedStates) -> None:
        step.arrival.wait()
        rows = step.tokens.tolist()
        count = rows[0].index(REJECTED) if rows[0][-1] == REJECTED else len(rows[0])
        for index, row in enumerate(rows):
            if row[count - 1] == NOT_FINITE:
                raise RuntimeError(f"cannot sample sequence {index}: its logits hold NaN or +inf, or only -inf")
            if row[count - 1] in self._rules.stop_ids:
                self._has_stopped[index] = True
        self._new.append(torch.tensor([row[:count] for row in rows], device="cpu"))
        self._length += count
        self._misses = self._misses + 1 if count == 1 else 0
        states.steps += 0 if step.is_first else count
        if step.logits is not None:
            self.logits += step.logits[:, :count].unbind(1)
        if self._on_tokens is not None:
            self._on_tokens(self._new[-1].clone())
