"""The short causal convolution.

A thread owns a few channels and walks along a chunk of tokens with the last W in its registers, so each input is read
once and each activation computed once. Windows and taps are tuples of W vectors, oldest first.
"""

# Triton grows tuples at compile time, which mypy cannot follow.
# mypy: disable-error-code="assignment, misc"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.rowwise import as_rows, copy_rows, dense, load_float, logistic, silu_slope
from fla.kernels.common.varlen import count_slots, locate_chunk, unused_tokens

# A chunk is longer than any window. GROUP tokens are loaded before the first is used, to keep the memory busy.
FORWARD: dict[str, Any] = {"CHUNK": 32, "GROUP": 8, "BLOCK": 256, "num_warps": 2}
BACKWARD: dict[str, Any] = {"CHUNK": 64, "GROUP": 8, "BLOCK": 256, "num_warps": 2}
SUM: dict[str, Any] = {"ROWS": 256, "BLOCK": 32, "num_warps": 8}
STEP_BLOCK = 256


@triton.jit
def split_program(channels, BLOCK: tl.constexpr):
    """This program's slot or sequence, its channels, and which of them exist."""
    blocks = tl.cdiv(channels, BLOCK)
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0) // blocks, channel, channel < channels


@triton.jit
def load_vectors(pointers, stride, first, end, live, COUNT: tl.constexpr):
    """Vectors `first` to `first + COUNT`, with zeros from `end` on."""
    vectors = ()
    for i in tl.static_range(COUNT):
        vectors += (load_float(pointers + tl.cast(first + i, tl.int64) * stride, live & (first + i < end)),)
    return vectors


@triton.jit
def load_window(x, x_stride, state, sequence, channels, channel, live, before, end, W: tl.constexpr):
    """The W inputs up to token `end` of a chunk that starts at `x`, with `before` tokens of its sequence before it."""
    window = ()
    for j in tl.static_range(W):
        token = end - W + j
        value = load_float(x + tl.cast(token, tl.int64) * x_stride + channel, live & (before + token >= 0))
        if state is not None:
            column = (sequence.to(tl.int64) * channels + channel) * W + W + before + token
            value += load_float(state + column, live & (before + token < 0))
        window += (value,)
    return window


@triton.jit
def load_bias(bias, channel, live):
    if bias is None:
        shift = tl.zeros(channel.shape, tl.float32)
    else:
        shift = load_float(bias + channel, live)
    return shift


@triton.jit
def push(window, newest, W: tl.constexpr):
    shifted = ()
    for j in tl.static_range(1, W):
        shifted += (window[j],)
    return shifted + (newest,)  # noqa: RUF005


@triton.jit
def weigh(total, window, taps, W: tl.constexpr, REVERSED: tl.constexpr = False):
    for j in tl.static_range(W):
        total += window[j] * taps[W - 1 - j if REVERSED else j]
    return total


@triton.jit
def zero_unused(out, cu_seqlens, slot, sequences, length, stride, channel, live, CHUNK: tl.constexpr):
    if cu_seqlens is not None:
        found, start, unused = unused_tokens(cu_seqlens, slot, sequences, length, CHUNK)
        if found:
            rows = (start + tl.arange(0, CHUNK))[:, None] * stride
            tl.store(out + rows + channel[None, :], 0, unused[:, None] & live[None, :])


@triton.jit(do_not_specialize=["sequences", "length"])
def convolution_forward_kernel(
    x, x_stride, residual, residual_stride, weight, bias, state, cu_seqlens, y, final, sequences, length, channels,
    SILU: tl.constexpr, W: tl.constexpr, CHUNK: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    slot, channel, live = split_program(channels, BLOCK)
    zero_unused(y, cu_seqlens, slot, sequences, length, channels, channel, live, CHUNK)
    sequence, start, before, tokens = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
    x += start * x_stride
    if final is not None:  # noqa: SIM102
        if before == 0:  # even an empty sequence has such a slot
            last = load_window(x, x_stride, state, sequence, channels, channel, live, 0, tokens, W)
            for j in tl.static_range(W):
                tl.store(final + (sequence.to(tl.int64) * channels + channel) * W + j, last[j], live)
    if tokens <= 0:
        return

    taps = load_vectors(weight + channel * W, 1, 0, W, live, W)
    shift = load_bias(bias, channel, live)
    window = load_window(x, x_stride, state, sequence, channels, channel, live, before, 0, W)
    for first in range(0, tl.minimum(tokens, CHUNK), GROUP):
        inputs = load_vectors(x + channel, x_stride, first, tokens, live, GROUP)
        for i in tl.static_range(GROUP):
            row, mask = start + first + i, live & (first + i < tokens)
            window = push(window, inputs[i], W)
            out = weigh(shift, window, taps, W)
            if SILU:
                out *= logistic(out)
            if residual is not None:
                out += load_float(residual + row * residual_stride + channel, mask)
            tl.store(y + row * channels + channel, out, mask)


@triton.jit(do_not_specialize=["sequences", "length"])
def convolution_backward_kernel(
    x, x_stride, dy, dy_stride, weight, bias, state, cu_seqlens, dfinal, dx, dx_stride, dstate, sums, sequences, length,
    channels, SILU: tl.constexpr, W: tl.constexpr, CHUNK: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """An input's gradient is whole W - 1 tokens after it, so the walk goes that far past the chunk.

    `dfinal` and `dstate` are [N, W, C]. Each slot leaves its share of the gradients of the taps and bias in `sums`.
    """
    slot, channel, live = split_program(channels, BLOCK)
    zero_unused(dx, cu_seqlens, slot, sequences, length, dx_stride, channel, live, CHUNK)
    sequence, start, before, tokens = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
    x += start * x_stride
    columns = sequence.to(tl.int64) * W * channels + channel
    zeros = tl.zeros((BLOCK,), tl.float32)
    if dstate is not None:
        oldest = zeros  # it reaches no output, but an empty sequence hands it on
        if dfinal is not None:
            oldest = load_float(dfinal + columns, live & (tokens == 0))
        tl.store(dstate + columns, oldest, live & (before == 0))

    busy = (tokens > 0) | (before == 0)
    taps = load_vectors(weight + channel * W, 1, 0, W, live, W)
    shift = load_bias(bias, channel, live)
    window = load_window(x, x_stride, state, sequence, channels, channel, live & (tokens > 0), before, 0, W)
    gradients = ()
    for _ in tl.static_range(W):
        gradients += (zeros,)
    dtaps, dshift = gradients, zeros
    count = tl.minimum(tokens, CHUNK)
    for first in range(0, tl.where(busy, count + W - 1, 0), GROUP):
        inputs = load_vectors(x + channel, x_stride, first, tokens, live, GROUP)
        dys = load_vectors(dy + start * dy_stride + channel, dy_stride, first, tokens, live, GROUP)
        for i in tl.static_range(GROUP):
            window = push(window, inputs[i], W)
            gradient = dys[i]
            if SILU:
                z = weigh(shift, window, taps, W)
                gradient *= silu_slope(z, logistic(z))
            gradients = push(gradients, gradient, W)
            own = tl.where(first < CHUNK, gradient, 0)
            dshift += own
            for j in tl.static_range(W):
                dtaps = push(dtaps, dtaps[0] + own * window[j], W)

            token = first + i - (W - 1)
            out = weigh(zeros, gradients, taps, W, True)
            if dfinal is not None:
                column = token - tokens + W
                out += load_float(dfinal + columns + column * channels, live & (column >= 0) & (column < W))
            tl.store(dx + (start + token) * dx_stride + channel, out, live & (token >= 0) & (token < count))
            if dstate is not None:
                tl.store(dstate + columns + (W + token) * channels, out, live & (before + token < 0))

    sums += slot.to(tl.int64) * (W + (bias is not None)) * channels + channel
    for j in tl.static_range(W):
        tl.store(sums + j * channels, dtaps[j], live)
    if bias is not None:
        tl.store(sums + W * channels, dshift, live)


@triton.jit
def convolution_step_kernel(
    x, x_stride, residual, residual_stride, weight, bias, cache, cache_stride, slots, y, channels,
    SILU: tl.constexpr, W: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence, channel, live = split_program(channels, BLOCK)
    row = sequence.to(tl.int64)
    tap = tl.arange(0, TAPS)[None, :]
    place, mask = channel[:, None] * W + tap, live[:, None] & (tap < W)
    slot = row if slots is None else tl.load(slots + row).to(tl.int64)
    cache += slot * cache_stride + place
    newest = load_float(x + row * x_stride + channel, live)
    window = tl.where(tap == W - 1, newest[:, None], load_float(cache + 1, mask & (tap < W - 1)))
    out = tl.sum(window * load_float(weight + place, mask), 1) + load_bias(bias, channel, live)
    if SILU:
        out *= logistic(out)
    if residual is not None:
        out += load_float(residual + row * residual_stride + channel, live)
    tl.debug_barrier()  # one thread may write the column that another reads
    tl.store(cache, window, mask)
    tl.store(y + row * channels + channel, out, live)


@triton.jit(do_not_specialize=["slots"])
def sum_taps_kernel(sums, dweight, dbias, slots, channels, W: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Adds up the slots' shares in a fixed order, and writes them in the parameters' layout. Tap W is the bias."""
    tap, channel, live = split_program(channels, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, slots, ROWS):
        slot = first + tl.arange(0, ROWS).to(tl.int64)[:, None]
        share = sums + (slot * (W + (dbias is not None)) + tap) * channels + channel[None, :]
        total += load_float(share, (slot < slots) & live[None, :])
    gradient = tl.sum(total, 0)
    tl.store(dweight + channel * W + tap, gradient, live & (tap < W))
    if dbias is not None:
        tl.store(dbias + channel, gradient, live & (tap == W))


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, state: Tensor | None,
    cu_seqlens: Tensor | None, silu: bool, keep_state: bool, y: Tensor, final: Tensor | None,
) -> None:  # fmt: skip
    batch, length, channels = x.shape
    launch(
        convolution_forward_kernel,
        count_slots(batch, length, cu_seqlens, FORWARD["CHUNK"]) * ceil_div(channels, FORWARD["BLOCK"]),
        *as_rows(x), *as_rows(residual), dense(weight), dense(bias), dense(state), dense(cu_seqlens), y, final,
        batch if cu_seqlens is None else cu_seqlens.shape[0] - 1, length, channels,
        SILU=silu, W=weight.shape[-1], **FORWARD,
    )  # fmt: skip


def backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None, cu_seqlens: Tensor | None,
    dy: Tensor, dfinal: Tensor | None, silu: bool, dx: Tensor, dweight: Tensor, dbias: Tensor | None,
    dstate: Tensor | None,
) -> None:  # fmt: skip
    (batch, length, channels), width = x.shape, weight.shape[-1]
    slots, parameters = count_slots(batch, length, cu_seqlens, BACKWARD["CHUNK"]), width + (bias is not None)
    sums = x.new_empty(slots, parameters, channels, dtype=torch.float32)
    launch(
        convolution_backward_kernel, slots * ceil_div(channels, BACKWARD["BLOCK"]),
        *as_rows(x), *as_rows(dy), dense(weight), dense(bias), dense(state), dense(cu_seqlens), dense(dfinal),
        dx, dx.stride(1), dstate, sums, batch if cu_seqlens is None else cu_seqlens.shape[0] - 1, length, channels,
        SILU=silu, W=width, **BACKWARD,
    )  # fmt: skip
    programs = parameters * ceil_div(channels, SUM["BLOCK"])
    launch(sum_taps_kernel, programs, sums, dweight, dbias, slots, channels, W=width, **SUM)


def split_outputs(
    joined: Tensor, widths: list[int], taps: list[Tensor], cu_seqlens: Tensor | None, silu: list[bool],
    outputs: list[Tensor],
) -> None:  # fmt: skip
    """Makes a dense tensor of each part of the columns. The first pass their convolutions."""
    parts = _columns(joined, widths)
    for part, weight, activated, y in zip(parts, taps, silu, outputs, strict=False):
        forward(part, weight, None, None, None, cu_seqlens, activated, False, y, None)
    for part, y in zip(parts[len(taps) :], outputs[len(taps) :], strict=True):
        copy_rows(part, y)


def join_gradients(
    like: Tensor, gradients: list[Tensor], projected: Tensor | None, taps: list[Tensor], cu_seqlens: Tensor | None,
    silu: list[bool], outputs: list[Tensor],
) -> None:  # fmt: skip
    """Lays the gradients side by side, then zeros. The first go back through their convolutions of `projected`."""
    (joined, *dtaps), widths = outputs, [gradient.shape[2] for gradient in gradients]
    places = _columns(joined, widths)
    inputs = () if projected is None else _columns(projected, widths[: len(taps)])
    for x, weight, dy, activated, dx, dweight in zip(inputs, taps, gradients, silu, places, dtaps, strict=False):
        backward(x, weight, None, None, cu_seqlens, dy, None, activated, dx, dweight, None, None)
    for gradient, place in zip(gradients[len(taps) :], places[len(taps) :], strict=True):
        copy_rows(gradient, place)
    if sum(widths) < joined.shape[2]:
        joined[..., sum(widths) :].zero_()


def _columns(x: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    return x.split([*widths, x.shape[2] - sum(widths)], 2)[:-1]


def step(
    x: Tensor,
    cache: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    silu: bool,
    slots: Tensor | None,
    y: Tensor,
) -> None:
    sequences, (channels, width) = len(cache if slots is None else slots), cache.shape[1:]
    rows = cache if cache.stride()[1:] == (width, 1) and cache.stride(0) >= channels * width else cache.contiguous()
    launch(
        convolution_step_kernel, sequences * ceil_div(channels, STEP_BLOCK),
        *as_rows(x), *as_rows(residual), dense(weight), dense(bias), rows, rows.stride(0), dense(slots), y,
        channels, SILU=silu, W=width, TAPS=power_of_two(width), BLOCK=STEP_BLOCK,
    )  # fmt: skip
    if rows is not cache:
        cache.copy_(rows)
