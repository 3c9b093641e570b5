"""Comparisons of a result with its reference."""

import os
import warnings

import torch
from torch import Tensor

from fla.utils.precision import widen


def get_abs_err(x: Tensor, y: Tensor) -> float:
    """Returns the largest absolute difference."""
    difference = _difference(x, y)
    return difference.abs().max().item() if difference.numel() else 0.0


def get_err_ratio(x: Tensor, y: Tensor) -> float:
    """Returns the root mean square of the difference, relative to that of `x`."""
    return _rms(_difference(x, y)) / (_rms(widen(x.detach())) + 1e-8)


def assert_close(
    prefix: str, ref: Tensor, tri: Tensor, ratio: float, warning: bool = False, err_atol: float = 1e-6
) -> None:
    """Raises an `AssertionError` unless `tri` is within `err_atol` of `ref`, or `get_err_ratio` is below `ratio`.

    With `warning`, or for a small error under `FLA_CI_ENV=1`, too large a ratio only warns. NaN never passes.
    """
    largest = get_abs_err(ref, tri)
    if largest <= err_atol:
        return
    for name, x in (("the reference", ref), ("the result", tri)):
        if torch.isnan(x).any():
            raise AssertionError(f"{prefix}: {name} holds NaN")
    found = get_err_ratio(ref, tri)
    if found < ratio:
        return
    message = f"{prefix}: the error ratio is {found:.6g}, not below {ratio}; the largest difference is {largest:.6g}"
    if not warning and not (os.environ.get("FLA_CI_ENV") == "1" and (found < 0.01 or largest <= 0.3)):
        raise AssertionError(message)
    warnings.warn(message, stacklevel=2)


def _difference(x: Tensor, y: Tensor) -> Tensor:
    return widen(x.detach()) - widen(y.detach())


def _rms(x: Tensor) -> float:
    return x.square().mean().sqrt().item()
