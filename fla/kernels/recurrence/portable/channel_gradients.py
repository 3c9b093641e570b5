"""The gradients of q, k, the probe and a decay for each key channel, by the blocks and levels of `channels`.

`spans_t` are the transposed spans.
"""

import triton
import triton.language as tl

from fla.kernels.recurrence.portable import channel_decay, tiles
from fla.kernels.recurrence.portable.channel_decay import MIDDLE, decay_over, exponents, facing, level_pairs, load_gate
from fla.kernels.recurrence.portable.tiles import load_factor, load_pairs, load_tokens, matmul, store_tokens


@triton.jit
def spread_over(spans_t, which, by_exponent, total, PRECISION: tl.constexpr, CANCELS: tl.constexpr = False):
    """Adds the gradients of exponents to those of the steps that they sum. Terms that cancel need twice the digits."""
    span = load_pairs(spans_t, tl.cast(which, tl.int32), by_exponent.shape[0])
    if CANCELS and PRECISION == "bf16":
        total = matmul(span, by_exponent - by_exponent.to(tl.bfloat16).to(tl.float32), total, PRECISION)
    return matmul(span, by_exponent, total, PRECISION)


@triton.jit
def gentle_gradients(
    queries, probes, keys, d_pairs, cell, dq, dp, dk, spans, spans_t, steps,
    PRECISION: tl.constexpr, ERASE: tl.constexpr, SHARED: tl.constexpr, PROBE_FIRST: tl.constexpr,
):  # fmt: skip
    """For a chunk that is one block. dq, dp and dk come as gradients of the decayed operands, and leave as those of the
    raw ones. Both sides use the same rounded operands, so a pair cancels in the steps that it does not span.
    """
    which, d_reads = channel_decay.SO_FAR, load_pairs(d_pairs, 2 * cell + 1, keys.shape[0])
    d_overlaps = load_pairs(d_pairs, 2 * cell, keys.shape[0]) if ERASE else None
    later, earlier = facing(exponents(spans, which, steps, PRECISION))
    left, right = (queries * later).to(d_reads.dtype), (keys * earlier).to(d_reads.dtype)
    leaving = tl.sum(right * dk, 0)  # what the state's gradient gave dk has decayed over all later steps
    dq = matmul(d_reads, right, dq, PRECISION)
    dk = matmul(tl.trans(d_reads), left, dk, PRECISION)
    by_exponent, total = left * dq, None
    dq *= later
    if ERASE:
        seen = decay_over(spans, which + channel_decay.BEFORE, steps, PRECISION) * MIDDLE if PROBE_FIRST else later
        left = (probes * seen).to(d_reads.dtype)
        dp = matmul(d_overlaps, right, dp, PRECISION)
        dk = matmul(tl.trans(d_overlaps), left, dk, PRECISION)
        if PROBE_FIRST:
            total = spread_over(spans_t, which + channel_decay.BEFORE, left * dp, None, PRECISION, True)
        else:
            by_exponent += left * dp
        dp *= seen
    by_exponent -= right * dk
    dk *= tl.fdiv(1.0, later)  # `earlier` again, which need not wait in registers
    if ERASE and SHARED:
        dk += dp
    return dq, dp, dk, spread_over(spans_t, which, by_exponent, total, PRECISION, True) + leaving[None, :]


@triton.jit
def times(x, factor):
    """An operand. A float32 copy of `x` would stay in registers through a whole loop."""
    return x * factor.to(tl.bfloat16 if x.dtype == tl.bfloat16 else tl.float32)


@triton.jit
def pair_factors(spans, bit, steps, PRECISION: tl.constexpr, PROBE_FIRST: tl.constexpr):
    """The span, the pairs, and the factors of queries, probes and keys for a level, or without `bit` for the blocks."""
    rows, columns = tl.arange(0, steps.shape[0])[:, None], tl.arange(0, steps.shape[0])[None, :]
    if bit is None:
        which = channel_decay.IN_BLOCK
        mask = (rows >> channel_decay.BLOCK_BITS == columns >> channel_decay.BLOCK_BITS) & (rows != columns)
        later, earlier = facing(exponents(spans, which, steps, PRECISION))
    else:
        which, mask = channel_decay.FIRST_LEVEL + bit, level_pairs(rows, columns, bit)
        later = decay_over(spans, which, steps, PRECISION)
        earlier = later
    seen = decay_over(spans, which + channel_decay.BEFORE, steps, PRECISION) if PROBE_FIRST else later
    return which, mask, later, seen, earlier


@triton.jit
def later_side(
    d_pairs, own, keys, gradient, total, spans, spans_t, bit, steps, PRECISION: tl.constexpr,
    BEFORE: tl.constexpr,
):  # fmt: skip
    """Adds one level's share to the gradient of the queries or the probes, and to that of the steps."""
    which, mask, _later, seen, earlier = pair_factors(spans, bit, steps, PRECISION, BEFORE)
    share = seen * matmul(tl.where(mask, d_pairs, 0), times(keys, earlier), None, PRECISION)
    which += channel_decay.BEFORE * BEFORE
    return gradient + share, spread_over(spans_t, which, times(own, share), total, PRECISION)


@triton.jit
def earlier_side(
    d_reads, d_overlaps, queries, probes, keys, dk, total, spans, spans_t, bit, steps, PRECISION: tl.constexpr,
    PROBE_FIRST: tl.constexpr,
):  # fmt: skip
    """The same for the keys, from the transposed pairs."""
    which, mask, later, seen, earlier = pair_factors(spans, bit, steps, PRECISION, PROBE_FIRST)
    share = matmul(tl.where(mask, d_reads, 0), times(queries, later), None, PRECISION)
    if d_overlaps is not None:
        share = matmul(tl.where(mask, d_overlaps, 0), times(probes, seen), share, PRECISION)
    share *= earlier
    by_exponent = times(keys, -share if bit is None else share)
    return dk + share, spread_over(spans_t, which, by_exponent, total, PRECISION)


@triton.jit
def steep_gradients(
    queries, probes, keys, d_pairs, cell, dq, dp, dk, spans, spans_t, steps, bits,
    PRECISION: tl.constexpr, ERASE: tl.constexpr, SHARED: tl.constexpr, PROBE_FIRST: tl.constexpr,
):  # fmt: skip
    """For a chunk that is no single block. Each side has its own loop, as one for all would run out of registers."""
    CHUNK: tl.constexpr = keys.shape[0]
    LEVELS: tl.constexpr = 4 + CHUNK // 32
    if PROBE_FIRST:  # its neighbours are undecayed pairs, which would not cancel well enough within a block
        bits = 0
    SEEN: tl.constexpr = channel_decay.SO_FAR + channel_decay.BEFORE * PROBE_FIRST
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    dk *= decay_over(spans, channel_decay.TO_COME, steps, PRECISION)
    total = spread_over(spans_t, channel_decay.TO_COME, keys * dk, None, PRECISION)
    dq *= decay_over(spans, channel_decay.SO_FAR, steps, PRECISION)
    by_exponent = queries * dq
    if ERASE:
        dp *= decay_over(spans, SEEN, steps, PRECISION)
        if PROBE_FIRST:
            total = spread_over(spans_t, SEEN, probes * dp, total, PRECISION)
        else:
            by_exponent += probes * dp
        if SHARED:
            dk += dp
    total = spread_over(spans_t, channel_decay.SO_FAR, by_exponent, total, PRECISION)

    d_reads = load_pairs(d_pairs, 2 * cell + 1, CHUNK)
    own = tl.where(rows == columns, d_reads, 0)
    dq, dk = matmul(own, keys, dq, PRECISION), matmul(own, queries, dk, PRECISION)
    for bit in tl.range(bits, LEVELS, num_stages=3):
        dq, total = later_side(d_reads, queries, keys, dq, total, spans, spans_t, bit, steps, PRECISION, False)
    if not PROBE_FIRST and bits > 0:
        dq, total = later_side(d_reads, queries, keys, dq, total, spans, spans_t, None, steps, PRECISION, False)
    d_overlaps = load_pairs(d_pairs, 2 * cell, CHUNK) if ERASE else None
    if not SHARED:
        for bit in tl.range(bits, LEVELS, num_stages=3):
            dp, total = later_side(
                d_overlaps, probes, keys, dp, total, spans, spans_t, bit, steps, PRECISION, PROBE_FIRST
            )
        if not PROBE_FIRST and bits > 0:
            dp, total = later_side(
                d_overlaps, probes, keys, dp, total, spans, spans_t, None, steps, PRECISION, PROBE_FIRST
            )
    elif ERASE and bits > 0:
        dk, total = later_side(d_overlaps, keys, keys, dk, total, spans, spans_t, None, steps, PRECISION, False)

    if PRECISION == "bf16":  # they only wait from here on
        dq, dp = dq.to(tl.bfloat16), dp.to(tl.bfloat16)
    d_reads, turned = tl.trans(d_reads), tl.trans(d_overlaps) if ERASE else None
    if not PROBE_FIRST and bits > 0:
        dk, total = earlier_side(
            d_reads, turned, queries, probes, keys, dk, total, spans, spans_t, None, steps, PRECISION,
            PROBE_FIRST,
        )  # fmt: skip
    if ERASE and SHARED:  # on a level both sides have the same factor, so one matmul serves them
        turned = tl.where(rows > columns, d_overlaps, turned)
    for bit in tl.range(bits, LEVELS, num_stages=3):
        dk, total = earlier_side(
            d_reads, turned, queries, probes, keys, dk, total, spans, spans_t, bit, steps, PRECISION,
            PROBE_FIRST,
        )  # fmt: skip
    return dq.to(tl.float32), dp.to(tl.float32), dk, total


@triton.jit
def channel_gradients(
    queries, probes, keys, dq, dp, dk, carried, steps, bits, g, A_log, dt_bias, spans, spans_t, d_pairs,
    factors, dg, sums, cell, head, tokens, column, scale, lower_bound, HV: tl.constexpr, K: tl.constexpr,
    PRECISION: tl.constexpr, GATE: tl.constexpr, ERASE: tl.constexpr, SHARED: tl.constexpr, WRITES: tl.constexpr,
    SECOND: tl.constexpr, PROBE_FIRST: tl.constexpr,
):  # fmt: skip
    """Stores a tile of dg, and returns one value head's dq, dp and dk, given their matmuls with the states.

    With a `SHARED` probe and key, dk includes dp. `bits` is None where the chunk is one block.
    """
    CHUNK: tl.constexpr = keys.shape[0]
    BK: tl.constexpr = keys.shape[1]
    weight = load_factor(factors, cell, tiles.BETA, CHUNK) * load_factor(factors, cell, tiles.KEY_NORM, CHUNK)
    query_weight = scale * load_factor(factors, cell, tiles.QUERY_NORM, CHUNK)
    probe_weight = weight if WRITES == 2 else -weight
    carry = tl.load(tiles.carry_row(factors, cell, column, BK))
    if bits is None:
        dq, dp, dk, total = gentle_gradients(
            queries, probes, keys, d_pairs, cell, dq * (query_weight / MIDDLE)[:, None],
            dp * (probe_weight / MIDDLE)[:, None], dk * weight[:, None] * (carry * MIDDLE)[None, :], spans,
            spans_t, steps, PRECISION, ERASE, SHARED, PROBE_FIRST,
        )  # fmt: skip
    else:
        dq, dp, dk, total = steep_gradients(
            queries, probes, keys, d_pairs, cell, dq * query_weight[:, None], dp * probe_weight[:, None],
            dk * weight[:, None], spans, spans_t, steps, bits, PRECISION, ERASE, SHARED, PROBE_FIRST,
        )  # fmt: skip

    total += (carried * carry)[None, :]
    if SECOND:
        total += load_tokens(dg, tokens, column, HV, K, CHUNK, BK)
    if GATE == "given":  # the steps that the floor replaced have a gradient of zero as it is
        store_tokens(dg, total, tokens, column, HV, K)
    else:
        gate = load_gate(g, A_log, dt_bias, head, tokens, column, lower_bound, HV, K, CHUNK, BK, GATE)
        store_tokens(dg, total * gate[1], tokens, column, HV, K)
        own = column + tl.arange(0, BK)
        tl.store(sums + 2 * cell * K + own, tl.sum(total * gate[2], 0), own < K)
        tl.store(sums + (2 * cell + 1) * K + own, tl.sum(total * gate[1], 0), own < K)
    return dq, dp, dk
