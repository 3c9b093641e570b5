"""The tree over a sequence's blocks: its nodes' transitions, the operands of each level, and the nodes' gradients.

A node is known by its first block and its level. `transitions` holds the nodes in order, two for each cell. Each is
[K, K] if `FULL`, and else the diagonal [1, K]. A query passes a node as q T, and a key as k T^T.
"""

import triton
import triton.language as tl

from fla.kernels.attention_variants.blocks import BLOCK, SIZES, locate_block, matrix_at
from fla.kernels.attention_variants.triangular import precise_dot

LEVEL_SIZES = [*SIZES, "level", "levels"]


@triton.jit
def sibling_of(block, level):
    return ((block >> level) ^ 1) << level


@triton.jit
def is_passed(node, level, blocks):
    """Whether the node has blocks on both sides. The transitions of the others are neither written nor read."""
    return (node > 0) & (node + (1 << level) < blocks)


@triton.jit
def node_at(transitions, first_cell, node, level, K_TILE: tl.constexpr, FULL: tl.constexpr):
    return matrix_at(transitions, 2 * (first_cell + node) + (1 << level) - 1, K_TILE if FULL else 1, K_TILE)


@triton.jit
def operand_at(carried, level, cell, K_TILE: tl.constexpr):
    """A block's tile in `carried`, or in `edges`, whose two levels are the queries and the keys."""
    return matrix_at(carried, level * tl.num_programs(0).to(tl.int64) + cell, BLOCK, K_TILE)


@triton.jit
def _times(a, b, FULL: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    if FULL:
        return precise_dot(a, tl.trans(b) if TRANSPOSED else b)
    else:
        return a * b


@triton.jit(do_not_specialize=LEVEL_SIZES)
def merge_transitions(
    transitions, level,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    FULL: tl.constexpr,
):  # fmt: skip
    """Writes the nodes of one level from those below."""
    _, cell, _, _, _, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    block = start // BLOCK
    if (block % (1 << level) == 0) & is_passed(block, level, tl.cdiv(count, BLOCK)):
        early = tl.load(node_at(transitions, cell, 0, level - 1, K_TILE, FULL))
        late = tl.load(node_at(transitions, cell, 1 << (level - 1), level - 1, K_TILE, FULL))
        tl.store(node_at(transitions, cell, 0, level, K_TILE, FULL), _times(late, early, FULL))


@triton.jit
def _carry_up(
    edges, transitions, carried, levels, cell, block, blocks, K_TILE: tl.constexpr, FULL: tl.constexpr,
    IS_KEY: tl.constexpr,
):  # fmt: skip
    tile = tl.load(operand_at(edges, IS_KEY, cell, K_TILE)).to(tl.float32)
    for level in range(levels):
        sibling = sibling_of(block, level)
        if ((block >> level) % 2 != IS_KEY) & (sibling < blocks):
            tl.store(operand_at(carried, level, cell, K_TILE), tile.to(carried.dtype.element_ty))
            if is_passed(sibling, level, blocks):
                transition = tl.load(node_at(transitions, cell - block, sibling, level, K_TILE, FULL))
                tile = _times(tile, transition, FULL, IS_KEY)


@triton.jit(do_not_specialize=LEVEL_SIZES)
def carry_operands(
    edges, transitions, carried, levels,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    FULL: tl.constexpr,
):  # fmt: skip
    _, cell, _, _, _, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    if start < count:
        _carry_up(edges, transitions, carried, levels, cell, start // BLOCK, tl.cdiv(count, BLOCK), K_TILE, FULL, 0)
        _carry_up(edges, transitions, carried, levels, cell, start // BLOCK, tl.cdiv(count, BLOCK), K_TILE, FULL, 1)


@triton.jit
def carry_down(
    gradient, carried, transitions, passes, scale, level, cell, block, blocks, FULL: tl.constexpr, IS_KEY: tl.constexpr
):
    """Takes the gradient of a block's higher levels back through its sibling, to its operand at this level.

    `passes` gets what the sibling's own gradient needs: that gradient if `FULL`, and else its share of the sum.
    """
    K_TILE: tl.constexpr = gradient.shape[1]
    sibling = sibling_of(block, level)
    if is_passed(sibling, level, blocks):
        transition = tl.load(node_at(transitions, cell - block, sibling, level, K_TILE, FULL))
        if FULL:
            tl.store(operand_at(passes, level, cell, K_TILE), (gradient * scale).to(carried.dtype.element_ty))
            factor = transition.to(carried.dtype.element_ty)
            gradient = tl.dot(gradient.to(carried.dtype.element_ty), factor if IS_KEY else tl.trans(factor))
        else:
            operand = tl.load(operand_at(carried, level, cell, K_TILE))
            share = tl.sum(gradient * operand.to(tl.float32), 0, keep_dims=True) * scale
            tl.store(matrix_at(passes, level * tl.num_programs(0).to(tl.int64) + cell, 1, K_TILE), share)
            gradient *= transition
    return gradient


@triton.jit(do_not_specialize=LEVEL_SIZES)
def transition_gradients(
    transitions, carried, passes, d_transitions, level,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    FULL: tl.constexpr,
):  # fmt: skip
    """Writes the gradients of one level's nodes, from their siblings' blocks and their parents."""
    _, cell, _, _, _, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    node, blocks = start // BLOCK, tl.cdiv(count, BLOCK)
    if (node % (1 << level) != 0) | ~is_passed(node, level, blocks):
        return
    first_cell, sibling = cell - node, sibling_of(node, level)
    parent, end = tl.minimum(node, sibling), tl.minimum(sibling + (1 << level), blocks)
    gradient = tl.zeros([K_TILE if FULL else 1, K_TILE], tl.float32)
    if is_passed(parent, level + 1, blocks):
        d_parent = tl.load(node_at(d_transitions, first_cell, parent, level + 1, K_TILE, FULL))
        other = tl.load(node_at(transitions, first_cell, sibling, level, K_TILE, FULL))
        if sibling < node:
            gradient = _times(d_parent, other, FULL, True)
        else:
            gradient = _times(tl.trans(other) if FULL else other, d_parent, FULL)
    if FULL:
        # Keys pass a later node, which gets G^T k. Queries pass an earlier one, which gets q^T G.
        left, right = tl.where(sibling < node, passes, carried), tl.where(sibling < node, carried, passes)
        for block in range(sibling, end):
            left_tile = tl.load(operand_at(left, level, first_cell + block, K_TILE))
            right_tile = tl.load(operand_at(right, level, first_cell + block, K_TILE))
            gradient = tl.dot(tl.trans(left_tile), right_tile, gradient)
    else:
        shares = matrix_at(passes, level * tl.num_programs(0).to(tl.int64) + first_cell, 1, K_TILE)
        for first in range(sibling, end, 16):
            members = first + tl.arange(0, 16)[:, None]
            gradient += tl.sum(tl.load(shares + members * K_TILE, members < end, 0.0), 0, keep_dims=True)
    tl.store(node_at(d_transitions, first_cell, node, level, K_TILE, FULL), gradient)
