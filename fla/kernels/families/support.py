"""When `based`, `rebased`, `mesa_net` and `log_linear_attn` run on kernels of their own."""

import torch
from torch import Tensor

from fla.utils.hardware import uses_kernels

MAX_SIZE = 128  # of a head: a program holds whole rows


def has_own_kernels(q: Tensor, v: Tensor) -> bool:
    keys, values = q.shape[3], v.shape[3]
    fits = max(keys, values) <= MAX_SIZE and keys % 8 == values % 8 == 0
    return fits and q.dtype == torch.bfloat16 and uses_kernels(q) and q.numel() > 0
