"""Matmuls of a few tokens with several weights in one launch, with what comes before and after them folded in.

A program owns a few rows of one weight. It fetches them while the kernels before it still run.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chain import launch_chained, overlaps, prefetch, wait_for_inputs
from fla.kernels.common.launch import ceil_div, power_of_two
from fla.kernels.decoding.convolution import Convolution, pointers, silu
from fla.kernels.decoding.indexing import find_part, pick
from fla.kernels.decoding.norm import NO_NORM, Norm, finish_norm, load_gain, load_input
from fla.kernels.decoding.tiles import Tile
from fla.kernels.decoding.updates import slot_of

ACTIVATIONS = (None, "silu", "sigmoid", "tanh", "sqrelu")


class Part(NamedTuple):
    """One of the projections of a launch: activation(x weight^T + bias), times x up^T if there is an `up`."""

    x: Tensor  # [tokens, D]; all parts have the same row stride
    weight: Tensor  # [outputs, D], or a view [blocks, outputs / blocks, D]
    bias: Tensor | None = None
    activation: str | None = None
    up: Tensor | None = None  # like `weight`, in a launch of one part

    @property
    def outputs(self) -> int:
        return self.weight.shape[:-1].numel()


@triton.jit
def activate(y, kind):
    """`kind` is an index into `ACTIVATIONS`."""
    if kind == 1:
        y = silu(y)
    elif kind == 2:
        y = tl.sigmoid(y)
    elif kind == 3:
        y = 2 * tl.sigmoid(2 * y) - 1
    elif kind == 4:
        y = tl.where(y < 0, 0, y * y)
    return y


@triton.jit
def _row_offsets(row, part, depth, BLOCK_ROWS: tl.constexpr, BLOCK_STRIDES: tl.constexpr):
    if BLOCK_ROWS is None:
        offsets = row.to(tl.int64) * depth
    else:
        rows = pick(BLOCK_ROWS, part)
        offsets = (row // rows).to(tl.int64) * pick(BLOCK_STRIDES, part) + (row % rows).to(tl.int64) * depth
    return offsets


@triton.jit
def _tile_indices(ROWS: tl.constexpr, BK: tl.constexpr, SLICES: tl.constexpr):
    """The rows and columns of a tile. A plain one is [ROWS, BK]; a sliced one [ROWS / 8 * BK / 32 * SLICES * 8, 32].

    Triton spreads the load of that shape over threads as a tensor core wants its operands, with a slice for each warp.
    So a sliced tile waits in registers, and leaves shared memory to the other kernels.
    """
    if SLICES:
        line = tl.arange(0, ROWS * BK * SLICES // 32)[:, None]
        rows = line // (BK * SLICES // 4) * 8 + line % 8
        columns = line // 8 % SLICES * BK + line // (8 * SLICES) % (BK // 32) * 32 + tl.arange(0, 32)[None, :]
    else:
        rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, BK)[None, :]
    return rows, columns


@triton.jit
def _as_operand(tile, SLICES: tl.constexpr, ROWS: tl.constexpr):
    """A sliced tile as [SLICES, ROWS, BK]. Its columns are reordered, in both operands alike, so no data moves."""
    BK: tl.constexpr = tile.shape[0] * 32 // (SLICES * ROWS)
    parts = tl.permute(tl.reshape(tile, [ROWS // 8, BK // 32, SLICES, 8, 4, 4, 2]), 2, 0, 3, 1, 5, 4, 6)
    return tl.reshape(parts, [SLICES, ROWS, BK])


@triton.jit
def _statistics(x, gate, column, eps, D: tl.constexpr, NORM: tl.constexpr, GATING: tl.constexpr):
    """One token's mean, if the norm removes it, and reciprocal deviation."""
    mean, squares = 0.0, 0.0
    if NORM == "layer":
        for start in tl.static_range(0, D, column.numel):
            mean += load_input(x, gate, start + column, start + column < D, GATING)
        mean = tl.sum(mean, 1, keep_dims=True) / D
    for start in tl.static_range(0, D, column.numel):
        tile = tl.where(start + column < D, load_input(x, gate, start + column, start + column < D, GATING) - mean, 0)
        squares += tile * tile
    return mean, tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / D + eps)


@triton.jit
def _input_tile(
    x, gate, gain, norm_bias, column, mask, mean, factor, eps, D: tl.constexpr, NORM: tl.constexpr,
    GROUP: tl.constexpr, PERIOD: tl.constexpr, GATING: tl.constexpr,
):  # fmt: skip
    if NORM == "none" and gate is None:
        tile = tl.load(x + column, mask, 0)
    else:
        tile = load_input(x, gate, column, mask, GATING)
        if NORM != "none" and GROUP < D:
            groups = tl.reshape(tile, [tile.numel // GROUP, GROUP])
            tile = tl.reshape(groups * tl.rsqrt(tl.sum(groups * groups, 1, keep_dims=True) / GROUP + eps), tile.shape)
        else:
            tile = (tile - mean) * factor
        tile = finish_norm(tile, gain, norm_bias, gate, column, mask, PERIOD, GATING).to(x.dtype.element_ty)
    return tile


@triton.jit
def multiply_add(total, weights, tile):
    """One token is multiplied without tensor cores, and its sum over the columns is left for the end."""
    if len(total.shape) == 3:
        inputs = tl.permute(_as_operand(tile, total.shape[0], total.shape[2]), 0, 2, 1)
        total = tl.dot(_as_operand(weights, total.shape[0], total.shape[1]), inputs, total, input_precision="ieee")
    elif tile.shape[0] > 1:
        total = tl.dot(weights, tl.trans(tile), total, input_precision="ieee")
    else:
        products = weights.to(tl.float32) * tile.to(tl.float32)
        total += tl.sum(tl.reshape(products, [total.shape[0], total.shape[1], 8]), 2)  # a thread's own 8 columns
    return total


@triton.jit
def _finish_sums(total, BM: tl.constexpr):
    """[BN, BM]."""
    if len(total.shape) == 3:
        total = tl.sum(total, 0)
    elif BM == 1:
        total = tl.sum(total, 1, keep_dims=True)
    return total


@triton.jit(do_not_specialize=["tokens"])
def project_kernel(
    y, inputs, weights, up, biases, residual, norm_weight, norm_bias, gate, gate_stride, eps, taps, tap_biases, pools,
    slots, tokens, x_stride, y_stride, scale,
    FIRST_PROGRAMS: tl.constexpr, WIDTHS: tl.constexpr, OFFSETS: tl.constexpr, DEPTHS: tl.constexpr, D: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_STRIDES: tl.constexpr, HAS_BIAS: tl.constexpr, ACTIVATION: tl.constexpr,
    NORM: tl.constexpr, GROUP: tl.constexpr, PERIOD: tl.constexpr, GATING: tl.constexpr, W: tl.constexpr,
    BW: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SLICES: tl.constexpr, HELD: tl.constexpr,
    PREFETCHERS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """`Tile` describes the sizes from BM on. D is the largest of `DEPTHS`."""
    STEP: tl.constexpr = max(SLICES, 1) * BK
    token_blocks = tl.cdiv(tokens, BM)
    part, block = find_part(tl.program_id(0) // token_blocks, FIRST_PROGRAMS)
    width, depth, weight = pick(WIDTHS, part), pick(DEPTHS, part), pick(weights, part)
    first_token = tl.program_id(0) % token_blocks * BM
    token, row = first_token + tl.arange(0, BM), block * BN + tl.arange(0, BN)
    is_stored = (row < width)[:, None] & (token < tokens)[None, :]
    tile_row, column = _tile_indices(BN, BK, SLICES)
    tile_token, x_column = _tile_indices(BM, BK, SLICES)
    rows = _row_offsets(tl.minimum(block * BN + tile_row, width - 1), part, depth, BLOCK_ROWS, BLOCK_STRIDES)

    held, held_up, gains = (), (), ()  # type: tuple, tuple, tuple
    for start in tl.static_range(0, HELD * STEP, STEP):
        held += (tl.load(weight + rows + start + column, start + column < depth, 0, eviction_policy="evict_first"),)
        if up is not None:
            held_up += (tl.load(up + rows + start + column, start + column < depth, 0, eviction_policy="evict_first"),)
        gains += (load_gain(norm_weight, start + x_column, NORM, PERIOD),)
    if PREFETCHERS and HELD * STEP < D:
        thread = tl.arange(0, PREFETCHERS)
        is_asked = (thread < BN) & (block * BN + thread < width) & (first_token == 0)
        rest = _row_offsets(block * BN + thread, part, depth, BLOCK_ROWS, BLOCK_STRIDES) + HELD * STEP
        size = tl.where(is_asked, (depth - HELD * STEP) * (weight.dtype.element_ty.primitive_bitwidth // 8), 0)
        prefetch(weight + rest, size)
        if up is not None:
            prefetch(up + rest, size)
    if biases is not None:
        bias = tl.load(pick(biases, part) + row, (row < width) & (pick(HAS_BIAS, part) != 0), 0)
    if taps is not None:
        tap, is_convolved = tl.arange(0, BW)[None, None, :], part < len(taps)
        in_window = is_stored[:, :, None] & (tap < W) & is_convolved
        slot = slot_of(slots, tl.minimum(token, tokens - 1))
        state = pick(pools, part) + (slot[None, :, None] * width + row[:, None, None]) * W + tap
        window = tl.load(state + 1, in_window & (tap < W - 1), 0)
        has_taps = (row < width) & is_convolved
        tap_weights = tl.load(pick(taps, part) + row[:, None, None] * W + tap, has_taps[:, None, None] & (tap < W), 0)
        tap_bias = 0.0 if tap_biases is None else tl.load(pick(tap_biases, part) + row, has_taps, 0)[:, None]
    wait_for_inputs(CHAINED)

    tile_token += first_token
    x, is_real = pick(inputs, part) + tile_token.to(tl.int64) * x_stride, tile_token < tokens
    if gate is not None:
        gate += tile_token.to(tl.int64) * gate_stride
    if residual is not None:
        stream = tl.load(residual + token[None, :].to(tl.int64) * width + row[:, None], is_stored, 0)
    mean, factor = 0.0, 1.0
    if NORM != "none" and GROUP == D:
        mean, factor = _statistics(x, gate, x_column, eps, D, NORM, GATING)
    if SLICES:
        total = tl.zeros([SLICES, BN, BM], tl.float32)
    else:
        total = tl.zeros([BN, BM if BM > 1 else BK // 8], tl.float32)
    total_up = total
    for index in tl.static_range(HELD):
        at = index * STEP + x_column
        tile = _input_tile(x, gate, gains[index], norm_bias, at, is_real & (at < depth), mean, factor, eps, D, NORM,
                           GROUP, PERIOD, GATING)  # fmt: skip
        total = multiply_add(total, held[index], tile)
        if up is not None:
            total_up = multiply_add(total_up, held_up[index], tile)
    for first in range(HELD * STEP, D, STEP):
        later, x_later = first + column, first + x_column
        streamed = tl.load(weight + rows + later, later < depth, 0)
        if up is not None:
            streamed_up = tl.load(up + rows + later, later < depth, 0)
        piece = _input_tile(x, gate, load_gain(norm_weight, x_later, NORM, PERIOD), norm_bias, x_later,
                            is_real & (x_later < depth), mean, factor, eps, D, NORM, GROUP, PERIOD, GATING)  # fmt: skip
        total = multiply_add(total, streamed, piece)
        if up is not None:
            total_up = multiply_add(total_up, streamed_up, piece)

    result = _finish_sums(total, BM)
    if biases is not None:
        result += bias[:, None]
    if ACTIVATION is not None:
        result = activate(result, pick(ACTIVATION, part))
    if up is not None:
        result *= _finish_sums(total_up, BM)
    if taps is not None:
        window = tl.where(tap == W - 1, result[:, :, None].to(window.dtype), window)
        tl.debug_barrier()  # other threads read the places that this one writes
        tl.store(state, window, in_window)
        result = tl.where(is_convolved, silu(tl.sum(window.to(tl.float32) * tap_weights, 2) + tap_bias), result)
    if residual is not None:
        result = stream + scale * result
    tl.store(y + token[None, :].to(tl.int64) * y_stride + pick(OFFSETS, part) + row[:, None], result, is_stored)


def can_fold(norm: Norm, width: int, tile: Tile) -> bool:
    """Whether `project` should apply `norm` itself. Every program repeats it, which pays only for one token.

    A group must be the whole row, or lie within a tile's columns.
    """
    is_whole = norm.group in (None, width) or (tile.depth % norm.group == 0 and norm.kind != "layer")
    return tile.tokens == 1 and is_whole


def project(
    parts: Sequence[Part],
    tile: Tile,
    norm: Norm = NO_NORM,
    convolutions: Sequence[Convolution] = (),
    slots: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """Returns each part's output [tokens, outputs], as views of one tensor.

    Args:
        parts: Their weights have one dtype, and contiguous rows.
        tile: From `tiles.projection_tile`.
        norm: Applied to the input first, if it `can_fold`.
        convolutions: For the first parts, if each token is of another sequence. Their pools advance.
        slots: [tokens], the sequences' places in those pools.
        residual: Contiguous [tokens, outputs], for one part. The result is then `residual + scale * output`.
        scale: See `residual`.
        dtype: Of the outputs, by default that of the input.
    """
    x, weights = parts[0].x, tuple(part.weight for part in parts)
    widths, depths = tuple(part.outputs for part in parts), tuple(weight.shape[-1] for weight in weights)
    *offsets, columns = accumulate((16 * ceil_div(width, 16) for width in widths), initial=0)  # aligned for loads
    *firsts, blocks = accumulate((ceil_div(width, tile.rows) for width in widths), initial=0)
    y = x.new_empty(len(x), columns if len(parts) > 1 else widths[0], dtype=dtype)
    has_bias = tuple(int(part.bias is not None) for part in parts)
    biases = tuple(part.weight if part.bias is None else part.bias for part in parts)  # a stand-in is never read
    activations = tuple(ACTIVATIONS.index(part.activation) for part in parts)
    has_blocks = any(weight.ndim == 3 for weight in weights)
    size = convolutions[0].taps.shape[2] if convolutions else 1
    is_aligned = all(w.data_ptr() % 16 == w.shape[-1] % 8 == 0 for w in (*weights, parts[0].up) if w is not None)
    launch_chained(
        project_kernel, blocks * ceil_div(len(x), tile.tokens), y, tuple(part.x for part in parts), weights,
        parts[0].up, biases if any(has_bias) else None, residual, *norm.arguments(), *pointers(convolutions),
        slots if convolutions else None, len(x), x.stride(0), y.stride(0), float(scale),
        FIRST_PROGRAMS=tuple(firsts), WIDTHS=widths, OFFSETS=tuple(offsets), DEPTHS=depths, D=max(depths),
        BLOCK_ROWS=tuple(weight.shape[-2] for weight in weights) if has_blocks else None,
        BLOCK_STRIDES=tuple(weight.stride(0) for weight in weights) if has_blocks else None, HAS_BIAS=has_bias,
        ACTIVATION=activations if any(activations) else None, **norm.constants(max(depths)), W=size,
        BW=power_of_two(size), BM=tile.tokens, BN=tile.rows, BK=tile.depth, SLICES=tile.slices, HELD=tile.held,
        PREFETCHERS=32 * tile.warps if tile.prefetches and is_aligned and overlaps(x) else 0,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return [y[:, offset : offset + width] for offset, width in zip(offsets, widths, strict=True)]
