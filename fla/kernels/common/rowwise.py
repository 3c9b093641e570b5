"""Tensors seen as rows of their last axis, read in float32."""

from math import prod
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch, power_of_two

TILE = 2048  # two 16-byte loads of each input for each thread of four warps


def as_rows(x: Tensor | None) -> tuple[Any, int]:
    """`x`, or a copy where its rows are not dense and evenly spaced, and the distance between the rows."""
    if x is None:
        return None, 0
    if not x.is_contiguous():
        rows = x.reshape(-1, x.shape[-1])
        if rows.stride(1) == 1:
            return rows, rows.stride(0)
        x = rows.contiguous()
    return x, x.shape[-1]


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


@triton.jit
def load_float(pointers, mask):
    return tl.load(pointers, mask, other=0).to(tl.float32)


@triton.jit
def locate_tile(rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's rows and columns, and which of them exist."""
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, column, (row < rows) & (column < width)


def launch_tiles(kernel: Any, shape: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Passes the rows and the width of `shape` after `args`."""
    rows, width = prod(shape[:-1]), shape[-1]
    block = min(power_of_two(width), 256)  # the widths of models are multiples of this
    constants = {"ROWS": TILE // block, "BLOCK": block} | constants
    programs = ceil_div(rows, constants["ROWS"]) * ceil_div(width, constants["BLOCK"])
    launch(kernel, programs, *args, rows, width, **constants)


@triton.jit(do_not_specialize=["rows"])
def copy_rows_kernel(x, x_stride, out, out_stride, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, column, mask = locate_tile(rows, width, ROWS, BLOCK)
    tl.store(out + row * out_stride + column, tl.load(x + row * x_stride + column, mask), mask)


def copy_rows(x: Tensor, out: Tensor) -> None:
    """`out` is some columns of a dense tensor, to which PyTorch would copy one element at a time."""
    launch_tiles(copy_rows_kernel, x.shape, *as_rows(x), out, out.stride(-2))


@triton.jit(do_not_specialize=["count"])
def sum_rows_kernel(parts, out, count, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, count, ROWS):
        row = first + tl.arange(0, ROWS).to(tl.int64)[:, None]
        total += load_float(parts + row * width + column, (row < count) & (column < width))
    tl.store(out + column, tl.sum(total, 0, keep_dims=True), column < width)


def sum_rows(parts: Tensor, out: Tensor) -> None:
    """Adds up the partial sums that programs left along the first axis, in a fixed order. Both are dense."""
    width = out.numel()
    launch(sum_rows_kernel, ceil_div(width, 32), parts, out, len(parts), width, ROWS=256, BLOCK=32, num_warps=8)


@triton.jit
def logistic(x):
    """`tl.sigmoid` in five instructions. Its division would leave these kernels short of arithmetic."""
    root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * x))
    return root * root


@triton.jit
def silu_slope(x, sigmoid):
    return sigmoid * (1 + x * (1 - sigmoid))


@triton.jit
def tanh(x):
    """Near zero the difference of exponentials would cancel, so the series takes over, to float32's precision."""
    square, small = x * x, tl.exp(-2 * tl.abs(x))
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, tl.where(x < 0, small - 1, 1 - small) / (1 + small))
