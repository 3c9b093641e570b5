"""The engine's public face. It launches a step before it reads the last one's tokens, so host and device overlap.

A call may be interrupted at any point. So each request's `tokens` are the only truth, and everything that follows
from them can be done again: `_restart` forgets the device's states, and `_publish` repeats the bookkeeping.
"""

import dataclasses
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from fla.models.base.causal_lm import CausalLM
from fla.serving.model_watch import ModelWatch, check_model
from fla.serving.prompts import Prompts
from fla.serving.request import FinishReason, Request, Result, Update
from fla.serving.runner import NOT_FINITE, Outputs, Record, Runner
from fla.serving.scheduler import QueueFull, Scheduler
from fla.serving.stats import Stats
from fla.utils.checks import check_counts

__all__ = ["Engine"]

_QUIET_SECONDS = 2  # before a progress bar appears


class Engine:
    """Continuous batching for any `fla` language model. Calls from several threads take turns.

    A step gives each decoding request one token, and then reads up to `prefill_chunk` tokens of prompts.

    Args:
        model: In eval mode, on one device.
        tokenizer: Needed for text prompts, `stop` strings and `Result.text`.
        max_running: The most requests that run at once.
        prefill_chunk: The most prompt tokens in a step.
        max_queue: The most requests that wait.
        memory_bytes: For all states, pages and snapshots. By default it is sized from the device.
        prefix_cache_bytes: The snapshots' share of that. 0 turns the prefix cache off.
        page_size: The tokens in a page of the KV cache.
        cuda_graphs: Whether steps replay CUDA graphs.
    """

    def __init__(
        self,
        model: CausalLM,
        tokenizer: Any = None,
        *,
        max_running: int = 64,
        prefill_chunk: int = 2048,
        max_queue: int = 65536,
        memory_bytes: int | None = None,
        prefix_cache_bytes: int | None = None,
        page_size: int = 64,
        cuda_graphs: bool = True,
    ) -> None:
        check_model(model)
        check_counts(max_running=max_running, prefill_chunk=prefill_chunk, max_queue=max_queue, page_size=page_size)
        check_counts(0, memory_bytes=memory_bytes or 0, prefix_cache_bytes=prefix_cache_bytes or 0)
        self.model, self.max_queue = model, max_queue
        self._runner = Runner(
            model,
            prefill_chunk,
            cuda_graphs,
            running=max_running,
            page_size=min(page_size, prefill_chunk),
            memory_bytes=memory_bytes,
            prefix_bytes=prefix_cache_bytes,
        )
        self._prompts, self._stats = Prompts(self._runner, tokenizer), Stats()
        self._watch = ModelWatch(self._runner)
        self._requests: dict[int, Request] = {}  # unfinished
        self._arrivals = 0
        self._updates: dict[tuple[int, int, bool], Update] = {}  # keyed, so that posting one twice changes nothing
        self._lock = threading.RLock()
        self._is_consistent = True
        self._restart()

    @property
    def busy(self) -> bool:
        """Whether `step` has anything more to report."""
        return bool(self._requests or self._updates)

    @property
    def stats(self) -> Stats:
        scheduler, runner = self._scheduler, self._runner
        return dataclasses.replace(
            self._stats,
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            finished=self._arrivals - len(self._requests),
            pool_bytes=runner.capacity.bytes,
            prefix_cache_bytes=scheduler.prefixes.bytes,
            used_pages=len(scheduler.pages.users),
            total_pages=runner.capacity.pages,
            graphs=len(runner.decodes.graphs) + len(runner.prefills.graphs),
        )

    def load_adapter(self, name: str, folder: str | Path) -> None:
        """Loads a LoRA adapter that PEFT has saved, for requests with `adapter=name`."""
        with self._lock:
            self._runner.load_adapter(name, folder)

    def clear_prefix_cache(self) -> None:
        """Drops all snapshots. Requests that are running now add no more."""
        with self._lock, self._changing():
            self._scheduler.forget_prefixes()

    def submit(self, prompt: Any, **options: Any) -> Result:
        """Queues a list of token ids, or a text, with the keywords of `Options`. `step` fills the result."""
        with self._lock:
            if len(self._scheduler.waiting) >= self.max_queue:
                raise QueueFull(f"`max_queue={self.max_queue}` requests are waiting: call `step` first")
            request = self._prompts.request(prompt, **options)
            with self._changing():
                if not self._requests:
                    self._follow_model(thorough=False)
                self._enqueue(request)
            return request.result

    def cancel(self, result: Result) -> bool:
        """Ends a request now. Returns False if it had ended already."""
        with self._lock, self._changing():
            request = self._requests.get(result.id)
            if request is None or request.result is not result:
                return False
            request.ending = "cancelled"
            return self._publish(request)

    def step(self) -> list[Update]:
        """Starts the next step, and returns what has happened since the last call."""
        updates: dict[Any, Update] = {}
        try:
            with self._lock:
                with self._changing():
                    if self._requests:
                        self._follow_model(thorough=self._has_arrivals)
                    self._advance()
                updates, self._updates = self._updates, {}
                return list(updates.values())
        except BaseException:
            self._updates = updates | self._updates
            raise

    def generate(self, prompts: Iterable[Any], *, progress: bool = True, n: int = 1, **options: Any) -> list[Result]:
        """Runs all prompts to their ends.

        Args:
            prompts: Each a list of token ids, a text, or a dict of `prompt` and options of its own.
            progress: Whether a long call shows a progress bar.
            n: The samples for each prompt. They share its seed, and differ in `stream`.
            **options: The keywords of `Options`. Prompt i gets the seed `seed + i`.

        Returns:
            `n` results for each prompt, in order.
        """
        with self._lock:
            requests = self._prompts.requests(prompts, n, options)
            try:
                with self._changing():
                    self._run_all(requests, progress)
            finally:
                for request in requests:
                    if request.number in self._requests:
                        self.cancel(request.result)
            return [request.result for request in requests]

    def _run_all(self, requests: list[Request], progress: bool) -> None:
        # The longest outputs start first, or they would run on alone at the end.
        pending = deque(sorted(requests, key=lambda request: -request.options.max_new_tokens))
        unfinished = set(requests)
        if requests:
            self._follow_model(thorough=True)
        with tqdm(total=len(requests), unit="request", delay=_QUIET_SECONDS, disable=not progress) as bar:
            while unfinished:
                while pending and len(self._scheduler.waiting) < self.max_queue:
                    pending[0].posts_updates = False
                    self._enqueue(pending.popleft())
                finished = unfinished.intersection(self._advance())
                unfinished -= finished
                bar.update(len(finished))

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
        self._scheduler = Scheduler(
            runner.capacity, runner.prefill_chunk, runner.attends, self._stats, self._watch.values_have_changed
        )
        for request in self._requests.values():
            self._scheduler.add(request)
            self._arrivals = max(self._arrivals, request.arrival + 1)

    def _follow_model(self, thorough: bool) -> None:
        """Drops what a change of the model has made stale, or raises if the model can no longer be served."""
        if self._watch.poll(thorough):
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
        start = time.perf_counter()
        try:
            plan = self._scheduler.plan()
            if plan.prefills and self._runner.capacity.snapshots:
                self._watch.note_values()
            arrived, self._in_flight = self._in_flight, self._runner.launch(plan)
            return [] if arrived is None else self._collect(arrived)
        finally:
            self._stats.seconds += time.perf_counter() - start

    def _collect(self, outputs: Outputs) -> list[Request]:
        if outputs.arrival is not None:
            outputs.arrival.synchronize()
        for record in outputs.records:
            _keep(record)
        scores, ended = None if outputs.logprobs is None else outputs.logprobs.tolist(), []
        for index, (span, token) in enumerate(zip(outputs.spans, outputs.tokens.tolist(), strict=True)):
            request, result = span.request, span.request.result
            if result.finish_reason is not None or not span.samples:
                continue
            if token == NOT_FINITE:
                request.error = f"the model's logits are not finite after {span.end} tokens"
            elif not request.options.max_new_tokens:
                request.ending = "length"
            else:
                if result.logprobs is not None and scores is not None:
                    result.logprobs[request.generated :] = [scores[index]]
                request.tokens.append(token)
                self._stats.generated_tokens += 1
            if self._publish(request):
                ended.append(request)
        return ended

    def _publish(self, request: Request) -> bool:
        """Brings the result and the updates level with `request.tokens`. Returns whether the request has ended."""
        result, count = request.result, request.generated
        token = request.tokens[-1] if count > request.published else None
        result.token_ids[request.published :] = request.tokens[request.prompt_length + request.published :]
        if result.logprobs is not None:
            del result.logprobs[count:]
        reason = self._finish_reason(request)
        if request.posts_updates and (token is not None or reason is not None):
            self._updates[request.number, count, token is None] = Update(result, token, reason)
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

    def _finish_reason(self, request: Request) -> FinishReason | None:
        """Also sets the text of a request that ends. A tokenizer that fails twice on a request ends it."""
        try:
            reason = self._prompts.finish_reason(request)
            if reason is not None:
                request.result.text = self._prompts.text(request)
            return reason
        except Exception as error:
            if not request.tokenizer_has_failed:
                request.tokenizer_has_failed = True
                raise
            request.error = f"the tokenizer failed: {error!r}"
            return "error"


def _keep(record: Record) -> None:
    """A pre-empted request computes its early positions twice."""
    request, known = record.span.request, record.span.request.recorded - record.span.start
    if request.result.finish_reason is None and record.span.end > request.recorded:
        if record.hidden is not None:
            request.hidden[request.recorded] = record.hidden[known:].clone()  # out of pinned memory
        if record.logprobs is not None and request.result.prompt_logprobs is not None:
            request.result.prompt_logprobs[request.recorded :] = record.logprobs[known:].tolist()
        request.recorded = record.span.end
