"""The settings of one request."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fla.utils.checks import check_counts

__all__ = ["SamplingParams"]

_FLAGS = ("ignore_eos", "logprobs", "prompt_logprobs", "hidden_states", "stream_text", "skip_special_tokens")


@dataclass
class SamplingParams:
    """The settings of a request. `Engine.submit` and `Engine.generate` also take each as a keyword.

    The logits go through `logit_bias`, the penalties, `min_new_tokens`, the grammar, `temperature`, `top_k`, `top_p`
    and `min_p`, in this order. Log-probabilities are the model's own, before all of these.

    Attributes:
        max_new_tokens: 0 only reads the prompt, for scoring.
        temperature: 0 is greedy.
        top_k: Keeps this many tokens. 0 keeps all.
        top_p: Keeps the most likely tokens whose probabilities add up to this.
        seed: A request draws the same numbers in any batch. By default it comes from torch's generator.
        ignore_eos: Whether to continue after the model's end-of-sequence token.
        stop_token_ids: Further tokens that end the request.
        stop: Strings that end the request. Its text ends before the first.
        adapter: A name given to `Engine.load_adapter`.
        logprobs: Whether to return each new token's log-probability.
        prompt_logprobs: The same for each prompt token but the first.
        hidden_states: Whether to return the hidden states after the final norm.
        stream: Requests with one seed and different streams draw independently.
        min_p: Drops tokens that are less likely than this share of the most likely one.
        min_new_tokens: No stop token is chosen before this many new tokens.
        repetition_penalty: Divides positive logits, and multiplies negative ones, of tokens in the prompt or the reply.
        presence_penalty: Subtracted from the logit of each token in the reply so far.
        frequency_penalty: The same, for each time that the token has occurred.
        logit_bias: Added to the logits of these token ids.
        top_logprobs: The number of most likely tokens to return beside each log-probability.
        json_schema: The reply is JSON that matches this schema.
        regex: The whole reply matches this regular expression.
        stream_text: Whether each update carries its new text.
        skip_special_tokens: Whether the text leaves out special tokens.
    """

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
    stream: int = 0
    min_p: float = 0.0
    min_new_tokens: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    top_logprobs: int = 0
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    stream_text: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        check_counts(0, max_new_tokens=self.max_new_tokens, top_k=self.top_k, seed=self.seed or 0, stream=self.stream)
        check_counts(0, min_new_tokens=self.min_new_tokens, top_logprobs=self.top_logprobs)
        for name in _FLAGS:
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"`{name}` must be True or False, got {getattr(self, name)!r}")
        self.stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(self.stop, list | tuple) or not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"`stop` must be a string or a list of strings, none empty, got {self.stop!r}")
        self._check_numbers()
        self._check_combinations()

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    def _check_numbers(self) -> None:
        if not _is_finite(self.temperature) or self.temperature < 0:
            raise ValueError(f"`temperature` must be a finite number of at least 0, got {self.temperature!r}")
        if not _is_finite(self.top_p) or not 0 < self.top_p <= 1:
            raise ValueError(f"`top_p` must be above 0 and at most 1, got {self.top_p!r}")
        if not _is_finite(self.min_p) or not 0 <= self.min_p <= 1:
            raise ValueError(f"`min_p` must be between 0 and 1, got {self.min_p!r}")
        if not _is_finite(self.repetition_penalty) or self.repetition_penalty <= 0:
            raise ValueError(f"`repetition_penalty` must be a finite number above 0, got {self.repetition_penalty!r}")
        for name in ("presence_penalty", "frequency_penalty"):
            if not _is_finite(getattr(self, name)):
                raise ValueError(f"`{name}` must be a finite number, got {getattr(self, name)!r}")
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping) or not all(map(_is_finite, self.logit_bias.values())):
                raise ValueError(f"`logit_bias` must map token ids to finite numbers, got {self.logit_bias!r:.80}")
            self.logit_bias = dict(self.logit_bias)

    def _check_combinations(self) -> None:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"`min_new_tokens` is {self.min_new_tokens}, above `max_new_tokens={self.max_new_tokens}`")
        if self.min_new_tokens and self.stop:
            raise ValueError("`min_new_tokens` holds back stop tokens only, so it cannot be used with `stop` strings")
        if self.top_logprobs and not (self.logprobs or self.prompt_logprobs):
            raise ValueError("`top_logprobs` needs `logprobs` or `prompt_logprobs`")
        if not isinstance(self.json_schema, dict | None):
            raise TypeError(f"`json_schema` must be a dict, got {type(self.json_schema).__name__}")
        if not isinstance(self.regex, str | None):
            raise TypeError(f"`regex` must be a string, got {type(self.regex).__name__}")
        if self.json_schema is not None and self.regex is not None:
            raise ValueError("give `json_schema` or `regex`, not both")
        if self.has_grammar and (self.ignore_eos or self.min_new_tokens):
            raise ValueError("`json_schema` and `regex` decide where a reply ends: drop `ignore_eos`, `min_new_tokens`")


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and -math.inf < value < math.inf
