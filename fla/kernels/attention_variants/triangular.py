"""Matmuls with 16 bits of mantissa, and the inverse of a triangular matrix from them."""

import triton
import triton.language as tl


@triton.jit
def precise_dot(a, b, total=None):
    """total + a b. An operand that is not bfloat16 is split into two that are."""
    a_high, b_high = a.to(tl.bfloat16), b.to(tl.bfloat16)
    if a.dtype != tl.bfloat16:
        total = tl.dot((a.to(tl.float32) - a_high.to(tl.float32)).to(tl.bfloat16), b_high, total)
    if b.dtype != tl.bfloat16:
        total = tl.dot(a_high, (b.to(tl.float32) - b_high.to(tl.float32)).to(tl.bfloat16), total)
    return tl.dot(a_high, b_high, total)


@triton.jit
def is_level(rows, columns, bit):
    """Whether `bit` is the highest in which two places differ."""
    return (rows ^ columns) >> bit == 1


@triton.jit
def unit_inverse(strict):
    """(I + strict)^-1 for a strictly lower or upper triangular 64 x 64 matrix.

    The inverted blocks double in size. Unlike a power series, that stays bounded when rows repeat.
    """
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(is_level(rows, columns, 0), -strict, 0.0))
    for bit in tl.range(1, 6, num_stages=1):
        coupling = tl.where(is_level(rows, columns, bit), -precise_dot(inverse, strict), 0.0)
        inverse = precise_dot(coupling, inverse, inverse)
    return inverse
