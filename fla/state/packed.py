"""A KV cache whose sequences are joined along time, so that none is padded to the longest."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.state.batch import locate_tokens


class Joined(NamedTuple):
    """A packed layout in which each sequence's new tokens follow some of its old ones.

    Attributes:
        cu_seqlens: [N + 1].
        sequence: [S]. Each token's sequence. Unused tokens extend the last one.
        offset: [S]. Each token's distance from its sequence's first new token, which is negative for an old one.
        new_token: [S]. Where `offset` is not negative, the token's index among the new ones.
    """

    cu_seqlens: Tensor
    sequence: Tensor
    offset: Tensor
    new_token: Tensor


def join(kept: Tensor, most_kept: int, cu_seqlens: Tensor, tokens: int) -> Joined:
    """Puts `kept` [N] old tokens, at most `most_kept` in all, before the packed new ones. The host reads nothing."""
    joined = F.pad((kept + cu_seqlens.diff()).cumsum(0), (1, 0))
    sequence, place = locate_tokens(joined, most_kept + tokens)
    offset = place - kept[sequence]
    return Joined(joined, sequence, offset, cu_seqlens[sequence] + offset)


def pick(old: Tensor, new: Tensor, index: Tensor) -> Tensor:
    """[*index.shape, width]: tokens of `old` and `new`, each [..., width], which are numbered one after the other."""
    both = torch.cat([old.flatten(0, -2), new.flatten(0, -2)])
    return both.index_select(0, index.flatten().clamp(0, max(len(both) - 1, 0))).unflatten(0, index.shape)


class PackedCache(NamedTuple):
    """The KV cache of packed documents. Sequence n has the `counts[n]` tokens before `ends[n]`.

    Attributes:
        tensors: Each [1, S, width].
        ends: [N].
        counts: [N].
        most_tokens: The sum of `counts` does not exceed this.
    """

    tensors: tuple[Tensor, ...]
    ends: Tensor
    counts: Tensor
    most_tokens: int

    @classmethod
    def of_documents(cls, tensors: tuple[Tensor, ...], cu_seqlens: Tensor) -> "PackedCache":
        return cls(tensors, cu_seqlens[1:].to(torch.long, copy=True), cu_seqlens.diff().long(), tensors[0].shape[1])

    @classmethod
    def of_padded(cls, tensors: tuple[Tensor, ...], lengths: Tensor | None) -> "PackedCache":
        """From tensors [N, S, width] that are padded on the left."""
        sequences, steps = tensors[0].shape[:2]
        ends = steps * torch.arange(1, sequences + 1, device=tensors[0].device)
        counts = torch.full_like(ends, steps) if lengths is None else lengths.clamp_max(steps)
        return cls(tuple(x.flatten(0, 1)[None] for x in tensors), ends, counts, sequences * steps)

    def continued(self, sources: Tensor, is_new: Tensor | None, window: int | None) -> "PackedCache":
        """The sequences `sources`, each empty where `is_new`. It reads their lengths on the host."""
        counts = self.counts[sources] if is_new is None else self.counts[sources].masked_fill(is_new, 0)
        counts = counts if window is None else counts.clamp_max(window)
        return PackedCache(self.tensors, self.ends[sources], counts, int(counts.sum()))

    def extended(self, new: tuple[Tensor, ...], cu_seqlens: Tensor, window: int | None) -> tuple["PackedCache", Tensor]:
        """The last `window` tokens of each sequence followed by its `new` ones, and the `cu_seqlens` of that."""
        kept, most_kept = self.counts, self.most_tokens
        if window is not None:
            kept, most_kept = kept.clamp_max(window), min(most_kept, len(kept) * window)
        at = join(kept, most_kept, cu_seqlens, new[0].shape[1])
        index = torch.where(at.offset < 0, self.ends[at.sequence] + at.offset, self.tensors[0].shape[1] + at.new_token)
        tensors = tuple(pick(*pair, index)[None] for pair in zip(self.tensors, new, strict=True))
        return PackedCache.of_documents(tensors, at.cu_seqlens), at.cu_seqlens

    def padded(self, window: int | None) -> tuple[Tensor, ...]:
        """Each [N, S, width]: the last `window` tokens of each sequence, with zeros on the left."""
        fewest, most, end = torch.stack([self.counts.min(), self.counts.max(), self.ends.max()]).tolist()
        if fewest < 0 or end > self.tensors[0].shape[1]:
            raise ValueError("the `cu_seqlens` that filled this cache decrease, or end after the last token")
        back = torch.arange(-min(most, window or most), 0, device=self.ends.device)
        index = torch.where(back >= -self.counts[:, None], self.ends[:, None] + back + 1, 0)
        return tuple(F.pad(x[0], (0, 0) * (x.ndim - 2) + (1, 0))[index] for x in self.tensors)
