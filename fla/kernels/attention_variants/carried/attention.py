"""Softmax attention over the levels of the tree, with an optional scalar gate, window and sink."""

import triton
import triton.language as tl

from fla.kernels.attention.forward import normalizer
from fla.kernels.attention_variants import softmax
from fla.kernels.attention_variants.blocks import (
    BLOCK,
    blocks_of_readers,
    has_queries,
    load_tokens,
    locate_block,
    matrix_at,
    oldest_block,
    row_dots,
    store_tokens,
    vector_at,
)
from fla.kernels.attention_variants.carried.tree import LEVEL_SIZES, carry_down, operand_at, sibling_of


@triton.jit(do_not_specialize=LEVEL_SIZES)
def carried_forward(
    carried, scores, v, gate_sums, block_totals, sink, o, log_sums, levels,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    WINDOWED: tl.constexpr,
):  # fmt: skip
    head, cell, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, True
    )
    if not has_queries(start, past, count):
        return
    position, everywhere = start + tl.arange(0, BLOCK), tl.full([BLOCK], True, tl.int1)
    block, oldest = start // BLOCK, oldest_block(start, past, count, window)
    own_scores = tl.load(matrix_at(scores, cell, BLOCK, BLOCK))
    own_values = load_tokens(v, first_key + start, head // GROUP, position < count, H // GROUP, V, V_TILE)
    logits = softmax.own_logits(own_scores, scale, gate_sums, cell, count - start, window, False)
    sums, peak, total = softmax.nothing_attended(V_TILE)
    sums, peak, total = softmax.attend(sums, peak, total, logits, own_values)

    so_far = softmax.gates_so_far(gate_sums, cell)
    for level in range(levels):
        sibling = sibling_of(block, level)
        if (sibling < block) & (sibling + (1 << level) > oldest):
            q_tile = tl.load(operand_at(carried, level, cell, K_TILE))
            for other in range(tl.maximum(sibling, oldest), sibling + (1 << level)):
                k_tile = tl.load(operand_at(carried, level, cell - block + other, K_TILE))
                v_tile = load_tokens(v, first_key + other * BLOCK, head // GROUP, everywhere, H // GROUP, V, V_TILE)
                sums, peak, total = softmax.attend_to_earlier(
                    sums, peak, total, q_tile, k_tile, v_tile, scale, so_far, gate_sums, block_totals, cell,
                    cell - block + other, window, WINDOWED,
                )  # fmt: skip

    exists = (position >= past) & (position < count)
    factor, log_sum = normalizer(peak, total, sink, head, True)
    store_tokens(o, sums * factor[:, None], first_query + start, head, exists, H, V)
    tl.store(log_sums + head.to(tl.int64) * all_queries + first_query + position, log_sum, exists)


@triton.jit(do_not_specialize=LEVEL_SIZES)
def carried_query_gradients(
    carried, transitions, v, gate_sums, block_totals, log_sums, do, by_query, d_edges, passes, d_sums, levels,
    o, deltas,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    WINDOWED: tl.constexpr, FULL: tl.constexpr,
):  # fmt: skip
    """Writes what a block's queries get from the earlier blocks, from the top level down, and `deltas` for a sink."""
    head, cell, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, True
    )
    if start >= count:
        return
    position, everywhere = start + tl.arange(0, BLOCK), tl.full([BLOCK], True, tl.int1)
    exists = (position >= past) & (position < count)
    block, blocks, oldest = start // BLOCK, tl.cdiv(count, BLOCK), oldest_block(start, past, count, window)
    statistic = head.to(tl.int64) * all_queries + first_query + position
    do_tile = load_tokens(do, first_query + start, head, exists, H, V, V_TILE)
    delta = row_dots(do_tile, load_tokens(o, first_query + start, head, exists, H, V, V_TILE))
    tl.store(deltas + statistic, delta, exists)
    shift = tl.load(log_sums + statistic, exists, float("inf")) - softmax.gates_so_far(gate_sums, cell)
    softmax.hand_to_keys(by_query, cell, shift, delta)
    gradient, d_sum = tl.zeros([BLOCK, K_TILE], tl.float32), tl.zeros([BLOCK], tl.float32)

    for level in range(levels - 1, -1, -1):
        sibling = sibling_of(block, level)
        low, high = tl.maximum(sibling, oldest), tl.minimum(sibling + (1 << level), block)
        if sibling < block:
            gradient = carry_down(gradient, carried, transitions, passes, scale, level, cell, block, blocks, FULL, 0)
        if low < high:
            q_tile = tl.load(operand_at(carried, level, cell, K_TILE))
            for other in range(low, high):
                k_tile = tl.load(operand_at(carried, level, cell - block + other, K_TILE))
                v_tile = load_tokens(v, first_key + other * BLOCK, head // GROUP, everywhere, H // GROUP, V, V_TILE)
                gradient, d_sum = softmax.add_query_gradients(
                    gradient, d_sum, q_tile, k_tile, v_tile, do_tile, shift, delta, scale, gate_sums, block_totals,
                    cell, cell - block + other, window, WINDOWED,
                )  # fmt: skip

    tl.store(operand_at(d_edges, 0, cell, K_TILE), (gradient * scale).to(d_edges.dtype.element_ty))
    if d_sums is not None:
        tl.store(vector_at(d_sums, cell, 0, 1), d_sum)


@triton.jit(do_not_specialize=LEVEL_SIZES)
def carried_key_gradients(
    carried, transitions, v, gate_sums, block_totals, log_sums, do, by_query, d_edges, passes, d_sums, levels,
    d_block_sums, scores, dv,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    WINDOWED: tl.constexpr, FULL: tl.constexpr,
):  # fmt: skip
    """Writes dv for each query head, and what a block's keys get from later blocks. `scores` become their gradient."""
    head, cell, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    if start >= count:
        return
    key, block, blocks = start + tl.arange(0, BLOCK), start // BLOCK, tl.cdiv(count, BLOCK)
    has_query = (key >= past) & (key < count)
    v_tile = load_tokens(v, first_key + start, head // GROUP, key < count, H // GROUP, V, V_TILE)
    own_do = load_tokens(do, first_query + start, head, has_query, H, V, V_TILE)
    log_sum = tl.load(log_sums + head.to(tl.int64) * all_queries + first_query + key, has_query, float("inf"))
    own_scores = scores + cell * (BLOCK * BLOCK) + (tl.arange(0, BLOCK)[:, None] + tl.arange(0, BLOCK) * BLOCK)
    logits = softmax.own_logits(tl.load(own_scores), scale, gate_sums, cell, count - start, window, True)
    d_scores, dv_tile = softmax.own_key_gradients(None, logits, v_tile, own_do, log_sum, by_query, cell)
    tl.store(own_scores, d_scores * scale)
    gradient, d_sum = tl.zeros([BLOCK, K_TILE], tl.float32), tl.sum(d_scores, 1) - tl.sum(d_scores, 0)

    to_come = softmax.gates_to_come(gate_sums, cell)
    first_reader, end = blocks_of_readers(start, past, count, window)
    for level in range(levels - 1, -1, -1):
        sibling = sibling_of(block, level)
        low, high = tl.maximum(sibling, first_reader), tl.minimum(sibling + (1 << level), end)
        if sibling > block:
            gradient = carry_down(gradient, carried, transitions, passes, scale, level, cell, block, blocks, FULL, 1)
        if low < high:
            k_tile = tl.load(operand_at(carried, level, cell, K_TILE))
            for other in range(low, high):
                position = tl.arange(0, BLOCK) + other * BLOCK
                q_tile = tl.load(operand_at(carried, level, cell - block + other, K_TILE))
                exists = (position >= past) & (position < count)
                do_tile = load_tokens(do, first_query + other * BLOCK, head, exists, H, V, V_TILE)
                gradient, dv_tile, d_sum = softmax.add_key_gradients(
                    gradient, dv_tile, d_sum, q_tile, k_tile, v_tile, do_tile, by_query, scale, to_come, block_totals,
                    cell, cell - block + other, window, WINDOWED,
                )  # fmt: skip

    tl.store(operand_at(d_edges, 1, cell, K_TILE), (gradient * scale).to(d_edges.dtype.element_ty))
    store_tokens(dv, dv_tile, first_key + start, head, key < count, H, V)
    softmax.finish_gate_sums(d_sums, d_block_sums, cell, d_sum)
