"""The elementwise scan h = exp(g) h + x, and the running softmax, each in one pass over memory.

A program takes a block of channels through a sequence, GROUPS x RUN tokens at a time. Each thread folds a run of
tokens in its registers, the runs are joined across the threads, and each run is replayed from its true start.
Recurrences whose tokens cost more than their bytes work by chunks instead, which `chain` joins with the same scan.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.gates import LOG2_E
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.rowwise import dense, load_float
from fla.kernels.common.varlen import count_slots, locate_sequence, unused_tokens
from fla.utils import hardware

RUN, WARPS, THREAD_CHANNELS = 8, 8, 4
PIPELINE_BYTES = 160 * 1024  # of shared memory, to fetch two tiles of four inputs ahead
NARROWEST = 16  # channels: a whole sector of memory
BUSY_LANES = 1024  # channels times runs that keep an SM busy
LOGIT_FLOOR = tl.constexpr(-1e30)  # stands for -inf, which cannot be subtracted from itself
NOTHING = tl.constexpr(-1e38)  # the log of an empty sum


@triton.jit
def exp(x):
    """`tl.exp` in two instructions: it flushes results below 1e-38 to zero."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def reciprocal(x):
    """Of a positive number, in two instructions."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def locate_lanes(
    cu_seqlens, length, WIDTH: tl.constexpr, CHUNK: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr
):
    """Returns the places of the program's state and first step, which channels exist, and the number of steps."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    sequence = tl.program_id(0) // blocks
    column = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]).broadcast_to(GROUPS, BLOCK)
    start, tokens, slot = locate_sequence(cu_seqlens, sequence, length, CHUNK)
    if CHUNK > 1:
        start = slot.to(tl.int64)
    return sequence.to(tl.int64) * WIDTH + column, start * WIDTH + column, column < WIDTH, tl.cdiv(tokens, CHUNK)


@triton.jit
def load_state(state, place, mask):
    if state is None:
        return tl.zeros(place.shape, tl.float32)
    else:
        return load_float(state + place, mask)


@triton.jit
def join(keep, total, next_keep, next_total):
    return keep * next_keep, total * next_keep + next_total


@triton.jit
def join_scaled(top, total, next_top, next_total):
    """For sums that stand for total exp(top)."""
    both = tl.maximum(top, next_top)
    return both, total * exp(top - both) + next_total * exp(next_top - both)


@triton.jit
def hand_on(ends, carry, group):
    """Returns the state that enters each run, and the next carry. Only the first group's carry means anything."""
    if ends.shape[0] > 1:  # flat, or the compiler moves every tile into a layout that suits the gather
        source = (tl.arange(0, ends.numel) + (ends.numel - ends.shape[1])) % ends.numel
        ends = tl.gather(ends.reshape(ends.numel), source, 0).reshape(ends.shape)
    return tl.where(group == 0, carry, ends), ends


@triton.jit(do_not_specialize=["length"])
def scan_kernel(
    x, g, saved, g_gradient, initial, first, out, last, cu_seqlens, length,
    MODE: tl.constexpr, REVERSE: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    RUN: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Scans from `first` to `last`. "after" and "before" write the state on that side of each step.

    For "gradients" and "softmax gradients", `x` is the gradient of the result, and `saved` is that result.
    """
    row, base, inside, steps = locate_lanes(cu_seqlens, length, WIDTH, CHUNK, GROUPS, BLOCK)
    group = tl.arange(0, GROUPS)[:, None]
    carry = load_state(first, row, inside)
    for done in tl.range(0, steps, GROUPS * RUN, num_stages=STAGES):
        run = ()  # type: Any
        for i in tl.static_range(RUN):
            turn = done + group * RUN + i
            step = steps - 1 - turn if REVERSE else turn
            place, mask = base + step.to(tl.int64) * WIDTH, inside & (turn < steps)
            value, decay = load_float(x + place, mask), load_float(g + place, mask)
            keep, term, factor = exp(decay), value, value
            if MODE == "gradients":
                term, factor = keep * value, load_float(saved + place - WIDTH, mask & (step > 0))
            if MODE == "softmax gradients":
                factor, d_decay = load_float(saved + place, mask), load_float(g_gradient + place, mask)
                keep = tl.where(decay == 0, 1 - factor, keep)  # a first token has all the weight, but no decay
                value = value * keep - tl.where((decay == 0) & (factor == 1), 0, d_decay)
                term = -factor * value
            run += ((place, mask, keep, term, value, factor),)
            if i == 0:
                kept, total = keep, term + tl.where(group == 0, keep * carry, 0)
            else:
                kept, total = join(kept, total, keep, term)
        if GROUPS > 1:
            kept, total = tl.associative_scan((kept, total), 0, join)
        after, carry = hand_on(total, carry, group)
        for i in tl.static_range(RUN):
            place, mask, keep, term, value, factor = run[i]
            before, after = after, after * keep + term
            if MODE == "gradients":
                tl.store(out + place, before + value, mask)
                tl.store(g_gradient + place, after * factor, mask & (done + group * RUN + i < steps - 1))
            elif MODE == "softmax gradients":
                tl.store(out + place, factor * (before + value), mask)
            else:
                tl.store(out + place, after if MODE == "after" else before, mask)
    inside &= group == 0
    tl.store(last + row, carry, inside)
    if MODE == "gradients":
        tl.store(g_gradient + base, carry * load_state(initial, row, inside), inside & (steps > 0))


@triton.jit(do_not_specialize=["length"])
def softmax_kernel(
    x, first, weights, decays, last, cu_seqlens, length,
    WIDTH: tl.constexpr, RUN: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The state is z, the log of the denominator."""
    row, base, inside, steps = locate_lanes(cu_seqlens, length, WIDTH, 1, GROUPS, BLOCK)
    group = tl.arange(0, GROUPS)[:, None]
    carry = load_state(first, row, inside)
    carry = tl.where((carry < NOTHING) | (first is None), NOTHING, carry)
    for done in tl.range(0, steps, GROUPS * RUN, num_stages=STAGES):
        run = ()  # type: Any
        earlier = tl.where(group == 0, carry, NOTHING)
        top = earlier
        for i in tl.static_range(RUN):
            step = done + group * RUN + i
            place, mask = base + step.to(tl.int64) * WIDTH, inside & (step < steps)
            logit = load_float(x + place, mask)
            logit = tl.where(mask, tl.where(logit < LOGIT_FLOOR, LOGIT_FLOOR, logit), NOTHING)
            run += ((place, mask, logit),)
            top = tl.maximum(top, logit)
        total = exp(earlier - top)
        for i in tl.static_range(RUN):
            total += exp(run[i][2] - top)
        if GROUPS > 1:
            top, total = tl.associative_scan((top, total), 0, join_scaled)
        z, carry = hand_on(top + tl.log(total), carry, group)
        for i in tl.static_range(RUN):
            place, mask, logit = run[i]
            lead = logit - z
            ratio = exp(-tl.abs(lead))
            growth = tl.log(1 + ratio)
            tl.store(weights + place, tl.where(lead > 0, 1, ratio) * reciprocal(1 + ratio), mask)
            tl.store(decays + place, tl.where(z == NOTHING, 0, -tl.maximum(lead, 0) - growth), mask)
            z = tl.maximum(z, logit) + growth
    tl.store(last + row, tl.where(carry == NOTHING, float("-inf"), carry), inside & (group == 0))


@triton.jit(do_not_specialize=["sequences", "length"])
def clear_kernel(x, cu_seqlens, sequences, length, width, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    found, start, unused = unused_tokens(cu_seqlens, tl.program_id(0), sequences, length, CHUNK)
    if found:
        rows = x + (start + tl.arange(0, CHUNK)[:, None]) * width
        for first in range(0, width, BLOCK):
            column = first + tl.arange(0, BLOCK)[None, :]
            tl.store(rows + column, 0.0, unused[:, None] & (column < width))


def clear_unused(cu_seqlens: Tensor | None, *outputs: Tensor | None) -> None:
    """Zeroes the tokens of each output [1, T, ...] that are in no sequence."""
    for x in outputs:
        if x is not None and cu_seqlens is not None:
            length, sequences = x.shape[1], cu_seqlens.shape[0] - 1
            operands = (x, dense(cu_seqlens), sequences, length, x.numel() // length)
            launch(clear_kernel, ceil_div(length, 16), *operands, CHUNK=16, BLOCK=256)


def _launch(kernel: Any, *tensors: Tensor | None, cu_seqlens: Tensor | None, length: int, **constants: Any) -> None:
    """The last tensor is the final state. The fewer channels there are, the more threads share their tokens."""
    last: Any = tensors[-1]
    sequences, lanes = last.shape[0], 32 * WARPS * THREAD_CHANNELS
    width = last.numel() // sequences
    groups, rows = 1, sequences if cu_seqlens is None else 1  # one packed sequence may hold nearly all the tokens
    gpu, chunk = hardware.gpu(last.device), constants.get("CHUNK", 1)
    runs = rows * length / (sequences * RUN * chunk)
    while groups < min(runs, lanes // NARROWEST, gpu.sms * BUSY_LANES / (rows * width)):
        groups *= 4
    block = min(max(lanes // groups, NARROWEST), power_of_two(width))
    warps = ceil_div(WARPS * groups * block, lanes)  # no two warps may hold one element: `chain` works in place
    # Fetching ahead slows the narrowest tiles, and the widest have enough programs to hide the wait.
    ahead = chunk == 1 and groups > 1 and block > NARROWEST and gpu.shared_bytes >= PIPELINE_BYTES
    run, stages = (RUN // 2, 3) if ahead else (RUN, 1)
    launch(
        kernel, sequences * ceil_div(width, block), *map(dense, tensors), dense(cu_seqlens), length, **constants,
        WIDTH=width, RUN=run, GROUPS=groups, BLOCK=block, STAGES=stages, num_warps=warps,
    )  # fmt: skip


def forward(x: Tensor, g: Tensor, state: Tensor | None, cu_seqlens: Tensor | None, h: Tensor, final: Tensor) -> None:
    tensors = (x, g, None, None, None, state, h, final)
    _launch(scan_kernel, *tensors, cu_seqlens=cu_seqlens, length=x.shape[1], MODE="after", REVERSE=False, CHUNK=1)
    clear_unused(cu_seqlens, h)


def backward(
    dh: Tensor, d_final: Tensor | None, h: Tensor, g: Tensor, state: Tensor | None, cu_seqlens: Tensor | None,
    dx: Tensor, dg: Tensor, d_state: Tensor,
) -> None:  # fmt: skip
    tensors = (dh, g, h, dg, state, d_final, dx, d_state)
    _launch(scan_kernel, *tensors, cu_seqlens=cu_seqlens, length=h.shape[1], MODE="gradients", REVERSE=True, CHUNK=1)
    clear_unused(cu_seqlens, dx, dg)


def softmax(x: Tensor, start: Tensor | None, cu_seqlens: Tensor | None, w: Tensor, g: Tensor, final: Tensor) -> None:
    _launch(softmax_kernel, x, start, w, g, final, cu_seqlens=cu_seqlens, length=x.shape[1])
    clear_unused(cu_seqlens, w, g)


def softmax_backward(
    dw: Tensor, dg: Tensor, d_final: Tensor | None, w: Tensor, g: Tensor, cu_seqlens: Tensor | None,
    dx: Tensor, d_start: Tensor,
) -> None:  # fmt: skip
    tensors = (dw, g, w, dg, None, d_final, dx, d_start)
    _launch(
        scan_kernel, *tensors, cu_seqlens=cu_seqlens, length=w.shape[1], MODE="softmax gradients", REVERSE=True, CHUNK=1
    )
    clear_unused(cu_seqlens, dx)


def chunk_states(x: Tensor, cu_seqlens: Tensor | None, chunk: int, *shape: int) -> Tensor:
    return x.new_empty(count_slots(x.shape[0], x.shape[1], cu_seqlens, chunk), *shape, dtype=torch.float32)


def allocate_entering(x: Tensor, cu_seqlens: Tensor | None, chunk: int, *shape: int) -> Tensor:
    """For `by_chunks`. With less than a chunk of tokens each sequence is one slot, which its initial state enters."""
    return (
        chunk_states(x[:0], None, chunk, *shape) if x.shape[1] < chunk else chunk_states(x, cu_seqlens, chunk, *shape)
    )


def chain(
    sums: Tensor, decays: Tensor, first: Tensor | None, last: Tensor, cu_seqlens: Tensor | None, length: int,
    chunk: int, reverse: bool,
) -> None:  # fmt: skip
    """Replaces what each chunk adds to the state by the state that enters that chunk."""
    tensors = (sums, decays, None, None, None, first, sums, last)
    _launch(scan_kernel, *tensors, cu_seqlens=cu_seqlens, length=length, MODE="before", REVERSE=reverse, CHUNK=chunk)


def by_chunks(
    sweep: Callable[..., None], entering: Tensor, state: Tensor | None, final: Tensor, cu_seqlens: Tensor | None,
    length: int, chunk: int,
) -> None:  # fmt: skip
    """`sweep(entering, leaving, decays)` runs every chunk. With `decays` it only sums up, and writes no tokens."""
    if not len(entering):
        return sweep(dense(state), final, None)
    decays = torch.empty_like(entering)
    sweep(None, entering, decays)
    chain(entering, decays, state, final, cu_seqlens, length, chunk, reverse=False)
    sweep(entering, None, None)
