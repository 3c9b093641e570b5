"""What a caller asks for and gets back, and how far a request has come."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from fla.utils.checks import check_counts

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Options", "Result", "Update"]

FinishReason = Literal["length", "stop", "cancelled", "error"]


@dataclass
class Options:
    """The keywords of `Engine.submit` and `Engine.generate`. A temperature of 0 is greedy."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    stop: Sequence[str] = ()
    adapter: str | None = None
    logprobs: bool = False
    prompt_logprobs: bool = False
    hidden_states: bool = False
    stream: int = 0  # requests with one seed and different streams draw independently

    def __post_init__(self) -> None:
        check_counts(0, max_new_tokens=self.max_new_tokens, top_k=self.top_k, seed=self.seed or 0, stream=self.stream)
        if not isinstance(self.temperature, int | float) or not 0 <= self.temperature < math.inf:
            raise ValueError(f"`temperature` must be a finite number of at least 0, got {self.temperature!r}")
        if not isinstance(self.top_p, int | float) or not 0 < self.top_p <= 1:
            raise ValueError(f"`top_p` must be above 0 and at most 1, got {self.top_p!r}")
        self.stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(self.stop, list | tuple) or not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"`stop` must be a string or a list of strings, none empty, got {self.stop!r}")
        for name in ("ignore_eos", "logprobs", "prompt_logprobs", "hidden_states"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"`{name}` must be True or False, got {getattr(self, name)!r}")


@dataclass
class Result:
    """It grows while its request runs. `text` and `hidden_states` are set at the end."""

    id: int
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    text: str | None = None
    logprobs: list[float] | None = None
    prompt_logprobs: list[float] | None = None  # of each token but the first
    hidden_states: "Tensor | None" = None  # after the final norm, for each token that the model has read
    cached_tokens: int = 0  # of the prompt, taken from the prefix cache
    error: str | None = None  # the cause, if `finish_reason` is "error"


class Update(NamedTuple):
    """A new token, the end of a request, or both."""

    result: Result
    token_id: int | None
    finish_reason: FinishReason | None


class Request:
    def __init__(self, number: int, tokens: array, options: Options, adapter: int, stop_ids: set[int]) -> None:
        self.number, self.tokens, self.options, self.adapter, self.stop_ids = number, tokens, options, adapter, stop_ids
        self.prompt_length = len(tokens)
        self.length = len(tokens) + max(options.max_new_tokens - 1, 0)  # the model never reads the last new token
        self.result = Result(number)
        self.result.logprobs = [] if options.logprobs else None
        self.result.prompt_logprobs = [] if options.prompt_logprobs else None
        self.hidden: dict[int, Tensor] = {}  # by first position
        self.records = options.prompt_logprobs or options.hidden_states
        self.recorded = 0  # positions whose log-probability or hidden state has arrived
        self.computed = 0  # tokens sent through the model; the host may not know the newest yet
        self.arrival = 0  # its place among all that have entered the queue
        self.slot: int | None = None
        self.pages: list[int] = []
        self.is_stale = False  # the model has changed under its state, which therefore must not become a snapshot
        self.published = 0  # new tokens that its result and the updates show
        self.posts_updates = True
        self.ending: FinishReason | None = None  # a reason that its tokens do not show
        self.error: str | None = None
        self.tokenizer_has_failed = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length


class Span(NamedTuple):
    """Tokens of one request. They continue the state in slot `source` and leave theirs in `target`."""

    request: Request
    start: int
    end: int
    source: int
    target: int
    samples: bool = True
