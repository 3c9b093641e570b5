"""JSON schemas and regular expressions as masks over the vocabulary, through llguidance."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fla.serving.params import SamplingParams

# With free whitespace a model can pad a reply without end. Keywords that llguidance lacks are refused.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": False}


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, start: Any) -> None:
        self._start = start
        self.rewind()

    def rewind(self) -> None:
        self._matcher, self._consumed = self._start.deep_copy(), 0

    def copy(self) -> "Grammar":
        return Grammar(self._start)

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def forbidden(self, reply: Sequence[int], vocabulary: int) -> Tensor:
        """bool [vocabulary]: the tokens that may not follow `reply`. All of them, if the matcher has failed."""
        self._matcher.consume_tokens(list(reply[self._consumed :]))
        self._consumed = len(reply)
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        return (allowed[:vocabulary] == 0) | self._matcher.is_error()


class GrammarCompiler:
    """Indexes the vocabulary once, which takes about a second. A finished grammar allows only `end_ids`."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_ids: set[int]) -> None:
        try:
            from llguidance import LLMatcher, hf
        except ImportError:
            raise ImportError("`json_schema` and `regex` need llguidance: pip install 'fla-zoo[serve]'") from None
        if not end_ids:
            raise ValueError("`json_schema` and `regex` need a model or a tokenizer with an `eos_token_id`")
        self._matcher_class = LLMatcher
        self._tokenizer = hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), sorted(end_ids))

    def compile(self, params: SamplingParams) -> Grammar:
        if params.json_schema is not None:
            name = "json_schema"
            source = self._matcher_class.grammar_from_json_schema(params.json_schema, overrides=_JSON_STYLE)
        else:
            name, source = "regex", self._matcher_class.grammar_from_regex(params.regex or "")
        matcher = self._matcher_class(self._tokenizer, source, log_level=0)
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise ValueError(f"`{name}` cannot be enforced: {problem:.500}")
        return Grammar(matcher)
