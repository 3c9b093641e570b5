"""CyFA's work around its two passes: the clock, the writes that it places on the ring, and the softmax over the slots.

Features come in pairs, one for each frequency, so a turn of the ring is a rotation of each pair.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.rowwise import dense, load_float
from fla.kernels.common.varlen import locate_sequence
from fla.kernels.recurrence.portable.tiles import load_rows, matmul, store_rows
from fla.utils import hardware

TURN = tl.constexpr(2 * math.pi)


@triton.jit
def phases(clock, P: tl.constexpr, BM: tl.constexpr):
    """The cosine and sine at each frequency. Whole turns are dropped exactly.

    Within half a turn, these series of the half angle are exact in float32. `tl.sin` branches, which stalls a tile.
    """
    frequency, whole = tl.arange(0, BM // 2).to(tl.float32)[None, :], tl.floor(clock)[:, None]
    turns = tl.floor(frequency * (clock * (1 / P))[:, None] + 0.5)
    half = (frequency * whole - turns * P + frequency * (clock[:, None] - whole)) * (TURN / 2 / P)
    cos, sin, square = 1.0, 1.0, half * half
    for n in tl.static_range(12, 0, -2):
        cos, sin = 1 - square * cos * (1 / (n * (n - 1))), 1 - square * sin * (1 / (n * (n + 1)))
    sin *= half
    return 1 - 2 * sin * sin, 2 * sin * cos


@triton.jit
def amplitudes(P: tl.constexpr, BM: tl.constexpr):
    return tl.sqrt(tl.where(tl.arange(0, BM // 2) == 0, 1 / P, 2 / P))[None, :]


@triton.jit
def halves(x):
    return tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))


@triton.jit
def turn(x, cos, sin):
    even, odd = halves(x)
    return tl.interleave(even * cos - odd * sin, even * sin + odd * cos)


@triton.jit
def angle_gradient(even, odd, gradient, P: tl.constexpr):
    """The gradient of the clock that has turned the pairs (even, odd), from theirs."""
    d_even, d_odd = halves(gradient)
    return tl.sum((d_odd * even - d_even * odd) * tl.arange(0, d_odd.shape[1])[None, :], 1) * (TURN / P)


@triton.jit
def features(gates, real, P: tl.constexpr, BM: tl.constexpr):
    column = tl.arange(0, BM)[None, :]
    return gates[:, None] * (P + 1) + column, real[:, None] & (column < P + 1)


@triton.jit(do_not_specialize=["length"])
def clock_forward_kernel(
    delta, beta, start, cu_seqlens, writes, clock, last, length,
    H: tl.constexpr, P: tl.constexpr, BM: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    run = tl.program_id(0)
    first, tokens, _ = locate_sequence(cu_seqlens, run // H, length, 1)
    now = tl.load(start + run).to(tl.float64)  # a long float32 sum would blur the phase
    for done in range(0, tokens, TOKENS):
        token = done + tl.arange(0, TOKENS)
        gates, real = (first + token) * H + run % H, token < tokens
        ticks, strength = load_float(delta + gates, real).to(tl.float64), load_float(beta + gates, real)
        times = now + tl.cumsum(ticks, 0)
        now += tl.sum(ticks)
        place = (times - tl.floor(times / P) * P).to(tl.float32)
        tl.store(clock + gates, place, real)
        cos, sin = phases(place, P, BM)
        size = strength[:, None] * amplitudes(P, BM)
        index, mask = features(gates, real, P, BM)
        tl.store(writes + index, tl.interleave(size * cos, -size * sin), mask)
    tl.store(last + run, now.to(tl.float32))


@triton.jit(do_not_specialize=["length"])
def clock_backward_kernel(
    d_writes, d_clock, d_last, clock, beta, cu_seqlens, d_delta, d_beta, d_start, length,
    H: tl.constexpr, P: tl.constexpr, BM: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    run = tl.program_id(0)
    first, tokens, _ = locate_sequence(cu_seqlens, run // H, length, 1)
    later = tl.load(d_last + run)
    for done in range(0, tokens, TOKENS):
        token = tokens - 1 - done - tl.arange(0, TOKENS)
        gates, real = (first + token) * H + run % H, token >= 0
        index, mask = features(gates, real, P, BM)
        cos, sin = phases(load_float(clock + gates, real), P, BM)
        gradient = turn(load_float(d_writes + index, mask), cos, sin)
        tl.store(d_beta + gates, tl.sum(halves(gradient)[0] * amplitudes(P, BM), 1), real)
        by_writes = load_float(beta + gates, real) * angle_gradient(amplitudes(P, BM), 0.0, gradient, P)
        own = load_float(d_clock + gates, real) - by_writes
        tl.store(d_delta + gates, later + tl.cumsum(own, 0), real)
        later += tl.sum(own)
    tl.store(d_start + run, later)


@triton.jit
def slot_weights(turned, slots, P: tl.constexpr):
    logits = matmul(turned, tl.trans(slots), None, "bf16")
    logits = tl.where(tl.arange(0, slots.shape[0])[None, :] < P, logits, -float("inf"))
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    return weights * (1 / tl.sum(weights, 1))[:, None]


@triton.jit(do_not_specialize=["tokens"])
def read_ring(
    spectrum, clock, reader, out, tokens, H: tl.constexpr, P: tl.constexpr, BM: tl.constexpr, TOKENS: tl.constexpr
):
    head, token = tl.program_id(0) % H, (tl.program_id(0) // H).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    gates, real = token * H + head, token < tokens
    index, mask = features(gates, real, P, BM)
    slots = load_rows(reader, head, 0, P, P + 1, BM, BM).to(tl.bfloat16)
    cos, sin = phases(load_float(clock + gates, real), P, BM)
    weights = slot_weights(turn(load_float(spectrum + index, mask), cos, sin), slots, P)
    tl.store(out + index, turn(matmul(weights, slots, None, "bf16"), cos, -sin), mask)


@triton.jit(do_not_specialize=["tokens"])
def ring_gradients(
    d_out, spectrum, clock, reader, d_spectrum, d_clock, sums, tokens,
    H: tl.constexpr, P: tl.constexpr, BM: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Each program takes a fixed share of one head's tokens, and leaves its part of the reader's gradient in `sums`."""
    head = tl.program_id(0) % H
    slots = load_rows(reader, head, 0, P, P + 1, BM, BM).to(tl.bfloat16)
    d_slots = tl.zeros([BM, BM], tl.float32)  # transposed
    for tile in range(tl.program_id(0) // H, tl.cdiv(tokens, TOKENS), tl.num_programs(0) // H):
        token = tl.cast(tile, tl.int64) * TOKENS + tl.arange(0, TOKENS)
        gates, real = token * H + head, token < tokens
        index, mask = features(gates, real, P, BM)
        cos, sin = phases(load_float(clock + gates, real), P, BM)
        turned = turn(load_float(spectrum + index, mask), cos, sin).to(tl.bfloat16)
        d_mixed = turn(load_float(d_out + index, mask), cos, sin).to(tl.bfloat16)
        weights = slot_weights(turned, slots, P)
        even, odd = halves(matmul(weights, slots, None, "bf16"))
        backwards = angle_gradient(even, odd, d_mixed.to(tl.float32), P)
        d_slots = matmul(tl.trans(d_mixed), weights, d_slots, "bf16")
        d_weights = matmul(d_mixed, tl.trans(slots), None, "bf16")
        d_logits = weights * (d_weights - tl.sum(weights * d_weights, 1)[:, None])
        d_slots = matmul(tl.trans(turned), d_logits, d_slots, "bf16")
        d_turned = matmul(d_logits, slots, None, "bf16")
        even, odd = halves(turned.to(tl.float32))
        tl.store(d_clock + gates, angle_gradient(even, odd, d_turned, P) - backwards, real)
        tl.store(d_spectrum + index, turn(d_turned, cos, -sin), mask)
    store_rows(sums, tl.program_id(0), d_slots, 0, P + 1, P, False)


def _sizes(like: Tensor) -> dict[str, Any]:
    heads, slots = map(int, like.shape[2:])
    width = max(64, power_of_two(slots))
    tokens = 64 if hardware.gpu(like.device).arch == 90 else 2048 // width
    return {"H": heads, "P": slots - 1, "BM": width, "TOKENS": tokens, "num_warps": width // 16}


def _clock_sizes(like: Tensor) -> dict[str, Any]:
    """One program walks a whole sequence, so it takes long strides."""
    sizes = _sizes(like)
    return sizes | {"TOKENS": 16384 // sizes["BM"], "num_warps": 16}


def clock_forward(
    delta: Tensor, beta: Tensor, start: Tensor, cu_seqlens: Tensor | None, period: int, dtype: Any, writes: Tensor,
    clock: Tensor, last: Tensor,
) -> None:  # fmt: skip
    inputs = map(dense, (delta, beta, start, cu_seqlens))
    launch(clock_forward_kernel, last.numel(), *inputs, writes, clock, last, delta.shape[1], **_clock_sizes(writes))


def clock_backward(*tensors: Any) -> None:
    d_writes, d_start = tensors[0], tensors[-1]
    launch(clock_backward_kernel, d_start.numel(), *map(dense, tensors), d_writes.shape[1], **_clock_sizes(d_writes))


def read(spectrum: Tensor, clock: Tensor, reader: Tensor, out: Tensor) -> None:
    (batch, length, heads), sizes = clock.shape, _sizes(out)
    programs = ceil_div(batch * length, sizes["TOKENS"]) * heads
    launch(read_ring, programs, *map(dense, (spectrum, clock, reader)), out, batch * length, **sizes)


def differentiate(*arguments: Tensor) -> None:
    *tensors, d_reader = arguments
    (batch, length, heads, _), sizes = tensors[0].shape, _sizes(tensors[0])
    shares = max(1, hardware.gpu(d_reader.device).sms * 8 // sizes["num_warps"] // heads)
    sums = d_reader.new_empty(min(shares, ceil_div(batch * length, sizes["TOKENS"])), *d_reader.shape)
    launch(ring_gradients, len(sums) * heads, *map(dense, tensors), sums, batch * length, **sizes, num_stages=1)
    torch.sum(sums, 0, out=d_reader)
