"""The dtype that states and statistics are computed in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fla.utils.hardware import device_type


def widen(x: Tensor) -> Tensor:
    """`x` in float32, or as it is if it is float64."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which costs as much as a small op even where it has nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Switches autocast off for the device of `x`, at no cost if it is off already."""
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if kind != "meta" and torch.is_autocast_enabled(kind) else nullcontext()


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matmul would read `x`: autocast's, if that is on."""
    kind = device_type(x)
    casts = x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts else x.dtype
