"""Turns the body of an HTTP request into requests of the engine, or refuses it. Any thread may do so."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fla.serving.engine import Engine
from fla.serving.http.bodies import Body, ChatBody, CompletionBody, json_depth
from fla.serving.http.choices import ChatChoice, Choice, CompletionChoice, TokenTexts
from fla.serving.http.errors import ApiError
from fla.serving.http.limits import Limits
from fla.serving.http.reply_parser import ReplyFormat, ReplyParser
from fla.serving.prompts import encode_chat
from fla.serving.request import Request

_DEFAULT_LENGTH = 8192  # for a config that names none


class Prepared(NamedTuple):
    """One request and one choice for each reply. A prompt's `n` replies are neighbours."""

    requests: list[Request]
    choices: list[Choice]


class ServedModel:
    """An engine under the `name` that requests use. Its adapters go by their own names."""

    def __init__(self, engine: Engine, name: str, limits: Limits) -> None:
        if not hasattr(engine.tokenizer, "backend_tokenizer"):
            raise ValueError("a server needs an engine with a fast `tokenizer`")
        if name in engine.adapters:
            raise ValueError(f"the model and an adapter are both named {name!r}")
        self.engine, self.tokenizer, self.name, self.limits = engine, engine.tokenizer, name, limits
        wanted = limits.max_length or getattr(engine.model.config, "max_position_embeddings", None) or _DEFAULT_LENGTH
        self.max_length = min(wanted, engine.max_length or wanted)
        if limits.max_length is not None and self.max_length < limits.max_length:
            raise ValueError(f"`max_length` is {wanted}, but the model and its page pool hold {self.max_length} tokens")
        self._texts, self._format = TokenTexts(self.tokenizer), ReplyFormat(self.tokenizer)

    @property
    def names(self) -> list[str]:
        return [self.name, *self.engine.adapters]

    def check_name(self, name: str) -> None:
        if name not in self.names:
            message = f"the model {name!r:.200} does not exist here; this server has {self.names}"
            raise ApiError(404, message, "model", "model_not_found")

    def count_choices(self, body: Body) -> int:
        """Also makes the checks that cost no time."""
        self.check_name(body.model)
        count = body.n * (len(body.prompt) if isinstance(body, CompletionBody) else 1)
        if count > (most := min(self.limits.max_choices, self.limits.max_pending)):
            raise ApiError(400, f"`n` times the number of prompts is {count}, above the limit of {most}", "n")
        return count

    def prepare(self, body: Body) -> Prepared:
        self._check_depth("response_format", body.response_format.definition)
        with _as_bad_request():
            if isinstance(body, ChatBody):
                return self._prepare_chat(body)
            assert isinstance(body, CompletionBody)
            return self._prepare_completion(body)

    def _prepare_completion(self, body: CompletionBody) -> Prepared:
        prepared, is_scored = Prepared([], []), body.logprobs is not None
        scoring = {
            "logprobs": is_scored,
            "prompt_logprobs": is_scored and body.echo,
            "top_logprobs": body.logprobs or 0,
        }
        for prompt in body.prompt:
            ids = self.tokenizer.encode(prompt, verbose=False) if isinstance(prompt, str) else prompt
            requests = self._requests(body, ids, "prompt", scoring)
            echo = None if not body.echo else prompt if isinstance(prompt, str) else self.tokenizer.decode(ids)
            prepared.requests.extend(requests)
            prepared.choices.extend(CompletionChoice(request, self._texts, echo) for request in requests)
        return prepared

    def _prepare_chat(self, body: ChatBody) -> Prepared:
        tools, ids = body.offered_tools, self._encode_chat(body)
        options: dict[str, Any] = {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
        options["skip_special_tokens"] = body.has_grammar or not self._format.needs_special_tokens
        if not body.ignore_eos and self.tokenizer.eos_token_id is not None:
            options["stop_token_ids"] = [*body.stop_token_ids, self.tokenizer.eos_token_id]
        requests = self._requests(body, ids, "messages", options)
        parsers = [ReplyParser(None) if body.has_grammar else self._format.parser(ids, tools) for _ in requests]
        return Prepared(requests, [ChatChoice(r, self._texts, p) for r, p in zip(requests, parsers, strict=True)])

    def _encode_chat(self, body: ChatBody) -> list[int]:
        options = body.chat_template_kwargs.model_dump(exclude_none=True)
        if options and "enable_thinking" not in str(self.tokenizer.chat_template):
            raise ApiError(400, "this model's chat template has no `enable_thinking`", "chat_template_kwargs")
        if tools := body.offered_tools:
            if body.has_grammar:
                raise ApiError(400, "`tools` cannot be combined with `response_format` or `regex`", "tools")
            self._check_depth("tools", tools)
            self._format.check_tools()
            options["tools"] = tools
        if body.has_grammar:  # it holds from the first token, which leaves no room to reason
            options.setdefault("enable_thinking", False)
        ids = encode_chat(self.tokenizer, [message.for_template() for message in body.messages], **options)
        if body.has_grammar and (options["enable_thinking"] or self._format.starts_in_reasoning(ids)):
            raise ApiError(400, "`response_format` and `regex` cannot be combined with reasoning", "response_format")
        return ids

    def _requests(self, body: Body, ids: list[int], field: str, options: dict[str, Any]) -> list[Request]:
        new = max(self.max_length - len(ids), 1) if body.max_tokens is None else body.max_tokens
        if len(ids) + new > self.max_length:
            message = f"`{field}` of {len(ids)} tokens and {new} new ones exceed the limit of {self.max_length} tokens"
            raise ApiError(400, message, field, "context_length_exceeded")
        adapter = None if body.model == self.name else body.model
        options = body.sampling_options() | options
        return self.engine.prepare(ids, n=body.n, max_new_tokens=new, adapter=adapter, stream_text=True, **options)

    def _check_depth(self, field: str, schema: Any) -> None:
        if (depth := json_depth(schema)) > self.limits.max_schema_depth:
            raise ApiError(
                400, f"`{field}` nests {depth} deep, above the limit of {self.limits.max_schema_depth}", field
            )


@contextmanager
def _as_bad_request() -> Iterator[None]:
    """The engine refuses bad input with these two."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ApiError(400, str(error)) from None
