"""The engine's public face. It launches a step before it reads the last one's tokens, so host and device overlap."""

import dataclasses
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from fla._compat.signatures import original
from fla.models.base.causal_lm import CausalLM
from fla.serving.prompts import Prompts
from fla.serving.request import FinishReason, Request, Result, Update
from fla.serving.runner import Outputs, Record, Runner
from fla.serving.scheduler import QueueFull, Scheduler
from fla.serving.stats import Stats
from fla.utils.checks import check_counts

__all__ = ["Engine"]

_QUIET_SECONDS = 2  # before a progress bar appears


class Engine:
    """Continuous batching for any `fla` language model. Use it from one thread at a time.

    A step gives each decoding request one token, and then reads up to `prefill_chunk` tokens of prompts.
    `memory_bytes` covers all states, pages and snapshots; `prefix_cache_bytes` is the snapshots' share of it.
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
        _check_model(model)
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
        self._requests: dict[int, Request] = {}  # unfinished
        self._updates: list[Update] = []
        self._placement, self._is_checked = (model.device, model.dtype), True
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
            pool_bytes=runner.capacity.bytes,
            prefix_cache_bytes=scheduler.prefixes.bytes,
            used_pages=len(scheduler.pages.users),
            total_pages=runner.capacity.pages,
            graphs=len(runner.decodes.graphs) + len(runner.prefills.graphs),
        )

    def load_adapter(self, name: str, folder: str | Path) -> None:
        """Loads a LoRA adapter that PEFT has saved, for requests with `adapter=name`."""
        self._runner.adapters.load(name, folder, self._runner.probe)
        self._runner.drop_graphs()

    def clear_prefix_cache(self) -> None:
        self._scheduler.prefixes.clear()
        self._scheduler.latest = None

    def submit(self, prompt: Any, **options: Any) -> Result:
        """Queues a list of token ids, or a text, with the keywords of `Options`. `step` fills the result."""
        if len(self._scheduler.waiting) >= self.max_queue:
            raise QueueFull(f"`max_queue={self.max_queue}` requests are waiting: call `step` first")
        return self._enqueue(self._prompts.request(prompt, **options))

    def cancel(self, result: Result) -> bool:
        """Ends a request now. Returns False if it had ended already."""
        request = self._requests.get(result.id)
        if request is None or request.result is not result:
            return False
        self._finish(request, None, "cancelled")
        return True

    def step(self) -> list[Update]:
        """Starts the next step, and returns what has happened since the last call."""
        self._advance()
        updates, self._updates = self._updates, []
        return updates

    def generate(self, prompts: Iterable[Any], *, progress: bool = True, **options: Any) -> list[Result]:
        """Runs all prompts, and returns their results in order. Prompt i gets the seed `seed + i`.

        A prompt may be a dict of `prompt` and options of its own.
        """
        if isinstance(prompts, str | dict):
            raise TypeError("`prompts` must be a list of prompts, not a single one")
        requests = []
        for index, prompt in enumerate(prompts):
            seed = {"seed": options["seed"] + index} if isinstance(options.get("seed"), int) else {}
            try:
                own = prompt if isinstance(prompt, dict) else {"prompt": prompt}
                requests.append(self._prompts.request(**options | seed | own))
            except (TypeError, ValueError) as error:
                raise type(error)(f"prompts[{index}]: {error}") from None
        # The longest outputs start first, or they would run on alone at the end.
        pending = deque(sorted(requests, key=lambda request: -request.options.max_new_tokens))
        unfinished, others = {request.number for request in requests}, list[Update]()
        try:
            with tqdm(total=len(requests), unit="request", delay=_QUIET_SECONDS, disable=not progress) as bar:
                while unfinished:
                    while pending and len(self._scheduler.waiting) < self.max_queue:
                        self._enqueue(pending.popleft())
                    for update in self.step():
                        if update.result.id not in unfinished:
                            others.append(update)
                        elif update.finish_reason is not None:
                            unfinished.remove(update.result.id)
                            bar.update()
        finally:
            for request in requests:
                self.cancel(request.result)
            self._updates = others + [update for update in self._updates if update.result.id not in unfinished]
        return [request.result for request in requests]

    def _enqueue(self, request: Request) -> Result:
        if not self._requests:
            self._follow_model()
        request.arrival = self._stats.finished + len(self._requests)
        self._requests[request.number] = request
        self._scheduler.add(request)
        return request.result

    def _follow_model(self) -> None:
        """Drops what a change of the model has made stale, or raises if the model can no longer be served."""
        with self._runner.mode():
            change = self._runner.guard.poll()
        if change.graphs:
            self._runner.drop_graphs()
            self._is_checked = False
        if change.states:
            self.clear_prefix_cache()
        if self.model.training or not self._is_checked:
            _check_model(self.model)
            if (placement := (self.model.device, self.model.dtype)) != self._placement:
                raise ValueError(f"`model` has gone from {self._placement} to {placement}: make a new engine")
            self._is_checked = True

    def _restart(self) -> None:
        """Forgets all states. Unfinished requests will read their tokens again."""
        runner = self._runner
        self._in_flight: Outputs | None = None
        self._scheduler = Scheduler(runner.capacity, runner.prefill_chunk, runner.attends, self._stats)
        for request in self._requests.values():
            self._scheduler.add(request)

    def _advance(self) -> None:
        start = time.perf_counter()
        try:
            arrived, self._in_flight = self._in_flight, self._runner.launch(self._scheduler.plan())
            if arrived is not None:
                self._collect(arrived)
        except BaseException:  # some states may have been stepped, and others not
            self._restart()
            raise
        finally:
            self._stats.seconds += time.perf_counter() - start

    def _collect(self, outputs: Outputs) -> None:
        if outputs.arrival is not None:
            outputs.arrival.synchronize()
        for record in outputs.records:
            _keep(record)
        scores = None if outputs.logprobs is None else outputs.logprobs.tolist()
        for index, (span, token) in enumerate(zip(outputs.spans, outputs.tokens.tolist(), strict=True)):
            request, result = span.request, span.request.result
            if result.finish_reason is not None or not span.samples:
                continue
            if not request.options.max_new_tokens:
                self._finish(request, None, "length")
                continue
            request.tokens.append(token)
            result.token_ids.append(token)
            self._stats.generated_tokens += 1
            if result.logprobs is not None and scores is not None:
                result.logprobs.append(scores[index])
            if token in request.stop_ids or (request.options.stop and self._prompts.ends_in_stop_string(request)):
                self._finish(request, token, "stop")
            elif span.end == request.length:
                self._finish(request, token, "length")
            else:
                self._updates.append(Update(result, token, None))

    def _finish(self, request: Request, token: int | None, reason: FinishReason) -> None:
        result = self._requests.pop(request.number).result
        self._scheduler.release(request)
        result.finish_reason = reason
        self._stats.finished += 1
        self._updates.append(Update(result, token, reason))
        result.text = self._prompts.text(request)
        if request.hidden:
            result.hidden_states, request.hidden = torch.cat(request.hidden), []


def _check_model(model: Any) -> None:
    if not isinstance(model, CausalLM):
        raise TypeError(
            f"`model` must be a `fla` language model, got {type(model).__name__}. `fla.from_transformers` converts "
            "others, and `load_adapter` takes the place of a PEFT wrapper"
        )
    if not all(original(type(part).forward).__module__.startswith("fla.") for part in (model, model.get_decoder())):
        raise TypeError(f"{type(model).__name__} has a `forward` of its own, which the engine would not run")
    if len(devices := {str(parameter.device) for parameter in model.parameters()}) > 1 or "meta" in devices:
        raise ValueError(f"`model` must have all its weights on one device, got {sorted(devices)}")
    if model.training:
        raise ValueError("`model` is in training mode: call `model.eval()` first")


def _keep(record: Record) -> None:
    """A pre-empted request computes its early positions twice."""
    request, known = record.span.request, record.span.request.recorded - record.span.start
    if request.result.finish_reason is None and record.span.end > request.recorded:
        if record.hidden is not None:
            request.hidden.append(record.hidden[known:].clone())  # out of pinned memory
        if record.logprobs is not None and request.result.prompt_logprobs is not None:
            request.result.prompt_logprobs += record.logprobs[known:].tolist()
        request.recorded = record.span.end
