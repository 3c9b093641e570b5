"""Mamba's scan. A program takes a block of channels through a chunk, token by token, with their states in registers.

The gradient of a step's log decay, r, needs the state and its gradient at once. But from one token to the one before,
r gains f, what the token read of the earlier states, and loses b, what later tokens read of its write. So `replay`
finds f going forwards and `gradients` finds b going backwards, and no state inside a chunk is ever stored. The
derivative of the state by A is carried forwards beside the state.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.gates import LOG2_E
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.rowwise import dense, load_float
from fla.kernels.common.varlen import count_slots, locate_chunk
from fla.kernels.families.linear_scan import by_chunks, chain, chunk_states, clear_unused, load_state

CHUNK = 64
TILE, WARPS = 512, 1  # states for each program


@triton.jit
def locate(
    A, cu_seqlens, sequences, length,
    WIDTH: tl.constexpr, STATES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, BLOCK_STATES: tl.constexpr,
):  # fmt: skip
    """Returns the chunk's slot, first token and size, the channels and states, their places in a state, and A."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    slot = tl.program_id(0) // blocks
    _, start, _, tokens = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
    channel, j = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK_STATES)[None, :]
    place, mask, slot = channel * STATES + j, (channel < WIDTH) & (j < STATES), slot.to(tl.int64)
    rate = load_float(A + place, mask) * LOG2_E
    return slot, start, tl.minimum(tokens, CHUNK), channel, j, slot * (WIDTH * STATES) + place, mask, rate


@triton.jit
def read(x, token, index, real, WIDTH: tl.constexpr):
    """Not yet widened, so that nothing waits for it until the next token."""
    if x is None:
        return tl.zeros(index.shape, tl.float32)
    else:
        return tl.load(x + token * WIDTH + index, real & (index < WIDTH), other=0)


@triton.jit
def read_token(u, delta, B, C, dy, token, real, channel, j, WIDTH: tl.constexpr, STATES: tl.constexpr):
    return (
        read(u, token, channel, real, WIDTH), read(delta, token, channel, real, WIDTH), read(B, token, j, real, STATES),
        read(C, token, j, real, STATES), read(dy, token, channel, real, WIDTH),
    )  # fmt: skip


@triton.jit
def widened(x):
    return x[0].to(tl.float32), x[1].to(tl.float32), x[2].to(tl.float32), x[3].to(tl.float32), x[4].to(tl.float32)


@triton.jit(do_not_specialize=["sequences", "length"])
def replay_kernel(
    u, delta, B, C, D, entering, leaving, decays, y, dy, d_entering, slopes, gains, dA, dC,
    A, cu_seqlens, sequences, length,
    WIDTH: tl.constexpr, STATES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, BLOCK_STATES: tl.constexpr,
):  # fmt: skip
    """The forward pass, or with `dy` the first half of the backward pass, whose `leaving` lacks the last write."""
    _, start, tokens, channel, j, state, mask, rate = locate(
        A, cu_seqlens, sequences, length, WIDTH, STATES, CHUNK, BLOCK, BLOCK_STATES
    )
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    h, skip = load_state(entering, state, mask), load_state(D, channel, channel < WIDTH)
    elapsed, zeros = tl.zeros_like(skip), tl.zeros_like(h)
    kept, slope, d_first, d_rate, through = zeros, zeros, zeros, zeros, zeros + 1
    coming = read_token(u, delta, B, C, dy, start, tokens > 0, channel, j, WIDTH, STATES)
    for t in range(tokens):
        token = start + t
        x, size, b, c, gradient = widened(coming)
        coming = read_token(u, delta, B, C, dy, token + 1, t + 1 < tokens, channel, j, WIDTH, STATES)
        keep = tl.exp2(size * rate)
        kept = keep * h
        h = kept + (size * x) * b
        elapsed += size
        if y is not None:
            tl.store(y + token * WIDTH + channel, tl.sum(h * c, 1, keep_dims=True) + skip * x, channel < WIDTH)
        if dy is not None:
            through *= keep
            d_first += through * (gradient * c)
            slope = keep * slope + size * kept
            d_rate += slope * (gradient * c)
            gain = gradient * tl.sum(rate * kept * c, 1, keep_dims=True)
            tl.store(gains + token * WIDTH + channel, gain, channel < WIDTH)
            share = (token * blocks + tl.program_id(0) % blocks) * STATES + j
            tl.store(dC + share, tl.sum(gradient * h, 0, keep_dims=True), j < STATES)
    if leaving is not None:
        tl.store(leaving + state, h if dy is None else kept, mask)
    if decays is not None:
        tl.store(decays + state, elapsed * rate / LOG2_E, mask)
    if dy is not None:
        tl.store(d_entering + state, d_first, mask)
        tl.store(slopes + state, slope, mask)
        tl.store(dA + state, d_rate, mask)


@triton.jit(do_not_specialize=["sequences", "length"])
def gradients_kernel(
    u, delta, B, C, D, leaving, dy, d_leaving, gains, du, d_delta, dB, dD, A, cu_seqlens, sequences, length,
    WIDTH: tl.constexpr, STATES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, BLOCK_STATES: tl.constexpr,
):  # fmt: skip
    slot, start, tokens, channel, j, state, mask, rate = locate(
        A, cu_seqlens, sequences, length, WIDTH, STATES, CHUNK, BLOCK, BLOCK_STATES
    )
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    dh, skip = load_float(d_leaving + state, mask), load_state(D, channel, channel < WIDTH)
    d_size, d_skip = tl.sum(rate * dh * load_float(leaving + state, mask), 1, keep_dims=True), tl.zeros_like(skip)
    coming = read_token(u, delta, B, C, dy, start + tokens - 1, tokens > 0, channel, j, WIDTH, STATES)
    gain = read(gains, start + tokens - 1, channel, tokens > 0, WIDTH)
    for t in range(tokens):
        token = start + tokens - 1 - t
        x, size, b, c, gradient = widened(coming)
        d_size += gain
        coming = read_token(u, delta, B, C, dy, token - 1, t + 1 < tokens, channel, j, WIDTH, STATES)
        gain = read(gains, token - 1, channel, t + 1 < tokens, WIDTH)
        d_size -= tl.where(t > 0, size * x, 0) * tl.sum(rate * dh * b, 1, keep_dims=True)
        dh += gradient * c
        d_write = tl.sum(dh * b, 1, keep_dims=True)
        tl.store(du + token * WIDTH + channel, size * d_write + skip * gradient, channel < WIDTH)
        tl.store(d_delta + token * WIDTH + channel, x * d_write + d_size / LOG2_E, channel < WIDTH)
        share = (token * blocks + tl.program_id(0) % blocks) * STATES + j
        tl.store(dB + share, tl.sum((size * x) * dh, 0, keep_dims=True), j < STATES)
        dh *= tl.exp2(size * rate)
        d_skip += gradient * x
    tl.store(dD + slot * WIDTH + channel, d_skip, channel < WIDTH)


def _block(A: Tensor) -> int:
    return min(max(TILE // power_of_two(A.shape[1]), 32), power_of_two(A.shape[0]))


def _launch(kernel: Any, *tensors: Any, A: Tensor, cu_seqlens: Tensor | None) -> None:
    (batch, length, width), block, states = tensors[0].shape, _block(A), power_of_two(A.shape[1])
    launch(
        kernel, count_slots(batch, length, cu_seqlens, CHUNK) * ceil_div(width, block), *tensors, dense(A),
        dense(cu_seqlens), batch if cu_seqlens is None else cu_seqlens.shape[0] - 1, length, WIDTH=width,
        STATES=A.shape[1], CHUNK=CHUNK, BLOCK=block, BLOCK_STATES=states,
        num_warps=min(WARPS * ceil_div(block * states, TILE), 16),
    )  # fmt: skip


def forward(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, state: Tensor | None,
    cu_seqlens: Tensor | None, y: Tensor, final: Tensor, entering: Tensor,
) -> None:  # fmt: skip
    inputs = tuple(map(dense, (u, delta, B, C, D)))

    def sweep(first: Tensor | None, leaving: Tensor | None, decays: Tensor | None) -> None:
        outputs = (leaving, decays, y if decays is None else None)
        _launch(replay_kernel, *inputs, first, *outputs, *[None] * 6, A=A, cu_seqlens=cu_seqlens)

    by_chunks(sweep, entering, state, final, cu_seqlens, u.shape[1], CHUNK)
    clear_unused(cu_seqlens, y)


def backward(
    dy: Tensor, d_final: Tensor | None, entering: Tensor, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None, state: Tensor | None, cu_seqlens: Tensor | None,
    du: Tensor, d_delta: Tensor, dA: Tensor, dB: Tensor, dC: Tensor, dD: Tensor, d_state: Tensor,
) -> None:  # fmt: skip
    inputs, dy, first = tuple(map(dense, (u, delta, B, C, D))), dy.contiguous(), entering if len(entering) else state
    leaving, decays, sums, slopes, rates = (chunk_states(u, cu_seqlens, CHUNK, *A.shape) for _ in range(5))
    gains, skips = sums.new_empty(u.shape), sums.new_empty(sums.shape[:2])
    shares = sums.new_empty(*u.shape[:2], ceil_div(u.shape[2], _block(A)), A.shape[1])  # of dC, and then of dB
    tensors = (dense(first), leaving, decays, None, dy, sums, slopes, gains, rates, shares)
    _launch(replay_kernel, *inputs, *tensors, A=A, cu_seqlens=cu_seqlens)
    torch.sum(shares, 2, out=dC)
    chain(sums, decays, d_final, d_state, cu_seqlens, u.shape[1], CHUNK, reverse=True)
    _launch(gradients_kernel, *inputs, leaving, dy, sums, gains, du, d_delta, shares, skips, A=A, cu_seqlens=cu_seqlens)
    for parts, axis, total in ((shares, 2, dB), (rates.addcmul_(sums, slopes), 0, dA), (skips, 0, dD)):
        torch.sum(parts, axis, out=total)
    clear_unused(cu_seqlens, du, d_delta, dB, dC)
