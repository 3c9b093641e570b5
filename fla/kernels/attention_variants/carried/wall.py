"""One block of wall attention, whose M_t is exp(g_t) on the diagonal.

Two tokens of a block belong to one level: the highest bit in which their places differ. There the decay between them
factors through the border of the two halves, and neither factor exceeds 1, whatever the gates. Each exponent is a sum
of gates, taken as a matmul with one of the 0/1 `spans`, so none is a difference that could cancel.
"""

import triton
import triton.language as tl

from fla.kernels.attention_variants.blocks import (
    BLOCK,
    SIZES,
    last_dot,
    load_tokens,
    locate_block,
    matrix_at,
    store_tokens,
)
from fla.kernels.attention_variants.carried.tree import is_passed, node_at, operand_at
from fla.kernels.attention_variants.triangular import is_level
from fla.kernels.common.gates import DECAY_FLOOR, LOG2_E
from fla.kernels.recurrence.portable.channel_decay import FIRST_LEVEL, SO_FAR, TO_COME, decay_over
from fla.kernels.recurrence.portable.tiles import load_pairs

_LEVELS = tl.constexpr(6)


@triton.jit
def load_steps(g, token, head, is_real, H: tl.constexpr, K: tl.constexpr, K_TILE: tl.constexpr):
    gates = load_tokens(g, token, head, is_real, H, K, K_TILE).to(tl.float32)
    return tl.where(gates < DECAY_FLOOR, DECAY_FLOOR, gates) * LOG2_E


@triton.jit
def decays_over(spans, which, steps):
    """In float16, the steps change a decay by less than 2^-12."""
    return decay_over(spans, which, steps, "fp16")


@triton.jit
def own_scores(q_tile, k_tile, spans, steps):
    """The scores of a block for itself. Those above the diagonal mean nothing."""
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    pairs = tl.dot(q_tile, tl.trans(k_tile))  # right on the diagonal
    for bit in tl.range(_LEVELS, num_stages=1):
        token = tl.where((rows >> bit) % 2 == 1, q_tile, k_tile)
        operand = (token * decays_over(spans, bit + FIRST_LEVEL, steps)).to(k_tile.dtype)
        pairs = tl.where(is_level(rows, columns, bit), tl.dot(operand, tl.trans(operand)), pairs)
    return pairs


@triton.jit
def _add_step_gradients(d_steps, spans_transposed, which, d_exponents):
    return last_dot(load_pairs(spans_transposed, tl.cast(which, tl.int32), BLOCK), d_exponents, d_steps)


@triton.jit(do_not_specialize=SIZES)
def wall_blocks(
    q, k, g, spans, edges, transitions, scores,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
):  # fmt: skip
    head, cell, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    if start >= count:
        return
    position = start + tl.arange(0, BLOCK)
    q_tile = load_tokens(q, first_query + start, head, (position >= past) & (position < count), H, K, K_TILE)
    k_tile = load_tokens(k, first_key + start, head // GROUP, position < count, H // GROUP, K, K_TILE)
    steps = load_steps(g, first_key + start, head, position < count, H, K, K_TILE)
    tl.store(node_at(transitions, cell, 0, 0, K_TILE, False), tl.exp2(tl.sum(steps, 0, keep_dims=True)))
    steps = steps.to(tl.float16)
    tl.store(operand_at(edges, 0, cell, K_TILE), (q_tile * decays_over(spans, SO_FAR, steps)).to(q_tile.dtype))
    tl.store(operand_at(edges, 1, cell, K_TILE), (k_tile * decays_over(spans, TO_COME, steps)).to(k_tile.dtype))
    tl.store(matrix_at(scores, cell, BLOCK, BLOCK), own_scores(q_tile, k_tile, spans, steps))


@triton.jit(do_not_specialize=SIZES)
def wall_block_gradients(
    q, k, g, spans, spans_transposed, d_edges, d_transitions, d_scores, dq, dk, dg,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
):  # fmt: skip
    """dk has a head for each query head."""
    head, cell, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    if start >= count:
        return
    position, rows, columns = start + tl.arange(0, BLOCK), tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    is_real, is_query = position < count, (position >= past) & (position < count)
    q_tile = load_tokens(q, first_query + start, head, is_query, H, K, K_TILE)
    k_tile = load_tokens(k, first_key + start, head // GROUP, is_real, H // GROUP, K, K_TILE)
    dtype: tl.constexpr = k_tile.dtype
    steps = load_steps(g, first_key + start, head, is_real, H, K, K_TILE)
    d_total = tl.load(
        node_at(d_transitions, cell, 0, 0, K_TILE, False), is_passed(start // BLOCK, 0, tl.cdiv(count, BLOCK)), 0.0
    )
    d_steps = tl.broadcast_to(d_total * tl.exp2(tl.sum(steps, 0, keep_dims=True)), BLOCK, K_TILE)
    steps = steps.to(tl.float16)
    dq_tile = tl.load(operand_at(d_edges, 0, cell, K_TILE)) * decays_over(spans, SO_FAR, steps)
    d_steps = _add_step_gradients(d_steps, spans_transposed, SO_FAR, (dq_tile * q_tile).to(dtype))
    dk_tile = tl.load(operand_at(d_edges, 1, cell, K_TILE)) * decays_over(spans, TO_COME, steps)
    d_steps = _add_step_gradients(d_steps, spans_transposed, TO_COME, (dk_tile * k_tile).to(dtype))

    d_own = tl.load(d_scores + cell * (BLOCK * BLOCK) + rows * (BLOCK + 1))
    dq_tile += d_own * k_tile
    dk_tile += d_own * q_tile
    # A token is either a query or a key at each level, so one symmetric matrix serves both gradients.
    d_pairs = tl.load(matrix_at(d_scores, cell, BLOCK, BLOCK)).to(dtype)
    d_pairs = tl.where(rows > columns, d_pairs, tl.trans(d_pairs))
    for bit in tl.range(_LEVELS, num_stages=1):
        is_late, decays = (rows >> bit) % 2 == 1, decays_over(spans, bit + FIRST_LEVEL, steps)
        token = tl.where(is_late, q_tile, k_tile)
        d_level = tl.where(is_level(rows, columns, bit), d_pairs, 0.0).to(dtype)
        d_token = tl.dot(d_level, (token * decays).to(dtype)) * decays
        dq_tile += tl.where(is_late, d_token, 0.0)
        dk_tile += tl.where(is_late, 0.0, d_token)
        d_steps = _add_step_gradients(d_steps, spans_transposed, bit + FIRST_LEVEL, (d_token * token).to(dtype))

    store_tokens(dq, dq_tile, first_query + start, head, is_query, H, K)
    store_tokens(dk, dk_tile, first_key + start, head, is_real, H, K)
    store_tokens(dg, d_steps, first_key + start, head, is_real, H, K)
