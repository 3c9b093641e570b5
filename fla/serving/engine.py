"""The engine's public calls."""

import dataclasses
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from fla.models.base.causal_lm import CausalLM
from fla.serving.determinism import check_is_covered
from fla.serving.model_checks import check_model, copy_weights
from fla.serving.pages import default_prefill_chunk
from fla.serving.params import SamplingParams
from fla.serving.prompts import Prompts
from fla.serving.request import Request, Result, Update
from fla.serving.runner import Runner
from fla.serving.scheduler import QueueFull
from fla.serving.speculation import Speculation, Speculator
from fla.serving.stats import Stats
from fla.serving.stepper import Stepper
from fla.utils.checks import check_counts

__all__ = ["Engine"]

_QUIET_SECONDS = 2  # before a progress bar appears


class Engine(Stepper):
    """Continuous batching for any `fla` language model. Calls from several threads take turns.

    A step gives each decoding request one token, and then reads up to `prefill_chunk` tokens of prompts.

    Args:
        model: In eval mode, on one device.
        tokenizer: Needed for text prompts, chats, grammars, `stop` strings and `Result.text`.
        max_running: The most requests that run at once. By default it is sized from the device.
        prefill_chunk: The most prompt tokens in a step. By default it is sized from the device.
        max_queue: The most requests that wait.
        memory_bytes: For all states, pages and snapshots. By default it is sized from the device.
        prefix_cache_bytes: The snapshots' share of that. 0 turns the prefix cache off.
        page_size: The tokens in a page of the KV cache.
        cuda_graphs: Whether steps replay CUDA graphs.
        watch_model: False promises that the model changes only through `update_weights` or during `sleep`. That
            spares a walk over its modules and a checksum of its weights whenever requests arrive.
        state_dtype: float16 or bfloat16 keeps the recurrent states in 16 bits, which rounds them at every token.
        speculation: Lets a step verify drafts, and so give a request several tokens.
        deterministic: Whether a request gets the same bits alone or in any batch, whatever the prefix cache holds.
    """

    def __init__(
        self,
        model: CausalLM,
        tokenizer: Any = None,
        *,
        max_running: int | None = None,
        prefill_chunk: int | None = None,
        max_queue: int = 65536,
        memory_bytes: int | None = None,
        prefix_cache_bytes: int | None = None,
        page_size: int = 64,
        cuda_graphs: bool = True,
        watch_model: bool = True,
        state_dtype: torch.dtype | None = None,
        speculation: Speculation | None = None,
        deterministic: bool = False,
    ) -> None:
        check_model(model)
        _check_modes(model, state_dtype, speculation, deterministic)
        prefill_chunk = default_prefill_chunk(model.device) if prefill_chunk is None else prefill_chunk
        check_counts(prefill_chunk=prefill_chunk, max_queue=max_queue, page_size=page_size)
        check_counts(max_running=1 if max_running is None else max_running)
        check_counts(0, memory_bytes=memory_bytes or 0, prefix_cache_bytes=prefix_cache_bytes or 0)
        self.model, self.tokenizer, self.max_queue = model, tokenizer, max_queue
        self._lock, self._is_asleep = threading.RLock(), False
        runner = Runner(
            model,
            prefill_chunk,
            cuda_graphs,
            state_dtype,
            None if speculation is None else Speculator(model, speculation),
            deterministic,
            running=max_running,
            page_size=min(page_size, prefill_chunk),
            memory_bytes=memory_bytes,
            prefix_bytes=prefix_cache_bytes,
        )
        runner.allocate()
        super().__init__(runner, Prompts(runner, tokenizer), watch_model)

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
            pool_bytes=0 if self._is_asleep else runner.capacity.bytes,
            prefix_cache_bytes=scheduler.prefixes.bytes,
            used_pages=len(scheduler.pages.users),
            total_pages=runner.capacity.pages,
            graphs=len(runner.decodes.graphs) + len(runner.prefills.graphs),
        )

    @property
    def max_running(self) -> int:
        return self._runner.capacity.running

    @property
    def prefill_chunk(self) -> int:
        return self._runner.prefill_chunk

    @property
    def adapters(self) -> list[str]:
        """The names of the loaded adapters."""
        return self._runner.adapters.names

    @property
    def max_length(self) -> int | None:
        """The most tokens of a prompt and its reply that the model and the page pool can hold, if there is a limit."""
        return min(self._prompts.limits.values(), default=None)

    def load_adapter(self, name: str, folder: str | Path, replace: bool = False) -> None:
        """Loads a LoRA adapter that PEFT has saved.

        Args:
            name: What requests give as their `adapter`.
            folder: Holds `adapter_config.json` and the weights as safetensors.
            replace: Takes the place of an adapter of that name, which stays if the new one cannot be loaded.
        """
        with self._lock, self._runner.changing_adapters() as adapters:
            if replace:
                self._check_unused(name)
            adapters.load(name, folder, self._runner.probe, replace)

    def unload_adapter(self, name: str) -> None:
        """Frees the adapter `name`, which no unfinished request may use."""
        with self._lock, self._runner.changing_adapters() as adapters:
            self._check_unused(name)
            adapters.unload(name)

    def _check_unused(self, adapter: str) -> None:
        if users := sum(request.options.adapter == adapter for request in self._requests.values()):
            raise ValueError(f"{users} unfinished requests use the adapter {adapter!r}: finish or cancel them first")

    def update_weights(self, weights: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]) -> None:
        """Copies tensors into the model, and empties the prefix cache. Running requests keep their states.

        Args:
            weights: Any part of the model's state dict, on any device and in any dtype. If a name or a shape is wrong,
                nothing is copied.
        """
        with self._lock:
            self.clear_prefix_cache()
            copy_weights(self.model, dict(weights))

    def sleep(self) -> None:
        """Frees the states, pages, snapshots and graphs until `wake`, for a trainer to use. The weights stay.

        Unfinished requests keep their tokens, and read them again after `wake`.
        """
        with self._lock, self._changing():
            self._is_asleep = True
            self._restart()
            self._runner.release()

    def wake(self) -> None:
        """Takes the memory again. If that fails, or the model is still in training mode, the engine sleeps on."""
        with self._lock:
            if not self._is_asleep:
                return
            try:
                self._watch.poll(thorough=True)
                self._watch.check_mode()
                self._runner.allocate()
            except BaseException:
                self._runner.release()
                raise
            self._is_asleep = False

    def _check_awake(self) -> None:
        if self._is_asleep:
            raise RuntimeError("the engine is asleep: call `wake` first")

    def clear_prefix_cache(self) -> None:
        """Drops all snapshots. Requests that are running now add no more."""
        with self._lock, self._changing():
            self._scheduler.forget_prefixes()

    def submit(self, prompt: Any, params: SamplingParams | None = None, **options: Any) -> Result:
        """Queues a request, and returns its result, which `step` fills.

        Args:
            prompt: A list of token ids, a text, or a list of chat messages.
            params: The request's settings.
            **options: Fields of `SamplingParams`, which override those of `params`.
        """
        return self.enqueue(self._prompts.request(prompt, **_keywords(params, options)))

    def prepare(self, prompt: Any, params: SamplingParams | None = None, n: int = 1, **options: Any) -> list[Request]:
        """Checks and tokenises a prompt and compiles its grammar: the first half of `Engine.submit`.

        It takes no lock, so a server can do this work on another thread while the engine steps.

        Returns:
            `n` requests for `enqueue`, one for each sample.
        """
        check_counts(n=n)
        return self._prompts.samples(self._prompts.request(prompt, **_keywords(params, options)), n)

    def enqueue(self, request: Request) -> Result:
        """Queues a `request` from `prepare`. Returns its `Result`, which `step` fills."""
        with self._lock:
            self._check_awake()
            if request.number in self._requests or request.result.finish_reason is not None:
                raise ValueError("`request` has been enqueued before")
            if len(self._scheduler.waiting) >= self.max_queue:
                raise QueueFull(f"`max_queue={self.max_queue}` requests are waiting: call `step` first")
            request.adapter = self._runner.adapters.number_of(request.options.adapter)  # it may have been replaced
            with self._changing():
                if not self._requests:
                    self._follow_model(thorough=False)
                self._enqueue(request)
            return request.result

    def cancel(self, result: Result) -> bool:
        """Ends the request of `result` now. Returns False if it had ended already."""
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
                self._check_awake()
                with self._changing():
                    if self._requests:
                        self._follow_model(thorough=self._has_arrivals)
                    self._advance()
                updates, self._updates = self._updates, {}
                return list(updates.values())
        except BaseException:
            self._updates = updates | self._updates
            raise

    def generate(
        self,
        prompts: Iterable[Any],
        params: SamplingParams | None = None,
        *,
        progress: bool = True,
        n: int = 1,
        **options: Any,
    ) -> list[Result]:
        """Runs all prompts to their ends.

        Args:
            prompts: Each a list of token ids, a text, a list of chat messages, or a dict of `prompt` and options of
                its own.
            params: The settings of all requests. Prompt i gets the seed `seed + i`.
            progress: Whether a long call shows a progress bar.
            n: The samples for each prompt. They share its seed, and differ in `stream`.
            **options: Fields of `SamplingParams`, which override those of `params`.

        Returns:
            `n` results for each prompt, in order.
        """
        with self._lock:
            self._check_awake()
            requests = self._prompts.requests(prompts, n, _keywords(params, options))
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


def _check_modes(model: CausalLM, state_dtype: Any, speculation: Any, deterministic: Any) -> None:
    if not isinstance(speculation, Speculation | None):
        raise TypeError(f"`speculation` must be a `fla.serving.Speculation`, got {type(speculation).__name__}")
    if not isinstance(deterministic, bool):
        raise TypeError(f"`deterministic` must be True or False, got {deterministic!r}")
    if deterministic:
        if speculation is not None or state_dtype not in (None, torch.float32):
            raise ValueError("`deterministic=True` cannot be combined with `speculation` or a 16-bit `state_dtype`")
        check_is_covered(model)


def _keywords(params: SamplingParams | None, options: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(params, SamplingParams | None):
        raise TypeError(f"`params` must be a `SamplingParams`, got {type(params).__name__}")
    return options if params is None else vars(params) | options
