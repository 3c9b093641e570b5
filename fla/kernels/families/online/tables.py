"""The rates of a chunk, unrolled into the weights of its entering states and of its errors, and their gradients.

With U <- mu U + strength k E^T and S <- alpha S + beta U, the states after t tokens are

    S_t = s_to_s[t] S + u_to_s[t] U + sum_s e_to_s[t, s] k_s E_s^T
    U_t =               u_to_u[t] U + sum_s e_to_u[t, s] k_s E_s^T

These weights follow the states' own recurrence, token by token. Nothing is divided, so a decay may be zero or negative.
`ttt` needs none of this: s_to_s is 1, and e_to_s is minus the learning rate of the token that reads.
"""

import triton
import triton.language as tl

from fla.kernels.common.chunk_decay import RUNTIME
from fla.kernels.families.online.factors import (
    PROBE,
    READ,
    WRITE,
    factor_row,
    factor_start,
    load_carries,
    load_factors,
    locate_cell,
    query_scores,
    store_carries,
    store_factors,
)
from fla.kernels.recurrence.portable.prepare import solve
from fla.kernels.recurrence.portable.tiles import gram_matrices, load_pairs, store_rows

RATES = tl.constexpr(5)  # of a token: alpha, mu, beta, the strength, and the scale of the probe. `ttt` has only its eta


@triton.jit
def load_rates(rates, index):
    own = rates + index * RATES
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), tl.load(own + 4)


@triton.jit
def table_row(tables, cell, t, CHUNK: tl.constexpr):
    """The start of row t in a stack of tables [CHUNK + 1, CHUNK]."""
    return tables + (cell.to(tl.int64) * (CHUNK + 1) + t) * CHUNK


@triton.jit(do_not_specialize=RUNTIME)
def unroll_rates(
    rates, s_tables, u_tables, history, factors, scale, cu_seqlens, sequences, length, H: tl.constexpr,
    SPAN: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Writes e_to_s, and the factors. For the backward pass, e_to_u and the other three as `history` replace those."""
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    head, tokens = locate_cell(cu_seqlens, cell, sequences, length, H, SPAN)
    if tokens <= 0:
        return
    s_to_s, u_to_s, u_to_u = 1.0, 0.0, 1.0
    e_to_s = tl.zeros([CHUNK], tl.float32)
    e_to_u, read_s, read_u, probe_s, probe_u = e_to_s, e_to_s, e_to_s, e_to_s, e_to_s
    for t in range(tokens):
        alpha, mu, beta, strength, probe_scale = load_rates(rates, head + t * H)
        tl.store(table_row(s_tables, cell, t, CHUNK) + token, e_to_s)
        if history is not None:
            tl.store(table_row(u_tables, cell, t, CHUNK) + token, e_to_u)
            kept = history + (cell.to(tl.int64) * CHUNK + t) * 3
            tl.store(kept, s_to_s)
            tl.store(kept + 1, u_to_s)
            tl.store(kept + 2, u_to_u)
        now = token == t
        probe_s, probe_u = tl.where(now, -probe_scale * s_to_s, probe_s), tl.where(now, -probe_scale * u_to_s, probe_u)
        u_to_u, e_to_u = mu * u_to_u, tl.where(now, strength, mu * e_to_u)
        s_to_s, u_to_s, e_to_s = alpha * s_to_s, alpha * u_to_s + beta * u_to_u, alpha * e_to_s + beta * e_to_u
        read_s, read_u = tl.where(now, scale * s_to_s, read_s), tl.where(now, scale * u_to_s, read_u)
    tl.store(table_row(s_tables, cell, tokens, CHUNK) + token, e_to_s)
    if factors is not None:
        store_factors(factors, cell, READ, read_s, read_u)
        store_factors(factors, cell, PROBE, probe_s, probe_u)
        store_factors(factors, cell, WRITE, e_to_s, e_to_u)
        store_carries(factors, cell, s_to_s, u_to_s, u_to_u, CHUNK)


@triton.jit
def load_table(s_tables, cell, tokens, FIRST: tl.constexpr, CHUNK: tl.constexpr):
    """A row of e_to_s for each token, from row FIRST on."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return tl.load(table_row(s_tables, cell, FIRST, CHUNK) + (rows * CHUNK + columns), rows < tokens, 0)


@triton.jit
def query_table(rates, s_tables, cell, head, tokens, H: tl.constexpr, CHUNK: tl.constexpr):
    """How each query weighs the errors. `ttt` has no `s_tables`."""
    if s_tables is None:
        token = tl.arange(0, CHUNK)
        eta = tl.load(rates + head + token * H, token < tokens, 0)
        return tl.where(token[:, None] >= token[None, :], -eta[:, None], 0)
    else:
        return load_table(s_tables, cell, tokens, 1, CHUNK)


@triton.jit
def probe_table(rates, s_tables, cell, head, tokens, H: tl.constexpr, CHUNK: tl.constexpr):
    """How each probe weighs them. It reads S before its own token."""
    token = tl.arange(0, CHUNK)
    probe_scale = tl.load(rates + (head + token * H) * RATES + RATES - 1, token < tokens, 0)
    return probe_scale[:, None] * load_table(s_tables, cell, tokens, 0, CHUNK)


@triton.jit(do_not_specialize=RUNTIME)
def weigh_pairs(
    q, k, p, rates, s_tables, pairs, factors, scale, cu_seqlens, sequences, length, H: tl.constexpr, K: tl.constexpr,
    SPAN: tl.constexpr, CHUNK: tl.constexpr, RULE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Writes P. For the delta rule W follows it, as in docs/kernels.md but with a beta of 1."""
    cell = tl.program_id(0)
    head, tokens = locate_cell(cu_seqlens, cell, sequences, length, H, SPAN)
    if tokens <= 0:
        return
    q, k, p = q + head * K, k + head * K, p + head * K
    overlaps, reads, _ = gram_matrices(q, k, p, tokens, H, K, CHUNK, 64, PRECISION, False)
    reads = query_scores(reads, scale, RULE) * query_table(rates, s_tables, cell, head, tokens, H, CHUNK)
    store_rows(pairs, 2 * cell if RULE == "delta" else cell, reads, 0, CHUNK, CHUNK)
    if RULE == "delta":
        overlaps *= probe_table(rates, s_tables, cell, head, tokens, H, CHUNK)
        store_rows(pairs, 2 * cell + 1, solve(overlaps, tl.full([CHUNK], 1, tl.float32), PRECISION), 0, CHUNK, CHUNK)
    if RULE == "ttt":  # its only factor
        last_eta = tl.load(rates + head + (tokens - 1) * H)
        tl.store(factor_row(factors, cell, WRITE, CHUNK), tl.where(tl.arange(0, CHUNK) < tokens, -last_eta, 0))


@triton.jit(do_not_specialize=RUNTIME)
def eta_gradients(
    d_tables, d_factors, d_eta, cu_seqlens, sequences, length, H: tl.constexpr, SPAN: tl.constexpr, CHUNK: tl.constexpr
):
    """The gradients of the learning rates of `ttt`."""
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    head, tokens = locate_cell(cu_seqlens, cell, sequences, length, H, SPAN)
    if tokens <= 0:
        return
    d_reads = tl.where(token[:, None] >= token[None, :], load_pairs(d_tables, cell, CHUNK).to(tl.float32), 0)
    d_last = tl.sum(tl.load(factor_row(d_factors, cell, WRITE, CHUNK)))
    tl.store(d_eta + head + token * H, -tl.sum(d_reads, 1) - tl.where(token == tokens - 1, d_last, 0), token < tokens)


@triton.jit(do_not_specialize=RUNTIME)
def rate_gradients(
    rates, s_tables, u_tables, history, d_tables, d_factors, d_rates, scale, cu_seqlens, sequences, length,
    H: tl.constexpr, SPAN: tl.constexpr, CHUNK: tl.constexpr, PROBED: tl.constexpr,
):  # fmt: skip
    """Runs `unroll_rates` backwards."""
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    head, tokens = locate_cell(cu_seqlens, cell, sequences, length, H, SPAN)
    if tokens <= 0:
        return
    d_s_to_s, d_u_to_s, d_u_to_u = load_carries(d_factors, cell, CHUNK)
    d_e_to_s, d_e_to_u = load_factors(d_factors, cell, WRITE, CHUNK)
    d_read, d_probe = factor_start(d_factors, cell, READ, CHUNK), factor_start(d_factors, cell, PROBE, CHUNK)
    d_rows = d_tables + cell.to(tl.int64) * ((2 if PROBED else 1) * CHUNK * CHUNK) + token
    for step in range(tokens):
        t = tokens - 1 - step
        alpha, mu, beta, strength, probe_scale = load_rates(rates, head + t * H)
        kept = history + (cell.to(tl.int64) * CHUNK + t) * 3
        s_to_s, u_to_s, u_to_u = tl.load(kept), tl.load(kept + 1), tl.load(kept + 2)  # all five are before the token
        e_to_s = tl.load(table_row(s_tables, cell, t, CHUNK) + token)
        e_to_u = tl.load(table_row(u_tables, cell, t, CHUNK) + token).to(tl.float32)

        d_s_to_s += scale * tl.load(d_read + t)
        d_u_to_s += scale * tl.load(d_read + CHUNK + t)
        d_e_to_s += tl.load(d_rows + t * CHUNK)
        d_u_to_u += beta * d_u_to_s
        d_e_to_u += beta * d_e_to_s
        d_alpha = d_s_to_s * s_to_s + d_u_to_s * u_to_s + tl.sum(d_e_to_s * e_to_s)
        d_mu = d_u_to_u * u_to_u + tl.sum(d_e_to_u * e_to_u)
        d_beta = d_u_to_s * mu * u_to_u + tl.sum(d_e_to_s * tl.where(token == t, strength, mu * e_to_u))
        d_strength, d_probe_scale = tl.sum(tl.where(token == t, d_e_to_u, 0)), 0.0
        d_s_to_s, d_u_to_s, d_e_to_s = alpha * d_s_to_s, alpha * d_u_to_s, alpha * d_e_to_s
        d_u_to_u, d_e_to_u = mu * d_u_to_u, mu * d_e_to_u
        if PROBED:
            by_s, by_u = -tl.load(d_probe + t), -tl.load(d_probe + CHUNK + t)
            by_errors = tl.load(d_rows + (CHUNK + t) * CHUNK).to(tl.float32)
            d_probe_scale = by_s * s_to_s + by_u * u_to_s + tl.sum(by_errors * e_to_s)
            d_s_to_s += probe_scale * by_s
            d_u_to_s += probe_scale * by_u
            d_e_to_s += probe_scale * by_errors
        out = d_rates + (head + t * H) * RATES
        tl.store(out, d_alpha)
        tl.store(out + 1, d_mu)
        tl.store(out + 2, d_beta)
        tl.store(out + 3, d_strength)
        tl.store(out + 4, d_probe_scale)
