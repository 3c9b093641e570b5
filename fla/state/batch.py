"""The layout of one call's sequences. Padding and packing are resolved here, so that no mixer sees a mask."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.utils.checks import INTEGERS, MASKS, check_cu_seqlens, check_cu_seqlens_values, check_tensor
from fla.utils.tree import map_tensors

# What transformers' collators and tokenizers send beside the boundaries. None of it adds information.
_REDUNDANT = ("cu_seq_lens_k", "max_length_q", "max_length_k", "max_seqlen", "cache_position", "token_type_ids")


@dataclass(frozen=True)
class Batch:
    """The layout of a [rows, length] input. Without `cu_seqlens` it is dense: each row is one full sequence."""

    rows: int
    length: int
    cu_seqlens: Tensor | None = None  # of the packed sequences; tokens past the last one are unused
    index: Tensor | None = None  # for each packed token, its place in the flattened input
    mask: Tensor | None = None  # [rows, length], true for real tokens
    documents: bool = False  # the sequences are not the rows
    keeps_pads: bool = False  # pads are moved past the last sequence, not dropped, so that shapes stay fixed
    real_before: Tensor | None = None  # [rows], the real tokens that the mask shows before this call
    # From `position_ids` or `seq_idx`, on the host:
    documents_per_row: tuple[int, ...] | None = None  # if any row has several
    restarts: tuple[bool, ...] | None = None  # on a filled cache, whether each sequence starts at position 0

    @classmethod
    def from_call(cls, x: Tensor, attention_mask: Tensor | None, seen: int, keywords: dict[str, Any]) -> "Batch":
        """The layout of `x` [B, T, ...] after `seen` cached tokens. Takes what it understands out of `keywords`."""
        rows, length = x.shape[:2]
        for name in _REDUNDANT:
            keywords.pop(name, None)
        ours, theirs = keywords.pop("cu_seqlens", None), keywords.pop("cu_seq_lens_q", None)
        position_ids, seq_idx = keywords.pop("position_ids", None), keywords.pop("seq_idx", None)
        cu_seqlens, reset_rows = theirs if ours is None else ours, keywords.pop("reset_rows", None)
        if reset_rows is not None:
            check_tensor("reset_rows", reset_rows, [rows], dtypes=(torch.bool,))
            if cu_seqlens is not None or (seq_idx is not None and position_ids is None):
                raise ValueError("with `reset_rows`, mark packed documents by `position_ids`")
        if isinstance(cu_seqlens, Tensor) and cu_seqlens.ndim == 2:  # data loaders add a batch axis
            cu_seqlens = cu_seqlens.squeeze(0)
        flat = ours is None and theirs is not None and attention_mask is None  # transformers counts through the rows
        check_cu_seqlens(cu_seqlens, x.flatten(0, 1)[None] if flat else x, keywords.pop("cu_seqlens_cpu", None))
        if cu_seqlens is not None:
            return cls(rows, length, cu_seqlens, documents=True)
        batch = cls(rows, length) if attention_mask is None else cls.from_mask(x, attention_mask, seen)
        if position_ids is not None:
            positions = batch._real_tokens("position_ids", position_ids, x)
            if length > 1:  # image tokens repeat a position, so that alone starts no document
                batch = batch._split((positions[1:] < positions[:-1]) | (positions[1:] == 0))
            return batch._with_restarts(positions, seen, reset_rows) if _reads_cached(positions, seen) else batch
        if seq_idx is not None:
            labels = batch._real_tokens("seq_idx", seq_idx, x)
            split = batch._split(labels[1:] != labels[:-1])
            if split.documents and _reads_cached(labels, seen) and int(labels[0]) != 0:
                raise ValueError(
                    f"`seq_idx` starts at {int(labels[0])}, but on a filled cache document n continues its sequence n: "
                    "mark a packed stream that is cut into several calls with `position_ids`"
                )
            return split
        return batch if reset_rows is None or not seen else replace(batch, restarts=tuple(reset_rows.tolist()))

    @classmethod
    def from_mask(cls, x: Tensor, attention_mask: Tensor, seen: int = 0, keeps_pads: bool = False) -> "Batch":
        rows, length = x.shape[:2]
        check_mask(attention_mask, rows, seen, length)
        keeps_pads = keeps_pads or shapes_are_fixed(x)
        if not keeps_pads and check_mask_values(attention_mask):
            return cls(rows, length)
        whole = attention_mask.to(x.device, torch.bool)
        mask, real_before = whole[:, seen:], whole[:, :seen].sum(1)
        if keeps_pads:
            index = (~mask).flatten().to(torch.uint8).argsort(stable=True)
        else:
            index = mask.flatten().nonzero().squeeze(1)
            if index.shape[0] == rows * length:
                return cls(rows, length, real_before=real_before)
        cu_seqlens = F.pad(mask.sum(1).cumsum(0), (1, 0))
        return cls(rows, length, cu_seqlens, index, mask, keeps_pads=keeps_pads, real_before=real_before)

    def _real_tokens(self, name: str, values: Tensor, x: Tensor) -> Tensor:
        shared = isinstance(values, Tensor) and values.shape[:-1] in ((), (1,))
        values = values.expand(self.rows, -1) if shared else values
        check_tensor(name, values, [self.rows, self.length], dtypes=INTEGERS)
        return self.pack(values.to(x.device)).flatten()

    def cu_seqlens_on(self, device: torch.device) -> Tensor:
        """`cu_seqlens`, for a dense batch too."""
        return torch.arange(self.rows + 1, device=device) * self.length if self.cu_seqlens is None else self.cu_seqlens

    def _with_restarts(self, positions: Tensor, seen: int, reset_rows: Tensor | None) -> "Batch":
        """Notes which documents are new. Without documents, a restart means that the cache was passed by mistake."""
        if self.cu_seqlens is None:
            restarts = positions[:: self.length] == 0
        else:
            restarts = (F.pad(positions, (0, 1))[self.cu_seqlens[:-1]] == 0) & (self.cu_seqlens.diff() > 0)
        if reset_rows is not None:
            firsts = list(accumulate(self.documents_per_row or (1,) * self.rows, initial=0))[:-1]
            restarts[firsts] |= reset_rows.to(restarts.device)
        if self.documents or reset_rows is not None:
            return replace(self, restarts=tuple(restarts.tolist()))
        if (restarts if self.real_before is None else restarts & (self.real_before > 0)).any():
            raise ValueError(f"`position_ids` restart at 0, but the cache holds {seen} earlier tokens")
        return replace(self, restarts=(False,) * self.rows)

    def _split(self, restarts: Tensor) -> "Batch":
        """Starts a new sequence after each packed token for which `restarts` is true."""
        if self.length <= 1:
            return self
        by_row = self.cu_seqlens_on(restarts.device)
        place = torch.arange(1, restarts.shape[0] + 1, device=restarts.device)
        at_row_start = by_row[torch.searchsorted(by_row, place).clamp_max(self.rows)] == place
        inner = place[restarts & ~at_row_start & (place < by_row[-1])]
        if not torch.compiler.is_compiling() and inner.shape[0] == 0:
            return self
        cu_seqlens = torch.cat([by_row, inner]).sort().values
        per_row = None
        if not shapes_are_fixed(inner):
            per_row = tuple((torch.searchsorted(inner, by_row).diff() + 1).tolist())
        return Batch(self.rows, self.length, cu_seqlens, self.index, self.mask, True, self.keeps_pads, None, per_row)

    @property
    def sequences(self) -> int:
        return self.rows if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def keeps_cache_packed(self) -> bool:
        """Whether the KV cache of this call has no padding. Documents may differ in length far more than rows do."""
        return self.documents and not torch.compiler.is_compiling()

    @cached_property
    def host_cu_seqlens(self) -> list[int]:
        """`cu_seqlens` on the host. Waits for the device, once per call of the model."""
        assert self.cu_seqlens is not None
        cu_seqlens = self.cu_seqlens.tolist()
        check_cu_seqlens_values("cu_seqlens", cu_seqlens, self.rows * self.length)
        return cu_seqlens

    @property
    def longest(self) -> int:
        """No sequence has more tokens than this."""
        if self.documents and not torch.compiler.is_compiling():
            return max(end - start for start, end in pairwise(self.host_cu_seqlens))
        return self.length

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """Moves the layout, for a model that is spread over several devices."""
        return map_tensors(lambda x: x.to(device, non_blocking=non_blocking), self)

    def pack(self, x: Tensor) -> Tensor:
        """[rows, length, ...] to the layout that mixers work on."""
        if self._is_packed_already():
            return x
        x = self._zero_pads(x).flatten(0, 1)
        return (x if self.index is None else x.index_select(0, self.index)).unsqueeze(0)

    def unpack(self, x: Tensor) -> Tensor:
        """The inverse of `pack`, with zeros at the pads."""
        if self._is_packed_already():
            return x
        x = x.squeeze(0)
        if self.index is not None:
            x = x.new_zeros(self.rows * self.length, *x.shape[1:]).index_copy(0, self.index.to(x.device), x)
        return self._zero_pads(x.unflatten(0, (self.rows, self.length)))

    def to_padded(self, x: Tensor) -> Tensor:
        """From the layout that mixers work on to [sequences, `longest`, ...], padded with zeros on the left."""
        if self.cu_seqlens is None:
            return x
        index = self.cu_seqlens[1:, None] + torch.arange(-self.longest, 0, device=x.device)
        zero_then_x = F.pad(x[0], (0, 0) * (x.ndim - 2) + (1, 0))
        return zero_then_x[torch.where(index >= self.cu_seqlens[:-1, None], index + 1, 0)]

    def from_padded(self, padded: Tensor, tokens: int) -> Tensor:
        """The inverse of `to_padded`, for [sequences, `longest`, heads, width] and a layout of `tokens` tokens."""
        if self.cu_seqlens is None:
            return padded
        sequence, place = locate_tokens(self.cu_seqlens, tokens)
        column = padded.shape[1] - self.cu_seqlens.diff()[sequence] + place  # past the end for unused tokens
        return F.pad(padded, (0, 0, 0, 0, 0, 1))[sequence, column.clamp_max(padded.shape[1])][None]

    def _is_packed_already(self) -> bool:
        """Views that change nothing would still cost host time in both passes of each layer."""
        return self.cu_seqlens is None or (self.rows == 1 and self.index is None and self.mask is None)

    def _zero_pads(self, x: Tensor) -> Tensor:
        if self.mask is None or not self.keeps_pads:
            return x
        return x.masked_fill(~self.mask.reshape(*self.mask.shape, *[1] * (x.ndim - 2)), 0)


def check_mask(attention_mask: Tensor, rows: int, seen: int, length: int) -> None:
    check_tensor("attention_mask", attention_mask, [rows, "cached + new tokens"], dtypes=MASKS)
    if attention_mask.shape[1] != seen + length:
        raise ValueError(
            f"`attention_mask` has {attention_mask.shape[1]} columns, but needs one for each of the "
            f"{seen} cached and {length} new tokens"
        )


def check_mask_values(attention_mask: Tensor) -> bool:
    """Raises unless the mask holds only 0 and 1. Returns whether it holds only 1. Waits for the device."""
    is_one = attention_mask == 1
    if attention_mask.is_cpu and is_one.all():  # a GPU is asked both questions at once
        return True
    is_valid = is_one | (attention_mask == 0)
    all_valid, all_ones = torch.stack([is_valid.all(), is_one.all()]).tolist()
    if not all_valid:
        raise ValueError(f"`attention_mask` must hold only 0 and 1, got {attention_mask[~is_valid][0].item()}")
    return all_ones


def _reads_cached(values: Tensor, seen: int) -> bool:
    """Whether a cache is continued, and the host may read `values`."""
    return not shapes_are_fixed(values) and seen > 0 and values.numel() > 0


def shapes_are_fixed(x: Tensor) -> bool:
    """Whether the host may not look at values: while compiling, or while a CUDA graph is captured."""
    return torch.compiler.is_compiling() or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def locate_tokens(cu_seqlens: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """For each of `length` packed tokens, its sequence and its index in it. Unused tokens extend the last one."""
    token = torch.arange(length, device=cu_seqlens.device)
    sequence = torch.searchsorted(cu_seqlens[1:].long(), token, right=True).clamp_max(cu_seqlens.shape[0] - 2)
    return sequence, token - cu_seqlens[sequence]


def token_positions(x: Tensor, start: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """[B or 1, T]: each token's index in its sequence, plus `start`, which is a number or one for each sequence."""
    if cu_seqlens is None:
        if isinstance(start, Tensor):
            return torch.arange(x.shape[1], device=x.device) + start[:, None]
        return torch.arange(start, start + x.shape[1], device=x.device).unsqueeze(0)
    sequence, place = locate_tokens(cu_seqlens, x.shape[1])
    return (place + (start[sequence] if isinstance(start, Tensor) else start))[None]
