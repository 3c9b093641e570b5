"""Runs an op in plain PyTorch on any device, so that a test against it does not compare a kernel with itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla.utils.checks import check_tensor
from fla.utils.hardware import uses_kernels
from fla.utils.precision import widen
from fla.utils.tree import map_tensors


def off_kernels(x: Tensor) -> Tensor:
    """`x` in float32, or in float64 where float32 would reach a kernel."""
    if not x.is_floating_point():
        return x
    return x.double() if uses_kernels(x) else widen(x)


def in_pytorch(op: Callable[..., Any], dtype_of: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The results of `op`: the first in the dtype of `dtype_of`, and any states in float32."""
    check_tensor("v", dtype_of)
    dtype, (args, kwargs) = dtype_of.dtype, map_tensors(off_kernels, (args, kwargs))
    with torch.autocast(dtype_of.device.type, enabled=False):
        results = op(*args, **kwargs)
    if isinstance(results, Tensor):
        return results.to(dtype)
    o, *states = results
    return o.to(dtype), *map_tensors(lambda x: x.to(torch.promote_types(dtype, torch.float32)), states)


def time_first(**tensors: Tensor | None) -> list[Any]:
    """Each [B, H, T, ...] as [B, T, H, ...]."""
    for name, x in tensors.items():
        if x is not None:
            check_tensor(name, x)
            if x.ndim < 3:
                raise ValueError(f"`{name}` must have shape [B, H, T, ...], got {list(x.shape)}")
    return [None if x is None else x.transpose(1, 2) for x in tensors.values()]


def heads_first(o: Tensor) -> Tensor:
    return o.transpose(1, 2).contiguous()
