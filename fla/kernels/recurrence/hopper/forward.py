"""The delta rule's forward pass in one kernel.

Four warps load each chunk and work out its factors, four more solve it (`pipeline.py`), and eight carry the state.
Those eight are one partition, since two would fetch their instructions twice.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from fla.kernels.recurrence.hopper.pipeline import (
    FACTORED,
    FREE,
    SOLVED,
    feed,
    new_pipeline,
    new_scratch,
    retire_pipeline,
    slot_of,
    solver,
    stage_of,
)
from fla.kernels.recurrence.hopper.state_io import clear_unused, load_state, locate, state_ends, store_state
from fla.kernels.recurrence.hopper.tiles import (
    CHUNK,
    SIZE,
    TILE,
    add_matmul,
    by_column,
    carry,
    factor_table,
    finish,
    flipped,
    halves,
    narrow,
    operand,
    square,
    start_matmul,
    widen,
)
from fla.kernels.recurrence.hopper.tma import arrive, publish, send_whole_head, sync, wait_for
from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.portable.segments import SEGMENT_SIZES

# The scan's layouts: all values by a chunk's tokens, and by the keys.
BY_TOKENS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 64, 16]))
BY_KEYS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 16]))


@gluon.jit
def read_state(state, keys, queries):
    """S k^T and S q^T. The state is rounded half by half, as there are no registers for a whole copy."""
    parts = halves(state)
    left = operand(parts[0], BY_TOKENS)
    by_key = start_matmul(left, flipped(square(keys, 0)), BY_TOKENS)
    by_query = start_matmul(left, flipped(square(queries, 0)), BY_TOKENS)
    by_key, by_query = warpgroup_mma_wait(0, deps=[by_key, by_query])
    left = operand(parts[1], BY_TOKENS)
    by_key = add_matmul(left, flipped(square(keys, 1)), by_key)
    by_query = add_matmul(left, flipped(square(queries, 1)), by_query)
    return warpgroup_mma_wait(0, deps=[by_key, by_query])


@gluon.jit
def scan_chunk(state, o, out, place, pipeline, chunk):
    """As a step of `scan_forward`."""
    head, start, tokens, _slot = place
    _stages, _slots, barriers = pipeline
    queries, keys, values, factors = stage_of(pipeline, chunk)
    solved, reads = slot_of(pipeline, chunk)
    table = factor_table(factors)
    wait_for(barriers, FACTORED, chunk)
    residual, seen = read_state(state, keys, queries)
    residual = residual * by_column(table, tiles.PROBE, BY_TOKENS) + widen(flipped(values).load(BY_TOKENS))
    seen *= by_column(table, tiles.READ, BY_TOKENS)
    state *= carry(table, BY_KEYS)
    written = operand(residual * by_column(table, tiles.BETA, BY_TOKENS), BY_TOKENS)
    wait_for(barriers, SOLVED, chunk)
    error = finish(add_matmul(written, flipped(solved), residual)) * by_column(table, tiles.BETA, BY_TOKENS)
    written, update = operand(error, BY_TOKENS), operand(error * by_column(table, tiles.WRITE, BY_TOKENS), BY_KEYS)
    seen, state = add_matmul(written, flipped(reads), seen), add_matmul(update, keys, state)
    tma.store_wait(0)
    sync()
    seen, state = warpgroup_mma_wait(0, deps=[seen, state])
    flipped(out).store(narrow(seen))
    publish()
    arrive(barriers, FREE, chunk)
    send_whole_head(o, start + chunk * CHUNK, tokens - chunk * CHUNK, head, out)
    return state


@gluon.jit
def scan(o, out, ends, place, pipeline, V_FIRST: gl.constexpr):
    _head, _start, tokens, _slot = place
    state = load_state(ends, 0, V_FIRST, LAYOUT=BY_KEYS, ROWS=SIZE)
    for chunk in range(gl.cdiv(tokens, CHUNK)):
        state = scan_chunk(state, o, out, place, pipeline, chunk)
    store_state(ends, state, 0, V_FIRST, LAYOUT=BY_KEYS)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*SEGMENT_SIZES, "has_first", "has_last", "save"])
def fused_forward(
    output, q, k, v, o, pairs, g, beta, A_log, dt_bias, cu_seqlens, factors, first_state, last_state, has_first,
    has_last, at_cuts, scale, lower_bound, sequences, length, cuts, span, longest, save, H: gl.constexpr,
    HV: gl.constexpr, NORMALIZE: gl.constexpr, GATE: gl.constexpr, BETA_RANGE: gl.constexpr, V_FIRST: gl.constexpr,
):  # fmt: skip
    """Writes `output`, which `o` describes, and if `save`, the workspaces."""
    head, run = gl.program_id(0) % HV, gl.program_id(0) // HV
    sequence, start, tokens, slot, opening, closing = locate(cu_seqlens, run, sequences, length, cuts, span, longest)
    if cu_seqlens is not None:
        clear_unused(output, cu_seqlens, sequences, length, HV * SIZE)
    place = head, start, tokens, slot
    ends = state_ends(first_state, last_state, has_first, has_last, at_cuts, sequence, head, opening, closing, HV)
    pipeline, scratch, out = new_pipeline(), new_scratch(), gl.allocate_shared_memory(gl.bfloat16, [CHUNK, SIZE], TILE)
    sources, gates = (q, k, v), (g, beta, A_log, dt_bias, lower_bound)
    gl.warp_specialize(
        [
            (feed, (sources, gates, scale, factors, save, place, pipeline, H, HV, NORMALIZE, GATE, BETA_RANGE)),
            (solver, (pairs, save, scale, place, pipeline, scratch, HV, NORMALIZE)),
            (scan, (o, out, ends, place, pipeline, V_FIRST)),
        ],
        [4, 8],
        [120, 176],
    )
    retire_pipeline(pipeline)
