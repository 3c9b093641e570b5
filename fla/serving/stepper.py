"""The engine's loop. It launches a step before it reads the last one's tokens, so host and device overlap.

A call may be interrupted at any point. So each request's `tokens` are the only truth, and everything that follows
from them can be done again: `_restart` forgets the device's states, and `_publish` repeats the bookkeeping.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fla.runtime.drafters import REJECTED
from fla.serving.model_watch import ModelWatch
from fla.serving.outputs import Outputs, take_record, take_token
from fla.serving.prompts import Prompts
from fla.serving.request import Request, Update
from fla.serving.results import level_result, make_update
from fla.serving.runner import Runner
from fla.serving.scheduler import Scheduler
from fla.serving.stats import Stats


class Stepper:
    """The unfinished requests, and the steps that advance them. `Engine` adds the public calls and their lock."""

    def __init__(self, runner: Runner, prompts: Prompts, watches_model: bool) -> None:
        self._runner, self._prompts, self._stats = runner, prompts, Stats()
        self._watch, self._watches_model = ModelWatch(runner), watches_model
        self._requests: dict[int, Request] = {}  # unfinished
        self._arrivals = 0
        self._updates: dict[tuple[int, int, bool], Update] = {}  # keyed, so that posting one twice changes nothing
        self._is_consistent = True
        self._restart()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Surrounds every change. If its body does not reach its end, the next one first repairs what it left."""
        was_consistent, self._is_consistent = self._is_consistent, False
        try:
            if not was_consistent:
                self._restart()
                for request in list(self._requests.values()):
                    self._publish(request)
            yield
        except BaseException:  # some states may have been stepped, and others not
            self._restart()
            raise
        self._is_consistent = True

    def _restart(self) -> None:
        """Forgets all states. Unfinished requests will read their tokens again."""
        runner = self._runner
        self._in_flight: Outputs | None = None
        self._has_arrivals = True
        are_stale = self._watch.values_have_changed if self._watches_model else lambda: False
        self._scheduler = Scheduler(runner.capacity, runner.limits, self._stats, are_stale)
        for request in self._requests.values():
            request.rewind()
            self._scheduler.add(request)
            self._arrivals = max(self._arrivals, request.arrival + 1)

    def _follow_model(self, thorough: bool) -> None:
        """Drops what a change of the model has made stale, or raises if the model can no longer be served."""
        if self._watches_model and self._watch.poll(thorough):
            self._scheduler.forget_prefixes()
        if thorough or not self._requests:
            self._watch.check_mode()
        self._has_arrivals = False

    def _enqueue(self, request: Request) -> None:
        request.arrival, self._has_arrivals = self._arrivals, True
        self._requests[request.number] = request
        self._arrivals += 1
        self._scheduler.add(request)

    def _advance(self) -> list[Request]:
        """Launches a step and collects the one before. Returns the requests that have ended."""
        start, speculator, ended = time.perf_counter(), self._runner.speculator, []
        try:
            verifies = speculator is not None and speculator.suits(self._scheduler.decoding)
            if self._in_flight is not None and self._in_flight.verifies and not verifies:
                arrived, self._in_flight = self._in_flight, None  # a plain step needs each request's exact length
                ended = self._collect(arrived)
            plan = self._scheduler.plan(verifies)
            if plan.prefills and self._runner.capacity.snapshots and self._watches_model:
                self._watch.note_values()
            previous, self._in_flight = self._in_flight, self._runner.launch(plan, self._in_flight)
            return ended if previous is None else ended + self._collect(previous)
        finally:
            self._stats.seconds += time.perf_counter() - start

    def _collect(self, outputs: Outputs) -> list[Request]:
        chosen, ended = outputs.wait(), []
        for record in outputs.records:
            take_record(record)
        for span, rows in chosen:
            request = span.request
            if request.result.finish_reason is not None or not span.samples:
                continue
            if len(rows) > 1:
                rows = [row for row in rows if row[0] != REJECTED]
                self._scheduler.accept_drafts(request, len(rows) - 1)
            for row in rows:
                self._stats.generated_tokens += take_token(request, row)
                if self._publish(request):
                    ended.append(request)
                    break
        return ended

    def _publish(self, request: Request) -> bool:
        """Brings the result and the updates level with `request.tokens`. Returns whether the request has ended."""
        result, count = request.result, request.generated
        token = request.tokens[-1] if count > request.published else None
        reason = level_result(request, self._prompts)
        if request.posts_updates and (token is not None or reason is not None):
            self._updates[request.number, count, token is None] = make_update(request, token, reason)
        if reason is None:
            request.published = count
            return False
        self._scheduler.finish(request, keeps_state=reason != "error")
        if request.hidden:
            result.hidden_states = torch.cat(list(request.hidden.values()))
        result.error, result.finish_reason = request.error, reason
        del self._requests[request.number]
        request.hidden = {}
        return True
