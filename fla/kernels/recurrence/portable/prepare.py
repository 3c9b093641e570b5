"""The work that needs no state: per-token factors and the two pair matrices of every chunk.

The scans know the gates and the norms only through what is written here. `scaled` is None for a decay per head.
The low-rank update has two `WRITES`, each with a launch of its own: first the direction as k, then the `SECOND`, whose
overlaps need no solve. Its probe adds to the error what it reads, where the delta rule's subtracts.
"""

import triton
import triton.language as tl

from fla.kernels.common.gates import LOG2_E, NORM_EPS, log_decay, write_strength
from fla.kernels.common.varlen import locate_chunk, unused_tokens
from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.portable.channel_decay import level_pairs, prepare_channels
from fla.kernels.recurrence.portable.operands import as_operand, store_operand
from fla.kernels.recurrence.portable.tiles import (
    clear_tokens,
    decay_between,
    diagonal,
    factor_row,
    gram_matrices,
    load_tokens,
    matmul,
)


@triton.jit
def rounded(x, PRECISION: tl.constexpr):
    return x.to(tl.float16 if PRECISION == "fp16" else tl.bfloat16).to(tl.float32)


@triton.jit
def solve(overlaps, beta, PRECISION: tl.constexpr):
    """Returns -L (I + diag(beta) L)^-1 for the strictly lower triangular L in `overlaps`.

    The inverse grows by block doubling. Each stage holds true inverse blocks, so unlike a power series it stays
    bounded when keys repeat.
    """
    CHUNK: tl.constexpr = overlaps.shape[0]
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    erase = -beta[:, None] * overlaps
    STEPS: tl.constexpr = 1 if PRECISION == "fp16" else 2 if PRECISION == "bf16" else 0
    if STEPS > 0:  # made this early, it waits in shared memory and not in registers
        remainder = (erase - rounded(erase, PRECISION)).to(tl.float16 if PRECISION == "fp16" else tl.bfloat16)
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ 1 == columns, erase, 0))
    for bit in tl.static_range(1, 6):
        if (1 << bit) < CHUNK:
            coupling = tl.where(level_pairs(rows, columns, bit), matmul(inverse, erase, None, PRECISION), 0)
            inverse = matmul(coupling, inverse, inverse, PRECISION)
    result = matmul(-overlaps, inverse, None, PRECISION)
    # Nearly parallel keys amplify the rounding of the operands. Each step on the exact residual squares that error.
    for _step in tl.static_range(STEPS):
        result = rounded(result, PRECISION)
        residual = matmul(result, erase, -overlaps - result, PRECISION)
        residual = matmul(result, remainder, residual, PRECISION)
        result = matmul(residual, inverse, result, PRECISION)
    return result


@triton.jit
def balance_rounding(solved, overlaps, beta, key_squares, pairs):
    """Puts on the free diagonal what rounding for `pairs` takes from each row, along that token's own key.

    Similar keys read nearly the same value from the state, so without this their rounding errors add up.
    """
    stored, unit = as_operand(solved, pairs)
    lost = tl.sum((solved - stored.to(tl.float32) * unit) * overlaps * beta[None, :], 1)
    token = tl.arange(0, solved.shape[0])
    return tl.where(token[:, None] == token[None, :], balance(lost, beta * key_squares)[:, None], solved)


@triton.jit
def balance(lost, strength):
    return tl.where(strength > 2**-6, lost / tl.maximum(strength, 2**-6), 0)


@triton.jit
def squared_lengths(x, tokens, H: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr, COLUMNS: tl.constexpr):
    rows = load_tokens(x, tokens, 0, H, K, CHUNK, COLUMNS).to(tl.float32)
    return tl.sum(rows * rows, 1)


@triton.jit(do_not_specialize=["sequences", "length"])
def prepare_chunks(
    q, k, p, g, beta, A_log, dt_bias, cu_seqlens, spans, pairs, scaled, factors, o, scale, lower_bound, sequences,
    length, H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr, BK: tl.constexpr,
    COLUMNS: tl.constexpr, PRECISION: tl.constexpr, ERASE: tl.constexpr, NORMALIZE: tl.constexpr, GATE: tl.constexpr,
    BETA_RANGE: tl.constexpr, WRITES: tl.constexpr, SECOND: tl.constexpr, PROBE_FIRST: tl.constexpr,
):  # fmt: skip
    cell = tl.program_id(0).to(tl.int64)
    slot, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    if cu_seqlens is not None and o is not None:
        found, first, unused = unused_tokens(cu_seqlens, slot, sequences, length, CHUNK)
        if found:
            clear_tokens(o + (first * HV + head) * V, unused, HV, V)
    _, start, _, tokens = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
    if tokens <= 0:
        return
    token = tl.arange(0, CHUNK)
    real, gates = token < tokens, start * HV + head
    steps = tl.zeros([CHUNK], tl.float32)
    if g is not None and scaled is None:
        steps = log_decay(tl.load(g + gates + token * HV, real, 0), A_log, dt_bias, head, head, lower_bound, GATE)[0]
        steps = tl.where(real, steps * LOG2_E, 0)
    strength = tl.full([CHUNK], 1, tl.float32)
    if beta is not None:
        strength = write_strength(tl.load(beta + gates + token * HV, real, 0), BETA_RANGE)[0]
    strength = tl.where(real, strength, 0)
    key_head = (start * H + head // (HV // H)) * K
    q, k, probes = q + key_head, k + key_head, None if p is None else p + key_head
    query_norm = tl.full([CHUNK], 1, tl.float32)
    key_norm, key_squares = query_norm, query_norm
    if scaled is None:
        overlaps, reads, lengths = gram_matrices(q, k, probes, tokens, H, K, CHUNK, BK, PRECISION, NORMALIZE)
        key_squares = diagonal(overlaps)
    elif ERASE and p is None:
        key_squares = squared_lengths(k, tokens, H, K, CHUNK, COLUMNS)
    if NORMALIZE:
        query_squares = diagonal(lengths) if scaled is None else squared_lengths(q, tokens, H, K, CHUNK, COLUMNS)
        query_norm, key_norm = tl.rsqrt(query_squares + NORM_EPS), tl.rsqrt(key_squares + NORM_EPS)
        key_squares *= key_norm * key_norm
    probe_norm = key_norm if WRITES == 1 else -key_norm
    if not SECOND:
        tl.store(factor_row(factors, cell, tiles.BETA, CHUNK), strength)
        tl.store(factor_row(factors, cell, tiles.QUERY_NORM, CHUNK), query_norm)
        tl.store(factor_row(factors, cell, tiles.KEY_NORM, CHUNK), key_norm)

    causal, earlier = token[:, None] >= token[None, :], token[:, None] > token[None, :]
    if scaled is None:
        total = tl.cumsum(steps, 0)
        seen = tl.sum(tl.where(token[None, :] == token[:, None] - 1, total[None, :], 0), 1) if PROBE_FIRST else total
        if not SECOND:
            last = tl.sum(tl.where(token == CHUNK - 1, total, 0))
            tl.store(factor_row(factors, cell, tiles.LOG_DECAY, CHUNK), total)
            tl.store(factor_row(factors, cell, tiles.READ, CHUNK), scale * query_norm * tl.exp2(total))
            tl.store(factor_row(factors, cell, tiles.PROBE, CHUNK), -probe_norm * tl.exp2(seen))
            tl.store(factor_row(factors, cell, tiles.WRITE, CHUNK), key_norm * tl.exp2(last - total))
            tl.store(factor_row(factors, cell, tiles.CARRY, CHUNK), tl.exp2(last))
        between = decay_between(total[:, None], total[None, :], causal) * key_norm[None, :]
    else:
        overlaps, reads = prepare_channels(
            q, k, probes, g + gates * K, A_log, dt_bias, spans, scaled, factors, cell, head, tokens, lower_bound,
            scale * query_norm, probe_norm, key_norm, H, HV, K, CHUNK, BK, COLUMNS, PRECISION, GATE, ERASE, WRITES,
            SECOND, PROBE_FIRST,
        )  # fmt: skip
        between = tl.where(causal, key_norm[None, :], 0)

    if ERASE or scaled is not None:  # otherwise the scans make this matrix faster than they could read it
        store_operand(pairs, 2 * cell + 1, reads * between * (scale * query_norm)[:, None], 0, CHUNK)
    if ERASE:
        if PROBE_FIRST and scaled is None:
            between = decay_between(seen[:, None], total[None, :], earlier)
        overlaps = tl.where(earlier, overlaps * between * probe_norm[:, None], 0)
        ROUNDS: tl.constexpr = pairs.dtype.element_ty != tl.float32
        if SECOND:
            solved = -overlaps
        elif ROUNDS:  # Unit keys bound the inverse, so float16's three more bits are safe to use.
            solved = solve(overlaps, strength, "fp16" if NORMALIZE else "bf16")
        else:
            solved = solve(overlaps, strength, PRECISION)
        if ROUNDS and p is None:
            solved = balance_rounding(solved, overlaps, strength, key_squares, pairs)
        store_operand(pairs, 2 * cell, solved, 0, CHUNK)
