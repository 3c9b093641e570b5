"""The passes along time. A program carries BV rows of the transposed state, V x K, in float32 registers.

Transposed, the state is always the left operand of a matmul, so the whole chain stays in registers.
A long sequence may be cut into segments, which run side by side from the states `at_cuts` (see `segments.py`).
`p` is a probe apart from k. In the low-rank update, k is the direction, and v is written along `second_k`.
"""

import triton
import triton.language as tl

from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.portable.operands import as_operand, load_square, square_units, store_operand
from fla.kernels.recurrence.portable.segments import SEGMENT_SIZES, locate_segment
from fla.kernels.recurrence.portable.tiles import (
    decay_between,
    load_factor,
    load_rows,
    load_tokens,
    matmul,
    store_rows,
    store_tokens,
)

RUNTIME = [*SEGMENT_SIZES, "has_first", "has_last"]


@triton.jit
def locate_program(HV: tl.constexpr, SLICES: tl.constexpr, BV: tl.constexpr):
    """Returns the program's first row of the state, its head, and its run for `locate_segment`."""
    program = tl.program_id(0)
    return program % SLICES * BV, program // SLICES % HV, program // (SLICES * HV)


@triton.jit
def load_side(raw, scaled, index, tokens, H: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr, BK: tl.constexpr):
    """The q or k that meets the state: as given for a decay per head, else as `prepare_channels` decayed it."""
    if scaled is None:
        return load_tokens(raw, tokens, 0, H, K, CHUNK, BK)
    else:
        return load_rows(scaled, index, 0, CHUNK, BK, CHUNK, BK)


@triton.jit
def weigh(x, scaled, factors, cell, ROW: tl.constexpr):
    """Applies to each token's column the factor that `load_side` left out."""
    if scaled is None:
        x = x.to(tl.float32) * load_factor(factors, cell, ROW, x.shape[1])[None, :]
    return x


@triton.jit
def carry(state, scaled, factors, cell, CHUNK: tl.constexpr):
    if scaled is None:  # the same number in every row: unlike a scalar, a vector is fetched ahead
        rows = tl.arange(0, state.shape[0]) % CHUNK
        return state * tl.load(factors + (cell * tiles.FACTORS + tiles.CARRY) * tiles.PITCH + rows)[:, None]
    else:
        return state * tl.load(tiles.carry_row(factors, cell, 0, state.shape[1]))[None, :]


@triton.jit
def additive_reads(queries, keys, factors, cell, scale, PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr):
    token, total = tl.arange(0, keys.shape[0]), load_factor(factors, cell, tiles.LOG_DECAY, keys.shape[0])
    if TRANSPOSED:
        between = decay_between(total[None, :], total[:, None], token[None, :] >= token[:, None])
        return matmul(keys, tl.trans(queries), None, PRECISION) * scale * between
    else:
        between = decay_between(total[:, None], total[None, :], token[:, None] >= token[None, :])
        return matmul(queries, tl.trans(keys), None, PRECISION) * scale * between


@triton.jit(do_not_specialize=RUNTIME)
def scan_forward(
    q, k, p, second_k, v, pairs, second_pairs, scaled, factors, cu_seqlens, first_state, last_state, has_first,
    has_last, at_cuts, o, states, errors, transitions, scale, sequences, length, cuts, span, longest,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr, BK: tl.constexpr,
    BV: tl.constexpr, ROWS: tl.constexpr, PRECISION: tl.constexpr, ERASE: tl.constexpr, V_FIRST: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Writes one of three things: `o`; the `states` and `errors` that the gradients need; or the segments' maps.

    The segment before a cut takes the state S to S M + N. Run from zero the scan gives N, for `at_cuts`, and from the
    identity with no values M, for `transitions`. A first segment starts from its true state, and needs no M.
    """
    LOW_RANK: tl.constexpr = second_k is not None
    MAPS: tl.constexpr = transitions is not None
    row, head, run = locate_program(HV, (ROWS + BK + BV - 1 if MAPS else ROWS) // BV, BV)
    sequence, start, tokens, slot, opening, closing = locate_segment(
        cu_seqlens, run, sequences, length, cuts, span, longest, CHUNK, MAPS
    )
    if (sequence < 0) | ((row >= ROWS) & (opening < 0)):
        return
    if opening < 0:
        state = load_rows(first_state, sequence * HV + head, row, V, K, BV, BK, V_FIRST, has_first != 0).to(tl.float32)
    elif MAPS:
        state = tl.where(row - ROWS + tl.arange(0, BV)[:, None] == tl.arange(0, BK)[None, :], 1.0, 0.0)
    else:
        state = load_rows(at_cuts, opening * HV + head, row, V, K, BV, BK, V_FIRST)
    # Rounded here: from a cast inside the loop, Triton 3.9 would store it to shared memory again in every pass.
    identity = tl.where(tl.arange(0, CHUNK)[:, None] == tl.arange(0, CHUNK)[None, :], 1.0, 0.0).to(v.dtype.element_ty)

    for chunk in tl.range(tl.cdiv(tokens, CHUNK), num_stages=STAGES):
        token, left = start + chunk * CHUNK, tokens - chunk * CHUNK
        cell = (slot + chunk).to(tl.int64) * HV + head
        key_head, value_head = (token * H + head // (HV // H)) * K, (token * HV + head) * V
        side = cell * (2 + ERASE + LOW_RANK)
        keys = load_side(k + key_head, scaled, side + 1, left, H, K, CHUNK, BK)
        with_values = tl.where(row < V, left, 0) if MAPS else left
        values = tl.trans(load_tokens(v + value_head, with_values, row, HV, V, CHUNK, BV))

        if ERASE or scaled is not None:
            solved_unit, reads_unit = square_units(pairs, cell, CHUNK)
        if states is None:
            operand, unit = as_operand(state, pairs, True)
        else:
            operand, unit = store_operand(states, cell, state, row, ROWS)
        error = None
        if ERASE:
            probes = keys if p is None else load_side(p + key_head, scaled, side + 2, left, H, K, CHUNK, BK)
            error = weigh(matmul(operand, tl.trans(probes), None, PRECISION, unit), scaled, factors, cell, tiles.PROBE)
        if o is not None:
            queries = load_side(q + key_head, scaled, side, left, H, K, CHUNK, BK)
            out = matmul(operand, tl.trans(queries), None, PRECISION, unit)
        written = values
        if LOW_RANK:
            written = matmul(values, tl.trans(load_square(second_pairs, 2 * cell, CHUNK)), error, PRECISION)
        elif operand.dtype != tl.float32 and (ERASE or scaled is None):
            # Only the operands of a matmul are fetched ahead into shared memory, so the values pass through one.
            written = matmul(values, identity, error, PRECISION)
        elif ERASE:
            written = values.to(tl.float32) + error
        if ERASE:
            beta = load_factor(factors, cell, tiles.BETA, CHUNK)[None, :]
            error = matmul(
                written * beta, tl.trans(load_square(pairs, 2 * cell, CHUNK)), written, PRECISION, solved_unit
            )
            if errors is not None:
                store_operand(errors, cell, error, row, ROWS)
            written = error * beta
        if o is not None:
            if ERASE or scaled is not None:
                reads = tl.trans(load_square(pairs, 2 * cell + 1, CHUNK))
            else:
                reads, reads_unit = additive_reads(queries, keys, factors, cell, scale, PRECISION, True), 1.0
            out = matmul(written, reads, weigh(out, scaled, factors, cell, tiles.READ), PRECISION, reads_unit)
            if LOW_RANK:
                out = matmul(values, tl.trans(load_square(second_pairs, 2 * cell + 1, CHUNK)), out, PRECISION)
            store_tokens(o + value_head, tl.trans(out.to(o.dtype.element_ty)), left, row, HV, V)
        written = weigh(written, scaled, factors, cell, tiles.WRITE)
        state = matmul(written, keys, carry(state, scaled, factors, cell, CHUNK), PRECISION)
        if LOW_RANK:
            keys = load_side(second_k + key_head, scaled, side + 3, left, H, K, CHUNK, BK)
            state = matmul(weigh(values, scaled, factors, cell, tiles.WRITE), keys, state, PRECISION)

    if MAPS:
        if row < ROWS:
            store_rows(at_cuts, closing * HV + head, state, row, V, K, V_FIRST)
        else:
            store_rows(transitions, closing * HV + head, state, row - ROWS, BK, BK)
    elif has_last != 0 and closing < 0:
        store_rows(last_state, sequence * HV + head, state, row, V, K, V_FIRST)


@triton.jit(do_not_specialize=RUNTIME)
def scan_backward(
    q, k, p, second_k, do, pairs, second_pairs, scaled, factors, cu_seqlens, first_state, last_state, has_first,
    has_last, at_cuts, dv, d_states, d_written, scale, sequences, length, cuts, span, longest,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr, BK: tl.constexpr,
    BV: tl.constexpr, ROWS: tl.constexpr, PRECISION: tl.constexpr, ERASE: tl.constexpr, V_FIRST: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Carries the state's gradient from the last chunk to the first.

    Writes `dv`, `d_states` and `d_written`, or else only the N of the segment after each cut, into `at_cuts`.
    """
    LOW_RANK: tl.constexpr = second_k is not None
    MAPS: tl.constexpr = dv is None
    row, head, run = locate_program(HV, ROWS // BV, BV)
    sequence, start, tokens, slot, opening, closing = locate_segment(
        cu_seqlens, run, sequences, length, cuts, span, longest, CHUNK
    )
    if sequence < 0:
        return
    if closing < 0:
        state = load_rows(first_state, sequence * HV + head, row, V, K, BV, BK, V_FIRST, has_first != 0).to(tl.float32)
    else:
        state = load_rows(at_cuts, closing * HV + head, row, V, K, BV, BK, V_FIRST, not MAPS)

    chunks = tl.cdiv(tokens, CHUNK)
    for done in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - done
        token, left = start + chunk * CHUNK, tokens - chunk * CHUNK
        cell = (slot + chunk).to(tl.int64) * HV + head
        key_head, value_head = (token * H + head // (HV // H)) * K, (token * HV + head) * V
        side = cell * (2 + ERASE + LOW_RANK)
        keys = load_side(k + key_head, scaled, side + 1, left, H, K, CHUNK, BK)
        queries = load_side(q + key_head, scaled, side, left, H, K, CHUNK, BK)
        d_out = tl.trans(load_tokens(do + value_head, left, row, HV, V, CHUNK, BV))

        if ERASE or scaled is not None:
            solved_unit, reads_unit = square_units(pairs, cell, CHUNK)
        if MAPS:
            operand, unit = as_operand(state, pairs, True)
        else:
            operand, unit = store_operand(d_states, cell, state, row, ROWS)
        if ERASE or scaled is not None:
            reads = load_square(pairs, 2 * cell + 1, CHUNK)
        else:
            reads, reads_unit = additive_reads(queries, keys, factors, cell, scale, PRECISION, False), 1.0
        total = weigh(matmul(operand, tl.trans(keys), None, PRECISION, unit), scaled, factors, cell, tiles.WRITE)
        total = matmul(d_out, reads, total, PRECISION, reads_unit)
        if ERASE:
            beta = load_factor(factors, cell, tiles.BETA, CHUNK)[None, :]
            total = matmul(total * beta, load_square(pairs, 2 * cell, CHUNK), total, PRECISION, solved_unit)
            if not MAPS:
                store_operand(d_written, cell, total, row, ROWS)
            total *= beta
        if not MAPS:
            d_values = total
            if LOW_RANK:
                second_keys = load_side(second_k + key_head, scaled, side + 3, left, H, K, CHUNK, BK)
                d_values = matmul(operand, tl.trans(second_keys), None, PRECISION)
                d_values = weigh(d_values, scaled, factors, cell, tiles.WRITE)
                d_values = matmul(d_out, load_square(second_pairs, 2 * cell + 1, CHUNK), d_values, PRECISION)
                d_values = matmul(total, load_square(second_pairs, 2 * cell, CHUNK), d_values, PRECISION)
            store_tokens(dv + value_head, tl.trans(d_values.to(dv.dtype.element_ty)), left, row, HV, V)
        state = carry(state, scaled, factors, cell, CHUNK)
        if ERASE:
            probes = keys if p is None else load_side(p + key_head, scaled, side + 2, left, H, K, CHUNK, BK)
            state = matmul(weigh(total, scaled, factors, cell, tiles.PROBE), probes, state, PRECISION)
        state = matmul(weigh(d_out, scaled, factors, cell, tiles.READ), queries, state, PRECISION)

    if MAPS:
        store_rows(at_cuts, opening * HV + head, state, row, V, K, V_FIRST)
    elif has_last != 0 and opening < 0:
        store_rows(last_state, sequence * HV + head, state, row, V, K, V_FIRST)
