"""The gradients of q, k and the gates, chunk by chunk, from what the two scans wrote.

The decay's gradient sums only the pairs of tokens that lie on both sides of a step. Terms that would cancel are left
out, so it stays accurate however strong the decay is. The low-rank update launches both kernels once for each of its
two writes, and the `SECOND` adds to the gradients of the first.
"""

import triton
import triton.language as tl

from fla.kernels.common.gates import NORM_EPS
from fla.kernels.common.varlen import locate_chunk
from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.portable.channel_decay import block_bits, load_gate
from fla.kernels.recurrence.portable.channel_gradients import channel_gradients
from fla.kernels.recurrence.portable.operands import load_operand, load_square, load_unit, square_units, store_operand
from fla.kernels.recurrence.portable.tiles import (
    decay_between,
    diagonal,
    factor_row,
    gram_matrices,
    load_factor,
    load_tokens,
    matmul,
    shifted,
    store_tokens,
)

# Rows of a chunk's per-token terms. The pairs have the first group of three, and each tile of K another.
READ_TERM = tl.constexpr(0)  # counts for the decay of this token and all before it
PROBE_TERM = tl.constexpr(1)  # of all before it, if the probe comes first
WRITE_TERM = tl.constexpr(2)  # of all later tokens
BETA_TERM = OWN_TERM = WRITE_TERM  # the pairs have no use for that row
GROUP = tl.constexpr(3)
WARPS = tl.constexpr(4)  # The Hopper kernel adds a READ_TERM for each, as a sum across them would make it wait.
RUNTIME = ["sequences", "length"]


@triton.jit
def term_row(terms, cell, row, PARTS: tl.constexpr, CHUNK: tl.constexpr):
    return terms + (cell * GROUP * (1 + PARTS) + row) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def load_errors(
    v, errors, cell, tokens, row,
    HV: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr, BV: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each token's written value before beta, as [tokens, values], and its unit. Without an erase, that is v."""
    if errors is None:
        return load_tokens(v, tokens, row, HV, V, CHUNK, BV), 1.0
    else:
        unit = load_unit(errors, cell, row, ROWS, CHUNK)
        return tl.trans(load_operand(errors, cell, row, ROWS, CHUNK, BV, CHUNK)), unit


@triton.jit(do_not_specialize=RUNTIME)
def pair_gradients(
    q, k, p, v, do, errors, d_written, factors, cu_seqlens, d_pairs, terms, scale, sequences, length,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr, BK: tl.constexpr,
    BV: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr, PRECISION: tl.constexpr, BY_CHANNEL: tl.constexpr,
    WRITES: tl.constexpr, PROBE_FIRST: tl.constexpr, DECAYS: tl.constexpr,
):  # fmt: skip
    """The gradients of beta and of the raw matmuls p k^T and q k^T. By head, that of k k^T is made symmetric.

    With an erase it also gives the pairs' term of a decay per head. Without, `head_gradients` does, and for that gets
    the diagonal apart, in `terms`.
    """
    ERASE: tl.constexpr = d_written is not None
    SYMMETRIC: tl.constexpr = p is None and not BY_CHANNEL
    cell = tl.program_id(0).to(tl.int64)
    slot, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    _, start, _, tokens = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
    if tokens <= 0:
        return
    d_reads = tl.zeros([CHUNK, CHUNK], tl.float32)
    d_overlaps = d_reads
    mirror = d_reads  # from swapped operands: some Triton releases miscompile a transposed accumulator
    value_head = (start * HV + head) * V
    for row in range(0, V, BV):
        error, unit = load_errors(v + value_head, errors, cell, tokens, row, HV, V, CHUNK, BV, ROWS)
        if ERASE:
            both_units = unit * load_unit(d_written, cell, row, ROWS, CHUNK)
        d_out = load_tokens(do + value_head, tokens, row, HV, V, CHUNK, BV)
        d_reads = matmul(d_out, tl.trans(error), d_reads, PRECISION, unit)
        if ERASE:
            d_target = load_operand(d_written, cell, row, ROWS, CHUNK, BV, CHUNK)
            d_overlaps = matmul(tl.trans(d_target), tl.trans(error), d_overlaps, PRECISION, both_units)
            if SYMMETRIC:
                mirror = matmul(error, d_target, mirror, PRECISION, both_units)
    weight = load_factor(factors, cell, tiles.BETA, CHUNK) * load_factor(factors, cell, tiles.KEY_NORM, CHUNK)
    query_weight = scale * load_factor(factors, cell, tiles.QUERY_NORM, CHUNK)
    own, other = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    between = weight[None, :]
    if not BY_CHANNEL:  # otherwise the decays come later
        total = load_factor(factors, cell, tiles.LOG_DECAY, CHUNK)
        if ERASE and DECAYS:
            at = (start * H + head // (HV // H)) * K
            probes = None if p is None else p + at
            overlaps, reads, _lengths = gram_matrices(q + at, k + at, probes, tokens, H, K, CHUNK, BK, PRECISION, False)
        gap = total[:, None] - total[None, :]
        between *= tl.exp2(tl.where(own > other, gap, -gap))
    d_reads = tl.where(own >= other, d_reads * between * query_weight[:, None], 0)
    if not ERASE and not BY_CHANNEL:
        tl.store(term_row(terms, cell, OWN_TERM, PARTS, CHUNK), diagonal(d_reads))
        d_reads = tl.where(own > other, d_reads, 0)
    store_operand(d_pairs, 2 * cell + 1, d_reads, 0, CHUNK)

    if ERASE:
        tl.store(term_row(terms, cell, BETA_TERM, PARTS, CHUNK), diagonal(d_overlaps))
        if PROBE_FIRST and not BY_CHANNEL:
            seen = shifted(factor_row(factors, cell, tiles.LOG_DECAY, CHUNK), -1)
            between = decay_between(seen[:, None], total[None, :], own > other) * weight[None, :]
        d_overlaps = tl.where(own > other, d_overlaps, tl.where(own < other, mirror, 0))
        d_overlaps *= between * (weight if WRITES == 2 else -weight)[:, None]
        store_operand(d_pairs, 2 * cell, d_overlaps, 0, CHUNK)
    if ERASE and DECAYS and not BY_CHANNEL:
        by_decay = tl.where(own > other, d_reads * reads, 0)
        by_probe = tl.where(own > other + PROBE_FIRST, d_overlaps * overlaps, 0)
        if not PROBE_FIRST:
            by_decay += by_probe
        term = tl.sum(by_decay, 1) - tl.sum(by_decay + by_probe if PROBE_FIRST else by_decay, 0)
        tl.store(term_row(terms, cell, READ_TERM, PARTS, CHUNK), term)
        if PROBE_FIRST:
            tl.store(term_row(terms, cell, PROBE_TERM, PARTS, CHUNK), tl.sum(by_probe, 1))


@triton.jit
def through_norm(gradient, x, norm=None):
    """Drops the part along `x`, which would only change its length."""
    x = x.to(tl.float32)
    weight = 1 / (tl.sum(x * x, 1) + NORM_EPS) if norm is None else norm * norm
    return gradient - x * (tl.sum(x * gradient, 1) * weight)[:, None]


@triton.jit
def load_steps(
    g, A_log, dt_bias, head, tokens, column, lower_bound, HV: tl.constexpr, K: tl.constexpr, like, GATE: tl.constexpr
):
    steps = load_gate(g, A_log, dt_bias, head, tokens, column, lower_bound, HV, K, like.shape[0], like.shape[1], GATE)
    return steps[0].to(tl.float16 if like.dtype == tl.bfloat16 else tl.float32)


@triton.jit
def head_gradients(
    queries, probes, keys, dq, dp, dk, carried, d_pairs, factors, terms, cell, part, PARTS: tl.constexpr,
    PRECISION: tl.constexpr, ERASE: tl.constexpr, SHARED: tl.constexpr, PROBE_FIRST: tl.constexpr,
):  # fmt: skip
    """As `channel_gradients`, for a decay per head: its gradient is left in `terms`."""
    CHUNK: tl.constexpr = keys.shape[0]
    overlaps_unit, reads_unit = square_units(d_pairs, cell, CHUNK)
    d_overlaps, d_reads = load_square(d_pairs, 2 * cell, CHUNK), load_square(d_pairs, 2 * cell + 1, CHUNK)
    beta, group = load_factor(factors, cell, tiles.BETA, CHUNK), GROUP * (1 + part)
    dq *= load_factor(factors, cell, tiles.READ, CHUNK)[:, None]
    dk *= (beta * load_factor(factors, cell, tiles.WRITE, CHUNK))[:, None]
    tl.store(term_row(terms, cell, group + WRITE_TERM, PARTS, CHUNK), tl.sum(dk * keys.to(tl.float32), 1))
    if ERASE:
        read = dq * queries.to(tl.float32)
        dp *= (beta * load_factor(factors, cell, tiles.PROBE, CHUNK))[:, None]
        if PROBE_FIRST:
            tl.store(term_row(terms, cell, group + PROBE_TERM, PARTS, CHUNK), tl.sum(dp * probes.to(tl.float32), 1))
        else:
            read += dp * probes.to(tl.float32)
    else:
        dq = matmul(d_reads, keys, dq, PRECISION, reads_unit)
        by_pairs = matmul(tl.trans(d_reads), queries, None, PRECISION, reads_unit)
        read = dq * queries.to(tl.float32) - by_pairs * keys.to(tl.float32)
    carry = tl.where(tl.arange(0, CHUNK) == CHUNK - 1, load_factor(factors, cell, tiles.CARRY, CHUNK), 0)
    tl.store(term_row(terms, cell, group + READ_TERM, PARTS, CHUNK), tl.sum(read, 1) + carry * tl.sum(carried))
    if ERASE:  # chained matmuls would not be shared between the warps, so their results are added afterwards
        dk = matmul(tl.trans(d_reads), queries, dk, PRECISION, reads_unit)
        dp = matmul(d_overlaps, keys, dp, PRECISION, overlaps_unit)
        dk += dp if SHARED else matmul(tl.trans(d_overlaps), probes, None, PRECISION, overlaps_unit)
        dq = matmul(d_reads, keys, dq, PRECISION, reads_unit)
    else:
        own = tl.load(term_row(terms, cell, OWN_TERM, PARTS, CHUNK))[:, None]
        dq, dk = dq + own * keys.to(tl.float32), dk + by_pairs + own * queries.to(tl.float32)
    return dq, dp, dk


@triton.jit(do_not_specialize=RUNTIME)
def key_gradients(
    q, k, p, v, g, A_log, dt_bias, do, states, d_states, errors, d_written, d_pairs, factors, cu_seqlens, dq, dk, dp,
    dg, terms, sums, blocks, spans, spans_transposed, scale, lower_bound, sequences, length, H: tl.constexpr,
    HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr, PROJECT: tl.constexpr, GATE: tl.constexpr,
    WRITES: tl.constexpr, PROBE_FIRST: tl.constexpr, STEEP: tl.constexpr,
):  # fmt: skip
    """BK channels of dq, dk and dp, summed over the value heads that share a key head.

    `g` is given only if it is per channel. Then a first launch takes the tiles that are one block, and notes the
    `blocks` of each. The `STEEP` launch takes the rest, whose loops would make a shared kernel spill registers.
    """
    ERASE: tl.constexpr = d_written is not None
    SECOND: tl.constexpr = states is None
    SHARED: tl.constexpr = p is None
    PARTS: tl.constexpr = (K + BK - 1) // BK
    program = tl.program_id(0)
    part, head, slot = program % PARTS, program // PARTS % H, program // (PARTS * H)
    _sequence, start, _before, tokens = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
    if tokens <= 0:
        return
    key_head, column, first_cell = (start * H + head) * K, part * BK, slot.to(tl.int64) * HV + head * (HV // H)
    bits = None
    if STEEP:
        bits = tl.load(blocks + program)
        if bits == 6:
            return
    queries = load_tokens(q + key_head, tokens, column, H, K, CHUNK, BK)
    keys = load_tokens(k + key_head, tokens, column, H, K, CHUNK, BK)
    probes = keys if SHARED else load_tokens(p + key_head, tokens, column, H, K, CHUNK, BK)
    query_norm = load_factor(factors, first_cell, tiles.QUERY_NORM, CHUNK)
    key_norm = load_factor(factors, first_cell, tiles.KEY_NORM, CHUNK)
    if g is not None and not STEEP:
        least = 6
        for mate in tl.static_range(HV // H):
            its_head = head * (HV // H) + mate
            its_gates = g + (start * HV + its_head) * K
            any_steps = load_steps(its_gates, A_log, dt_bias, its_head, tokens, column, lower_bound, HV, K, keys, GATE)
            least = tl.minimum(least, block_bits(any_steps, PRECISION))
        tl.store(blocks + program, least)
        if least < 6:
            return
    query_sum = tl.zeros([CHUNK, BK], tl.float32)
    key_sum, probe_sum = query_sum, query_sum
    for member in tl.range(HV // H, num_stages=1):
        cell, own_head = first_cell + member, head * (HV // H) + member
        value_head, gates = (start * HV + own_head) * V, (start * HV + own_head) * K
        if g is not None and (STEEP or HV > H):
            steps = load_steps(g + gates, A_log, dt_bias, own_head, tokens, column, lower_bound, HV, K, keys, GATE)
        elif g is not None:
            steps = any_steps
        as_query = tl.zeros([CHUNK, BK], tl.float32)
        as_probe, as_write = as_query, as_query
        # Only its diagonal is needed. Elementwise, Triton 3.6 would refill a buffer that a matmul is still reading.
        carried = tl.zeros([BV, BV] if g is None else [BK, BK], tl.float32)
        for row in range(0, V, BV):
            d_unit = load_unit(d_states, cell, row, ROWS, COLUMNS)
            unit = 1.0 if SECOND else load_unit(states, cell, row, ROWS, COLUMNS)
            target_unit = load_unit(d_written, cell, row, ROWS, CHUNK) if ERASE else 1.0
            d_state = load_operand(d_states + column, cell, row, ROWS, COLUMNS, BV, BK)
            error, error_unit = load_errors(v + value_head, errors, cell, tokens, row, HV, V, CHUNK, BV, ROWS)
            as_write = matmul(error, d_state, as_write, PRECISION, error_unit * d_unit)
            if not SECOND:
                state = load_operand(states + column, cell, row, ROWS, COLUMNS, BV, BK)
                d_out = load_tokens(do + value_head, tokens, row, HV, V, CHUNK, BV)
                as_query = matmul(d_out, state, as_query, PRECISION, unit)
                if ERASE:
                    d_target = load_operand(d_written, cell, row, ROWS, CHUNK, BV, CHUNK)
                    as_probe = matmul(tl.trans(d_target), state, as_probe, PRECISION, target_unit * unit)
                if g is None:
                    carried = matmul(state, tl.trans(d_state), carried, PRECISION, unit * d_unit)
                else:
                    carried = matmul(tl.trans(state), d_state, carried, PRECISION)

        if g is None:
            query_share, probe_share, key_share = head_gradients(
                queries, probes, keys, as_query, as_probe, as_write, diagonal(carried), d_pairs, factors, terms, cell,
                part, PARTS, PRECISION, ERASE, SHARED, PROBE_FIRST,
            )  # fmt: skip
        else:
            query_share, probe_share, key_share = channel_gradients(
                queries, probes, keys, as_query, as_probe, as_write, diagonal(carried), steps, bits, g + gates, A_log,
                dt_bias, spans, spans_transposed, d_pairs, factors, dg + gates, sums, cell, own_head, tokens, column,
                scale, lower_bound, HV, K, PRECISION, GATE, ERASE, SHARED, WRITES, SECOND, PROBE_FIRST,
            )  # fmt: skip
        query_sum = query_share if HV == H else query_sum + query_share
        key_sum = key_share if HV == H else key_sum + key_share
        probe_sum = probe_share if HV == H else probe_sum + probe_share

    if PROJECT:
        query_sum, key_sum = through_norm(query_sum, queries, query_norm), through_norm(key_sum, keys, key_norm)
    if SECOND:
        query_sum += load_tokens(dq + key_head, tokens, column, H, K, CHUNK, BK)
        probe_sum += load_tokens(dp + key_head, tokens, column, H, K, CHUNK, BK)
    store_tokens(dq + key_head, query_sum, tokens, column, H, K)
    store_tokens(dk + key_head, key_sum, tokens, column, H, K)
    if not SHARED:
        store_tokens(dp + key_head, probe_sum, tokens, column, H, K)
