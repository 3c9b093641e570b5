"""The short convolutions of a layer, each followed by SiLU, in one launch."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chain import launch_chained
from fla.kernels.common.launch import ceil_div, power_of_two
from fla.kernels.decoding.indexing import find_part, pick
from fla.kernels.decoding.updates import begin_update, end_update, slot_of


class Convolution(NamedTuple):
    """All convolutions of one launch have the same W, and either all or none has a bias."""

    taps: Tensor  # [C, 1, W]
    bias: Tensor | None  # [C]
    pool: Tensor  # [slots, C, W]: each sequence's last inputs


def pointers(convolutions: Sequence[Convolution]) -> tuple[tuple[Tensor, ...] | None, ...]:
    """The taps, the biases and the pools, as a kernel takes them."""
    if not convolutions:
        return None, None, None
    taps, biases, pools = zip(*convolutions, strict=True)
    return taps, None if biases[0] is None else biases, pools


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def _pushed(window, x, tap, W: tl.constexpr):
    """`window` [channels, taps] without its oldest input, and with `x` [channels, 1] as its newest."""
    pushed = tl.broadcast_to(x, window.shape)
    for place in tl.static_range(W - 1):
        pushed = tl.where(tap == place, tl.sum(tl.where(tap == place + 1, window, 0), 1, keep_dims=True), pushed)
    return pushed


@triton.jit
def convolve_kernel(
    first_input, inputs, outputs, taps, biases, pools, slots, accepted, STRIDES: tl.constexpr, WIDTHS: tl.constexpr,
    FIRST_PROGRAMS: tl.constexpr, BLOCKS: tl.constexpr, T: tl.constexpr, W: tl.constexpr, BW: tl.constexpr,
    BC: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program takes BC channels of one sequence."""
    part, block = find_part(tl.program_id(0) % BLOCKS, FIRST_PROGRAMS)
    sequence, width = (tl.program_id(0) // BLOCKS).to(tl.int64), pick(WIDTHS, part)
    # Without the hint, the inputs would be spread over the threads otherwise than the windows.
    channel, tap = tl.max_contiguous(block * BC + tl.arange(0, BC), 1)[:, None], tl.arange(0, BW)[None, :]
    mask = (channel < width) & (tap < W)
    state = pick(pools, part) + (slot_of(slots, sequence) * width + channel) * W + tap
    window = tl.load(state, mask, 0).to(tl.float32)
    if accepted is None:
        weights = tl.load(pick(taps, part) + channel * W + tap, mask, 0)
        bias = 0.0 if biases is None else tl.load(pick(biases, part) + channel, channel < width, 0).to(tl.float32)
    count = begin_update(accepted, sequence, T, CHAINED)
    loaded = ()  # type: tuple
    for index in tl.static_range(T):
        x = pick(inputs, part) + (sequence * T + index) * pick(STRIDES, part) + channel
        loaded += (tl.load(x, channel < width, 0).to(tl.float32),)
    for index in tl.static_range(T):
        window = tl.where(index < count, _pushed(window, loaded[index], tap, W), window)
        if accepted is None:
            y = pick(outputs, part) + (sequence * T + index) * width + channel
            tl.store(y, silu(tl.sum(window * weights, 1, keep_dims=True) + bias), channel < width)
    end_update(state, window, mask, accepted, T, CHAINED)


def convolve(
    inputs: Sequence[Tensor],
    convolutions: Sequence[Convolution],
    slots: Tensor | None,
    length: int,
    accepted: Tensor | None = None,
) -> list[Tensor]:
    """Returns the output for each of `inputs` [N * length, C]. The pools advance only if `length` is 1.

    With `accepted` [N] there are no outputs, and the pools advance by that many tokens.
    """
    widths, size = tuple(x.shape[1] for x in inputs), convolutions[0].taps.shape[2]
    sequences = len(inputs[0]) // length
    channels = 128 if sequences <= 8 else 512
    *firsts, blocks = accumulate((ceil_div(width, channels) for width in widths), initial=0)
    outputs = [x.new_empty(x.shape) for x in inputs] if accepted is None else []
    launch_chained(
        convolve_kernel, sequences * blocks, inputs[0], tuple(inputs),
        tuple(outputs) or None, *pointers(convolutions), slots, accepted, STRIDES=tuple(x.stride(0) for x in inputs),
        WIDTHS=widths, FIRST_PROGRAMS=tuple(firsts), BLOCKS=blocks, T=length, W=size, BW=power_of_two(size),
        BC=channels, num_warps=4,
    )  # fmt: skip
    return outputs
