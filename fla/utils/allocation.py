"""Empty outputs for kernels."""

import torch
from torch import Tensor


def allocate_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Kernels write dense outputs, whatever the strides of their inputs."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
