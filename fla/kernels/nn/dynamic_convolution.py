"""The convolution whose taps are a linear map of each token's `code`. The taps are made on chip, and never stored.

The bias is one more column of the weight, which meets a column of ones in the code.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import CHUNK, RUNTIME, all_dense, extent
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.rowwise import logistic, silu_slope, sum_rows
from fla.kernels.common.varlen import count_slots, locate_chunk
from fla.kernels.recurrence.portable.tiles import load_tokens, matmul, store_tokens
from fla.utils.allocation import allocate_like

BLOCK = tl.constexpr(64)  # channels
GROUP = tl.constexpr(16)  # chunks whose gradients of the weight one program sums
PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "ieee"}


def _sizes(x: Tensor, weight: Tensor) -> dict[str, Any]:
    channels, rank = x.shape[2], weight.shape[1]
    tiles = {"BR": max(16, power_of_two(rank + 1)), "PRECISION": PRECISIONS[weight.dtype]}
    return {"D": channels, "W": len(weight) // channels, "R": rank} | tiles


def forward(
    x: Tensor, code: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, state: Tensor | None,
    cu_seqlens: Tensor | None, silu: bool, y: Tensor,
) -> None:  # fmt: skip
    tiles = count_slots(len(x), x.shape[1], cu_seqlens, CHUNK.value) * ceil_div(x.shape[2], BLOCK.value)
    launch(
        convolve_tiles, tiles, *all_dense(x, code, weight, bias, residual, state), y, *extent(x, cu_seqlens),
        **_sizes(x, weight), SILU=silu,
    )  # fmt: skip


def backward(
    dy: Tensor, x: Tensor, code: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None,
    cu_seqlens: Tensor | None, silu: bool, dx: Tensor, d_code: Tensor, d_weight: Tensor, d_bias: Tensor,
) -> None:  # fmt: skip
    dy, x, code, weight, bias, state = all_dense(dy, x, code, weight, bias, state)
    slots, blocks = count_slots(len(x), x.shape[1], cu_seqlens, CHUNK.value), ceil_div(x.shape[2], BLOCK.value)
    where, sizes, groups = extent(x, cu_seqlens), _sizes(x, weight), ceil_div(slots, GROUP.value)
    d_sum = allocate_like(dy) if silu else dy
    launch(
        code_gradients, slots, dy, x, code, weight, bias, state, d_sum, d_code, *where, **sizes, SILU=silu, num_stages=1
    )
    launch(input_gradients, slots * blocks, d_sum, code, weight, bias, dx, *where, **sizes)
    by_weight, by_bias = (x.new_empty(groups, *d.shape, dtype=torch.float32) for d in (d_weight, d_bias))
    launch(
        weight_gradients,
        groups * blocks * sizes["W"],
        d_sum,
        x,
        code,
        state,
        by_weight,
        by_bias,
        slots,
        *where,
        **sizes,
    )
    sum_rows(by_weight, d_weight)
    sum_rows(by_bias, d_bias)


@triton.jit
def load_earlier(x, state, sequence, start, before, tokens, first, back, D: tl.constexpr, W: tl.constexpr):
    """The input `back` tokens before each of a chunk's. Before the sequence's start, it comes from the state."""
    row, channel = tl.arange(0, CHUNK)[:, None], first + tl.arange(0, BLOCK)[None, :]
    position, mask = before + row - back, (row < tokens) & (channel < D)
    tile = tl.load(x + (start - back) * D + (row * D + channel), mask & (position >= 0), 0)
    if state is not None:
        kept = state + sequence.to(tl.int64) * (D * W) + first * W + tl.arange(0, BLOCK) * W
        for place in range(W - back + before, W):
            tile = tl.where(
                mask & (position == place - W),
                tl.load(kept + place, first + tl.arange(0, BLOCK) < D).to(tile.dtype),
                tile,
            )
    return tile


@triton.jit
def load_codes(code, start, tokens, R: tl.constexpr, BR: tl.constexpr):
    codes = load_tokens(code + start * R, tokens, 0, 1, R, CHUNK, BR)
    return tl.where(tl.arange(0, BR)[None, :] == R, 1, codes).to(codes.dtype)


@triton.jit
def load_tap(weight, first, tap, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr, BR: tl.constexpr):
    """[channels, R]: the rows of the weight that give one tap."""
    channel, rank = first + tl.arange(0, BLOCK)[:, None], tl.arange(0, BR)[None, :]
    return tl.load(weight + (channel * W + tap) * R + rank, (channel < D) & (rank < R), 0)


@triton.jit
def make_taps(
    codes, weight, bias, first, tap, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr, PRECISION: tl.constexpr
):
    rows = load_tap(weight, first, tap, D, W, R, codes.shape[1])
    if bias is not None:
        channel = first + tl.arange(0, BLOCK)[:, None]
        column = tl.load(bias + channel * W + tap, channel < D, 0).to(rows.dtype)
        rows = tl.where(tl.arange(0, codes.shape[1])[None, :] == R, column, rows)
    return matmul(codes, tl.trans(rows), None, PRECISION)


@triton.jit
def convolve(
    x, codes, weight, bias, state, sequence, start, before, tokens, first, D: tl.constexpr, W: tl.constexpr,
    R: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    total = tl.zeros([CHUNK, BLOCK], tl.float32)
    for tap in tl.static_range(W):
        earlier = load_earlier(x, state, sequence, start, before, tokens, first, W - 1 - tap, D, W)
        total += make_taps(codes, weight, bias, first, tap, D, W, R, PRECISION) * earlier
    return total


@triton.jit(do_not_specialize=RUNTIME)
def convolve_tiles(
    x, code, weight, bias, residual, state, y, cu_seqlens, sequences, length, D: tl.constexpr, W: tl.constexpr,
    R: tl.constexpr, BR: tl.constexpr, PRECISION: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    slot, first = tl.program_id(0) // tl.cdiv(D, BLOCK), tl.program_id(0) % tl.cdiv(D, BLOCK) * BLOCK
    sequence, start, before, tokens = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
    if tokens <= 0:
        return
    codes = load_codes(code, start, tokens, R, BR)
    total = convolve(x, codes, weight, bias, state, sequence, start, before, tokens, first, D, W, R, PRECISION)
    if SILU:
        total *= logistic(total)
    if residual is not None:
        total += load_tokens(residual + start * D, tokens, first, 1, D, CHUNK, BLOCK)
    store_tokens(y + start * D, total, tokens, first, 1, D)


@triton.jit(do_not_specialize=RUNTIME)
def code_gradients(
    dy, x, code, weight, bias, state, d_sum, d_code, cu_seqlens, sequences, length, D: tl.constexpr, W: tl.constexpr,
    R: tl.constexpr, BR: tl.constexpr, PRECISION: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    """With `SILU`, it also writes the gradient of the sum before that activation."""
    sequence, start, before, tokens = locate_chunk(cu_seqlens, tl.program_id(0), sequences, length, CHUNK)
    if tokens <= 0:
        return
    codes, d_codes = load_codes(code, start, tokens, R, BR), tl.zeros([CHUNK, BR], tl.float32)
    for first in range(0, D, BLOCK):
        gradient = load_tokens(dy + start * D, tokens, first, 1, D, CHUNK, BLOCK).to(tl.float32)
        if SILU:
            total = convolve(x, codes, weight, bias, state, sequence, start, before, tokens, first, D, W, R, PRECISION)
            gradient *= silu_slope(total, logistic(total))
        for tap in tl.static_range(W):
            d_taps = gradient * load_earlier(x, state, sequence, start, before, tokens, first, W - 1 - tap, D, W)
            d_codes = matmul(d_taps, load_tap(weight, first, tap, D, W, R, BR), d_codes, PRECISION)
        if SILU:
            store_tokens(d_sum + start * D, gradient, tokens, first, 1, D)
    store_tokens(d_code + start * R, d_codes, tokens, 0, 1, R)


@triton.jit(do_not_specialize=RUNTIME)
def input_gradients(
    d_sum, code, weight, bias, dx, cu_seqlens, sequences, length, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
    BR: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    slot, first = tl.program_id(0) // tl.cdiv(D, BLOCK), tl.program_id(0) % tl.cdiv(D, BLOCK) * BLOCK
    _, start, _, tokens = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
    if tokens <= 0:
        return
    total = tl.zeros([CHUNK, BLOCK], tl.float32)
    for ahead in tl.static_range(W):
        codes = load_codes(code, start + ahead, tokens - ahead, R, BR)
        later = load_tokens(d_sum + (start + ahead) * D, tokens - ahead, first, 1, D, CHUNK, BLOCK)
        total += make_taps(codes, weight, bias, first, W - 1 - ahead, D, W, R, PRECISION) * later
    store_tokens(dx + start * D, total, tokens, first, 1, D)


@triton.jit(do_not_specialize=[*RUNTIME, "slots"])
def weight_gradients(
    d_sum, x, code, state, by_weight, by_bias, slots, cu_seqlens, sequences, length, D: tl.constexpr, W: tl.constexpr,
    R: tl.constexpr, BR: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One tap of some channels, summed over a group of chunks."""
    tap, tile = tl.program_id(0) % W, tl.program_id(0) // W
    group, first = tile // tl.cdiv(D, BLOCK), tile % tl.cdiv(D, BLOCK) * BLOCK
    d_weight = tl.zeros([BLOCK, BR], tl.float32)
    for slot in range(group * GROUP, tl.minimum((group + 1) * GROUP, slots)):
        sequence, start, before, tokens = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
        d_taps = load_tokens(d_sum + start * D, tokens, first, 1, D, CHUNK, BLOCK).to(tl.float32)
        d_taps *= load_earlier(x, state, sequence, start, before, tokens, first, W - 1 - tap, D, W)
        d_weight = matmul(tl.trans(d_taps), load_codes(code, start, tokens, R, BR), d_weight, PRECISION)
    channel, rank = first + tl.arange(0, BLOCK), tl.arange(0, BR)[None, :]
    row = (group.to(tl.int64) * D + channel) * W + tap
    tl.store(by_weight + row[:, None] * R + rank, d_weight, (channel < D)[:, None] & (rank < R))
    tl.store(by_bias + row, tl.sum(tl.where(rank == R, d_weight, 0), 1), channel < D)
