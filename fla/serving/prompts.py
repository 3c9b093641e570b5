"""Turns what a caller submits into a request, or refuses it, and turns tokens back into text."""

import dataclasses
from array import array
from collections.abc import Iterable
from itertools import count
from typing import Any

import torch

from fla.serving.request import FinishReason, Options, Request
from fla.serving.runner import Runner
from fla.utils.checks import check_counts


class Prompts:
    def __init__(self, runner: Runner, tokenizer: Any) -> None:
        model, capacity = runner.model, runner.capacity
        self.tokenizer, self.adapters, self.numbers = tokenizer, runner.adapters.numbers, count()
        self.vocabulary = model.config.vocab_size
        eos = model.generation_config.eos_token_id
        eos = getattr(tokenizer, "eos_token_id", None) if eos is None else eos
        self.eos = set() if eos is None else {eos} if isinstance(eos, int) else set(eos)
        self.limits: dict[str, Any] = {
            type(module).__name__: module.longest_sequence
            for module in model.modules()
            if getattr(module, "longest_sequence", None) is not None
        }
        if capacity.page_bytes:
            self.limits["the page pool, which `memory_bytes` sizes,"] = capacity.pages * capacity.page_size

    def requests(self, prompts: Iterable[Any], samples: int, options: dict[str, Any]) -> list[Request]:
        """The requests of `Engine.generate`."""
        if isinstance(prompts, str | dict):
            raise TypeError("`prompts` must be a list of prompts, not a single one")
        check_counts(n=samples)
        requests = []
        for index, prompt in enumerate(prompts):
            seed = {"seed": options["seed"] + index} if isinstance(options.get("seed"), int) else {}
            keywords = options | seed | (prompt if isinstance(prompt, dict) else {"prompt": prompt})
            try:
                first = self.request(**keywords)
                streams = range(first.options.stream + 1, first.options.stream + samples)
                requests += [
                    first,
                    *(self.request(**keywords | {"prompt": first.tokens, "stream": s}) for s in streams),
                ]
            except (TypeError, ValueError) as error:
                raise type(error)(f"prompts[{index}]: {error}") from None
        return requests

    def request(self, prompt: Any, **keywords: Any) -> Request:
        options = Options(**keywords)
        if self.tokenizer is None and (options.stop or isinstance(prompt, str)):
            raise ValueError("a text `prompt` and `stop` strings need an engine with a `tokenizer`")
        tokens = self._ids("prompt", self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)
        if not tokens:
            raise ValueError("`prompt` is empty")
        if options.adapter not in self.adapters:
            loaded = [name for name in self.adapters if name is not None]
            raise ValueError(f"`adapter` {options.adapter!r} is unknown; `load_adapter` has loaded {loaded}")
        stop_ids = set(self._ids("stop_token_ids", options.stop_token_ids)) | (
            set() if options.ignore_eos else self.eos
        )
        if options.temperature and options.seed is None:
            options = dataclasses.replace(options, seed=int(torch.randint(2**62, (), device="cpu")))
        request = Request(next(self.numbers), tokens, options, self.adapters[options.adapter], stop_ids)
        for owner, limit in self.limits.items():
            if request.length > limit:
                raise ValueError(
                    f"a `prompt` of {len(tokens)} tokens with `max_new_tokens={options.max_new_tokens}` "
                    f"can never fit: {owner} holds {limit} tokens"
                )
        return request

    def _ids(self, name: str, given: Any) -> array:
        try:
            ids = array("q", given.tolist() if hasattr(given, "tolist") else list(given))
        except (TypeError, OverflowError) as error:
            raise TypeError(f"`{name}` must be a flat list of token ids: {error}") from None
        for extreme in map(int, torch.frombuffer(ids, dtype=torch.long).aminmax()) if ids else ():
            if not 0 <= extreme < self.vocabulary:
                raise ValueError(f"`{name}` holds the id {extreme}, outside the vocabulary of {self.vocabulary}")
        return ids

    def finish_reason(self, request: Request) -> FinishReason | None:
        if request.error is not None:
            return "error"
        if request.ending is not None or not request.generated:
            return request.ending
        if request.tokens[-1] in request.stop_ids or (request.options.stop and self._ends_in_stop_string(request)):
            return "stop"
        return "length" if request.generated == request.options.max_new_tokens else None

    def _ends_in_stop_string(self, request: Request) -> bool:
        stops = request.options.stop
        # A token is at least a byte, and the first few may lack the start of their character.
        tail = self.tokenizer.decode(request.result.token_ids[-4 - max(len(stop.encode()) for stop in stops) :])
        return any(stop in tail for stop in stops)

    def text(self, request: Request) -> str | None:
        if self.tokenizer is None:
            return None
        text = self.tokenizer.decode(request.result.token_ids, skip_special_tokens=True)
        return text[: min((text.index(stop) for stop in request.options.stop if stop in text), default=None)]
