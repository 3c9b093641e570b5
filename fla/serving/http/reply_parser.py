"""Splits a chat reply into its answer, its reasoning and its tool calls, with transformers' response parser."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from fla.serving.http.errors import ApiError

_REPLY_START = "<reply>"  # stands for the prompt, of which the built-in formats need only an open `<think>`
_REASONING = {"open": "<think>", "close": "</think>", "content": "text"}
_JSON_CALLS = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "repeats": True,
    "content": "json",
    "transform": {"function": "{content}"},
}
_XML_CALLS = {
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>]+)>",
    "close": "</tool_call>",
    "repeats": True,
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}


@dataclass
class ReplyParts:
    content: str = ""
    reasoning: str = ""
    calls: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # name and arguments


class ReplyFormat:
    """The tokenizer's `response_template`, or else Qwen's tags as far as its chat template uses them."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, chat_template = tokenizer, str(tokenizer.chat_template)
        make_parser = getattr(tokenizer, "get_response_parser", None)
        self._can_parse = make_parser is not None and "tools" in inspect.signature(make_parser).parameters
        self._own = getattr(tokenizer, "response_template", None) if self._can_parse else None
        self._fields: dict[str, Any] = {}
        if "<think>" in chat_template:
            self._fields["reasoning_content"] = _REASONING
        if "<tool_call>" in chat_template:
            self._fields["tool_calls"] = _XML_CALLS if "<function=" in chat_template else _JSON_CALLS
        if self._own is not None:
            self._fields = self._own["fields"]
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        has_special_tags = self._can_parse and bool(special & {"<think>", "<tool_call>"})
        self.needs_special_tokens = self._own is not None or has_special_tags  # in the text that a parser reads

    def check_tools(self) -> None:
        if not self._can_parse:
            raise ApiError(400, "`tools` need transformers 5.17 or later on the server", "tools")
        if "tool_calls" not in self._fields:
            raise ApiError(400, "`tools` are not supported: this model's format for calls is unknown", "tools")

    def starts_in_reasoning(self, prompt: list[int]) -> bool:
        return self._tokenizer.decode(prompt[-16:]).rstrip().endswith("<think>")

    def parser(self, prompt: list[int], tools: list[dict[str, Any]]) -> "ReplyParser":
        fields = {name: form for name, form in self._fields.items() if tools or name != "tool_calls"}
        if self._own is not None:
            template = self._own | {"fields": fields}
            return ReplyParser(self._tokenizer.get_response_parser(template, prefix=prompt, tools=tools))
        if not (fields and self._can_parse):
            return ReplyParser(None)
        template = {"start_anchor": _REPLY_START, "fields": fields | {"content": {"content": "text"}}}
        prefix = _REPLY_START + ("<think>" if self.starts_in_reasoning(prompt) else "")
        return ReplyParser(self._tokenizer.get_response_parser(template, prefix=prefix, tools=tools))


class ReplyParser:
    """Reads one reply in pieces. From a call that is malformed or cut off, all text counts as the answer.

    Args:
        events: A `ResponseParser` of transformers. With None the whole reply is the answer.
    """

    def __init__(self, events: Any) -> None:
        self._events = events
        self._unreported = ""  # text after the last that went into a part
        self._call_text: str | None = None  # of a call that has not closed yet
        self._spaces: str | None = None  # held back at the end of a part; None at its start, where they are dropped
        self._field = ""

    def read(self, pieces: list[str], finish_reason: str | None) -> ReplyParts:
        """Takes one piece for each token, so the result is the same however the tokens are grouped into calls."""
        parts = ReplyParts()
        for piece in pieces:
            self._unreported += piece
            self._parse(piece, parts)
        if finish_reason == "length" and self._call_text is not None:
            self._events = None
        elif finish_reason is not None:
            self._parse(None, parts)
        if self._events is None:
            parts.content += (self._spaces or "") + self._unreported
            self._spaces, self._unreported = None, ""
        return parts

    def _parse(self, piece: str | None, parts: ReplyParts) -> None:
        """None is the reply's end."""
        if self._events is not None:
            try:
                self._sort(self._events.finalize()[1] if piece is None else self._events.feed(piece), parts)
            except (KeyError, TypeError, ValueError):
                self._events = None

    def _sort(self, events: list[dict[str, Any]], parts: ReplyParts) -> None:
        for event in events:
            kind, name = event["type"], event["field"]
            if name != "tool_calls":
                if kind == "region_chunk":
                    self._add_text(name, event["text"], parts)
            elif kind == "region_close":
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                parts.calls += [_name_and_arguments(call["function"]) for call in calls]
                self._mark_reported(self._call_text or "")
                self._call_text = None
            else:
                self._call_text = (self._call_text or "") + event.get("text", "")

    def _add_text(self, name: str, text: str, parts: ReplyParts) -> None:
        """Templates put whitespace around their tags, so each part is stripped."""
        self._mark_reported(text)
        if name != self._field:
            self._field, self._spaces = name, None
        text = text.lstrip() if self._spaces is None else self._spaces + text
        if not text:
            return
        kept = text.rstrip()
        self._spaces = text[len(kept) :]
        if name == "content":
            parts.content += kept
        else:  # response templates call it "thinking" or "reasoning_content"
            parts.reasoning += kept

    def _mark_reported(self, text: str) -> None:
        if text:
            self._unreported = self._unreported.partition(text)[2]


def _name_and_arguments(function: Any) -> tuple[str, dict[str, Any]]:
    name, arguments = function["name"], function.get("arguments", {})
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError("a call needs a name and an object of arguments")
    return name, arguments
