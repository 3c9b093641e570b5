"""A request's progress, and the results and updates that its caller gets."""

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from fla.serving.params import SamplingParams

if TYPE_CHECKING:
    from torch import Tensor

    from fla.serving.grammar import Grammar
    from fla.serving.text_stream import TextStream

__all__ = ["Options", "Result", "Update"]

FinishReason = Literal["length", "stop", "cancelled", "error"]
TopLogprobs = dict[int, float]  # by token id, the most likely first
Options = SamplingParams  # its earlier name
STOPS_ON_DEVICE = 8  # the stop tokens of a request at which a step ends its drafts; the host sees all


@dataclass
class Result:
    """The output of one request, which grows while the request runs.

    Attributes:
        id: The request's number.
        token_ids: The new tokens.
        finish_reason: None until the end; then "length", "stop", "cancelled" or "error".
        text: The new text, at the end, if the engine has a tokenizer.
        logprobs: Of each new token, if asked for.
        prompt_logprobs: Of each prompt token but the first, if asked for.
        hidden_states: [tokens read, D] after the final norm, at the end, if asked for.
        cached_tokens: Prompt tokens that came from the prefix cache.
        error: The cause, if `finish_reason` is "error".
        top_logprobs: The likeliest tokens beside each of `logprobs`.
        prompt_top_logprobs: The same beside each of `prompt_logprobs`.
    """

    id: int
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    text: str | None = None
    logprobs: list[float] | None = None
    prompt_logprobs: list[float] | None = None
    hidden_states: "Tensor | None" = None
    cached_tokens: int = 0
    error: str | None = None
    top_logprobs: list[TopLogprobs] | None = None
    prompt_top_logprobs: list[TopLogprobs] | None = None


class _UpdateTuple(NamedTuple):
    result: Result
    token_id: int | None
    finish_reason: FinishReason | None


class Update(_UpdateTuple):
    """A new token, the end of a request, or both. It unpacks as `result, token_id, finish_reason`.

    `result` keeps growing. All else is fixed, so another thread may read it at any time.

    Attributes:
        text: With `stream_text`, the new text. The texts of a request's updates add up to `result.text`.
        logprob: With `logprobs`, that of `token_id`.
        top_logprobs: With `top_logprobs`, those of the most likely tokens in its place.
        finish_reason: That of the result, in a request's last update. Otherwise None.
    """

    text: str = ""
    logprob: float | None = None
    top_logprobs: TopLogprobs | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"an update cannot be changed, so `{name}` cannot be set")


class Request:
    def __init__(self, number: int, tokens: array, options: SamplingParams, adapter: int, stop_ids: set[int]) -> None:
        self.number, self.tokens, self.options, self.adapter, self.stop_ids = number, tokens, options, adapter, stop_ids
        self.prompt_length = len(tokens)
        self.length = len(tokens) + max(options.max_new_tokens - 1, 0)  # the model never reads the last new token
        self.result = Result(number)
        self.result.logprobs = [] if options.logprobs else None
        self.result.prompt_logprobs = [] if options.prompt_logprobs else None
        self.result.top_logprobs = [] if options.logprobs and options.top_logprobs else None
        self.result.prompt_top_logprobs = [] if options.prompt_logprobs and options.top_logprobs else None
        self.reads_history = options.has_penalty or options.has_grammar  # to choose a token
        self.has_rules = self.reads_history or bool(options.logit_bias or options.min_new_tokens)
        self.needs_host = self.has_rules or options.hidden_states  # between a step's forward and its choice
        self.stops_on_device = [*sorted(stop_ids), *[-1] * STOPS_ON_DEVICE][:STOPS_ON_DEVICE]
        self.has_copies = False  # whether further samples of its prompt follow it
        self.grammar: Grammar | None = None
        self.text_stream: TextStream | None = None
        self.hidden: dict[int, Tensor] = {}  # by first position
        self.records = options.prompt_logprobs or options.hidden_states
        self.recorded = 0  # positions whose log-probability or hidden state has arrived
        self.computed = 0  # tokens sent through the model; the host may not know the newest, nor accepted drafts
        self.arrival = 0  # its place among all that have entered the queue
        self.slot: int | None = None
        self.pages = array("i")  # int32, so that each step copies them straight into its page table
        self.is_stale = False  # the model has changed under its state, which therefore must not become a snapshot
        self.published = 0  # new tokens that its result and the updates show
        self.posts_updates = True
        self.ending: FinishReason | None = None  # a reason that its tokens do not show
        self.error: str | None = None
        self.tokenizer_has_failed = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def rewind(self) -> None:
        """Forgets how far the grammar and the text have followed `tokens`. Both catch up when next asked."""
        self.text_stream = None
        if self.grammar is not None:
            self.grammar.rewind()


class Span(NamedTuple):
    """Tokens of one request. They continue the state in slot `source` and leave theirs in `target`."""

    request: Request
    start: int
    end: int
    source: int
    target: int
    samples: bool = True
