"""Choosing and scoring tokens on the device, with each request's own settings."""

from array import array
from hashlib import blake2b
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.nn.sampling import Sampler, choose_tokens
from fla.runtime.device_io import upload_integers
from fla.serving.request import Span, TopLogprobs
from fla.utils.invariance import is_batch_invariant
from fla.utils.precision import widen

NONE_ALLOWED = -3  # in place of a token where the request's rules leave none
_FEWEST_TOP = 20  # OpenAI's most, so that few graphs serve all requests

Row = list[float]  # on the host: a token, and with scores its log-probability, K likeliest tokens and theirs


class Choosing(NamedTuple):
    """What the spans of one call need after the head. Equal ones run the same operators.

    Attributes:
        top: How many likeliest tokens to report, or None for no log-probabilities at all.
    """

    sampler: Sampler
    top: int | None

    @classmethod
    def of(cls, spans: list[Span], vocabulary: int) -> "Choosing":
        options = [span.request.options for span in spans]
        sampled = [o for o in options if o.temperature]
        filters = any(0 < o.top_k < vocabulary or o.top_p < 1 for o in sampled)
        top = max((o.top_logprobs for o in options if o.logprobs), default=None)
        return cls(Sampler(bool(sampled), filters, filters), top and round_top(top, vocabulary))


def round_top(top: int, vocabulary: int) -> int:
    return top and min(_FEWEST_TOP if top <= _FEWEST_TOP else 1 << (top - 1).bit_length(), vocabulary)


def uniform(seed: int | None, position: int, stream: int = 0) -> float:
    """A function of its arguments alone, so neither the batch nor a pre-emption changes a request's draws."""
    key = f"{seed} {position} {stream}" if stream else f"{seed} {position}"
    return (int.from_bytes(blake2b(key.encode(), digest_size=8).digest(), "little") >> 11) / 2**53


def encode_settings(spans: list[Span], rows: int, vocabulary: int, draws: int = 1) -> array:
    """The bits of float64 [rows, 4 + draws]: the settings of `choose_tokens`, with draws for successive tokens."""
    values, greedy = array("d"), [0, vocabulary, 1, 0] + [0] * draws
    for span in spans:
        if (o := span.request.options).temperature:
            values.extend((o.temperature, min(o.top_k or vocabulary, vocabulary), o.top_p, o.min_p))
            values.extend(uniform(o.seed, span.end + index, o.stream) for index in range(draws))
        else:
            values.extend(greedy)
    values.extend(greedy * (rows - len(spans)))
    return array("q", values.tobytes())


def decode_settings(bits: Tensor, rows: int) -> Tensor:
    return bits.view(torch.float64).view(rows, -1)


def sample(logits: Tensor, spans: list[Span]) -> Tensor:
    """A token or `NOT_FINITE` for each row, outside a graph. Rows beyond the spans are greedy."""
    rows, vocabulary = logits.shape
    sampler, settings = Choosing.of(spans, vocabulary).sampler, None
    if sampler.samples:
        settings = decode_settings(upload_integers(encode_settings(spans, rows, vocabulary), logits.device), rows)
    return choose_tokens(logits, sampler, settings).checked


def with_scores(tokens: Tensor, logits: Tensor, top: int | None) -> Tensor:
    """One `Row` for each of `tokens` [R], under `logits` [R, V]. A negative token's scores mean nothing."""
    if top is None:
        return tokens[:, None]
    if is_batch_invariant() and logits.shape[1] % 16:  # the order of a row's sum follows its alignment
        logits = F.pad(logits, (0, -logits.shape[1] % 16), value=-torch.inf)
    logprobs = widen(logits).log_softmax(1)
    columns = [tokens[:, None], logprobs.gather(1, tokens.clamp_min(0)[:, None])]
    columns += reversed(logprobs.topk(top, 1)) if top else ()
    return torch.cat([x.double() for x in columns], 1)


def read_top(row: Row, count: int) -> TopLogprobs:
    middle = 1 + len(row) // 2
    return dict(zip(map(int, row[2 : 2 + count]), row[middle : middle + count], strict=True))
