"""One block of PaTH, whose M_t is I - beta_t w_t w_t^T.

With A the inverse of I + beta tril(W W^T, -1), token t takes `own[t, s]` of w_t from key s of the block, and
`older[t]` from each channel of an older key:

    own = A beta tril(W K^T, -1)        older = A beta W        along = tril(Q W^T)
    scores = Q K^T - along own          edges = Q - along older, K - own^T W        transition = I - W^T older

Nearly parallel w amplify the rounding of these operands, so every matmul is a precise one.
"""

import triton
import triton.language as tl

from fla.kernels.attention_variants.blocks import (
    BLOCK,
    SIZES,
    load_tokens,
    locate_block,
    matrix_at,
    row_dots,
    store_tokens,
)
from fla.kernels.attention_variants.carried.tree import is_passed, node_at, operand_at
from fla.kernels.attention_variants.triangular import precise_dot, unit_inverse


@triton.jit
def _lower(x, DIAGONAL: tl.constexpr):
    return tl.where(tl.arange(0, BLOCK)[:, None] + DIAGONAL >= tl.arange(0, BLOCK)[None, :], x, 0.0)


@triton.jit
def _load_strengths(beta, token, kv_head, is_real, KV_HEADS: tl.constexpr):
    return tl.load(beta + (token + tl.arange(0, BLOCK)) * KV_HEADS + kv_head, is_real, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=SIZES)
def path_blocks(
    q, k, w, beta, edges, transitions, scores, inverses,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
):  # fmt: skip
    """`inverses` gets A."""
    head, cell, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    if start >= count:
        return
    position, key, channel = start + tl.arange(0, BLOCK), first_key + start, tl.arange(0, K_TILE)
    w_tile = load_tokens(w, key, head // GROUP, position < count, H // GROUP, K, K_TILE)
    strength = _load_strengths(beta, key, head // GROUP, position < count, H // GROUP)
    inverse = unit_inverse(_lower(strength[:, None] * precise_dot(w_tile, tl.trans(w_tile)), -1))
    if inverses is not None:
        tl.store(matrix_at(inverses, cell, BLOCK, BLOCK), inverse)
    solved = inverse * strength[None, :]

    k_tile = load_tokens(k, key, head // GROUP, position < count, H // GROUP, K, K_TILE)
    own = precise_dot(solved, _lower(precise_dot(w_tile, tl.trans(k_tile)), -1))
    tl.store(operand_at(edges, 1, cell, K_TILE), (k_tile - precise_dot(tl.trans(own), w_tile)).to(k_tile.dtype))
    q_tile = load_tokens(q, first_query + start, head, (position >= past) & (position < count), H, K, K_TILE)
    along = _lower(precise_dot(q_tile, tl.trans(w_tile)), 0)
    tl.store(matrix_at(scores, cell, BLOCK, BLOCK), tl.dot(q_tile, tl.trans(k_tile)) - precise_dot(along, own))
    older = precise_dot(solved, w_tile)
    tl.store(operand_at(edges, 0, cell, K_TILE), (q_tile - precise_dot(along, older)).to(q_tile.dtype))
    identity = tl.where(channel[:, None] == channel[None, :], 1.0, 0.0)
    tl.store(node_at(transitions, cell, 0, 0, K_TILE, True), identity - precise_dot(tl.trans(w_tile), older))


@triton.jit(do_not_specialize=SIZES)
def path_block_gradients(
    q, k, w, beta, inverses, d_edges, d_transitions, d_scores, dq, dk, dw, d_beta,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
):  # fmt: skip
    """dk, dw and `d_beta` have a head for each query head. `own_source` is the gradient of what A multiplies."""
    head, cell, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    if start >= count:
        return
    position, key, query = start + tl.arange(0, BLOCK), first_key + start, first_query + start
    is_real, is_query = position < count, (position >= past) & (position < count)
    q_tile = load_tokens(q, query, head, is_query, H, K, K_TILE)
    k_tile = load_tokens(k, key, head // GROUP, is_real, H // GROUP, K, K_TILE)
    w_tile = load_tokens(w, key, head // GROUP, is_real, H // GROUP, K, K_TILE)
    strength = _load_strengths(beta, key, head // GROUP, is_real, H // GROUP)[:, None]
    inverse = tl.load(matrix_at(inverses, cell, BLOCK, BLOCK))
    d_pairs = tl.load(matrix_at(d_scores, cell, BLOCK, BLOCK)).to(k_tile.dtype)
    dq_edge, dk_edge = tl.load(operand_at(d_edges, 0, cell, K_TILE)), tl.load(operand_at(d_edges, 1, cell, K_TILE))
    along_transposed = tl.trans(_lower(precise_dot(q_tile, tl.trans(w_tile)), 0))

    # Through `own`. The gradients of `along` and of the overlaps W W^T are summed with the opposite sign.
    reads = _lower(precise_dot(w_tile, tl.trans(k_tile)), -1)
    d_own = -precise_dot(w_tile, tl.trans(dk_edge), precise_dot(along_transposed, d_pairs))
    own_source = _lower(precise_dot(tl.trans(inverse), d_own), -1)
    d_strength = row_dots(own_source, reads)
    own = precise_dot(inverse, strength * reads)
    dk_tile = precise_dot(tl.trans(strength * own_source), w_tile, tl.dot(tl.trans(d_pairs), q_tile))
    store_tokens(dk, dk_edge + dk_tile, key, head, is_real, H, K)
    d_overlaps, d_along = precise_dot(own_source, tl.trans(own)), precise_dot(d_pairs, tl.trans(own))
    dw_tile = precise_dot(strength * own_source, k_tile, -precise_dot(own, dk_edge))

    # Through `older`.
    is_used = is_passed(start // BLOCK, 0, tl.cdiv(count, BLOCK))
    d_transition = tl.load(node_at(d_transitions, cell, 0, 0, K_TILE, True), is_used, 0.0)
    older = precise_dot(inverse, strength * w_tile)
    d_along = -_lower(precise_dot(dq_edge, tl.trans(older), d_along), 0)
    store_tokens(dq, dq_edge + precise_dot(d_along, w_tile, tl.dot(d_pairs, k_tile)), query, head, is_query, H, K)
    dw_tile = precise_dot(tl.trans(d_along), q_tile, dw_tile - precise_dot(older, tl.trans(d_transition)))
    d_older = -precise_dot(w_tile, d_transition, precise_dot(along_transposed, dq_edge))
    older_source = precise_dot(tl.trans(inverse), d_older)
    d_overlaps = -_lower(precise_dot(older_source, tl.trans(older), d_overlaps), -1)

    d_written = precise_dot(d_overlaps, w_tile, older_source)  # of beta W
    d_strength += row_dots(d_written, w_tile)
    dw_tile = precise_dot(tl.trans(strength * d_overlaps), w_tile, dw_tile + strength * d_written)
    store_tokens(dw, dw_tile, key, head, is_real, H, K)
    tl.store(d_beta + (first_key + position) * H + head, d_strength.to(d_beta.dtype.element_ty), is_real)
