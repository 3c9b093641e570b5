"""Choosing tokens on the device, with each row's own settings."""

from hashlib import blake2b
from typing import NamedTuple

import torch
from torch import Tensor

from fla.serving.device_io import download, upload
from fla.serving.request import Span, TopLogprobs
from fla.utils.precision import widen

_COLDEST = 1e-30  # a lower temperature would round to 0


def uniform(seed: int | None, position: int, stream: int = 0) -> float:
    """A function of its arguments alone, so neither the batch nor a pre-emption changes a request's draws."""
    key = f"{seed} {position} {stream}" if stream else f"{seed} {position}"
    return (int.from_bytes(blake2b(key.encode(), digest_size=8).digest(), "little") >> 11) / 2**53


def sample(logits: Tensor, spans: list[Span]) -> Tensor:
    """Temperature, then top-k, then top-p, then min-p, as in `generate`."""
    best, vocabulary = logits.argmax(1), logits.shape[1]
    if not any(span.request.options.temperature for span in spans):
        return best
    settings = [
        (o.temperature, min(o.top_k or vocabulary, vocabulary), o.top_p, o.min_p, uniform(o.seed, end, o.stream))
        for o, end in ((span.request.options, span.end) for span in spans)
    ]
    table = upload(torch.tensor(settings, dtype=torch.float64, device="cpu"), logits.device)
    temperature, top_k, top_p, min_p, draw = table.T[..., None]
    scores = widen(logits)
    weights = ((scores - scores.amax(1, keepdim=True)) / temperature.clamp_min(_COLDEST)).exp()
    if any(k < vocabulary or p < 1 for _, k, p, _, _ in settings):
        order = logits.argsort(dim=1, descending=True, stable=True)
        ranked = weights.gather(1, order) * (torch.arange(vocabulary, device=logits.device) < top_k)
        total = ranked.cumsum(1)
        weights = weights.scatter(1, order, ranked * (total - ranked < top_p * total[:, -1:]))
    if any(span.request.options.min_p for span in spans):
        weights = weights * (weights >= min_p)  # the largest weight is 1
    # In the vocabulary's order, where rounding cannot swap two tokens of nearly equal weight.
    total = weights.cumsum(1)
    drawn = ((total > draw * total[:, -1:]) & (weights > 0)).byte().argmax(1)
    return drawn.where(temperature[:, 0] > 0, best)


class Scores(NamedTuple):
    """Log-probabilities at N positions, on their way to the host."""

    chosen: Tensor  # [N]
    top_values: Tensor | None  # [N, K]
    top_ids: Tensor | None  # [N, K]

    def top(self, position: int, count: int) -> TopLogprobs:
        assert self.top_ids is not None and self.top_values is not None
        ids, values = self.top_ids[position, :count], self.top_values[position, :count]
        return dict(zip(ids.tolist(), values.tolist(), strict=True))


def score(logits: Tensor, tokens: Tensor, top: int) -> Scores:
    """The log-probabilities of `tokens` [N] under `logits` [N, V], and the `top` largest of each row."""
    logprobs = widen(logits).log_softmax(1)
    chosen = download(logprobs.gather(1, tokens[:, None])[:, 0])
    return Scores(chosen, *map(download, logprobs.topk(top, 1))) if top else Scores(chosen, None, None)
