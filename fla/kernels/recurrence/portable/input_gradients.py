"""The last steps of the backward pass: back through the norms and the gates' activations."""

import triton
import triton.language as tl

from fla.kernels.common.gates import log_decay, write_strength
from fla.kernels.common.varlen import locate_chunk, unused_tokens
from fla.kernels.recurrence.portable.gradients import (
    BETA_TERM,
    GROUP,
    PROBE_TERM,
    READ_TERM,
    RUNTIME,
    WARPS,
    WRITE_TERM,
    term_row,
    through_norm,
)
from fla.kernels.recurrence.portable.tiles import clear_tokens, load_tokens, shifted, store_tokens


@triton.jit(do_not_specialize=RUNTIME)
def norm_gradients(
    q, k, cu_seqlens, dq, dk, sequences, length,
    H: tl.constexpr, K: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Takes dq and dk through the norm in place, where no program of `key_gradients` saw a whole row."""
    _, start, _, tokens = locate_chunk(cu_seqlens, tl.program_id(0) // H, sequences, length, TOKENS)
    head = (start * H + tl.program_id(0) % H) * K
    for side in tl.static_range(2):
        x, dx = (q, dq) if side == 0 else (k, dk)
        gradient = load_tokens(dx + head, tokens, 0, H, K, TOKENS, COLUMNS).to(tl.float32)
        gradient = through_norm(gradient, load_tokens(x + head, tokens, 0, H, K, TOKENS, COLUMNS))
        store_tokens(dx + head, gradient, tokens, 0, H, K)


@triton.jit(do_not_specialize=RUNTIME)
def gate_gradients(
    terms, g, beta, A_log, dt_bias, cu_seqlens, dq, dk, dp, db, dv, dg, d_beta, sums, lower_bound, sequences, length,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr, PARTS: tl.constexpr,
    GATE: tl.constexpr, BETA_RANGE: tl.constexpr, BY_CHANNEL: tl.constexpr, PROBE_FIRST: tl.constexpr,
    ERASE: tl.constexpr, BY_WARP: tl.constexpr,
):  # fmt: skip
    """Sums the terms into dg, undoes the activations, and zeroes the gradients of tokens outside every sequence."""
    cell = tl.program_id(0).to(tl.int64)
    slot, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    token = tl.arange(0, CHUNK)
    if BY_WARP:
        terms += cell * (WARPS * CHUNK)
    if cu_seqlens is not None:
        found, first, unused = unused_tokens(cu_seqlens, slot, sequences, length, CHUNK)
        if found:
            clear_tokens(dv + (first * HV + head) * V, unused, HV, V)
            clear_tokens(dq + (first * H + head % H) * K, unused, H, K)
            clear_tokens(dk + (first * H + head % H) * K, unused, H, K)
            if dp is not None:
                clear_tokens(dp + (first * H + head % H) * K, unused, H, K)
            if db is not None:
                clear_tokens(db + (first * H + head % H) * K, unused, H, K)
            if BY_CHANNEL:
                clear_tokens(dg + (first * HV + head) * K, unused, HV, K)
            elif g is not None:
                tl.store(dg + (first + token) * HV + head, 0, unused)
            if beta is not None:
                tl.store(d_beta + (first + token) * HV + head, 0, unused)
    _, start, _, tokens = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
    real, gates = token < tokens, (start + token) * HV + head
    if beta is not None:
        _strength, slope = write_strength(tl.load(beta + gates, real, 0), BETA_RANGE)
        tl.store(d_beta + gates, slope * tl.load(term_row(terms, cell, BETA_TERM, PARTS, CHUNK), real, 0), real)
    if g is not None and not BY_CHANNEL:
        later = tl.zeros([CHUNK], tl.float32)
        earlier = later
        for write in tl.static_range(1 if db is None else 2):
            own = cell + write * tl.num_programs(0)
            for group in tl.static_range(0 if ERASE or BY_WARP else 1, 1 + PARTS):
                later += tl.load(term_row(terms, own, GROUP * group + READ_TERM, PARTS, CHUNK), tokens > 0, 0)
                if PROBE_FIRST:
                    later += shifted(term_row(terms, own, GROUP * group + PROBE_TERM, PARTS, CHUNK), 1, tokens > 0)
                if group > 0:
                    earlier += shifted(term_row(terms, own, GROUP * group + WRITE_TERM, PARTS, CHUNK), -1, real)
        for warp in tl.static_range(WARPS if BY_WARP else 0):
            later += tl.load(term_row(terms, cell, GROUP * (1 + PARTS) + warp, PARTS, CHUNK), tokens > 0, 0)
        total = tl.where(real, tl.cumsum(later, 0, reverse=True) + tl.cumsum(earlier, 0), 0)
        _decay, by_x, by_rate = log_decay(tl.load(g + gates, real, 0), A_log, dt_bias, head, head, lower_bound, GATE)
        tl.store(dg + gates, total * by_x, real)
        if sums is not None:
            tl.store(sums + 2 * cell, tl.sum(total * by_rate))
            tl.store(sums + 2 * cell + 1, tl.sum(total * by_x))
