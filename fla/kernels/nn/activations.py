"""Gated activations: f(x) * y."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.rowwise import as_rows, launch_tiles, load_float, locate_tile, logistic, silu_slope


@triton.jit
def activate(x, KIND: tl.constexpr):
    """f(x) and its slope."""
    if KIND == "sigmoid":
        value = logistic(x)
        slope = value * (1 - value)
    elif KIND == "silu":
        sigmoid = logistic(x)
        value, slope = x * sigmoid, silu_slope(x, sigmoid)
    elif KIND == "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u
        sigmoid = logistic(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        value = x * sigmoid
        slope = sigmoid + value * (1 - sigmoid) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        below = 0.5 * (1 + tl.erf(0.7071067811865476 * x))
        value, slope = x * below, below + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return value, slope


@triton.jit(do_not_specialize=["rows"])
def glu_kernel(
    x, x_stride, y, y_stride, dz, dz_stride, z, dx, dy, rows, width,
    KIND: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes the product if there is a `z`, and the gradients if there is a `dz`."""
    row, column, mask = locate_tile(rows, width, ROWS, BLOCK)
    place = row * width + column
    gate, slope = activate(load_float(x + row * x_stride + column, mask), KIND)
    value = load_float(y + row * y_stride + column, mask)
    if dz is not None:
        gradient = load_float(dz + row * dz_stride + column, mask)
        tl.store(dx + place, gradient * value * slope, mask)
        tl.store(dy + place, gradient * gate, mask)
    if z is not None:
        tl.store(z + place, gate * value, mask)


def glu(x: Tensor, y: Tensor, kind: str, z: Tensor) -> None:
    glu_backward(x, y, None, None, kind, True, None, None, z)


def glu_backward(
    x: Tensor, y: Tensor, dz: Any, weight: Tensor | None, kind: str, again: bool, dx: Tensor | None, dy: Tensor | None,
    z: Tensor | None,
) -> None:  # fmt: skip
    """With a `weight`, `dz` is the gradient after that linear map."""
    if weight is not None:
        dz = dz @ weight
    launch_tiles(glu_kernel, x.shape, *as_rows(x), *as_rows(y), *as_rows(dz), z, dx, dy, KIND=kind)
