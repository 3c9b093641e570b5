"""Softmax attention between two blocks, with an optional gate and window, for forgetting, wall and PaTH attention.

Logits are in base 2. With P the probabilities and delta each query's dO . O, their gradient is P (dO V^T - delta).
The key kernels hold tiles transposed. `by_query` hands them two vectors for each cell, which they load without a mask.
"""

import triton
import triton.language as tl

from fla.kernels.attention.indexing import LOWEST
from fla.kernels.attention_variants import gates
from fla.kernels.attention_variants.blocks import BLOCK, last_dot, softmax_step, vector_at
from fla.kernels.attention_variants.gates import PARTS, SO_FAR, TO_COME
from fla.kernels.common.gates import LOG2_E

_SHIFT, _DELTA, _VECTORS = (tl.constexpr(n) for n in range(3))


@triton.jit
def own_logits(scores, scale, gate_sums, cell, keys, window, TRANSPOSED: tl.constexpr):
    """Scales, gates and masks the scores of a block for itself, of which `keys` tokens are real."""
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    query, key = columns if TRANSPOSED else rows, rows if TRANSPOSED else columns
    logits = scores * (scale * LOG2_E)
    if gate_sums is not None:
        logits += gates.sums_within(gate_sums, cell) * (-1 if TRANSPOSED else 1)
    return tl.where((query >= key) & (query - key < window) & (key < keys), logits, float("-inf"))


@triton.jit
def _windowed(logits, blocks_apart, window, WINDOWED: tl.constexpr, TRANSPOSED: tl.constexpr):
    if WINDOWED:
        rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
        age = columns - rows if TRANSPOSED else rows - columns
        logits = tl.where(age < window - tl.cast(blocks_apart, tl.int32) * BLOCK, logits, float("-inf"))
    return logits


@triton.jit
def gates_so_far(gate_sums, cell):
    if gate_sums is None:
        return 0.0
    else:
        return tl.load(vector_at(gate_sums, cell, SO_FAR, PARTS))


@triton.jit
def _earlier_logits(q_tile, k_tile, scale, gate_sums, block_totals, cell, key_cell, window, WINDOWED: tl.constexpr):
    """Returns the logits for an earlier block but for the queries' share of the gate, and the blocks' between."""
    logits, between = tl.dot(q_tile, tl.trans(k_tile)) * (scale * LOG2_E), 0.0
    if gate_sums is not None:
        logits += tl.load(vector_at(gate_sums, key_cell, TO_COME, PARTS))[None, :]
        between = gates.sums_between(block_totals, key_cell, cell)
    return _windowed(logits, cell - key_cell, window, WINDOWED, False), between


@triton.jit
def nothing_attended(V_TILE: tl.constexpr):
    """The weighted sum of no values, and the running maximum and the denominator that go with it."""
    return tl.zeros([BLOCK, V_TILE], tl.float32), tl.full([BLOCK], LOWEST, tl.float32), tl.zeros([BLOCK], tl.float32)


@triton.jit
def attend(sums, peak, total, logits, v_tile, offset=None):
    weights, shrink, peak, total = softmax_step(logits, peak, total, offset)
    return last_dot(weights, v_tile, sums * shrink[:, None]), peak, total


@triton.jit
def attend_to_earlier(
    sums, peak, total, q_tile, k_tile, v_tile, scale, so_far, gate_sums, block_totals, cell, key_cell, window,
    WINDOWED: tl.constexpr,
):  # fmt: skip
    logits, between = _earlier_logits(q_tile, k_tile, scale, gate_sums, block_totals, cell, key_cell, window, WINDOWED)
    return attend(sums, peak, total, logits, v_tile, None if gate_sums is None else so_far + between)


@triton.jit
def hand_to_keys(by_query, cell, shift, delta):
    """`shift` turns the logits for earlier blocks into log2 of probabilities. It is infinite for padding."""
    tl.store(vector_at(by_query, cell, _SHIFT, _VECTORS), shift)
    tl.store(vector_at(by_query, cell, _DELTA, _VECTORS), delta)


@triton.jit
def add_query_gradients(
    dq_tile, d_sum, q_tile, k_tile, v_tile, do_tile, shift, delta, scale, gate_sums, block_totals, cell, key_cell,
    window, WINDOWED: tl.constexpr,
):  # fmt: skip
    """Adds an earlier block's share to dq, which lacks the scale, and to the row sums of the logits' gradient."""
    logits, between = _earlier_logits(q_tile, k_tile, scale, gate_sums, block_totals, cell, key_cell, window, WINDOWED)
    d_logits = tl.exp2(logits - (shift - between)[:, None]) * (tl.dot(do_tile, tl.trans(v_tile)) - delta[:, None])
    if gate_sums is not None:
        d_sum += tl.sum(d_logits, 1)
    return last_dot(d_logits, k_tile, dq_tile), d_sum


@triton.jit
def own_key_gradients(dv_tile, logits, v_tile, do_tile, log_sum, by_query, cell):
    """For a block's transposed logits for itself: their gradient, and dv with their share."""
    weights = tl.exp2(logits - log_sum[None, :])
    delta = tl.load(vector_at(by_query, cell, _DELTA, _VECTORS))
    d_logits = weights * (tl.dot(v_tile, tl.trans(do_tile)) - delta[None, :])
    return d_logits, tl.dot(weights.to(do_tile.dtype), do_tile, dv_tile)


@triton.jit
def gates_to_come(gate_sums, cell):
    if gate_sums is None:
        return 0.0
    else:
        return tl.load(vector_at(gate_sums, cell, TO_COME, PARTS))


@triton.jit
def add_key_gradients(
    dk_tile, dv_tile, d_sum, q_tile, k_tile, v_tile, do_tile, by_query, scale, to_come, block_totals, cell, query_cell,
    window, WINDOWED: tl.constexpr,
):  # fmt: skip
    """Adds a later block's share to dk, which lacks the scale, to dv, and to the keys' sums of the logits' gradient."""
    shift = tl.load(vector_at(by_query, query_cell, _SHIFT, _VECTORS))
    delta = tl.load(vector_at(by_query, query_cell, _DELTA, _VECTORS))
    logits = tl.dot(k_tile, tl.trans(q_tile)) * (scale * LOG2_E) - shift[None, :]
    reads = tl.dot(v_tile, tl.trans(do_tile))
    if block_totals is not None:
        logits += (to_come + gates.sums_between(block_totals, cell, query_cell))[:, None]
    weights = tl.exp2(_windowed(logits, query_cell - cell, window, WINDOWED, True))
    dv_tile = tl.dot(weights.to(do_tile.dtype), do_tile, dv_tile)
    d_logits = weights * (reads - delta[None, :])
    if block_totals is not None:
        d_sum += tl.sum(d_logits, 1)
    return last_dot(d_logits, q_tile, dk_tile), dv_tile, d_sum


@triton.jit
def finish_gate_sums(d_sums, d_block_sums, cell, as_key):
    """Takes the keys' sums of the logits' gradient off the queries', which leaves that of the gate's running sums."""
    if d_sums is not None:
        gradient = tl.load(vector_at(d_sums, cell, 0, 1)) - as_key
        tl.store(d_block_sums + cell, tl.sum(gradient, 0))
        tl.debug_barrier()  # several warps read each number
        tl.store(vector_at(d_sums, cell, 0, 1), gradient)
