"""Argument checks. Each error names the argument and the cause."""

import warnings
from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int32, torch.int64)
MASKS = (torch.bool, torch.uint8, torch.int8, torch.int16, *INTEGERS, *FLOATS)


def check_tensor(
    name: str,
    x: object,
    shape: Sequence[int | str] | None = None,
    device: torch.device | None = None,
    dtypes: Sequence[torch.dtype] = FLOATS,
) -> None:
    """Raises unless `x` is such a tensor. A string in `shape` names an axis of any size."""
    if not isinstance(x, Tensor):
        raise TypeError(f"`{name}` must be a tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"`{name}` must have dtype {' or '.join(str(d) for d in dtypes)}, got {x.dtype}")
    if device is not None and x.device != device:
        raise ValueError(f"`{name}` is on {x.device}, but the other inputs are on {device}")
    if shape is not None and not _fits(x.shape, shape):
        raise ValueError(f"`{name}` must have shape [{', '.join(str(s) for s in shape)}], got {list(x.shape)}")


def check_optional(name: str, x: object, shape: Sequence[int | str], device: torch.device) -> None:
    """`check_tensor` for an argument that may be None."""
    if x is not None:
        check_tensor(name, x, shape, device)


def _fits(actual: Sequence[int], wanted: Sequence[int | str]) -> bool:
    if isinstance(wanted, torch.Size):
        return actual == wanted
    if len(actual) != len(wanted):
        return False
    for axis, want in enumerate(wanted):  # noqa: SIM110 (a generator takes twice as long)
        if not isinstance(want, str) and actual[axis] != want:
            return False
    return True


def check_counts(least: int = 1, **counts: object) -> None:
    for name, count in counts.items():
        absent = count is None and name == "window_size"  # which is optional everywhere
        if not absent and (isinstance(count, bool) or not isinstance(count, int) or count < least):
            raise ValueError(f"`{name}` must be an integer of at least {least}, got {count!r}")


def check_cu_seqlens(cu_seqlens: Tensor | None, x: Tensor, cu_seqlens_cpu: Tensor | None = None) -> int:
    """Checks `cu_seqlens` against the time axis of `x` [B, T, ...], and returns the number of sequences.

    Values are checked only where they are on the host. The kernels clamp those that are on a GPU.
    """
    if cu_seqlens is None:
        if cu_seqlens_cpu is not None:
            raise ValueError("`cu_seqlens_cpu` was given without `cu_seqlens`")
        return x.shape[0]
    check_tensor("cu_seqlens", cu_seqlens, ["N + 1"], x.device, INTEGERS)
    if cu_seqlens.shape[0] < 2:
        raise ValueError(f"`cu_seqlens` needs at least two values, got {cu_seqlens.shape[0]}")
    if x.shape[0] != 1:
        raise ValueError(f"`cu_seqlens` needs a batch size of 1, got {x.shape[0]}: join the rows along time first")
    if cu_seqlens_cpu is not None:
        check_tensor("cu_seqlens_cpu", cu_seqlens_cpu, cu_seqlens.shape, torch.device("cpu"), INTEGERS)
    if not torch.compiler.is_compiling():
        for name, tensor in (("cu_seqlens", cu_seqlens), ("cu_seqlens_cpu", cu_seqlens_cpu)):
            if tensor is not None and type(tensor) is Tensor and tensor.is_cpu:
                check_cu_seqlens_values(name, tensor.tolist(), x.shape[1])
    return cu_seqlens.shape[0] - 1


def check_cu_seqlens_values(name: str, values: Sequence[int], length: int) -> None:
    if values[0] != 0:
        raise ValueError(f"`{name}` must start at 0, got {values[0]}")
    for before, after in pairwise(values):
        if after < before:
            raise ValueError(f"`{name}` must not decrease, but {after} follows {before}")
    if values[-1] > length:
        raise ValueError(f"`{name}` ends at {values[-1]}, past the {length} tokens of the input")


def warn_unknown(callee: str, keywords: Iterable[str]) -> None:
    if torch.compiler.is_compiling():  # a warning would break the graph
        for keyword in keywords:
            raise TypeError(f"{callee} got the unknown keyword `{keyword}`")
    for keyword in keywords:
        warnings.warn(f"{callee} ignores the unknown keyword `{keyword}`", stacklevel=3)
