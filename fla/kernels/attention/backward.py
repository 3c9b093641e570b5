"""The backward pass. Each program owns what it writes, so there are no atomics and every run gives the same bits.

With P the probabilities and `deltas` each query's dO . O, the logits' gradient is P * (dO V^T - deltas).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention import tiles
from fla.kernels.attention.indexing import (
    SIZES,
    is_chosen,
    is_edge,
    is_visible,
    last_token,
    load_rows,
    load_totals,
    locate_keys,
    locate_queries,
    query_rows,
    seen_keys,
    store_rows,
)
from fla.kernels.attention.problem import Problem
from fla.kernels.common.gates import LOG2_E
from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.common.varlen import count_slots, locate_chunk


@triton.jit(do_not_specialize=SIZES)
def attention_query_gradients(
    q, k, v, totals, chosen, cu_queries, cu_keys, lengths, o, log_sums, do, dq, deltas, d_totals,
    k_entry, k_token, k_head, v_entry, v_token, v_head,
    scale, sequences, slots, query_tokens, key_tokens, all_queries, all_keys, window, ahead,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    HEADS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, POOL: tl.constexpr,
):  # fmt: skip
    """A program takes one tile of queries, and writes their dq, `deltas` and share of `d_totals`."""
    TOKENS: tl.constexpr = ROWS // HEADS
    head_block = tl.program_id(0) // slots
    slot = slots - 1 - tl.program_id(0) % slots
    sequence, first_query, _, remaining = locate_chunk(cu_queries, slot, sequences, query_tokens, TOKENS)
    if remaining <= 0:
        return
    entry, column, count = locate_keys(cu_keys, lengths, None, sequence, key_tokens)
    kv_head, token, head, exists = query_rows(head_block, remaining, GROUP, HEADS, ROWS)
    first = count - remaining
    last = tl.minimum(first + TOKENS, count) - 1
    low, high = seen_keys(first, last, count, window, ahead)
    column, high = column // POOL, high // POOL

    row = (first_query + token) * H + head
    statistic = head.to(tl.int64) * all_queries + first_query + token
    q_tile = load_rows(q + row * K, exists, K, K_TILE)
    do_tile = load_rows(do + row * V, exists, V, V_TILE)
    delta = tl.sum(do_tile.to(tl.float32) * load_rows(o + row * V, exists, V, V_TILE).to(tl.float32), 1)
    tl.store(deltas + statistic, delta, exists)
    log_sum = tl.load(log_sums + statistic, exists, float("inf"))
    if totals is not None:
        first_key = entry * key_tokens + column
        has_key = exists & (first + token >= 0)
        own, own_rest = load_totals(totals, head, first_key + first + token, has_key, all_keys)
        d_own = tl.zeros([ROWS], tl.float32)
    k += entry * k_entry + kv_head.to(tl.int64) * k_head
    v += entry * v_entry + kv_head.to(tl.int64) * v_head
    dq_tile = tl.zeros([ROWS, K_TILE], tl.float32)

    for start in range(low // KEYS * KEYS, high, KEYS):
        key = start + tl.arange(0, KEYS)
        is_read = (key >= low) & (key < high)
        k_tile = load_rows(k + (column + key) * k_token, is_read, K, K_TILE)
        v_tile = load_rows(v + (column + key) * v_token, is_read, V, V_TILE)
        logits = tl.dot(q_tile, tl.trans(k_tile)) * (scale * LOG2_E) - log_sum[:, None]
        if totals is not None:  # a tile has one head
            theirs, their_rest = load_totals(totals, head_block, first_key + key, is_read, all_keys)
            logits += (own[:, None] - theirs[None, :]) + (own_rest[:, None] - their_rest[None, :])
        if chosen is not None:
            is_kept = is_chosen(chosen, (first_query + token)[:, None], exists[:, None], start,
                                tl.arange(0, KEYS)[None, :], all_queries, key_tokens, KEYS)  # fmt: skip
            logits = tl.where(is_kept, logits, float("-inf"))
        if is_edge(first, last, last_token(start, POOL), last_token(start + KEYS - 1, POOL), count, window, ahead):
            visible = is_visible(first + token[:, None], last_token(key, POOL)[None, :], count, window, ahead)
            logits = tl.where(visible, logits, float("-inf"))
        d_logits = tl.exp2(logits) * (tl.dot(do_tile, tl.trans(v_tile)) - delta[:, None])
        if totals is not None:
            d_own += tl.sum(d_logits, 1)
        dq_tile = tl.dot(d_logits.to(k_tile.dtype), k_tile, dq_tile)

    store_rows(dq + row * K, dq_tile * scale, exists, K)
    if totals is not None:
        tl.store(d_totals + head.to(tl.int64) * all_keys + first_key + first + token, d_own, has_key)


@triton.jit(do_not_specialize=SIZES)
def attention_key_gradients(
    q, k, v, totals, chosen, cu_queries, cu_keys, lengths, log_sums, do, deltas, dk, dv, d_totals,
    k_entry, k_token, k_head, v_entry, v_token, v_head,
    scale, sequences, slots, query_tokens, key_tokens, all_queries, all_keys, window, ahead,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    HEADS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, POOL: tl.constexpr,
):  # fmt: skip
    """A program takes one tile of keys, and sums dk and dv over `HEADS` query heads. Either may be None."""
    head_block = tl.program_id(0) // slots
    slot = tl.program_id(0) % slots
    sequence, first_key, before, remaining = locate_chunk(cu_keys, slot, sequences, key_tokens, KEYS * POOL)
    if remaining <= 0:
        return
    first_query, queries = locate_queries(cu_queries, sequence, query_tokens)
    entry, column, count = locate_keys(cu_keys, lengths, None, sequence, key_tokens)
    first = count - remaining
    if POOL > 1:  # tiles start at the first real token, and not at the padding
        column, first, remaining = column // POOL, before // POOL, (count - before) // POOL
        first_key = entry * (key_tokens // POOL + 1) + column + first
    oldest, newest = last_token(first, POOL), last_token(first + KEYS - 1, POOL)
    lane = tl.arange(0, KEYS)
    key, exists = first + lane, lane < remaining
    is_real = exists & (key >= 0)
    past = count - queries
    low = tl.maximum(tl.maximum(oldest - ahead, past), 0)
    high = tl.where(newest >= 0, tl.minimum(newest + window, count), 0)

    kv_head = (head_block * HEADS // GROUP).to(tl.int64)
    k_tile = load_rows(k + entry * k_entry + kv_head * k_head + (column + key) * k_token, is_real, K, K_TILE)
    if dk is not None:
        v_tile = load_rows(v + entry * v_entry + kv_head * v_head + (column + key) * v_token, is_real, V, V_TILE)
        dk_tile = tl.zeros([KEYS, K_TILE], tl.float32)
    if dv is not None:
        dv_tile = tl.zeros([KEYS, V_TILE], tl.float32)
    if totals is not None:  # a program has one head
        own, own_rest = load_totals(totals, head_block, first_key + lane, is_real, all_keys)
        d_own = tl.zeros([KEYS], tl.float32)

    for step in range(tl.cdiv(tl.maximum(high - low, 0), ROWS) * HEADS):
        head, start = head_block * HEADS + step % HEADS, low + step // HEADS * ROWS
        position = start + tl.arange(0, ROWS)
        is_read = position < high
        query = first_query + (position - past)
        statistic = head.to(tl.int64) * all_queries + query
        q_tile = load_rows(q + (query * H + head) * K, is_read, K, K_TILE)
        do_tile = load_rows(do + (query * H + head) * V, is_read, V, V_TILE)
        log_sum = tl.load(log_sums + statistic, is_read, 0.0)
        logits = tl.dot(k_tile, tl.trans(q_tile)) * (scale * LOG2_E) - log_sum[None, :]
        if totals is not None:
            theirs, their_rest = load_totals(totals, head, first_key + (position - first), is_read, all_keys)
            logits += (theirs[None, :] - own[:, None]) + (their_rest[None, :] - own_rest[:, None])
        if chosen is not None:
            is_kept = is_chosen(chosen, query[None, :], is_read[None, :], first, lane[:, None], all_queries, key_tokens,
                                KEYS)  # fmt: skip
            logits = tl.where(is_kept, logits, float("-inf"))
        if is_edge(start, start + ROWS - 1, oldest, newest, count, window, ahead) | (start + ROWS > high):
            visible = is_visible(position[None, :], last_token(key, POOL)[:, None], count, window, ahead)
            logits = tl.where(visible & is_read[None, :], logits, float("-inf"))
        weights = tl.exp2(logits)
        if dv is not None:
            dv_tile = tl.dot(weights.to(do_tile.dtype), do_tile, dv_tile)
        if dk is not None:
            delta = tl.load(deltas + statistic, is_read, 0.0)
            d_logits = weights * (tl.dot(v_tile, tl.trans(do_tile)) - delta[None, :])
            if totals is not None:
                d_own += tl.sum(d_logits, 1)
            dk_tile = tl.dot(d_logits.to(q_tile.dtype), q_tile, dk_tile)

    row = (first_key + lane) * (H // HEADS) + head_block
    if dv is not None:
        store_rows(dv + row * V, dv_tile, exists, V)
    if dk is not None:
        store_rows(dk + row * K, dk_tile * scale, exists, K)
        if totals is not None:
            as_key = d_totals + (H + head_block).to(tl.int64) * all_keys + first_key + lane
            tl.store(as_key, d_own, is_real)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    totals: Tensor | None,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    o: Tensor,
    log_sums: Tensor,
    do: Tensor,
    scale: float,
    window: int | None,
    causal: bool,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    deltas: Tensor,
    d_totals: Tensor,
) -> None:
    """Fills the gradients. `d_totals` [2, H, ...] gets the sums of the logits' gradient by query, and by key."""
    x = Problem(q, k, v, totals, cu_queries, cu_keys, lengths, None, scale, window, causal)
    launch_gradients(x, o, log_sums, do, dq, dk, dv, deltas, d_totals)


def launch_gradients(
    x: Problem,
    o: Tensor,
    log_sums: Tensor,
    do: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor | None,
    deltas: Tensor,
    d_totals: Tensor,
) -> None:
    """`backward` for a `Problem`. `dv` may be None."""
    q, k, v, (cu_queries, cu_keys, _) = x.q, x.k, x.v, x.layout
    inputs, do = (q, k, v, x.totals, x.chosen, *x.layout), do.contiguous()
    constants = x.constants | {"K_TILE": tiles.padded(x.key_width), "V_TILE": tiles.padded(x.value_width)}
    constants["POOL"] = x.pool

    tile = tiles.query_gradients_tile(x)
    heads = x.heads_in_tile(tile.rows)
    slots = count_slots(len(q), q.shape[1], cu_queries, tile.rows // heads)
    launch(
        attention_query_gradients, slots * k.shape[2] * ceil_div(x.group, heads),
        *inputs, o, log_sums, do, dq, deltas, d_totals, *x.strides, *x.sizes(slots),
        **constants, HEADS=heads, ROWS=tile.rows, KEYS=tile.keys, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip

    tile = tiles.key_gradients_tile(x)
    slots = count_slots(len(k), x.key_tokens, cu_keys, tile.keys * x.pool)
    # Too few programs would leave SMs idle. Each query head then gets its own, and their results are summed.
    heads = x.group if x.totals is None and slots * k.shape[2] >= 3 * x.gpu.sms else 1
    dk_parts, dv_parts = dk, dv
    if heads < x.group:
        allocate = q.new_empty if cu_keys is None and x.pool == 1 else q.new_zeros
        dk_parts = allocate((*k.shape[:3], x.group, x.key_width), dtype=torch.float32)
        dv_parts = None if dv is None else allocate((*v.shape[:3], x.group, x.value_width), dtype=torch.float32)
    is_one_pass = dv is None or tiles.fits_both_key_gradients(x)
    passes = [(dk_parts, dv_parts)] if is_one_pass else [(dk_parts, None), (None, dv_parts)]
    for outputs in passes:
        launch(
            attention_key_gradients, slots * (x.heads // heads),
            *inputs, log_sums, do, deltas, *outputs, d_totals, *x.strides, *x.sizes(slots),
            **constants, HEADS=heads, ROWS=tile.rows, KEYS=tile.keys, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    if heads < x.group:
        dk.copy_(dk_parts.sum(3))
        if dv is not None and dv_parts is not None:
            dv.copy_(dv_parts.sum(3))
