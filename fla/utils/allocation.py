"""Empty outputs for kernels."""

import torch
from torch import Tensor


def allocate_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Kernels write dense outputs, whatever the strides of their inputs."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def allocate_tokens(x: Tensor, cu_seqlens: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    """`allocate_like` for a kernel that does not write the tokens past the last sequence: those are zero."""
    return allocate_like(x, dtype) if cu_seqlens is None else x.new_zeros(x.shape, dtype=dtype)
