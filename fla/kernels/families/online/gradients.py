"""The gradients that each chunk finds alone, once the scans have written its states and errors and their gradients.

`dy` is the gradient of what the queries read, and `dz` that of what the probes add to the errors. States are stored as
[chunks, slices, V, K], with S and then U as the slices.
"""

import triton
import triton.language as tl

from fla.kernels.common.chunk_decay import RUNTIME
from fla.kernels.families.online.factors import (
    PROBE,
    READ,
    WRITE,
    factor_row,
    load_factors,
    locate_cell,
    query_scores,
    store_carries,
    store_factors,
)
from fla.kernels.families.online.tables import probe_table, query_table
from fla.kernels.recurrence.portable.tiles import inside, load_pairs, load_tokens, matmul, store_rows, store_tokens


@triton.jit
def scores(x, y, tokens, H: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr):
    """x y^T for one head of a chunk."""
    total = tl.zeros([CHUNK, CHUNK], tl.float32)
    for column in range(0, SIZE, 64):
        rows = load_tokens(y, tokens, column, H, SIZE, CHUNK, 64)
        total = matmul(load_tokens(x, tokens, column, H, SIZE, CHUNK, 64), tl.trans(rows), total, PRECISION)
    return total


@triton.jit(do_not_specialize=RUNTIME)
def pair_gradients(
    q, k, p, rates, s_tables, errors, dy, dz, d_biases, d_scores, d_tables, scale, cu_seqlens, sequences, length,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, SPAN: tl.constexpr, CHUNK: tl.constexpr, RULE: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """A pair of tokens is weighed by a score times an entry of a table. Writes the gradients of both."""
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    head, tokens = locate_cell(cu_seqlens, cell, sequences, length, H, SPAN)
    if tokens <= 0:
        return
    first = 2 * cell if RULE == "delta" else cell
    d_pairs = scores(dy + head * V, errors + head * V, tokens, H, V, CHUNK, PRECISION)
    reads = query_table(rates, s_tables, cell, head, tokens, H, CHUNK)
    store_rows(d_scores, first, scale * d_pairs * reads, 0, CHUNK, CHUNK)
    d_pairs *= query_scores(scores(q + head * K, k + head * K, tokens, H, K, CHUNK, PRECISION), scale, RULE)
    if RULE == "ttt":  # the last token's row of the table also writes the leaving bias
        for column in range(0, V, 64):
            value = column + tl.arange(0, 64)
            d_bias = tl.load(d_biases + cell.to(tl.int64) * V + value, value < V, 0)
            d_write = tl.sum(load_tokens(errors + head * V, tokens, column, H, V, CHUNK, 64) * d_bias[None, :], 1)
            d_pairs += tl.where(token[:, None] == tokens - 1, d_write[None, :], 0)
    store_rows(d_tables, first, d_pairs, 0, CHUNK, CHUNK)
    if RULE == "delta":
        d_pairs = -scores(dz + head * V, errors + head * V, tokens, H, V, CHUNK, PRECISION)
        probes = probe_table(rates, s_tables, cell, head, tokens, H, CHUNK)
        store_rows(d_scores, first + 1, d_pairs * probes, 0, CHUNK, CHUNK)
        d_pairs *= scores(p + head * K, k + head * K, tokens, H, K, CHUNK, PRECISION)
        store_rows(d_tables, first + 1, d_pairs, 0, CHUNK, CHUNK)


@triton.jit
def load_state(states, index, value, key, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr):
    """64 values from `value` on, by BK keys from `key` on."""
    values, keys = value + tl.arange(0, 64)[:, None], key + tl.arange(0, BK)[None, :]
    pointers = states + index.to(tl.int64) * (K * V) + (values * K + keys)
    return tl.load(pointers, inside(values, V, 64) & inside(keys, K, BK), 0)


@triton.jit
def through_state(
    rows, states, index, tokens, key, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr,
    BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """BK columns, from `key` on, of `rows` times a transposed state."""
    total = tl.zeros([CHUNK, BK], tl.float32)
    for value in range(0, V, 64):
        state = load_state(states, index, value, key, K, V, BK)
        total = matmul(load_tokens(rows, tokens, value, H, V, CHUNK, 64), state, total, PRECISION)
    return total


@triton.jit
def through_both_states(
    x, rows, states, factors, d_factors, cell, tokens, key, ROW: tl.constexpr, H: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The gradient of a tile x that meets S and U with the factors of ROW. Stores its share of theirs."""
    CHUNK: tl.constexpr = x.shape[0]
    BK: tl.constexpr = x.shape[1]
    by_s = tl.zeros([CHUNK, BK], tl.float32)
    by_u = by_s
    for value in range(0, V, 64):
        tile = load_tokens(rows, tokens, value, H, V, CHUNK, 64)
        by_s = matmul(tile, load_state(states, 2 * cell, value, key, K, V, BK), by_s, PRECISION)
        by_u = matmul(tile, load_state(states, 2 * cell + 1, value, key, K, V, BK), by_u, PRECISION)
    store_factors(d_factors, tl.program_id(0), ROW, tl.sum(by_s * x, 1), tl.sum(by_u * x, 1))
    factor_s, factor_u = load_factors(factors, cell, ROW, CHUNK)
    return factor_s[:, None] * by_s + factor_u[:, None] * by_u


@triton.jit
def carry_gradients(
    states, d_states, d_factors, cell, key, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr, BK: tl.constexpr
):
    s_to_s = tl.zeros([64], tl.float32)
    u_to_s, u_to_u = s_to_s, s_to_s
    for value in range(0, V, 64):
        dS = load_state(d_states, 2 * cell, value, key, K, V, BK).to(tl.float32)
        U = load_state(states, 2 * cell + 1, value, key, K, V, BK).to(tl.float32)
        s_to_s += tl.sum(dS * load_state(states, 2 * cell, value, key, K, V, BK), 1)
        u_to_s += tl.sum(dS * U, 1)
        u_to_u += tl.sum(load_state(d_states, 2 * cell + 1, value, key, K, V, BK) * U, 1)
    store_carries(d_factors, tl.program_id(0), tl.sum(s_to_s), tl.sum(u_to_s), tl.sum(u_to_u), CHUNK)


@triton.jit(do_not_specialize=RUNTIME)
def key_gradients(
    q, k, p, factors, states, d_states, errors, dy, dz, dv, d_scores, dq, dk, dp, d_factors, scale, cu_seqlens,
    sequences, length, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, SPAN: tl.constexpr,
    CHUNK: tl.constexpr, RULE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A program takes BK channels of a chunk. Without `dp`, the keys are the probes, and dk holds both gradients."""
    PARTS: tl.constexpr = (K + BK - 1) // BK
    cell, key = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * BK
    head, tokens = locate_cell(cu_seqlens, cell, sequences, length, H, SPAN)
    if tokens <= 0:
        return
    errors, dy, dz = errors + head * V, dy + head * V, dz + head * V
    queries = load_tokens(q + head * K, tokens, key, H, K, CHUNK, BK)
    keys = load_tokens(k + head * K, tokens, key, H, K, CHUNK, BK)
    d_reads = load_pairs(d_scores, 2 * cell if RULE == "delta" else cell, CHUNK)
    if RULE == "ttt":
        d_queries = scale * through_state(dy, states, cell, tokens, key, H, K, V, CHUNK, BK, PRECISION)
    else:
        d_queries = through_both_states(
            queries, dy, states, factors, d_factors, cell, tokens, key, READ, H, K, V, PRECISION
        )
    store_tokens(dq + head * K, matmul(d_reads, keys, d_queries, PRECISION), tokens, key, H, K)

    if RULE == "ttt":
        d_keys = through_state(errors, d_states, cell, tokens, key, H, K, V, CHUNK, BK, PRECISION)
        tl.store(factor_row(d_factors, tl.program_id(0), WRITE, CHUNK), tl.sum(d_keys * keys, 1))
        d_keys *= tl.load(factor_row(factors, cell, WRITE, CHUNK))[:, None]
    else:
        d_keys = through_both_states(
            keys, errors, d_states, factors, d_factors, cell, tokens, key, WRITE, H, K, V, PRECISION
        )
    d_keys = matmul(tl.trans(d_reads), queries, d_keys, PRECISION)
    if RULE == "delta":
        probes = load_tokens(p + head * K, tokens, key, H, K, CHUNK, BK)
        d_overlaps = load_pairs(d_scores, 2 * cell + 1, CHUNK)
        d_keys = matmul(tl.trans(d_overlaps), probes, d_keys, PRECISION)
        d_probes = through_both_states(
            probes, dz, states, factors, d_factors, cell, tokens, key, PROBE, H, K, V, PRECISION
        )
        d_probes = matmul(d_overlaps, keys, d_probes, PRECISION)
        if dp is None:
            d_keys += d_probes
        else:
            store_tokens(dp + head * K, d_probes, tokens, key, H, K)
    else:  # a key reads the entering S as it is, and the target is v - k
        index = cell if RULE == "ttt" else 2 * cell
        d_keys += through_state(dz, states, index, tokens, key, H, K, V, CHUNK, BK, PRECISION)
        d_keys -= load_tokens(dv + head * V, tokens, key, H, V, CHUNK, BK)
    store_tokens(dk + head * K, d_keys, tokens, key, H, K)
    if RULE != "ttt":
        carry_gradients(states, d_states, d_factors, cell, key, K, V, CHUNK, BK)
