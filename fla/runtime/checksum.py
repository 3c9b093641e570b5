"""A checksum of a model's weights, computed on their device in one pass over them."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_FEW_WORDS = 4096


def checksum(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Returns an int64 scalar. It sums the bits of each matrix row, and weighs each row's sum by its place."""
    parts = [part for x in tensors for part in _stored_tensors(x) if part.numel()]
    sums = torch.cat([_row_sums(x).to(device) for x in parts])
    mixed = sums ^ (sums >> 32)  # or changes of the top bit would cancel in pairs
    return (mixed * torch.arange(1, 2 * len(sums), 2, device=device)).sum()


def _stored_tensors(x: Tensor) -> Iterator[Tensor]:
    """A quantised weight holds its values in inner tensors."""
    if hasattr(x, "__tensor_flatten__"):
        for name in x.__tensor_flatten__()[0]:
            yield from _stored_tensors(getattr(x, name))
    else:
        yield x.detach()


def _row_sums(x: Tensor) -> Tensor:
    """int64 [rows]. Each word of a small tensor is a row of its own."""
    data = x.contiguous().view(-1).view(torch.uint8)
    words = data if len(data) % 8 or data.storage_offset() % 8 else data.view(torch.int64)
    if len(words) <= _FEW_WORDS:
        return words.long()
    return words.view(math.gcd(len(x), len(words)), -1).sum(1)
