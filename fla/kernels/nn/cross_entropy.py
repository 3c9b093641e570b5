"""The two passes over a row of logits: its log-sum-exp, and its gradient. One program walks one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.launch import launch, power_of_two
from fla.kernels.common.rowwise import as_rows, dense, load_float, tanh

BLOCK = 8192
WARP_ELEMENTS = 512  # two 16-byte loads for each thread
LOWEST = tl.constexpr(-3e38)  # unlike -inf it can be subtracted from itself


@triton.jit
def load_logits(pointers, mask, scale, cap):
    """The scaled and capped logits, and their slope."""
    z, slope = load_float(pointers, mask) * scale, scale
    if cap is not None:
        unit = tanh(z / cap)
        z, slope = cap * unit, scale * (1 - unit * unit)
    return z, slope


@triton.jit
def statistics_kernel(logits, stride, shares, lse, total, width, scale, cap, BLOCK: tl.constexpr):
    """Each group of eight columns keeps its own maximum, so the loop needs no exchange between threads."""
    row = tl.program_id(0).to(tl.int64)
    peak = tl.full((BLOCK // 8,), LOWEST, tl.float32)
    mass, weighted = tl.zeros_like(peak), tl.zeros_like(peak)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
        z = load_logits(logits + row * stride + column, column < width, scale, cap)[0]
        if shares is not None:
            weighted += tl.sum(z * load_float(shares + column, column < width), 1)
        z = tl.where(column < width, z, -float("inf"))
        higher = tl.maximum(peak, tl.max(z, 1))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(z - higher[:, None]), 1)
        peak = higher
    highest = tl.max(peak)
    tl.store(lse + row, highest + tl.log(tl.sum(mass * tl.exp(peak - highest))))
    tl.store(total + row, tl.sum(weighted))


@triton.jit
def gradient_kernel(
    logits, stride, out, out_stride, shares, lse, dlse, targets, dtarget, dtotal, peaks, dpeak, width, scale, cap,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    shift, factor = tl.load(lse + row), tl.load(dlse + row)
    target, at_target = tl.load(targets + row).to(tl.int32), tl.load(dtarget + row)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        z, slope = load_logits(logits + row * stride + column, column < width, scale, cap)
        gradient = tl.where(factor == 0, 0, factor * tl.exp(z - shift)) + tl.where(column == target, at_target, 0)
        if shares is not None:
            gradient += tl.load(dtotal + row) * load_float(shares + column, column < width)
        gradient *= slope
        if peaks is not None:
            gradient += tl.where(column == tl.load(peaks + row), tl.load(dpeak + row), 0)
        tl.store(out + row * out_stride + column, gradient, column < width)


def _tile(width: int) -> dict[str, int]:
    block = min(max(power_of_two(width), WARP_ELEMENTS), BLOCK)
    return {"BLOCK": block, "num_warps": block // WARP_ELEMENTS}


def statistics(logits: Tensor, shares: Tensor | None, scale: float, cap: float | None) -> tuple[Tensor, Tensor]:
    rows, width = logits.shape
    lse, total = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    launch(statistics_kernel, rows, *as_rows(logits), shares, lse, total, width, scale, cap, **_tile(width))
    return lse, total


def gradient(logits: Tensor, out: Tensor, scale: float, cap: float | None, *vectors: Tensor | None) -> None:
    """`out` has dense rows, and may be `logits`."""
    rows, width = logits.shape
    operands = (*as_rows(logits), out, out.stride(0), *map(dense, vectors), width, scale, cap)
    launch(gradient_kernel, rows, *operands, **_tile(width))
