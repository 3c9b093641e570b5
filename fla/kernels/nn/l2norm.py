"""Scales rows to unit length."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.common.rowwise import as_rows, load_float
from fla.kernels.nn.norm import choose_tile


@triton.jit
def inverse_length(x, eps):
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + tl.cast(eps, tl.float32))


@triton.jit
def unit_gradient(dy, y, factor):
    return (dy - y * tl.sum(dy * y, 1, keep_dims=True)) * factor


@triton.jit(do_not_specialize=["rows"])
def unit_kernel(x, x_stride, y, factors, out, rows, width, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Writes the scaled rows to `out`. Given those as `y`, and their gradient as `x`, writes the input's gradient."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    place, mask = row * width + column, (row < rows) & (column < width)
    values = load_float(x + row * x_stride + column, mask)
    if y is None:
        factor = inverse_length(values, eps)
        tl.store(out + place, values * factor, mask)
        tl.store(factors + row, factor, row < rows)
    else:
        factor = load_float(factors + row, row < rows)
        tl.store(out + place, unit_gradient(values, load_float(y + place, mask), factor), mask)


def _launch(x: Tensor, y: Tensor | None, factors: Tensor, out: Tensor, eps: float) -> None:
    rows, (tile_rows, block, warps) = factors.numel(), choose_tile(x.shape[-1])
    operands = (*as_rows(x), y, factors, out, rows, x.shape[-1], eps)
    launch(unit_kernel, ceil_div(rows, tile_rows), *operands, ROWS=tile_rows, BLOCK=block, num_warps=warps)


def forward(x: Tensor, eps: float, dtype: torch.dtype, y: Tensor, factors: Tensor) -> None:
    _launch(x, None, factors, y, eps)


def backward(dy: Tensor, y: Tensor, factors: Tensor, dtype: torch.dtype, dx: Tensor) -> None:
    _launch(dy, y, factors, dx, 0.0)
