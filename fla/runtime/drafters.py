"""Proposing tokens for a model to verify, without the host.

A drafter always proposes its most likely tokens. The model chooses each token as it would alone, and a draft only saves
the step that would have read it. So greedy tokens and the distribution of samples do not depend on the drafter.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from fla.ops.nn.sampling import Sampler, choose_tokens
from fla.state.batch import Batch
from fla.state.pool import StatePool
from fla.state.protocol import OpenState, StateProvider
from fla.state.slots import SlotBatch, SlotStates

MOST_DRAFTS = 7  # with the token before them, they fill the fused step's eight
REJECTED = -2  # in place of a token that follows a wrong draft

# Maps token ids and the hidden states that the model has for them, if known, to the drafter's own hidden states.
DraftForward = Callable[[Tensor, Tensor | None, Batch, StateProvider], Tensor]


class ShiftedLayers(NamedTuple):
    """The layers of `provider` from `first` on, numbered from 0."""

    provider: StateProvider
    first: int

    def open_layer(self, layer_idx: int, batch: Batch, keep: bool) -> OpenState:
        return self.provider.open_layer(self.first + layer_idx, batch, keep)


class Drafter:
    """Proposes `count` tokens a step, from the latest `context` ones.

    Attributes:
        key: Equal for drafters that run the same operators, given equal weights.
    """

    count: int
    context: int = 1
    key: Hashable

    def propose(self, recent: Tensor, pool: StatePool, where: SlotBatch) -> Tensor:
        """Returns [N, 1 + count]: the newest token of `recent` [N, context], which is its first, and the drafts."""
        raise NotImplementedError

    def follow(self, tokens: Tensor, hidden: Tensor | None, batch: Batch, states: StateProvider) -> None:
        """Reads the tokens that the model has just read with `states`, so that both keep the same ones."""


class LookupDrafter(Drafter):
    """Copies what followed the nearest of the longest matches of the last `ngram` tokens."""

    def __init__(self, count: int, ngram: int, context: int) -> None:
        self.count, self.ngram, self.context = count, min(ngram, context - 1), context
        self.key = ("lookup", count, self.ngram, context)

    def propose(self, recent: Tensor, pool: StatePool, where: SlotBatch) -> Tensor:
        ngrams = recent.unfold(1, self.ngram, 1)
        distance = (ngrams[:, 1:] == ngrams[:, :1]).cumprod(2).sum(2).argmax(1, keepdim=True) + 1
        # A copy that reaches the present goes on with its own start, as the text would if it kept repeating.
        return recent.gather(1, torch.arange(0, -self.count - 1, -1, device=recent.device) % distance)


class ModelDrafter(Drafter):
    """A small model or an MTP head, whose states follow the model's `first_layer` layers in the same pool.

    Each draft comes from a tentative step on the drafts so far, which costs little more than one on the newest alone,
    and leaves the states as they are.
    """

    def __init__(self, count: int, forward: DraftForward, head: Callable[[Tensor], Tensor], first_layer: int) -> None:
        self.count, self._forward, self._head, self._first_layer = count, forward, head, first_layer
        self.key = ("model", count)

    def propose(self, recent: Tensor, pool: StatePool, where: SlotBatch) -> Tensor:
        tokens, hidden = recent.repeat(1, self.count + 1), None
        for index in range(self.count):
            states = ShiftedLayers(SlotStates(pool, where), self._first_layer)
            hidden = self._forward(tokens, hidden, where.batch, states)
            tokens[:, index + 1] = choose_tokens(self._head(hidden[:, index]), Sampler()).tokens
        return tokens

    def follow(self, tokens: Tensor, hidden: Tensor | None, batch: Batch, states: StateProvider) -> None:
        self._forward(tokens, hidden, batch, ShiftedLayers(states, self._first_layer))


def count_accepted(tokens: Tensor, chosen: Tensor, room: Tensor, stop_ids: Tensor | None, after_stop: int) -> Tensor:
    """Returns [N]: how many of a step's tokens each sequence keeps, and so how many of its choices hold.

    Args:
        tokens: [N, T], the step's input.
        chosen: [N, T], the model's choice after each.
        room: [N], the most that each may keep.
        stop_ids: [N or 1, S]. No draft is accepted that is one of these, so a chosen one is the last of its step.
        after_stop: The most that a step keeps whose first token is one of those.
    """
    agrees = tokens[:, 1:] == chosen[:, :-1]
    if stop_ids is not None:
        is_stop = (tokens[..., None] == stop_ids[:, None]).any(2)
        agrees, room = agrees > is_stop[:, 1:], room.clamp_max(after_stop).where(is_stop[:, 0], room)
    return (agrees.cumprod(1).sum(1) + 1).minimum(room)


def mark_rejected(chosen: Tensor, accepted: Tensor) -> Tensor:
    """`chosen` [N, T], with `REJECTED` after each sequence's first `accepted` [N]."""
    return chosen.masked_fill(torch.arange(chosen.shape[1], device=chosen.device) >= accepted[:, None], REJECTED)
