"""When `based`, `rebased`, `mesa_net` and `log_linear_attn` run on kernels of their own."""

import torch
from torch import Tensor

from fla.utils.allocation import allocate_like
from fla.utils.hardware import uses_kernels

MAX_SIZE = 128  # of a head: a program holds whole rows


def has_own_kernels(q: Tensor, v: Tensor) -> bool:
    keys, values = q.shape[3], v.shape[3]
    fits = max(keys, values) <= MAX_SIZE and keys % 8 == values % 8 == 0
    return fits and q.dtype == torch.bfloat16 and uses_kernels(q) and q.numel() > 0


def blank_like(x: Tensor, offsets: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    """These kernels do not write the rows past the last offset."""
    return allocate_like(x, dtype) if offsets is None else allocate_like(x, dtype).zero_()
