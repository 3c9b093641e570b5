"""The token ids behind a cache, so that `generate` can tell whether a history continues it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

UNKNOWN = -1  # padding, and tokens that came as embeddings
_MOST_PIECES = 32


class TokenLog(NamedTuple):
    """Columns `start` to `end` of the input so far, in pieces [B, T]. Like the states, it is never overwritten."""

    pieces: tuple[Tensor, ...] = ()
    start: int = 0
    end: int = 0

    def extended(self, ids: Tensor, at: int) -> "TokenLog":
        """Adds `ids` [B, T] at column `at`, without a copy."""
        last = self.pieces[-1] if self.pieces else None
        if last is None or at < self.end or len(last) != len(ids) or last.device != ids.device:
            return TokenLog((ids,), at, at + ids.shape[1])
        if at > self.end:
            ids = F.pad(ids.long(), (at - self.end, 0), value=UNKNOWN)
        log = TokenLog((*self.pieces, ids), self.start, self.end + ids.shape[1])
        return log.map(lambda x: x) if len(log.pieces) > _MOST_PIECES else log

    def map(self, function: Callable[[Tensor], Tensor]) -> "TokenLog":
        """Joins the pieces into a new tensor, and applies `function`, which may change its sequences."""
        return self._replace(pieces=(function(torch.cat(self.pieces, 1).long()),)) if self.pieces else self

    def cropped(self, length: int) -> "TokenLog":
        if length >= self.end:
            return self
        if length <= self.start:
            return TokenLog()
        return self.map(lambda x: x[:, : length - self.start])._replace(end=length)

    def check_history(self, input_ids: Tensor, attention_mask: Tensor) -> None:
        """Raises if `input_ids`, the last columns of `attention_mask`, differ from the tokens that are logged."""
        offset = attention_mask.shape[1] - input_ids.shape[1]
        start, end = max(self.start, offset), min(self.end, attention_mask.shape[1])
        if start >= end or not len(self.pieces[0]) == len(input_ids) == len(attention_mask):
            return
        logged = torch.cat(self.pieces, 1)[:, start - self.start : end - self.start].to(input_ids.device)
        given, is_pad = input_ids[:, start - offset : end - offset], attention_mask[:, start:end] == 0
        differences = ((logged != UNKNOWN) & ((logged != given) | is_pad.to(given.device))).nonzero()
        if len(differences):
            sequence, column = differences[0].tolist()
            found = "padding" if is_pad[sequence, column] else f"token {int(given[sequence, column])}"
            raise ValueError(
                f"`input_ids` do not continue the cache: at position {start + column} of sequence {sequence} they have "
                f"{found}, but the cache has read token {int(logged[sequence, column])}. Extend the ids that "
                "`generate` returned, or start a new cache"
            )
