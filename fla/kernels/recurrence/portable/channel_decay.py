"""A decay for each key channel, which sits inside the sum over channels and so has to go into the operands.

Within a block of tokens whose whole decay fits the range of a float, the decay between two of them factors through
the block's start: one matmul serves all its pairs. Blocks are a chunk, or else 16 tokens, or else one.
Tokens of different blocks belong to one level: the highest bit in which their places differ. There the decay factors
through the boundary between them, and both factors are at most 1, whatever the gates.
Every exponent is a sum of steps, taken on the tensor cores, so none is a difference that could cancel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.gates import LOG2_E, log_decay
from fla.kernels.common.launch import launch
from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.portable.tiles import load_pairs, load_tokens, matmul, store_rows

# A span is a 0/1 matrix whose row i marks the steps that one of token i's exponents sums.
SO_FAR = tl.constexpr(0)
TO_COME = tl.constexpr(1)
IN_BLOCK = tl.constexpr(2)  # after the first token of its 16
NOTHING = tl.constexpr(3)  # for blocks of one token
FIRST_LEVEL = tl.constexpr(4)
BEFORE = tl.constexpr(10)  # added to any of these, it leaves out the token's own step
BLOCK_BITS = tl.constexpr(4)
# Both operands are moved to the middle of the range, which leaves 2^68 for their own size.
RANGE = tl.constexpr(116)
MIDDLE = tl.constexpr(2.0**58)


@triton.jit
def span_of(which, token, step, CHUNK: tl.constexpr):
    bit = tl.maximum(which - FIRST_LEVEL, 0)
    edge = tl.where(which == SO_FAR, 0, tl.where(which == TO_COME, CHUNK, (token >> bit | 1) << bit))
    edge = tl.where(which == IN_BLOCK, (token >> BLOCK_BITS << BLOCK_BITS) + 1, edge)
    return (step >= tl.minimum(edge, token + 1)) & (step < tl.maximum(edge, token + 1)) & (which != NOTHING)


@triton.jit
def fill_spans(spans, spans_transposed, CHUNK: tl.constexpr):
    table, token, step = tl.program_id(0), tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    span = tl.where(span_of(table % BEFORE, token, step, CHUNK) & ((table < BEFORE) | (step != token)), 1.0, 0.0)
    store_rows(spans, table, span, 0, CHUNK, CHUNK)
    store_rows(spans_transposed, table, span, 0, CHUNK, CHUNK, False)


def span_tables(like: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """The spans for the exponents, and transposed for their gradients. A kernel reads one faster than it makes it."""
    count = 2 * BEFORE.value
    spans, transposed = (like.new_empty(count, chunk, chunk, dtype=dtype) for dtype in (torch.float16, torch.bfloat16))
    launch(fill_spans, count, spans, transposed, CHUNK=chunk)
    return spans, transposed


@triton.jit
def load_gate(
    g, A_log, dt_bias, head, tokens, column, lower_bound,
    HV: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr, BK: tl.constexpr, GATE: tl.constexpr,
):  # fmt: skip
    """A tile of log2 decays and the two derivatives of `log_decay`, all zero past the last token."""
    bias = head * K + tl.minimum(column + tl.arange(0, BK), K - 1)[None, :]
    raw = load_tokens(g, tokens, column, HV, K, CHUNK, BK)
    decay, by_x, by_rate = log_decay(raw, A_log, dt_bias, head, bias, lower_bound, GATE)
    real = tl.arange(0, CHUNK)[:, None] < tokens
    return tl.where(real, decay * LOG2_E, 0), tl.where(real, by_x, 0), tl.where(real, by_rate, 0)


@triton.jit
def exponents(spans, which, steps, PRECISION: tl.constexpr):
    """Steps in float16 are off by less than the bfloat16 that a decay goes into, until that falls below 2^-11."""
    span = load_pairs(spans, tl.cast(which, tl.int32), steps.shape[0])
    return matmul(span, steps, None, "fp16" if PRECISION == "bf16" else PRECISION)


@triton.jit
def decay_over(spans, which, steps, PRECISION: tl.constexpr):
    return tl.exp2(exponents(spans, which, steps, PRECISION))


@triton.jit
def fits(exponent, PRECISION: tl.constexpr):
    """A large exponent has an error of its own, which only bfloat16 does not notice."""
    return tl.abs(exponent) <= (RANGE if PRECISION == "bf16" else 16)


@triton.jit
def facing(exponent):
    """The factors of a block's tokens as the later and as the earlier one of a pair."""
    return tl.exp2(exponent) * MIDDLE, tl.exp2(tl.minimum(-exponent, RANGE + 1.0)) * (1 / MIDDLE)


@triton.jit
def block_bits(steps, PRECISION: tl.constexpr):
    """The largest blocks that suit a whole tile, as 6, 4 or 0 bits.

    A steep step rules out the larger ones even where their sum fits, as its tiny gradient would be lost.
    """
    gentle = fits(15 * tl.max(tl.abs(steps)).to(tl.float32), PRECISION)
    whole = fits(tl.max(tl.sum(tl.abs(steps.to(tl.float32)), 0)), PRECISION)
    return tl.where(gentle, tl.where(whole, 6, BLOCK_BITS), 0)


@triton.jit
def level_pairs(rows, columns, bit):
    return (rows >> bit) ^ 1 == columns >> bit


@triton.jit
def add_pairs(
    overlaps, reads, mask, queries, probes, keys, query_factor, probe_factor, key_factor, PRECISION: tl.constexpr
):
    right = tl.trans(keys * key_factor)
    reads += tl.where(mask, matmul(queries * query_factor, right, None, PRECISION), 0)
    if probes is not None:
        overlaps += tl.where(mask, matmul(probes * probe_factor, right, None, PRECISION), 0)
    return overlaps, reads


@triton.jit
def prepare_channels(
    q, k, p, g, A_log, dt_bias, spans, scaled, factors, cell, head, tokens, lower_bound, query_weight, probe_norm,
    key_norm, H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr, BK: tl.constexpr,
    COLUMNS: tl.constexpr, PRECISION: tl.constexpr, GATE: tl.constexpr, ERASE: tl.constexpr, WRITES: tl.constexpr,
    SECOND: tl.constexpr, PROBE_FIRST: tl.constexpr,
):  # fmt: skip
    """Writes the decayed q, k and p that meet the state. Returns p k^T and q k^T with their decays, below the diagonal.

    Each row takes the largest block that fits up to its own token, so that no later token changes its rounding.
    """
    LEVELS: tl.constexpr = 4 + CHUNK // 32  # log2 of 16, 32 or 64
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    reads = tl.zeros([CHUNK, CHUNK], tl.float32)
    overlaps, first = reads, cell * (1 + ERASE + WRITES)
    for column in tl.range(0, COLUMNS, BK, num_stages=1):
        real = tl.where(column < K, tokens, 0)  # a tile may lie wholly in the padding
        queries, keys = load_tokens(q, real, column, H, K, CHUNK, BK), load_tokens(k, real, column, H, K, CHUNK, BK)
        probes = None if not ERASE else keys if p is None else load_tokens(p, real, column, H, K, CHUNK, BK)
        steps = load_gate(g, A_log, dt_bias, head, real, column, lower_bound, HV, K, CHUNK, BK, GATE)[0]
        if not SECOND:
            tl.store(tiles.carry_row(factors, cell, column, BK), tl.exp2(tl.sum(steps, 0)))
        to_come = decay_over(spans, TO_COME, steps, PRECISION)
        store_rows(scaled + column, first + 1 + 2 * SECOND, keys * to_come * key_norm[:, None], 0, CHUNK, COLUMNS)
        exponent = exponents(spans, SO_FAR, steps, PRECISION)
        so_far = tl.exp2(exponent)
        seen = decay_over(spans, SO_FAR + BEFORE, steps, PRECISION) if PROBE_FIRST else so_far
        if not SECOND:
            store_rows(scaled + column, first, queries * so_far * query_weight[:, None], 0, CHUNK, COLUMNS)
            if ERASE:
                store_rows(scaled + column, first + 2, probes * seen * -probe_norm[:, None], 0, CHUNK, COLUMNS)
        pending = ~fits(tl.max(tl.abs(exponent), 1, keep_dims=True), PRECISION)
        later, earlier = facing(exponent)
        overlaps, reads = add_pairs(
            overlaps, reads, (rows >= columns) & ~pending, queries, probes, keys, later, seen * MIDDLE, earlier,
            PRECISION,
        )  # fmt: skip
        bits = LEVELS
        while (tl.max(pending.to(tl.int32)) > 0) & (bits > 0):
            smaller = tl.where(bits > BLOCK_BITS, BLOCK_BITS, 0)
            for bit in range(smaller, bits):
                decay = decay_over(spans, FIRST_LEVEL + bit, steps, PRECISION)
                early = decay_over(spans, FIRST_LEVEL + BEFORE + bit, steps, PRECISION) if PROBE_FIRST else decay
                level = level_pairs(rows, columns, bit) & pending
                overlaps, reads = add_pairs(
                    overlaps, reads, level, queries, probes, keys, decay, early, decay, PRECISION
                )
            bits, which = smaller, tl.where(smaller > 0, IN_BLOCK, NOTHING)
            exponent = exponents(spans, which, steps, PRECISION)
            ready = pending & fits(tl.max(tl.abs(exponent), 1, keep_dims=True), PRECISION)
            later, earlier = facing(exponent)
            early = decay_over(spans, which + BEFORE, steps, PRECISION) * MIDDLE if PROBE_FIRST else later
            block = (rows >> bits == columns >> bits) & (rows >= columns) & ready
            overlaps, reads = add_pairs(overlaps, reads, block, queries, probes, keys, later, early, earlier, PRECISION)
            pending &= ~ready
    return overlaps, reads
