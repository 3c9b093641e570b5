"""Biases, penalties and masks, applied to the rows of those requests that ask for them."""

from array import array

import torch
from torch import Tensor

from fla.runtime.device_io import upload, upload_integers
from fla.serving.request import Request, Span
from fla.utils.precision import widen


def apply_rules(logits: Tensor, spans: list[Span], newest: dict[Request, int]) -> Tensor:
    """Returns a copy of `logits` [spans, V], in at least float32, with each request's rules applied.

    Args:
        newest: The last step's tokens, which the requests do not hold yet.
    """
    scores = widen(logits).clone(memory_format=torch.contiguous_format)
    ruled = {row: span for row, span in enumerate(spans) if span.samples and span.request.has_rules}
    _add_biases(scores, ruled)
    if penalised := {row: span for row, span in ruled.items() if span.request.options.has_penalty}:
        rows = upload_integers(list(penalised), scores.device)
        scores[rows] = _penalise(scores[rows], list(penalised.values()), newest)
    masks = {
        row: span.request.grammar.forbidden(_tokens(span, newest)[span.request.prompt_length :], scores.shape[1])
        for row, span in ruled.items()
        if span.request.grammar is not None
    }
    if masks:
        rows = upload_integers(list(masks), scores.device)
        scores[rows] = scores[rows].masked_fill(upload(torch.stack(list(masks.values())), scores.device), -torch.inf)
    return scores


def _tokens(span: Span, newest: dict[Request, int]) -> array:
    """All tokens before the one that `span` samples."""
    tokens = span.request.tokens[: span.end]
    if len(tokens) < span.end:
        tokens.append(max(newest[span.request], 0))  # below 0 the request has failed, and this row is not read
    return tokens


def _add_biases(scores: Tensor, spans: dict[int, Span]) -> None:
    """`logit_bias`, and -inf for stop tokens before `min_new_tokens`."""
    biases: dict[int, float] = {}  # by place in the flattened scores
    for row, span in spans.items():
        request, start = span.request, row * scores.shape[1]
        biases |= {start + token: bias for token, bias in (request.options.logit_bias or {}).items()}
        if span.end - request.prompt_length < request.options.min_new_tokens:
            biases |= {start + token: -torch.inf for token in request.stop_ids if token < scores.shape[1]}
    if biases:
        values = torch.tensor(list(biases.values()), dtype=scores.dtype, device="cpu")
        scores.view(-1).index_add_(0, upload_integers(list(biases), scores.device), upload(values, scores.device))


def _penalise(scores: Tensor, spans: list[Span], newest: dict[Request, int]) -> Tensor:
    seen, replied = [], []  # places in the flattened scores
    for row, span in enumerate(spans):
        places = torch.frombuffer(_tokens(span, newest), dtype=torch.long) + row * scores.shape[1]
        seen.append(places if span.request.options.repetition_penalty != 1 else places[:0])
        replied.append(places[span.request.prompt_length :])
    options = [span.request.options for span in spans]
    settings = [(o.repetition_penalty, o.presence_penalty, o.frequency_penalty) for o in options]
    table = upload(torch.tensor(settings, dtype=scores.dtype, device="cpu"), scores.device)
    repetition, presence, frequency = table.T[..., None]
    penalised = torch.where(scores > 0, scores / repetition, scores * repetition)
    counts = _count(replied, scores)
    return penalised.where(_count(seen, scores) > 0, scores) - presence * (counts > 0) - frequency * counts


def _count(places: list[Tensor], like: Tensor) -> Tensor:
    index = upload(torch.cat(places), like.device)
    return like.new_zeros(like.numel()).index_add_(0, index, like.new_ones(len(index))).view(like.shape)
