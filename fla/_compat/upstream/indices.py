"""Tables of the chunks and tokens of packed sequences, for other people's kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.utils import prepare_position_ids, prepare_sequence_ids
from fla.utils.checks import INTEGERS, check_counts, check_tensor
from fla.utils.memo import tensor_cache


def prepare_lens(cu_seqlens: Tensor) -> Tensor:
    """[N]: the length of each sequence."""
    check_tensor("cu_seqlens", cu_seqlens, ["N + 1"], dtypes=INTEGERS)
    return cu_seqlens.diff()


def prepare_cu_seqlens_from_lens(lens: Tensor, dtype: torch.dtype | None = torch.int32) -> Tensor:
    """[N + 1]: the inverse of `prepare_lens`."""
    check_tensor("lens", lens, ["N"], dtypes=INTEGERS)
    return F.pad(lens.cumsum(0, dtype=dtype), (1, 0))


@tensor_cache
def prepare_token_indices(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    """[T, 2], in the dtype of `cu_seqlens`: each token's sequence, and its index in it."""
    positions = prepare_position_ids(cu_seqlens, cu_seqlens_cpu)
    return torch.stack([prepare_sequence_ids(cu_seqlens, cu_seqlens_cpu).to(positions.dtype), positions], 1)


def prepare_chunk_offsets(cu_seqlens: Tensor, chunk_size: int) -> Tensor:
    """[N + 1] int64: the number of chunks before each sequence, and in all."""
    check_counts(chunk_size=chunk_size)
    return prepare_cu_seqlens_from_lens((prepare_lens(cu_seqlens) + chunk_size - 1) // chunk_size, torch.int64)


@tensor_cache
def prepare_chunk_indices(cu_seqlens: Tensor, chunk_size: int, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    """[chunks, 2], in the dtype of `cu_seqlens`: each chunk's sequence, and its index in it."""
    on_host = None if cu_seqlens_cpu is None else prepare_chunk_offsets(cu_seqlens_cpu, chunk_size)
    return prepare_token_indices(prepare_chunk_offsets(cu_seqlens, chunk_size), on_host).to(cu_seqlens.dtype)


def get_max_num_splits(cu_seqlens: Tensor, chunk_size: int, cu_seqlens_cpu: Tensor | None = None) -> int:
    """Returns the number of chunks in the longest sequence."""
    offsets = prepare_chunk_offsets(cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu, chunk_size)
    return max(offsets.diff().tolist(), default=0)
