"""Matmuls with 16 bits of mantissa, and the inverse of a triangular matrix from them."""

import triton
import triton.language as tl


@triton.jit
def _in_two_parts(x):
    """x as bfloat16, and the rest. Rounding by integer arithmetic lets the conversions run in pairs, at full rate."""
    x = x.to(tl.float32)
    high = ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (x - high).to(tl.bfloat16)


@triton.jit
def precise_dot(a, b, total=None):
    """total + a b. An operand that is not bfloat16 is split into two that are."""
    a_high, b_high = a, b
    if b.dtype != tl.bfloat16:
        b_high, b_rest = _in_two_parts(b)
    if a.dtype != tl.bfloat16:
        a_high, a_rest = _in_two_parts(a)
        total = tl.dot(a_rest, b_high, total)
    if b.dtype != tl.bfloat16:
        total = tl.dot(a_high, b_rest, total)
    return tl.dot(a_high, b_high, total)


@triton.jit
def is_level(rows, columns, bit):
    """Whether `bit` is the highest in which two places differ."""
    return (rows ^ columns) >> bit == 1


@triton.jit
def _doubled(inverse, strict, is_coupling):
    return precise_dot(tl.where(is_coupling, -precise_dot(inverse, strict), 0.0), inverse, inverse)


@triton.jit
def unit_inverse(strict):
    """(I + strict)^-1 for a strictly lower or upper triangular matrix of 16 or 64 rows.

    The inverted blocks double in size. Unlike a power series, that stays bounded when rows repeat.
    """
    rows, columns = tl.arange(0, strict.shape[0])[:, None], tl.arange(0, strict.shape[0])[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(is_level(rows, columns, 0), -strict, 0.0))
    if strict.shape[0] == 16:  # unrolled, as Triton pipelines only the innermost loop
        for bit in tl.static_range(1, 4):
            inverse = _doubled(inverse, strict, is_level(rows, columns, bit))
    else:
        for bit in tl.range(1, 6, num_stages=1):
            inverse = _doubled(inverse, strict, is_level(rows, columns, bit))
    return inverse
