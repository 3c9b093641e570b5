"""The layouts of keys and values that `attention` reads, and its mask. They hold views, not copies."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Mask(NamedTuple):
    """The keys that a query sees, among those of its own sequence.

    Attributes:
        causal: Hides the keys after the query's own.
        window: Shows only this many keys, the query's own included. It needs `causal`.
    """

    causal: bool = True
    window: int | None = None


class DenseKV(NamedTuple):
    """One batch entry for each sequence, padded on the left.

    Attributes:
        keys: [N, S, H_kv, K].
        values: [N, S, H_kv, V].
        lengths: Integers [N]. The last `lengths[n]` keys of entry n are real, or all if it exceeds S or is None.
            Padding must be finite.
    """

    keys: Tensor
    values: Tensor
    lengths: Tensor | None = None


class PackedKV(NamedTuple):
    """Sequences joined along time.

    Attributes:
        keys: [1, S, H_kv, K].
        values: [1, S, H_kv, V].
        cu_seqlens: Integers [N + 1], from 0. Tokens after the last sequence may hold anything.
    """

    keys: Tensor
    values: Tensor
    cu_seqlens: Tensor


class PagedKV(NamedTuple):
    """A pool of pages, read in place. Whatever no query sees may hold anything, in the pool and in the table.

    Attributes:
        keys: [pages, page_size, H_kv, K]. It may be a strided view.
        values: [pages, page_size, H_kv, V]. It may be a view of the keys' first channels, as in MLA.
        page_table: Integers [N, columns]. Position p of sequence n lies in page
            `page_table[n, (p // page_size) % columns]`, so a window reuses its pages. T queries under a window of W
            need `columns * page_size >= W + T - 1`.
        lengths: Integers [N]. The tokens of each sequence, the queries' own included.
    """

    keys: Tensor
    values: Tensor
    page_table: Tensor
    lengths: Tensor

    def packed_keys(self) -> tuple[Tensor, Tensor]:
        """A copy [1, S, H_kv, K] of the keys that the pages still hold, and its `cu_seqlens`. Waits for the device."""
        page_size, columns = self.keys.shape[1], self.page_table.shape[1]
        held = self.lengths.clamp_max(columns * page_size)
        ends, sequence = held.cumsum(0), torch.repeat_interleave(held)
        position = torch.arange(len(sequence), device=held.device) + (self.lengths - ends)[sequence]
        pages = self.page_table[sequence, position // page_size % columns]
        return self.keys[pages, position % page_size][None], F.pad(ends, (1, 0))


KV = DenseKV | PackedKV | PagedKV


class KVView(NamedTuple):
    """All that an attention reads beside its queries.

    Attributes:
        kv: The keys and values, the queries' own included.
        extras: Whatever else is kept for each token, such as gates. Each is laid out like `kv.keys`, or None.
        cu_seqlens: Integers [N + 1] that cut packed queries into sequences. A `PackedKV` lends its own by default.
    """

    kv: KV
    extras: tuple[Any, ...] = ()
    cu_seqlens: Tensor | None = None
