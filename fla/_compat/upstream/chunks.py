"""Sums, means and inverses within each chunk of a sequence. With `cu_seqlens`, these wait for the device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla._compat.upstream.indices import prepare_chunk_indices
from fla.ops.core.arguments import warn_others
from fla.ops.softmax.varlen import read_cu_seqlens
from fla.utils.checks import check_counts, check_tensor
from fla.utils.precision import widen


class _Chunks:
    """Moves tokens [B, T, ...] into chunks [B, chunks, size, ...], in which zeros follow a sequence's end, and back."""

    def __init__(self, x: Tensor, size: int, cu_seqlens: Tensor | None) -> None:
        check_counts(chunk_size=size)
        self.length = x.shape[1]
        if cu_seqlens is None:
            starts = torch.arange(0, self.length, size, device=x.device)
            ends = torch.full_like(starts, self.length)
        else:
            read_cu_seqlens(cu_seqlens, x)  # checks the values, on a GPU too
            sequence, number = prepare_chunk_indices(cu_seqlens, size).long().unbind(1)
            starts, ends = cu_seqlens[sequence] + number * size, cu_seqlens[sequence + 1]
        tokens = starts[:, None] + torch.arange(size, device=x.device)
        self.sizes = (ends - starts).clamp_max(size)
        self.tokens = tokens.where(tokens < ends[:, None], self.length)  # one further row stands for all padding

    def split(self, x: Tensor) -> Tensor:
        return F.pad(widen(x), (0, 0) * (x.ndim - 2) + (0, 1))[:, self.tokens]

    def join(self, chunks: Tensor) -> Tensor:
        rows = chunks.new_zeros(len(chunks), self.length + 1, *chunks.shape[3:])
        return rows.index_copy_(1, self.tokens.flatten(), chunks.flatten(1, 2))[:, :-1].contiguous()


def _check_tokens(name: str, x: Tensor) -> None:
    check_tensor(name, x)
    if x.ndim not in (3, 4):
        raise ValueError(f"`{name}` must have shape [B, T, H] or [B, T, H, D], got {list(x.shape)}")


def _cumsum(x: Tensor, axis: int, reverse: bool, scale: float | None) -> Tensor:
    sums = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    return sums if scale is None else sums * scale


@torch.no_grad()
def chunk_local_cumsum(
    g: Tensor,
    chunk_size: int,
    reverse: bool = False,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    chunk_indices: Tensor | None = None,
    use_graph: bool = False,
    **kwargs: Any,
) -> Tensor:
    """Computes the inclusive sum over time in float32, anew in each chunk of each sequence. It has no gradient.

    Args:
        g: [B, T, H] or [B, T, H, D].
        reverse: Sums from each chunk's end.
        scale: Multiplies the sums.
        output_dtype: None means the dtype of `g`.
        chunk_indices, use_graph: Hints that no result depends on.

    Returns:
        A tensor shaped like `g`.
    """
    warn_others("chunk_local_cumsum", kwargs)
    _check_tokens("g", g)
    chunks = _Chunks(g, chunk_size, cu_seqlens)
    return chunks.join(_cumsum(chunks.split(g), 2, reverse, scale)).to(output_dtype or g.dtype)


@torch.no_grad()
def chunk_global_cumsum(
    s: Tensor,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    **kwargs: Any,
) -> Tensor:
    """`chunk_local_cumsum` over whole sequences."""
    warn_others("chunk_global_cumsum", kwargs)
    _check_tokens("s", s)
    edges = [0, s.shape[1]] if cu_seqlens is None else read_cu_seqlens(cu_seqlens, s)
    *sequences, unused = widen(s).tensor_split(edges[1:], 1)
    sums = [_cumsum(x, 1, reverse, scale) for x in sequences]
    return torch.cat([*sums, torch.zeros_like(unused)], 1).to(output_dtype or s.dtype)


chunk_local_cumsum_scalar = chunk_local_cumsum_vector = chunk_local_cumsum
chunk_global_cumsum_scalar = chunk_global_cumsum_vector = chunk_global_cumsum


def mean_pooling(x: Tensor, chunk_size: int, cu_seqlens: Tensor | None = None, **kwargs: Any) -> Tensor:
    """Maps [B, T, H, D] to [B, chunks, H, D]: the mean of the tokens that each chunk has."""
    warn_others("mean_pooling", kwargs)
    check_tensor("x", x, ("B", "T", "H", "D"))
    chunks = _Chunks(x, chunk_size, cu_seqlens)
    return (chunks.split(x).sum(2) / chunks.sizes[:, None, None]).to(x.dtype)


@torch.no_grad()
def solve_tril(
    A: Tensor,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    dot_precision: str | None = None,
    method: str | None = None,
    use_graph: bool = False,
) -> Tensor:
    """Computes the inverse of I + A for each chunk, in float32. It has no gradient.

    `chunk_indices`, `dot_precision`, `method` and `use_graph` tune other implementations, and change nothing.

    Args:
        A: [B, T, H, C]. The rows of C tokens form a matrix, of which only the part below the diagonal is read.
        output_dtype: None means the dtype of `A`.

    Returns:
        [B, T, H, C], in the same layout.
    """
    check_tensor("A", A, ("B", "T", "H", "C"))
    chunks = _Chunks(A, A.shape[3], cu_seqlens)
    blocks = chunks.split(A).transpose(2, 3)
    identity = torch.eye(A.shape[3], dtype=blocks.dtype, device=A.device)
    inverse = torch.linalg.solve_triangular(blocks.tril(-1), identity, upper=False, unitriangular=True)
    return chunks.join(inverse.transpose(2, 3)).to(output_dtype or A.dtype)
