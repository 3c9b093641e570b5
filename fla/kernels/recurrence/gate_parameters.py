"""The gradients of `A_log` and `dt_bias`, from the sums that the backward kernels leave for each chunk."""

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.args import Inputs
from fla.kernels.common.launch import launch, power_of_two
from fla.kernels.common.rowwise import sum_rows
from fla.utils.allocation import allocate_like


@triton.jit
def split_gate_sums(total, d_rate, d_bias, CHANNELS: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr):
    head, channel = tl.program_id(0), tl.arange(0, BLOCK)
    by_rate, real = total + 2 * head * PADDED + channel, channel < CHANNELS
    if d_rate is not None:
        tl.store(d_rate + head, tl.sum(tl.load(by_rate, real, 0)))
    if d_bias is not None:
        tl.store(d_bias + head * CHANNELS + channel, tl.load(by_rate + PADDED, real), real)


def gate_parameter_gradients(x: Inputs, sums: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """`sums` is [slots, HV, 2, padded channels of the gate], with the terms of `A_log` before those of `dt_bias`."""
    _, heads, _, padded = sums.shape
    sum_rows(sums, total := sums.new_empty(heads, 2, padded))
    d_rate, d_bias = (None if parameter is None else allocate_like(parameter) for parameter in (x.A_log, x.dt_bias))
    channels = x.q.shape[3] if x.by_channel else 1
    launch(
        split_gate_sums, heads, total, d_rate, d_bias, CHANNELS=channels, PADDED=padded, BLOCK=power_of_two(channels),
        num_warps=1,
    )  # fmt: skip
    return d_rate, d_bias
