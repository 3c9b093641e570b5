"""Normalisation over each of `groups` parts of the last axis. An operand that is None is compiled out."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.rowwise import as_rows, dense, load_float, logistic, silu_slope, sum_rows
from fla.utils import hardware

TILE = 2048  # narrower rows share a program
WARP_ELEMENTS = 512  # two 16-byte loads of each operand for each thread
BACKWARD_WARPS = 16  # for each SM: as many as its registers hold


def choose_tile(width: int) -> tuple[int, int, int]:
    """Rows, columns and warps."""
    block = power_of_two(width)
    rows = max(TILE // block, 1)
    return rows, block, min(rows * block // WARP_ELEMENTS, 16)


@triton.jit
def standardise(s, real, mask, width, eps, CENTRE: tl.constexpr):
    """The normalised rows and their factor, which is finite for rows that are not `real` even with eps = 0."""
    if CENTRE:
        s = tl.where(mask, s - tl.sum(s, 1, keep_dims=True) / width, 0)
    scale = tl.rsqrt(tl.sum(s * s, 1, keep_dims=True) / width + tl.where(real, eps, 1).to(tl.float32))
    return s * scale, scale


@triton.jit
def load_parameter(parameter, default, column, inside, ROWS: tl.constexpr):
    """Read once for each row of the tile: one row alone would reach the tile's layout through shared memory."""
    if parameter is None:
        values = default
    else:
        values = load_float(parameter + column.broadcast_to(ROWS, column.shape[1]), inside)
    return values


@triton.jit
def group_columns(groups, width, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)[None, :]
    return tl.program_id(0) % groups * width + lane, lane < width


@triton.jit(do_not_specialize=["rows"])
def norm_forward_kernel(
    x, x_stride, residual, residual_stride, gate, gate_stride, weight, bias, y, total_out, rows, groups, width, eps,
    GATING: tl.constexpr, CENTRE: tl.constexpr, PLUS_ONE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) // groups).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, inside = group_columns(groups, width, BLOCK)
    mask, place = (row < rows) & inside, row * groups * width + column
    w, b = load_parameter(weight, 1.0, column, inside, ROWS), load_parameter(bias, 0.0, column, inside, ROWS)
    if PLUS_ONE:
        w += 1
    total = load_float(x + row * x_stride + column, mask)
    if gate is not None:
        g = load_float(gate + row * gate_stride + column, mask)
    if residual is not None:
        total += load_float(residual + row * residual_stride + column, mask)
    if total_out is not None:
        tl.store(total_out + place, total, mask)
    if gate is not None and GATING == "first":
        total *= g * logistic(g)
    out = standardise(total, row < rows, mask, width, eps, CENTRE)[0] * w + b
    if gate is not None and GATING != "first":
        out *= logistic(g) if GATING == "sigmoid" else g * logistic(g)
    tl.store(y + place, out, mask)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    total, total_stride, gate, gate_stride, dy, dy_stride, dtotal, dtotal_stride, weight, bias,
    dx, dresidual, dgate, y, weight_sums, bias_sums, rows, groups, width, eps,
    GATING: tl.constexpr, CENTRE: tl.constexpr, PLUS_ONE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program takes a fixed share of the rows and leaves one row of partial sums, so the bits never vary."""
    column, inside = group_columns(groups, width, BLOCK)
    w, b = load_parameter(weight, 1.0, column, inside, ROWS), load_parameter(bias, 0.0, column, inside, ROWS)
    if PLUS_ONE:
        w += 1
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    dbias = tl.zeros((ROWS, BLOCK), tl.float32)
    share = tl.program_id(0) // groups
    for tile in range(share, tl.cdiv(rows, ROWS), tl.num_programs(0) // groups):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        mask, place = (row < rows) & inside, row * groups * width + column
        s = load_float(total + row * total_stride + column, mask)
        gradient = load_float(dy + row * dy_stride + column, mask)
        if gate is not None:
            g = load_float(gate + row * gate_stride + column, mask)
        if dtotal is not None:
            passed = load_float(dtotal + row * dtotal_stride + column, mask)
        gated = s
        if gate is not None:
            sigmoid = logistic(g)
            opening = sigmoid if GATING == "sigmoid" else g * sigmoid
            slope = sigmoid * (1 - sigmoid) if GATING == "sigmoid" else silu_slope(g, sigmoid)
            if GATING == "first":
                gated = s * opening
        normal, scale = standardise(gated, row < rows, mask, width, eps, CENTRE)
        out = normal * w + b
        if gate is not None and GATING != "first":
            tl.store(dgate + place, gradient * slope * out, mask)
            gradient *= opening
            out *= opening
        if y is not None:
            tl.store(y + place, out, mask)
        dweight += gradient * normal
        dbias += gradient
        gradient *= w
        if CENTRE:
            gradient -= tl.sum(gradient, 1, keep_dims=True) / width
        gradient = (gradient - normal * (tl.sum(gradient * normal, 1, keep_dims=True) / width)) * scale
        if gate is not None and GATING == "first":
            tl.store(dgate + place, gradient * slope * s, mask)
            gradient *= opening
        if dtotal is not None:
            gradient += passed
        tl.store(dx + place, gradient, mask)
        if dresidual is not None:
            tl.store(dresidual + place, gradient, mask)
    sums = share.to(tl.int64) * groups * width + column
    if weight is not None:
        tl.store(weight_sums + sums, tl.sum(dweight, 0, keep_dims=True), inside)
    if bias is not None:
        tl.store(bias_sums + sums, tl.sum(dbias, 0, keep_dims=True), inside)


def forward(
    x: Tensor, residual: Tensor | None, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    eps: float, gating: str, centre: bool, groups: int, plus_one: bool, total_dtype: torch.dtype | None,
    y: Tensor, total: Tensor | None,
) -> None:  # fmt: skip
    rows, width = x.numel() // x.shape[-1], x.shape[-1] // groups
    tile_rows, block, warps = choose_tile(width)
    launch(
        norm_forward_kernel, ceil_div(rows, tile_rows) * groups,
        *as_rows(x), *as_rows(residual), *as_rows(gate), dense(weight), dense(bias),
        y, total, rows, groups, width, float(eps),
        GATING=gating, CENTRE=centre, PLUS_ONE=plus_one, ROWS=tile_rows, BLOCK=block, num_warps=warps,
    )  # fmt: skip


def backward(
    total: Tensor, gate: Tensor | None, dy: Tensor, dtotal: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    eps: float, gating: str, centre: bool, groups: int, plus_one: bool, residual_dtype: torch.dtype | None, again: bool,
    dx: Tensor, dresidual: Tensor | None, dgate: Tensor | None, dweight: Tensor | None, dbias: Tensor | None,
    y: Tensor | None,
) -> None:  # fmt: skip
    channels = total.shape[-1]
    rows, width = total.numel() // channels, channels // groups
    tile_rows, block, warps = choose_tile(width)
    resident = hardware.gpu(total.device).sms * BACKWARD_WARPS // warps
    shares = min(ceil_div(rows, tile_rows), max(resident // groups, 1))
    weight_sums = None if dweight is None else dweight.new_empty(shares, channels, dtype=torch.float32)
    bias_sums = None if dbias is None else dbias.new_empty(shares, channels, dtype=torch.float32)
    launch(
        norm_backward_kernel, shares * groups,
        *as_rows(total), *as_rows(gate), *as_rows(dy), *as_rows(dtotal), dense(weight), dense(bias),
        dx, dresidual, dgate, y, weight_sums, bias_sums, rows, groups, width, float(eps),
        GATING=gating, CENTRE=centre, PLUS_ONE=plus_one, ROWS=tile_rows, BLOCK=block, num_warps=warps,
    )  # fmt: skip
    for sums, gradient in ((weight_sums, dweight), (bias_sums, dbias)):
        if sums is not None and gradient is not None:
            sum_rows(sums, gradient)
