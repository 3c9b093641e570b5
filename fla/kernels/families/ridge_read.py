"""Gated KalmaNet's read of U with the mixed query, and its gradients: the additive recurrence on scaled tiles."""

import triton
import triton.language as tl

from fla.kernels.common.chunk_decay import CHUNK, RUNTIME, load_decays
from fla.kernels.common.varlen import locate_chunk
from fla.kernels.families.scaled_tiles import add_matmul, load_block, load_scaled, shrink_rows, state_size, store_wide
from fla.kernels.recurrence.portable.tiles import decay_between, load_tokens, matmul, store_tokens


@triton.jit(do_not_specialize=RUNTIME)
def read_values(
    mixed, mixed_sizes, k, v, totals, states, sizes, o, scale, cu_seqlens, sequences, length, H: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    head = start * H + cell % H
    total, _ = load_decays(totals, cell)
    queries, query_size = load_scaled(mixed, mixed_sizes, head, tokens, H, K, BK)
    keys, key_size = shrink_rows(load_tokens(k + head * K, tokens, 0, H, K, CHUNK, BK))
    between = decay_between(total[:, None], total[None, :], token[:, None] >= token[None, :])
    scores = matmul(queries, tl.trans(keys), None, "fp16") * between * key_size[None, :] * (scale * query_size)[:, None]
    for column in range(0, V, BV):
        carried = scale * query_size * tl.exp2(total) * tl.load(state_size(sizes, cell, column, V, BV))
        out = matmul(queries, load_block(states, cell, 0, column, K, V, BK, BV), None, "fp16") * carried[:, None]
        out = matmul(scores, load_tokens(v + head * V, tokens, column, H, V, CHUNK, BV), out, "bf16")
        store_tokens(o + head * V, out, tokens, column, H, V)


@triton.jit(do_not_specialize=RUNTIME)
def query_gradients(
    mixed, mixed_sizes, k, v, do, totals, states, sizes, d_mixed, d_mixed_sizes, reads, scale, cu_seqlens, sequences,
    length, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """Also writes `reads`: what flows from the entering state to each token, for the decay's gradient."""
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    head = start * H + cell % H
    total, _ = load_decays(totals, cell)
    queries, query_size = load_scaled(mixed, mixed_sizes, head, tokens, H, K, BK)
    keys, key_size = shrink_rows(load_tokens(k + head * K, tokens, 0, H, K, CHUNK, BK))
    gradient, read = tl.zeros([CHUNK, BK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for column in range(0, V, BV):
        d_out, out_size = shrink_rows(load_tokens(do + head * V, tokens, column, H, V, CHUNK, BV))
        values, value_size = shrink_rows(load_tokens(v + head * V, tokens, column, H, V, CHUNK, BV))
        image = matmul(d_out, tl.trans(load_block(states, cell, 0, column, K, V, BK, BV)), None, "fp16")
        carried = scale * out_size * tl.exp2(total) * tl.load(state_size(sizes, cell, column, V, BV))
        read += tl.sum(image * queries, 1) * carried * query_size
        weights = matmul(d_out, tl.trans(values), None, "fp16") * (value_size * key_size)[None, :]
        weights *= decay_between(total[:, None], total[None, :], token[:, None] >= token[None, :])
        gradient += add_matmul(image, carried, weights * (scale * out_size)[:, None], keys)
    store_wide(d_mixed, d_mixed_sizes, gradient, head, tokens, H, K)
    tl.store(reads + cell.to(tl.int64) * CHUNK + token, read)


@triton.jit
def net_arrivals(flows):
    """What reaches each token from earlier ones, less what leaves it for later ones."""
    token = tl.arange(0, CHUNK)
    flows = tl.where(token[:, None] < token[None, :], flows, 0)
    return tl.sum(flows, 0) - tl.sum(flows, 1)


@triton.jit
def decay_gradient(arriving, key_to_next, state_to_next):
    """Sums what crosses each step: from the entering state or a key, to a later token or the next chunk."""
    token = tl.arange(0, CHUNK)
    crossing = tl.where(token[:, None] <= token[None, :], arriving[None, :], key_to_next[None, :])
    return tl.sum(crossing, 1) + state_to_next


@triton.jit
def inner_product(
    states, d_states, cell, column, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr
):  # fmt: skip
    products = tl.zeros([32, BV], tl.float32)
    for row in tl.static_range(0, BK, 32):
        if row < K:
            state = load_block(states, cell, row, column, K, V, 32, BV).to(tl.float32)
            products += state * load_block(d_states, cell, row, column, K, V, 32, BV).to(tl.float32)
    return tl.sum(tl.sum(products, 1))


@triton.jit(do_not_specialize=RUNTIME)
def value_gradients(
    mixed, mixed_sizes, k, v, do, totals, states, sizes, d_states, d_sizes, reads, dk, dk_sizes, dv, dg, scale,
    cu_seqlens, sequences, length, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr,
    BV: tl.constexpr,
):  # fmt: skip
    """The gradients of v and g, and U's part of that of k. In a square tile, a row is a key and a column a query."""
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    head = start * H + cell % H
    total, whole = load_decays(totals, cell)
    queries, query_size = load_scaled(mixed, mixed_sizes, head, tokens, H, K, BK)
    keys, key_size = shrink_rows(load_tokens(k + head * K, tokens, 0, H, K, CHUNK, BK))
    gradient, arriving = tl.zeros([CHUNK, BK], tl.float32), tl.load(reads + cell.to(tl.int64) * CHUNK + token)
    key_to_next, state_to_next = tl.zeros([CHUNK], tl.float32), 0.0
    for column in range(0, V, BV):
        size, d_size = (
            tl.load(state_size(sizes, cell, column, V, BV)),
            tl.load(state_size(d_sizes, cell, column, V, BV)),
        )
        state_to_next += size * d_size * inner_product(states, d_states, cell, column, K, V, BK, BV)
        d_out = load_tokens(do + head * V, tokens, column, H, V, CHUNK, BV)
        values = load_tokens(v + head * V, tokens, column, H, V, CHUNK, BV)
        between = decay_between(total[None, :], total[:, None], token[:, None] <= token[None, :])
        between *= (scale * query_size)[None, :]
        scores = matmul(keys, tl.trans(queries), None, "fp16") * key_size[:, None]
        weights = matmul(values, tl.trans(d_out), None, "bf16") * between
        arriving += net_arrivals(scores * weights)
        scores = (scores * between).to(tl.bfloat16)

        d_state, leaving = load_block(d_states, cell, 0, column, K, V, BK, BV), tl.exp2(whole - total) * d_size
        d_values = matmul(keys, d_state, None, "fp16") * (key_size * leaving)[:, None]
        key_to_next += tl.sum(d_values * values, 1)
        store_tokens(dv + head * V, matmul(scores, d_out, d_values, "bf16"), tokens, column, H, V)
        small_values, value_size = shrink_rows(values)
        image = matmul(small_values, tl.trans(d_state), None, "fp16")
        gradient += add_matmul(image, value_size * leaving, weights, queries)
    store_wide(dk, dk_sizes, gradient, head, tokens, H, K)
    tl.store(
        dg + head + token * H, decay_gradient(arriving, key_to_next, tl.exp2(whole) * state_to_next), token < tokens
    )
