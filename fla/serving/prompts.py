"""Turns what a caller submits into a request, or refuses it, and turns tokens back into text."""

import dataclasses
from array import array
from collections.abc import Iterable
from itertools import count
from typing import Any

import torch
from jinja2 import TemplateError

from fla.models.base.drafting import length_limits
from fla.serving.grammar import Grammar, GrammarCompiler
from fla.serving.params import SamplingParams
from fla.serving.request import FinishReason, Request
from fla.serving.runner import Runner
from fla.serving.text_stream import TextStream
from fla.utils.checks import check_counts


def encode_chat(tokenizer: Any, messages: list[dict[str, Any]], **template_options: Any) -> list[int]:
    """The token ids of `messages` under the tokenizer's chat template, up to the start of the assistant's reply."""
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("chat `messages` need a tokenizer with a chat template, and this model has none")
    try:
        encoded = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, **template_options
        )
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the chat template refuses these `messages`: {error}") from None
    return encoded["input_ids"]


class Prompts:
    """`request` and `samples` change nothing in the engine, so any thread may call them during a step."""

    def __init__(self, runner: Runner, tokenizer: Any) -> None:
        model, capacity = runner.model, runner.capacity
        self.tokenizer, self.adapters, self.numbers = tokenizer, runner.adapters, count()
        self.vocabulary = model.config.vocab_size
        eos, tokenizer_eos = model.generation_config.eos_token_id, getattr(tokenizer, "eos_token_id", None)
        eos = tokenizer_eos if eos is None else eos
        self.eos = set() if eos is None else {eos} if isinstance(eos, int) else set(eos)
        # Some checkpoints name the token that ends a chat's turn only in their tokenizer.
        self.turn_ends = self.eos if tokenizer_eos is None else self.eos | {tokenizer_eos}
        self._grammars: GrammarCompiler | None = None
        limits = length_limits(model, None if runner.speculator is None else runner.speculator.module)
        if capacity.page_bytes:
            limits["the page pool, which `memory_bytes` sizes,"] = capacity.pages * capacity.page_size
        tentative = runner.drafts + 1 if runner.drafts else 0  # a step may start after a request's last token
        self.limits = {owner: limit - tentative for owner, limit in limits.items()}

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
                requests += self.samples(self.request(**keywords), samples)
            except (TypeError, ValueError) as error:
                raise type(error)(f"prompts[{index}]: {error}") from None
        return requests

    def samples(self, first: Request, total: int) -> list[Request]:
        """`first`, and copies of it on the following streams."""
        requests, first.has_copies = [first], total > 1
        for stream in range(first.options.stream + 1, first.options.stream + total):
            options = dataclasses.replace(first.options, stream=stream)
            requests.append(Request(next(self.numbers), first.tokens[:], options, first.adapter, first.stop_ids))
            requests[-1].grammar = None if first.grammar is None else first.grammar.copy()
        return requests

    def request(self, prompt: Any, **keywords: Any) -> Request:
        options = SamplingParams(**keywords)
        is_chat = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], dict)
        self._check_options(options, is_text=isinstance(prompt, str))
        if is_chat:
            prompt = encode_chat(self.tokenizer, list(prompt))
        tokens = self._ids("prompt", self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)
        if not tokens:
            raise ValueError("`prompt` is empty")
        adapter = self.adapters.number_of(options.adapter)
        stop_ids = set(self._ids("stop_token_ids", options.stop_token_ids))
        if not options.ignore_eos:
            stop_ids |= self.turn_ends if is_chat or options.has_grammar else self.eos
        if options.temperature and options.seed is None:
            options.seed = int(torch.randint(2**62, (), device="cpu"))
        request = Request(next(self.numbers), tokens, options, adapter, stop_ids)
        for owner, limit in self.limits.items():
            if request.length > limit:
                raise ValueError(
                    f"a `prompt` of {len(tokens)} tokens with `max_new_tokens={options.max_new_tokens}` "
                    f"can never fit: {owner} holds {limit} tokens"
                )
        if options.has_grammar:
            request.grammar = self._compile(options)
        return request

    def _check_options(self, options: SamplingParams, is_text: bool) -> None:
        if self.tokenizer is None and (options.stop or is_text):
            raise ValueError("a text `prompt` and `stop` strings need an engine with a `tokenizer`")
        if (options.stream_text or options.has_grammar) and not hasattr(self.tokenizer, "backend_tokenizer"):
            raise ValueError("`stream_text`, `json_schema` and `regex` need an engine with a fast `tokenizer`")
        if options.top_logprobs > self.vocabulary:
            raise ValueError(f"`top_logprobs` is {options.top_logprobs}, above the vocabulary of {self.vocabulary}")
        if options.logit_bias:
            self._ids("logit_bias", options.logit_bias)

    def _compile(self, options: SamplingParams) -> Grammar:
        if self._grammars is None:
            self._grammars = GrammarCompiler(self.tokenizer, self.vocabulary, self.turn_ends)
        return self._grammars.compile(options)

    def _ids(self, name: str, given: Any) -> array:
        try:
            ids = array("q", given.tolist() if hasattr(given, "tolist") else list(given))
        except (TypeError, OverflowError) as error:
            raise TypeError(f"`{name}` must be a flat list of token ids: {error}") from None
        for extreme in map(int, torch.frombuffer(ids, dtype=torch.long).aminmax()) if ids else ():
            if not 0 <= extreme < self.vocabulary:
                raise ValueError(f"`{name}` holds the id {extreme}, outside the vocabulary of {self.vocabulary}")
        return ids

    def follow_text(self, request: Request) -> None:
        """Brings the text stream of a request with `stream_text` level with its result."""
        if request.text_stream is None:
            backend, options = self.tokenizer.backend_tokenizer, request.options
            request.text_stream = TextStream(backend, options.stop, options.skip_special_tokens)
        request.text_stream.catch_up(request.result.token_ids)

    def finish_reason(self, request: Request) -> FinishReason | None:
        if request.error is not None:
            return "error"
        if request.ending is not None or not request.generated:
            return request.ending
        if request.tokens[-1] in request.stop_ids or (request.options.stop and self._ends_in_stop_string(request)):
            return "stop"
        return "length" if request.generated == request.options.max_new_tokens else None

    def _ends_in_stop_string(self, request: Request) -> bool:
        if request.text_stream is not None and request.text_stream.has_stopped:
            return True
        stops = request.options.stop
        # A token is at least a byte, and the first few may lack the start of their character.
        tail = self.tokenizer.decode(request.result.token_ids[-4 - max(len(stop.encode()) for stop in stops) :])
        return any(stop in tail for stop in stops)

    def text(self, request: Request) -> str | None:
        if self.tokenizer is None:
            return None
        if request.text_stream is not None:  # `decode` may take back characters that the stream has sent
            text = request.text_stream.whole_text()
        else:
            skips = request.options.skip_special_tokens
            text = self.tokenizer.decode(request.result.token_ids, skip_special_tokens=skips)
        return text[: min((text.index(stop) for stop in request.options.stop if stop in text), default=None)]
