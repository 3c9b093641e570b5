"""What a step sends back from the device, and how that enters the requests."""

from typing import NamedTuple

from torch import Tensor

from fla.ops.nn.sampling import NOT_FINITE
from fla.runtime.device_io import Arrival
from fla.serving.request import Request, Span
from fla.serving.sampler import NONE_ALLOWED, Row, read_top


class Chosen(NamedTuple):
    """The tokens of one call: [spans or more, tokens for each, the columns of a `Row`]."""

    spans: list[Span]
    rows: Tensor


class Record(NamedTuple):
    """What a request asked to know of the positions of one span."""

    span: Span
    hidden: Tensor | None
    scores: list[Tensor]  # of consecutive pieces, with one `Row` for each position


class Outputs(NamedTuple):
    """On their way to the host until `arrival`. With `verifies`, a span can have several tokens."""

    chosen: list[Chosen]
    records: list[Record]
    verifies: bool
    arrival: Arrival

    def wait(self) -> list[tuple[Span, list[Row]]]:
        self.arrival.wait()
        return [pair for spans, rows in self.chosen for pair in zip(spans, rows.tolist(), strict=False)]


def take_token(request: Request, row: Row) -> bool:
    """Appends a chosen token and its scores. Returns False if the row ends the request instead."""
    token, result = int(row[0]), request.result
    if token == NOT_FINITE:
        request.error = f"the model's logits are not finite after {len(request.tokens)} tokens"
    elif not request.options.max_new_tokens:
        request.ending = "length"
    elif token == NONE_ALLOWED:
        cause = (request.grammar and request.grammar.error) or "its options leave no finite logit"
        request.error = f"no token can follow the request's {len(request.tokens)} tokens: {cause:.500}"
    else:
        if result.logprobs is not None:
            result.logprobs[request.generated :] = [row[1]]
        if result.top_logprobs is not None:
            result.top_logprobs[request.generated :] = [read_top(row, request.options.top_logprobs)]
        request.tokens.append(token)
        return True
    return False


def take_record(record: Record) -> None:
    """A pre-empted request computes its early positions twice."""
    request, known = record.span.request, record.span.request.recorded - record.span.start
    if request.result.finish_reason is None and record.span.end > request.recorded:
        if record.hidden is not None:
            request.hidden[request.recorded] = record.hidden[known:].clone()  # out of pinned memory
        result, rows = request.result, [row for piece in record.scores for row in piece.tolist()][known:]
        if result.prompt_logprobs is not None and rows:
            result.prompt_logprobs[request.recorded :] = [row[1] for row in rows]
        if result.prompt_top_logprobs is not None and rows:
            tops = [read_top(row, request.options.top_logprobs) for row in rows]
            result.prompt_top_logprobs[request.recorded :] = tops
        request.recorded = record.span.end
