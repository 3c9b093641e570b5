"""Forgetting attention: softmax attention with a scalar gate, which costs these kernels one addition for each logit."""

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention_variants import gates, softmax
from fla.kernels.attention_variants.blocks import (
    BLOCK,
    SIZES,
    Blocks,
    blocks_of_readers,
    has_queries,
    load_tokens,
    locate_block,
    oldest_block,
    row_dots,
    store_tokens,
    vector_at,
)


@triton.jit(do_not_specialize=SIZES)
def forgetting_forward(
    q, k, v, gate_sums, block_totals, o, log_sums,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    WINDOWED: tl.constexpr,
):  # fmt: skip
    head, cell, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, True
    )
    if not has_queries(start, past, count):
        return
    position, everywhere, block = start + tl.arange(0, BLOCK), tl.full([BLOCK], True, tl.int1), start // BLOCK
    exists = (position >= past) & (position < count)
    q_tile = load_tokens(q, first_query + start, head, exists, H, K, K_TILE)
    sums, peak, total = softmax.nothing_attended(V_TILE)

    so_far = softmax.gates_so_far(gate_sums, cell)
    for other in range(oldest_block(start, past, count, window), block):
        k_tile = load_tokens(k, first_key + other * BLOCK, head // GROUP, everywhere, H // GROUP, K, K_TILE)
        v_tile = load_tokens(v, first_key + other * BLOCK, head // GROUP, everywhere, H // GROUP, V, V_TILE)
        sums, peak, total = softmax.attend_to_earlier(
            sums, peak, total, q_tile, k_tile, v_tile, scale, so_far, gate_sums, block_totals, cell,
            cell - block + other, window, WINDOWED,
        )  # fmt: skip

    own_keys = load_tokens(k, first_key + start, head // GROUP, position < count, H // GROUP, K, K_TILE)
    own_values = load_tokens(v, first_key + start, head // GROUP, position < count, H // GROUP, V, V_TILE)
    scores = tl.dot(q_tile, tl.trans(own_keys))
    logits = softmax.own_logits(scores, scale, gate_sums, cell, count - start, window, False)
    sums, peak, total = softmax.attend(sums, peak, total, logits, own_values)
    store_tokens(o, sums * (1 / total)[:, None], first_query + start, head, exists, H, V)
    tl.store(log_sums + head.to(tl.int64) * all_queries + first_query + position, peak + tl.log2(total), exists)


@triton.jit(do_not_specialize=SIZES)
def forgetting_query_gradients(
    q, k, v, gate_sums, block_totals, log_sums, do, by_query, d_sums, o, dq,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    WINDOWED: tl.constexpr,
):  # fmt: skip
    head, cell, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, True
    )
    if start >= count:
        return
    position, everywhere, block = start + tl.arange(0, BLOCK), tl.full([BLOCK], True, tl.int1), start // BLOCK
    exists = (position >= past) & (position < count)
    q_tile = load_tokens(q, first_query + start, head, exists, H, K, K_TILE)
    do_tile = load_tokens(do, first_query + start, head, exists, H, V, V_TILE)
    delta = row_dots(do_tile, load_tokens(o, first_query + start, head, exists, H, V, V_TILE))
    log_sum = tl.load(log_sums + head.to(tl.int64) * all_queries + first_query + position, exists, float("inf"))
    shift = log_sum - softmax.gates_so_far(gate_sums, cell)
    softmax.hand_to_keys(by_query, cell, shift, delta)
    dq_tile, d_sum = tl.zeros([BLOCK, K_TILE], tl.float32), tl.zeros([BLOCK], tl.float32)

    for other in range(oldest_block(start, past, count, window), block):
        k_tile = load_tokens(k, first_key + other * BLOCK, head // GROUP, everywhere, H // GROUP, K, K_TILE)
        v_tile = load_tokens(v, first_key + other * BLOCK, head // GROUP, everywhere, H // GROUP, V, V_TILE)
        dq_tile, d_sum = softmax.add_query_gradients(
            dq_tile, d_sum, q_tile, k_tile, v_tile, do_tile, shift, delta, scale, gate_sums, block_totals, cell,
            cell - block + other, window, WINDOWED,
        )  # fmt: skip

    own_keys = load_tokens(k, first_key + start, head // GROUP, position < count, H // GROUP, K, K_TILE)
    own_values = load_tokens(v, first_key + start, head // GROUP, position < count, H // GROUP, V, V_TILE)
    scores = tl.dot(q_tile, tl.trans(own_keys))
    weights = tl.exp2(
        softmax.own_logits(scores, scale, gate_sums, cell, count - start, window, False) - log_sum[:, None]
    )
    d_logits = weights * (tl.dot(do_tile, tl.trans(own_values)) - delta[:, None])
    dq_tile = tl.dot(d_logits.to(own_keys.dtype), own_keys, dq_tile)
    store_tokens(dq, dq_tile * scale, first_query + start, head, exists, H, K)
    tl.store(vector_at(d_sums, cell, 0, 1), d_sum + tl.sum(d_logits, 1))


@triton.jit(do_not_specialize=SIZES)
def forgetting_key_gradients(
    q, k, v, gate_sums, block_totals, log_sums, do, by_query, d_sums, d_block_sums, dk, dv,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    WINDOWED: tl.constexpr,
):  # fmt: skip
    """dk and dv have a head for each query head."""
    head, cell, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    if start >= count:
        return
    key, block = start + tl.arange(0, BLOCK), start // BLOCK
    k_tile = load_tokens(k, first_key + start, head // GROUP, key < count, H // GROUP, K, K_TILE)
    v_tile = load_tokens(v, first_key + start, head // GROUP, key < count, H // GROUP, V, V_TILE)
    dk_tile, dv_tile = tl.zeros([BLOCK, K_TILE], tl.float32), tl.zeros([BLOCK, V_TILE], tl.float32)
    d_sum = tl.zeros([BLOCK], tl.float32)

    to_come = softmax.gates_to_come(gate_sums, cell)
    first_reader, end = blocks_of_readers(start, past, count, window)
    for other in range(first_reader, end):
        position = tl.arange(0, BLOCK) + other * BLOCK
        exists = (position >= past) & (position < count)
        q_tile = load_tokens(q, first_query + other * BLOCK, head, exists, H, K, K_TILE)
        do_tile = load_tokens(do, first_query + other * BLOCK, head, exists, H, V, V_TILE)
        dk_tile, dv_tile, d_sum = softmax.add_key_gradients(
            dk_tile, dv_tile, d_sum, q_tile, k_tile, v_tile, do_tile, by_query, scale, to_come, block_totals, cell,
            cell - block + other, window, WINDOWED,
        )  # fmt: skip

    has_query = (key >= past) & (key < count)
    own_queries = load_tokens(q, first_query + start, head, has_query, H, K, K_TILE)
    own_do = load_tokens(do, first_query + start, head, has_query, H, V, V_TILE)
    log_sum = tl.load(log_sums + head.to(tl.int64) * all_queries + first_query + key, has_query, float("inf"))
    scores = tl.dot(k_tile, tl.trans(own_queries))
    logits = softmax.own_logits(scores, scale, gate_sums, cell, count - start, window, True)
    d_logits, dv_tile = softmax.own_key_gradients(dv_tile, logits, v_tile, own_do, log_sum, by_query, cell)
    dk_tile = tl.dot(d_logits.to(own_queries.dtype), own_queries, dk_tile)
    store_tokens(dk, dk_tile * scale, first_key + start, head, key < count, H, K)
    store_tokens(dv, dv_tile, first_key + start, head, key < count, H, V)
    softmax.finish_gate_sums(d_sums, d_block_sums, cell, d_sum + tl.sum(d_logits, 1))


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    window: int | None,
    o: Tensor,
    log_sums: Tensor,
) -> None:
    x = Blocks(q, k, v, (cu_queries, cu_keys, lengths), scale, window)
    x.launch(
        forgetting_forward, x.q, x.k, x.v, *gates.summed(x, gate), o, log_sums,
        WINDOWED=window is not None, **x.pipelined(x.key_tile, three_to_an_sm=True),
    )  # fmt: skip


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    o: Tensor,
    log_sums: Tensor,
    do: Tensor,
    scale: float,
    window: int | None,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    d_gate: Tensor,
) -> None:
    x = Blocks(q, k, v, (cu_queries, cu_keys, lengths), scale, window)
    d_sums, d_block_sums = gates.gradient_workspaces(x, gate)
    shared = (x.q, x.k, x.v, *gates.summed(x, gate), log_sums, do.contiguous(), x.workspace(x.cells, 2, BLOCK.value))
    windowed, held = window is not None, x.key_tile + x.value_tile
    x.launch(
        forgetting_query_gradients, *shared, d_sums, o, dq, WINDOWED=windowed, **x.pipelined(held, three_to_an_sm=True)
    )
    x.launch(forgetting_key_gradients, *shared, d_sums, d_block_sums, dk, dv, WINDOWED=windowed, **x.pipelined(held))
    x.launch(gates.gate_gradients, d_sums, d_block_sums, d_gate, num_warps=1)
