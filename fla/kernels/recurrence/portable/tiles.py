"""Loads, stores and matmuls that the chunked kernels share."""

import triton
import triton.language as tl

# Rows of a chunk's per-token factors. G is the log2 decay summed from the start of the chunk.
LOG_DECAY = tl.constexpr(0)  # G
BETA = tl.constexpr(1)
QUERY_NORM = tl.constexpr(2)  # 1 / |q|, or 1
KEY_NORM = tl.constexpr(3)  # 1 / |k|, or 1
READ = tl.constexpr(4)  # scale 2^G / |q|: how a query sees the entering state
PROBE = tl.constexpr(5)  # -2^G / |k|: how a probe sees it, to subtract that from its value
WRITE = tl.constexpr(6)  # 2^(last G - G) / |k|: how a key reaches the leaving state
CARRY = tl.constexpr(7)  # 2^(last G), for every token
# With a decay per channel, the last four rows hold one CARRY for each channel instead.
FACTORS = tl.constexpr(8)
PITCH = tl.constexpr(64)  # of the rows, whatever the chunk


@triton.jit
def to_half(x, BY_ROW: tl.constexpr):
    """`x` as a float16 tile times a unit: the power of two that brings its largest number, or each row's, near 2^15.

    A unit is at least 2^-60, so that float32 holds the product of two.
    """
    largest = tl.max(tl.abs(x), 1)
    largest = largest[:, None] if BY_ROW else tl.max(largest, 0)
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 14, 127 - 60)  # with float32's bias
    inverse = ((2 * 127 - exponent) << 23).to(tl.float32, bitcast=True)
    return (x * inverse).to(tl.float16), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def scaled_matmul(a, b, total, unit):
    """One matmul in float16, whatever the range of its float32 operands."""
    if a.dtype == tl.float32:
        a, row_units = to_half(a, True)
        unit = row_units if unit is None else unit * row_units
    if b.dtype == tl.float32:
        b, own_unit = to_half(b, False)
        unit = own_unit if unit is None else unit * own_unit
    if unit is None:
        return tl.dot(a, b, total)
    elif total is None:
        return tl.dot(a, b) * unit
    elif total.shape[1] > 128:  # there are no registers for a second accumulator
        return tl.dot(a, b, total * (1 / unit)) * unit
    else:
        return total + tl.dot(a, b) * unit


@triton.jit
def matmul(a, b, total, PRECISION: tl.constexpr, unit=None):
    """total + a b in float32. `total` may be None. `unit` is the product of the operands' (see `operands.py`)."""
    if PRECISION == "scaled":
        return scaled_matmul(a, b, total, unit)
    elif PRECISION == "bf16":
        return tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    elif PRECISION == "fp16":
        return tl.dot(a.to(tl.float16), b.to(tl.float16), total)
    else:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=PRECISION)


@triton.jit
def inside(index, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """`index < SIZE`, as a constant where whole blocks cover SIZE."""
    if SIZE // BLOCK * BLOCK == SIZE:
        return tl.full(index.shape, True, tl.int1)
    else:
        return index < SIZE


@triton.jit
def token_tile(base, tokens, first, HEADS: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    """Pointers and mask for BLOCK channels, from `first` on, of one head in a [tokens, HEADS, WIDTH] tensor."""
    rows, columns = tl.arange(0, CHUNK)[:, None], first + tl.arange(0, BLOCK)[None, :]
    return base + (rows * (HEADS * WIDTH) + columns), (rows < tokens) & inside(columns, WIDTH, BLOCK)


@triton.jit
def load_tokens(
    base, tokens, first, HEADS: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr
):
    pointers, mask = token_tile(base, tokens, first, HEADS, WIDTH, CHUNK, BLOCK)
    return tl.load(pointers, mask, other=0)


@triton.jit
def store_tokens(base, tile, tokens, first, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    pointers, mask = token_tile(base, tokens, first, HEADS, WIDTH, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile.to(base.dtype.element_ty), mask)


@triton.jit
def matrix_tile(
    base, index, first, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, ROW_MAJOR: tl.constexpr = True,
):  # fmt: skip
    """Pointers and mask for BLOCK_ROWS rows, from `first` on, of matrix `index` in a stack of matrices."""
    rows, columns = first + tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK_COLUMNS)[None, :]
    if ROW_MAJOR:
        within = rows * COLUMNS + columns
    else:
        within = rows + columns * ROWS
    mask = inside(rows, ROWS, BLOCK_ROWS) & inside(columns, COLUMNS, BLOCK_COLUMNS)
    return base + index.to(tl.int64) * (ROWS * COLUMNS) + within, mask


@triton.jit
def load_rows(
    base, index, first, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, ROW_MAJOR: tl.constexpr = True, wanted=True,
):  # fmt: skip
    pointers, mask = matrix_tile(base, index, first, ROWS, COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS, ROW_MAJOR)
    return tl.load(pointers, mask & wanted, other=0)


@triton.jit
def store_rows(base, index, tile, first, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ROW_MAJOR: tl.constexpr = True):
    pointers, mask = matrix_tile(base, index, first, ROWS, COLUMNS, tile.shape[0], tile.shape[1], ROW_MAJOR)
    tl.store(pointers, tile.to(base.dtype.element_ty), mask)


@triton.jit
def load_pairs(pairs, index, CHUNK: tl.constexpr):
    return load_rows(pairs, index, 0, CHUNK, CHUNK, CHUNK, CHUNK)


@triton.jit
def factor_row(factors, cell, ROW: tl.constexpr, CHUNK: tl.constexpr):
    return factors + (cell * FACTORS + ROW) * PITCH + tl.arange(0, CHUNK)


@triton.jit
def load_factor(factors, cell, ROW: tl.constexpr, CHUNK: tl.constexpr):
    return tl.load(factor_row(factors, cell, ROW, CHUNK))


@triton.jit
def shifted(row, BY: tl.constexpr, wanted=True):
    """Each token's entry from the token `BY` places later, or zero. `row` holds the pointers of a chunk."""
    token = tl.arange(0, row.shape[0]) + BY
    return tl.load(row + BY, (token >= 0) & (token < row.shape[0]) & wanted, 0)


@triton.jit
def clear_tokens(base, mask, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """Zeroes one head of the tokens in `mask`."""
    for first in range(0, WIDTH, 16):
        pointers, within = token_tile(base, mask.shape[0], first, HEADS, WIDTH, mask.shape[0], 16)
        tl.store(pointers, 0, within & mask[:, None])


@triton.jit
def carry_row(factors, cell, column, BK: tl.constexpr):
    return factors + (cell * FACTORS + READ) * PITCH + column + tl.arange(0, BK)


@triton.jit
def decay_between(later, earlier, causal):
    """The decay between two tokens, from their G. The mask comes first, so that nothing overflows."""
    return tl.exp2(tl.where(causal, later - earlier, -float("inf")))


@triton.jit
def diagonal(square):
    index = tl.arange(0, square.shape[0])
    return tl.sum(tl.where(index[:, None] == index[None, :], square, 0), 1)


@triton.jit
def gram_matrices(
    q, k, p, tokens, H: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
    QUERY_LENGTHS: tl.constexpr,
):  # fmt: skip
    """p k^T, with k for an absent p; q k^T; and, if wanted, q q^T for its diagonal."""
    overlaps = tl.zeros([CHUNK, CHUNK], tl.float32)
    reads = overlaps
    lengths = overlaps
    for column in range(0, K, BK):
        keys, queries = load_tokens(k, tokens, column, H, K, CHUNK, BK), load_tokens(q, tokens, column, H, K, CHUNK, BK)
        probes = keys if p is None else load_tokens(p, tokens, column, H, K, CHUNK, BK)
        overlaps = matmul(probes, tl.trans(keys), overlaps, PRECISION)
        reads = matmul(queries, tl.trans(keys), reads, PRECISION)
        if QUERY_LENGTHS:
            lengths = matmul(queries, tl.trans(queries), lengths, PRECISION)
    return overlaps, reads, lengths
