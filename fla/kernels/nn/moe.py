"""Kernels for mixtures of experts. Rows are sorted by expert, and those of expert e end at `ends[e]`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.rowwise import dense, load_float


@triton.jit
def collect_kernel(rows, places, weights, out, width, CHOICES: tl.constexpr, BLOCK: tl.constexpr):
    blocks = tl.cdiv(width, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = (tl.program_id(0) % blocks) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(CHOICES):
        row = load_float(rows + tl.load(places + token * CHOICES + choice) * width + column, column < width)
        total += row if weights is None else row * tl.load(weights + token * CHOICES + choice)
    tl.store(out + token * width + column, total, column < width)


@triton.jit
def spread_kernel(x, places, weights, rows, out, dots, width, CHOICES: tl.constexpr, BLOCK: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    value = load_float(x + token * width + column, column < width)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        at = tl.load(places + pair) * width + column
        if weights is None:
            tl.store(out + at, value, column < width)
        else:
            tl.store(dots + pair, tl.sum(value * load_float(rows + at, column < width)))
            tl.store(out + at, value * tl.load(weights + pair), column < width)


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x, weight, ends, out, rows, experts, inputs, outputs, input_stride, output_stride, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Each expert's rows are cut into tiles, which are numbered through. Programs past the last tile do nothing."""
    blocks, each = tl.cdiv(outputs, COLUMNS), tl.arange(0, EXPERTS)
    tile = tl.program_id(0) // blocks
    stops = tl.minimum(tl.load(ends + each, each < experts, other=0), rows)
    starts = tl.load(ends + each - 1, (each > 0) & (each < experts), other=0)
    tiles = tl.cdiv(tl.maximum(stops - starts, 0), ROWS)
    after = tl.cumsum(tiles)
    expert = tl.sum((after <= tile).to(tl.int32))
    if expert < experts:
        first = tl.sum(tl.where(each == expert, starts + (tile - after + tiles) * ROWS, 0))
        row = first.to(tl.int64) + tl.arange(0, ROWS)[:, None]
        real = row < tl.sum(tl.where(each == expert, stops, 0))
        column = (tl.program_id(0) % blocks).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        own = weight + expert.to(tl.int64) * inputs * outputs + column * output_stride
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, inputs, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            a = tl.load(x + row * inputs + inner[None, :], real & (inner[None, :] < inputs), other=0)
            b = tl.load(own + inner[:, None] * input_stride, (inner[:, None] < inputs) & (column < outputs), other=0)
            total = tl.dot(a, b, total, input_precision="ieee")
        tl.store(out + row * outputs + column, total, real & (column < outputs))


@triton.jit
def outer_kernel(dy, x, ends, out, inputs, outputs, TILE: tl.constexpr, DEPTH: tl.constexpr):
    across, down = tl.cdiv(inputs, TILE), tl.cdiv(outputs, TILE)
    expert = (tl.program_id(0) // (across * down)).to(tl.int64)
    row = (tl.program_id(0) // across % down) * TILE + tl.arange(0, TILE)[:, None]
    column = (tl.program_id(0) % across) * TILE + tl.arange(0, TILE)[None, :]
    stop = tl.load(ends + expert)
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(tl.load(ends + expert - 1, expert > 0, other=0), stop, DEPTH):
        inner = (start + tl.arange(0, DEPTH)).to(tl.int64)
        a = tl.load(dy + inner[None, :] * outputs + row, (inner[None, :] < stop) & (row < outputs), other=0)
        b = tl.load(x + inner[:, None] * inputs + column, (inner[:, None] < stop) & (column < inputs), other=0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(out + (expert * outputs + row) * inputs + column, total, (row < outputs) & (column < inputs))


def collect(rows: Tensor, places: Tensor, weights: Tensor | None, out: Tensor) -> None:
    width = rows.shape[1]
    block = min(power_of_two(width), 1024)
    operands = (dense(rows), dense(places), dense(weights), out, width)
    launch(collect_kernel, len(places) * ceil_div(width, block), *operands, CHOICES=places.shape[1], BLOCK=block)


def spread(x: Tensor, places: Tensor, weights: Tensor | None, rows: Tensor | None, *outputs: Tensor | None) -> None:
    block = power_of_two(x.shape[1])
    operands = (*map(dense, (x, places, weights, rows)), *outputs, x.shape[1])
    launch(spread_kernel, len(x), *operands, CHOICES=places.shape[1], BLOCK=block, num_warps=4 if block <= 2048 else 8)


def matmul(x: Tensor, weight: Tensor, ends: Tensor, out: Tensor) -> None:
    (experts, outputs, inputs), rows = weight.shape, len(x)
    weight = weight if weight.mT.is_contiguous() else weight.contiguous()
    # A decode step only streams weights, so it wants many narrow programs with long loads.
    tall, wide, deep = (16, 32, 128) if rows <= 16 * experts else (64, 128, 64)
    programs = min(rows, rows // tall + experts) * ceil_div(outputs, wide)
    launch(
        matmul_kernel, programs, dense(x), weight, ends, out, rows, experts, inputs, outputs, weight.stride(2),
        weight.stride(1), EXPERTS=power_of_two(experts), ROWS=tall, COLUMNS=wide,
        DEPTH=deep // 4 if x.dtype == torch.float32 else deep,
    )  # fmt: skip


def outer(dy: Tensor, x: Tensor, ends: Tensor, out: Tensor) -> None:
    experts, outputs, inputs = out.shape
    tile, deep = (64, 16) if x.dtype == torch.float32 else (128, 64)
    programs = experts * ceil_div(outputs, tile) * ceil_div(inputs, tile)
    operands = (dense(dy), dense(x), ends, out, inputs, outputs)
    launch(outer_kernel, programs, *operands, TILE=tile, DEPTH=deep, num_warps=8)
