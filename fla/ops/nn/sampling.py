"""Chooses tokens from logits on their device, with each row's own settings."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla.ops.core.custom_op import KernelOp, nonempty_on_kernels
from fla.utils.precision import widen

NOT_FINITE = -1  # in place of a token whose logits hold NaN or +inf, or only -inf


class Sampler(NamedTuple):
    """The steps that any row needs. Equal ones launch the same kernels."""

    samples: bool = False
    has_top_k: bool = False
    has_top_p: bool = False


class Choice(NamedTuple):
    tokens: Tensor  # int64 [R], always inside the vocabulary
    checked: Tensor  # the same, or `NOT_FINITE`


def choose_tokens(
    logits: Tensor, sampler: Sampler, settings: Tensor | None = None, noise: Tensor | None = None
) -> Choice:
    """Applies temperature, top-k, top-p and min-p, as `generate` does, and draws a token from each row.

    Top-k keeps all tokens that tie with its last. Tokens that tie with top-p's last share the weight that it keeps of
    them, which is the same as keeping some of them at random.

    Args:
        logits: [R, V].
        sampler: Without `samples`, every row is greedy.
        settings: float64 [R, 5]: the temperature (0 is greedy), top-k (V keeps all), top-p, min-p, and a uniform draw.
        noise: float32 [R, V] from the exponential distribution. It replaces the uniform draws, and gives the tokens
            that `torch.multinomial` gives with that noise.
    """
    settings = settings if sampler.samples else None
    if nonempty_on_kernels(logits):
        return Choice(*_CHOOSE(logits, settings, noise, sampler.has_top_k, sampler.has_top_p))
    peak, tokens = widen(logits).max(1)
    if settings is not None:
        weights = _weights(widen(logits) - peak[:, None], sampler, settings)
        if noise is None:  # in the vocabulary's order, where rounding cannot swap two tokens of nearly equal weight
            total = weights.cumsum(1)
            drawn = ((total > settings[:, 4:] * total[:, -1:]) & (weights > 0)).byte().argmax(1)
        else:
            drawn = (weights / noise).argmax(1)
        tokens = drawn.where(settings[:, 0] > 0, tokens)
    return Choice(tokens, tokens.where(peak.isfinite(), NOT_FINITE))


def _weights(gaps: Tensor, sampler: Sampler, settings: Tensor) -> Tensor:
    """`gaps` are the logits less their maximum."""
    temperature, top_k, top_p, min_p, _ = settings.T[..., None]
    weights = (gaps / temperature.clamp_min(1e-30)).exp()
    is_kept = weights >= min_p
    if sampler.has_top_k or sampler.has_top_p:
        ranked, order = gaps.sort(1, descending=True)
        weights = weights * (gaps >= ranked.gather(1, top_k.long() - 1))
        total = weights.gather(1, order).cumsum(1)
        before_last = (total < top_p * total[:, -1:]).sum(1, keepdim=True)
        last = ranked.gather(1, before_last)
        is_above, is_tied = gaps > last, gaps == last
        share = (before_last + 1 - is_above.sum(1, keepdim=True)) / is_tied.sum(1, keepdim=True)
        weights = weights.where(is_above | (top_p >= 1), weights * is_tied * share)
    return weights * is_kept


def _allocate(
    logits: Tensor, settings: Tensor | None, noise: Tensor | None, has_top_k: bool, has_top_p: bool
) -> tuple[Tensor, Tensor]:
    return logits.new_empty(len(logits), dtype=torch.long), logits.new_empty(len(logits), dtype=torch.long)


_CHOOSE = KernelOp("choose_tokens", "nn.sampling:choose", _allocate)
