"""Turns a request's updates into a choice of OpenAI's response: all at once, or piece by piece for a stream."""

import json
import uuid
from typing import Any

from fla.serving.http.reply_parser import ReplyParser
from fla.serving.request import Request, TopLogprobs, Update

_LEAST_LOGPROB = -9999.0  # JSON has no -inf


class TokenTexts:
    """Each token's own text. Part of a character reads as U+FFFD."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        # SentencePiece drops the space at the start of a text, so tokens are decoded after another.
        self._before = tokenizer.encode("a", add_special_tokens=False)
        self._known: dict[int, str] = {}

    def __getitem__(self, token: int) -> str:
        if token not in self._known:
            self._known[token] = self._decode([*self._before, token]).removeprefix(self._decode(self._before))
        return self._known[token]

    def dropped_space(self, token: int) -> str:
        """The space that a text loses if it starts with `token`."""
        return " " if self[token] == " " + self._decode([token]) else ""

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)


class CompletionChoice:
    """A choice of /v1/completions. `echo` is the prompt's text, if it is to be repeated."""

    def __init__(self, request: Request, texts: TokenTexts, echo: str | None) -> None:
        self._request, self._texts, self._echo = request, texts, echo
        self._has_started, self._offset = False, 0

    def read(self, updates: list[Update], is_whole: bool) -> dict[str, Any]:
        text = "".join(update.text for update in updates)
        entries = [(u.token_id, u.logprob, u.top_logprobs) for u in updates if u.token_id is not None]
        if not self._has_started:
            self._has_started = True
            text = (self._echo or "") + (self._texts.dropped_space(entries[0][0]) if entries else "") + text
            entries = self._prompt_entries() + entries
        logprobs = self._logprobs(entries) if self._request.options.logprobs else None
        return {"text": text, "logprobs": logprobs, "finish_reason": updates[-1].finish_reason}

    def _prompt_entries(self) -> list[Any]:
        request, result = self._request, self._request.result
        if result.prompt_logprobs is None:
            return []
        tops: list[Any] = result.prompt_top_logprobs or [None] * len(result.prompt_logprobs)
        return list(
            zip(request.tokens[: request.prompt_length], [None, *result.prompt_logprobs], [None, *tops], strict=True)
        )

    def _logprobs(self, entries: list[Any]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in entries:
            columns["tokens"].append(self._texts[token])
            columns["token_logprobs"].append(None if logprob is None else max(logprob, _LEAST_LOGPROB))
            columns["top_logprobs"].append(None if logprob is None else self._by_text((top or {}) | {token: logprob}))
            columns["text_offset"].append(self._offset)
            self._offset += len(self._texts[token])
        return columns

    def _by_text(self, top: TopLogprobs) -> dict[str, float]:
        """Of tokens with one text, the most likely is kept."""
        by_text: dict[str, float] = {}
        for token, logprob in top.items():
            by_text.setdefault(self._texts[token], max(logprob, _LEAST_LOGPROB))
        return by_text


class ChatChoice:
    """A choice of /v1/chat/completions."""

    def __init__(self, request: Request, texts: TokenTexts, parser: ReplyParser) -> None:
        self._request, self._texts, self._parser = request, texts, parser
        self._has_started, self._calls = False, 0

    def read(self, updates: list[Update], is_whole: bool) -> dict[str, Any]:
        reason: str | None = updates[-1].finish_reason
        parts = self._parser.read([self._text(update) for update in updates], reason)
        message: dict[str, Any] = {} if self._has_started else {"role": "assistant"}
        self._has_started = True
        message["content"] = None if parts.calls and not parts.content else parts.content
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [self._call(name, arguments, is_whole) for name, arguments in parts.calls]
        logprobs = None
        if self._request.options.logprobs:
            logprobs = {"content": [self._entry(update) for update in updates if update.token_id is not None]}
        reason = "tool_calls" if reason == "stop" and self._calls else reason
        return {"message" if is_whole else "delta": message, "logprobs": logprobs, "finish_reason": reason}

    def _text(self, update: Update) -> str:
        """Without the token that ends the turn, where special tokens are kept for the parser."""
        if self._request.options.skip_special_tokens or update.token_id not in self._request.stop_ids:
            return update.text
        return update.text.removesuffix(self._texts[update.token_id])

    def _call(self, name: str, arguments: dict[str, Any], is_whole: bool) -> dict[str, Any]:
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        call = {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
        self._calls += 1
        return call if is_whole else call | {"index": self._calls - 1}

    def _entry(self, update: Update) -> dict[str, Any]:
        assert update.token_id is not None and update.logprob is not None
        top = [self._token(token, logprob) for token, logprob in (update.top_logprobs or {}).items()]
        return self._token(update.token_id, update.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        text = self._texts[token]
        encoded = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": encoded}


Choice = CompletionChoice | ChatChoice
