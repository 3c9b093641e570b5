"""Rotation of pairs of channels. One program takes some heads of one token."""

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.rowwise import load_float

TILE = 1024  # pairs: one 16-byte load of each member for each thread of four warps


@triton.jit(do_not_specialize=["length"])
def rotary_kernel(
    x, batch_stride, time_stride, head_stride, cos, sin, table_batch, table_time, second, y, length, heads, size, pairs,
    INTERLEAVED: tl.constexpr, TRANSPOSED: tl.constexpr, HEADS: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    """The second member of a pair finds its angles `second` further on in the tables."""
    blocks = tl.cdiv(heads, HEADS)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    head = (tl.program_id(0) % blocks).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    source = x + token // length * batch_stride + token % length * time_stride + head * head_stride
    target = y + (token * heads + head) * size
    pair = tl.arange(0, PAIRS)[None, :]
    mask = (head < heads) & (pair < pairs)
    angle = (token // length * table_batch + token % length * table_time + pair).broadcast_to(HEADS, PAIRS)
    cos_a, cos_b = load_float(cos + angle, mask), load_float(cos + second + angle, mask)
    sin_a, sin_b = load_float(sin + angle, mask), load_float(sin + second + angle, mask)
    if TRANSPOSED:
        sin_a, sin_b = -sin_b, -sin_a
    if INTERLEAVED:
        channel = tl.arange(0, 2 * PAIRS)[None, :]
        both = (head < heads) & (channel < 2 * pairs)
        a, b = tl.split(load_float(source + channel, both).reshape(HEADS, PAIRS, 2))
        tl.store(target + channel, tl.interleave(a * cos_a - b * sin_a, a * sin_b + b * cos_b), both)
    else:
        a, b = load_float(source + pair, mask), load_float(source + pairs + pair, mask)
        tl.store(target + pair, a * cos_a - b * sin_a, mask)
        tl.store(target + pairs + pair, a * sin_b + b * cos_b, mask)
    if REST > 0:
        passed = 2 * pairs + tl.arange(0, REST)[None, :]
        inside = (head < heads) & (passed < size)
        tl.store(target + passed, tl.load(source + passed, inside), inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool, y: Tensor) -> None:
    (batch, length, heads, size), (rows, _, members, pairs) = x.shape, cos.shape
    x = x if x.stride(3) == 1 else x.contiguous()
    if cos.stride() != sin.stride() or cos.stride(3) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    tables = (cos, sin, cos.stride(0) * (rows > 1), cos.stride(1), cos.stride(2) * (members > 1))
    block, rest = power_of_two(pairs), size - 2 * pairs
    tile = min(power_of_two(heads), max(TILE // block, 1))
    launch(
        rotary_kernel, batch * length * ceil_div(heads, tile),
        x, *x.stride()[:3], *tables, y, length, heads, size, pairs,
        INTERLEAVED=interleaved, TRANSPOSED=transposed, HEADS=tile, PAIRS=block, REST=rest and power_of_two(rest),
        num_warps=max(4 * tile * block // TILE, 1),
    )  # fmt: skip
