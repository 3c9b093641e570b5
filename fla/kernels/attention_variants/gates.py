"""A log forget gate for each head, whose sum between a key and a query is added to their logit.

Across blocks that sum has three parts, none of which can cancel another: from the key to the end of its block, the
blocks between, and from the start of the query's block to the query. So a logit gains one number for its row and one
for its column. Within a block, running sums are subtracted as a rounded part and a rest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention_variants.blocks import BLOCK, SIZES, Blocks, locate_block, vector_at
from fla.kernels.common.gates import LOG2_E

# The vectors of a cell of `gate_sums`.
SO_FAR, SO_FAR_REST, TO_COME, PARTS = (tl.constexpr(n) for n in range(4))
_LOWEST_GATE = tl.constexpr(-1e4)  # forgets as much as -inf does, and keeps the sums finite
_LANES = tl.constexpr(128)


@triton.jit
def log2_gates(gates):
    return tl.where(gates < _LOWEST_GATE, _LOWEST_GATE, gates) * LOG2_E


@triton.jit(do_not_specialize=SIZES)
def sum_gates(
    gate, gate_sums, block_sums,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
):  # fmt: skip
    head, cell, first_key, _, _, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    position = start + tl.arange(0, BLOCK)
    gates = tl.load(gate + (first_key + position) * H + head, position < count, 0.0)
    steps = log2_gates(gates.to(tl.float32)).to(tl.float64)
    so_far, total = tl.cumsum(steps, 0), tl.sum(steps, 0)
    rounded = so_far.to(tl.float32)
    tl.store(vector_at(gate_sums, cell, SO_FAR, PARTS), rounded)
    tl.store(vector_at(gate_sums, cell, SO_FAR_REST, PARTS), (so_far - rounded.to(tl.float64)).to(tl.float32))
    tl.store(vector_at(gate_sums, cell, TO_COME, PARTS), (total - so_far).to(tl.float32))
    tl.store(block_sums + cell, total)


@triton.jit
def sums_between(block_totals, early_cell, late_cell):
    return (tl.load(block_totals + late_cell - 1) - tl.load(block_totals + early_cell)).to(tl.float32)


@triton.jit
def sums_within(gate_sums, cell):
    """[queries, keys] for one block."""
    rounded = tl.load(vector_at(gate_sums, cell, SO_FAR, PARTS))
    rest = tl.load(vector_at(gate_sums, cell, SO_FAR_REST, PARTS))
    return (rounded[:, None] - rounded[None, :]) + (rest[:, None] - rest[None, :])


@triton.jit(do_not_specialize=SIZES)
def gate_gradients(
    d_sums, d_block_sums, d_gate,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
):  # fmt: skip
    """A gate gets the gradients of the running sums from its token on. `d_block_sums` adds those up by block."""
    head, cell, first_key, _, _, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    blocks_left, later = tl.cdiv(count - start, BLOCK), tl.zeros([_LANES], tl.float32)
    for first in range(1, blocks_left, _LANES):
        ahead = first + tl.arange(0, _LANES)
        later += tl.load(d_block_sums + cell + ahead, ahead < blocks_left, 0.0)
    position = start + tl.arange(0, BLOCK)
    own = tl.load(vector_at(d_sums, cell, 0, 1), position < count, 0.0)
    gradient = tl.sum(later, 0) + (tl.sum(own, 0) - tl.cumsum(own, 0) + own)
    tl.store(d_gate + (first_key + position) * H + head, gradient.to(d_gate.dtype.element_ty), position < count)


def summed(x: Blocks, gate: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """`gate_sums`, and `block_totals`: the running sums over the blocks of each batch entry and head, in float64."""
    if gate is None:
        return None, None
    gate_sums, block_sums = x.workspace(x.cells, PARTS.value, BLOCK.value), x.workspace(x.cells, dtype=torch.float64)
    x.launch(sum_gates, gate.contiguous(), gate_sums, block_sums, num_warps=1)
    return gate_sums, block_sums.view(-1, x.row_slots).cumsum(1)


def gradient_workspaces(x: Blocks, gate: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """`d_sums` and `d_block_sums`."""
    return (None, None) if gate is None else (x.workspace(x.cells, BLOCK.value), x.workspace(x.cells))
