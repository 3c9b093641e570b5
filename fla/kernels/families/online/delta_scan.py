"""The scans of the delta rule with momentum, for one head of a sequence.

A program carries BV rows of the transposed S and U in one tile, which stays in registers as the left operand of its
matmuls. The two alternate in groups of eight rows. A thread of a tensor core holds rows that are eight apart, so it has
a row of S and its partner in U, and adds them without any exchange.
"""

import triton
import triton.language as tl

from fla.kernels.common.chunk_decay import RUNTIME
from fla.kernels.common.varlen import locate_sequence
from fla.kernels.families.online.factors import PROBE, READ, WRITE, load_carries, load_factors
from fla.kernels.recurrence.portable.tiles import inside, load_pairs, load_tokens, matmul, store_tokens

GROUP = tl.constexpr(8)


@triton.jit
def tile_rows(first, BV: tl.constexpr):
    """Each row's channel of the values, and whether it belongs to U."""
    row = tl.arange(0, 2 * BV)[:, None]
    return first + row // (2 * GROUP) * GROUP + row % GROUP, row // GROUP % 2 == 1


@triton.jit
def add_partners(tile):
    """[2 BV, n] to [BV / GROUP, GROUP, n]."""
    return tl.sum(tl.reshape(tile, [tile.shape[0] // (2 * GROUP), 2, GROUP, tile.shape[1]]), 1)


@triton.jit
def in_both_rows(tile):
    """The sum of each pair of partners, in the places of both."""
    total = add_partners(tile)[:, None, :, :]
    return tl.reshape(tl.broadcast_to(total, [total.shape[0], 2, GROUP, tile.shape[1]]), tile.shape)


@triton.jit
def load_columns(x, tokens, rows, H: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr):
    """A column for each token, with each channel in the rows of both states."""
    value, token = rows[0], tl.arange(0, CHUNK)[None, :]
    return tl.load(x + (token * (H * V) + value), (token < tokens) & inside(value, V, value.shape[0] // 2), 0)


@triton.jit
def store_sums(x, tile, tokens, first, H: tl.constexpr, V: tl.constexpr):
    total = tl.reshape(add_partners(tile), [tile.shape[0] // 2, tile.shape[1]])
    store_tokens(x, tl.trans(total), tokens, first, H, V)


@triton.jit
def state_tile(rows, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr):
    value, key = rows[0], tl.arange(0, BK)[None, :]
    return value, key, inside(value, V, value.shape[0] // 2) & inside(key, K, BK)


@triton.jit
def load_states(S, U, owner, rows, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr):
    value, key, mask = state_tile(rows, K, V, BK)
    at = owner.to(tl.int64) * (K * V) + (key * V + value)
    return tl.load(S + at, mask & ~rows[1], 0) + tl.load(U + at, mask & rows[1], 0)


@triton.jit
def store_states(S, U, state, owner, rows, K: tl.constexpr, V: tl.constexpr):
    value, key, mask = state_tile(rows, K, V, state.shape[1])
    at = owner.to(tl.int64) * (K * V) + (key * V + value)
    tl.store(S + at, state, mask & ~rows[1])
    tl.store(U + at, state, mask & rows[1])


@triton.jit
def keep_states(states, state, cell, rows, K: tl.constexpr, V: tl.constexpr):
    """For the kernels that work on one chunk."""
    value, key, mask = state_tile(rows, K, V, state.shape[1])
    tl.store(states + cell.to(tl.int64) * (2 * K * V) + ((tl.where(rows[1], V, 0) + value) * K + key), state, mask)


@triton.jit
def weigh(tile, is_u, factors, cell, ROW: tl.constexpr):
    of_s, of_u = load_factors(factors, cell, ROW, tile.shape[1])
    return tile * tl.where(is_u, of_u[None, :], of_s[None, :])


@triton.jit(do_not_specialize=RUNTIME)
def scan_delta(
    q, k, v, p, pairs, factors, first_s, first_u, last_s, last_u, o, states, errors, cu_seqlens, sequences, length,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, CHUNK: tl.constexpr,
    PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Writes `o` and the last states, or for the backward pass each chunk's entering states and errors."""
    PARTS: tl.constexpr = (V + BV - 1) // BV
    first, owner = tl.program_id(0) % PARTS * BV, tl.program_id(0) // PARTS
    start, tokens, slot = locate_sequence(cu_seqlens, owner // H, length, CHUNK)
    rows = tile_rows(first, BV)
    state, is_u = load_states(first_s, first_u, owner, rows, K, V, BK), rows[1]
    for chunk in tl.range(tl.cdiv(tokens, CHUNK), num_stages=STAGES):
        cell, head = (slot + chunk) * H + owner % H, (start + chunk * CHUNK) * H + owner % H
        left = tokens - chunk * CHUNK
        s_to_s, u_to_s, u_to_u = load_carries(factors, cell, CHUNK)  # early, as scalars are not fetched ahead
        values = load_columns(v + head * V, left, rows, H, V, CHUNK)
        keys = load_tokens(k + head * K, left, 0, H, K, CHUNK, BK)
        probes = keys if p is None else load_tokens(p + head * K, left, 0, H, K, CHUNK, BK)
        error = in_both_rows(weigh(matmul(state, tl.trans(probes), None, PRECISION), is_u, factors, cell, PROBE))
        error += values
        error = matmul(error, tl.trans(load_pairs(pairs, 2 * cell + 1, CHUNK)), error, PRECISION)
        if o is None:
            keep_states(states, state, cell, rows, K, V)
            store_sums(errors + head * V, tl.where(is_u, 0, error), left, first, H, V)
        else:
            queries = load_tokens(q + head * K, left, 0, H, K, CHUNK, BK)
            out = weigh(matmul(state, tl.trans(queries), None, PRECISION), is_u, factors, cell, READ)
            out = matmul(tl.where(is_u, 0, error), tl.trans(load_pairs(pairs, 2 * cell, CHUNK)), out, PRECISION)
            store_sums(o + head * V, out, left, first, H, V)
        state = tl.where(is_u, u_to_u * state, in_both_rows(tl.where(is_u, u_to_s, s_to_s) * state))
        state = matmul(weigh(error, is_u, factors, cell, WRITE), keys, state, PRECISION)
    if o is not None:
        store_states(last_s, last_u, state, owner, rows, K, V)


@triton.jit(do_not_specialize=RUNTIME)
def scan_delta_backward(
    q, k, p, pairs, factors, do, d_last_s, d_last_u, d_first_s, d_first_u, d_states, dv, cu_seqlens, sequences, length,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, CHUNK: tl.constexpr,
    PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Writes dv, and the gradients of the first states and of those that leave each chunk."""
    PARTS: tl.constexpr = (V + BV - 1) // BV
    first, owner = tl.program_id(0) % PARTS * BV, tl.program_id(0) // PARTS
    start, tokens, slot = locate_sequence(cu_seqlens, owner // H, length, CHUNK)
    rows = tile_rows(first, BV)
    d_state, is_u = load_states(d_last_s, d_last_u, owner, rows, K, V, BK), rows[1]
    chunks = tl.cdiv(tokens, CHUNK)
    for step in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - step
        cell, head = (slot + chunk) * H + owner % H, (start + chunk * CHUNK) * H + owner % H
        left = tokens - chunk * CHUNK
        s_to_s, u_to_s, u_to_u = load_carries(factors, cell, CHUNK)  # early, as scalars are not fetched ahead
        d_out = load_columns(do + head * V, left, rows, H, V, CHUNK)
        keys = load_tokens(k + head * K, left, 0, H, K, CHUNK, BK)
        keep_states(d_states, d_state, cell, rows, K, V)
        d_error = in_both_rows(weigh(matmul(d_state, tl.trans(keys), None, PRECISION), is_u, factors, cell, WRITE))
        d_error = matmul(d_out, load_pairs(pairs, 2 * cell, CHUNK), d_error, PRECISION)
        d_error = matmul(d_error, load_pairs(pairs, 2 * cell + 1, CHUNK), d_error, PRECISION)
        store_sums(dv + head * V, tl.where(is_u, 0, d_error), left, first, H, V)
        d_state = tl.where(is_u, in_both_rows(tl.where(is_u, u_to_u, u_to_s) * d_state), s_to_s * d_state)
        probes = keys if p is None else load_tokens(p + head * K, left, 0, H, K, CHUNK, BK)
        d_state = matmul(weigh(d_error, is_u, factors, cell, PROBE), probes, d_state, PRECISION)
        queries = load_tokens(q + head * K, left, 0, H, K, CHUNK, BK)
        d_state = matmul(weigh(d_out, is_u, factors, cell, READ), queries, d_state, PRECISION)
    store_states(d_first_s, d_first_u, d_state, owner, rows, K, V)
