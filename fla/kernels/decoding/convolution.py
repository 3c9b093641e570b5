"""The short convolutions of a layer, each followed by SiLU, in one launch."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chain import launch_chained, wait_for_inputs
from fla.kernels.common.launch import ceil_div, power_of_two
from fla.kernels.decoding.indexing import find_part, pick, slot_of

_CHANNELS = 128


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
def convolved(window, taps, bias):
    """The last axis of `window` and `taps` is time."""
    y = tl.sum(window.to(tl.float32) * taps.to(tl.float32), len(window.shape) - 1) + bias
    return y * tl.sigmoid(y)


@triton.jit
def convolve_kernel(
    first_input, inputs, outputs, taps, biases, pools, slots, accepted, STRIDES: tl.constexpr, WIDTHS: tl.constexpr,
    FIRST_PROGRAMS: tl.constexpr, BLOCKS: tl.constexpr, T: tl.constexpr, W: tl.constexpr, BW: tl.constexpr,
    BC: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program takes the W inputs that end at one token: for its output, or with `accepted` for the new state."""
    part, block = find_part(tl.program_id(0) % BLOCKS, FIRST_PROGRAMS)
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    sequence = row // T if accepted is None else row
    width, channel, tap = pick(WIDTHS, part), block * BC + tl.arange(0, BC), tl.arange(0, BW)[None, :]
    mask = (channel < width)[:, None] & (tap < W)
    state = pick(pools, part) + (slot_of(slots, sequence) * width + channel[:, None]) * W
    if accepted is None:
        weights = tl.load(pick(taps, part) + channel[:, None] * W + tap, mask, 0)
        bias = 0.0 if biases is None else tl.load(pick(biases, part) + channel, channel < width, 0).to(tl.float32)
        place = tap + row % T + 1  # in the state, which the new tokens continue
        old = tl.load(state + place, mask & (place < W), 0)
    wait_for_inputs(CHAINED)
    if accepted is not None:
        place = tap + tl.minimum(tl.maximum(tl.load(accepted + sequence), 0), T)
        old = tl.load(state + place, mask & (place < W), 0)
    x = pick(inputs, part) + (sequence * T + place - W) * pick(STRIDES, part) + channel[:, None]
    window = tl.where(place < W, old, tl.load(x, mask & (place >= W), 0))
    if accepted is None:
        tl.store(pick(outputs, part) + row * width + channel, convolved(window, weights, bias), channel < width)
    if accepted is not None or T == 1:
        tl.debug_barrier()  # other threads read the places that this one writes
        tl.store(state + tap, window, mask)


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
    *firsts, blocks = accumulate((ceil_div(width, _CHANNELS) for width in widths), initial=0)
    outputs = [x.new_empty(x.shape) for x in inputs] if accepted is None else []
    launch_chained(
        convolve_kernel, len(inputs[0] if accepted is None else accepted) * blocks, inputs[0], tuple(inputs),
        tuple(outputs) or None, *pointers(convolutions), slots, accepted, STRIDES=tuple(x.stride(0) for x in inputs),
        WIDTHS=widths, FIRST_PROGRAMS=tuple(firsts), BLOCKS=blocks, T=length, W=size, BW=power_of_two(size),
        BC=_CHANNELS, num_warps=4,
    )  # fmt: skip
    return outputs
