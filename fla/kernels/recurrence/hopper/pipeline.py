"""The front of `fused_forward`: one partition loads each chunk and makes its factors, and another solves it.

A chunk's q, k, v and factors hold one of three stages from their load until the scan is done with them. Its W and P
hold one of two slots.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from fla.kernels.common.triton_internals import tma_store
from fla.kernels.recurrence.hopper.factors import activate_gates, load_gates, new_table, write_factors
from fla.kernels.recurrence.hopper.tiles import (
    CHUNK,
    SIZE,
    TILE,
    new_squares,
)
from fla.kernels.recurrence.hopper.tma import (
    SQUARE_BYTES,
    arrive,
    expecting,
    fetch_whole_head,
    new_barriers,
    publish,
    retire,
    sync,
    wait_for,
)
from fla.kernels.recurrence.hopper.wy_solve import new_blocks, raw_pairs, solve, weigh_pairs
from fla.kernels.recurrence.portable import tiles

STAGES = gl.constexpr(3)
SLOTS = gl.constexpr(2)
# The barriers.
LOADED = gl.constexpr(0)
FACTORED = gl.constexpr(1)
SOLVED = gl.constexpr(2)
FREE = gl.constexpr(3)  # the scan is done with the chunk


@gluon.jit
def new_pipeline():
    """Returns the stages, the slots and the barriers."""
    stages = (
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, SIZE], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, SIZE], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, SIZE], TILE),
        new_table(STAGES),
    )
    barriers = new_barriers(STAGES, 1), new_barriers(STAGES, 1), new_barriers(SLOTS, 1), new_barriers(STAGES, 1)
    publish()
    return stages, new_squares(2 * SLOTS), barriers


@gluon.jit
def new_scratch():
    return new_squares(1).index(0), new_squares(1).index(0), new_blocks()


@gluon.jit
def retire_pipeline(pipeline):
    _stages, _slots, barriers = pipeline
    for event in gl.static_range(FREE + 1):
        retire(barriers[event])


@gluon.jit
def stage_of(pipeline, chunk):
    """q, k, v and the factors."""
    stages, _slots, _barriers = pipeline
    return [buffers.index(chunk % STAGES) for buffers in stages]


@gluon.jit
def slot_of(pipeline, chunk):
    """W and P."""
    _stages, slots, _barriers = pipeline
    return slots.index((chunk & (SLOTS - 1)) * 2), slots.index((chunk & (SLOTS - 1)) * 2 + 1)


@gluon.jit
def fetch_chunk(sources, place, pipeline, chunk, MEMBERS: gl.constexpr):
    """Starts the load of q, k and v, if there is such a chunk."""
    q, k, v = sources
    head, start, tokens, _slot = place
    _stages, _slots, barriers = pipeline
    token, left = start + chunk * CHUNK, tokens - chunk * CHUNK
    queries, keys, values, _table = stage_of(pipeline, chunk)
    loaded = expecting(barriers, LOADED, chunk, 6 * SQUARE_BYTES, left > 0)
    fetch_whole_head(k, token, left, head // MEMBERS, loaded, keys)
    fetch_whole_head(q, token, left, head // MEMBERS, loaded, queries)
    fetch_whole_head(v, token, left, head, loaded, values)


@gluon.jit
def feed(
    sources, gates, scale, factors, save, place, pipeline, H: gl.constexpr, HV: gl.constexpr,
    NORMALIZE: gl.constexpr, GATE: gl.constexpr, BETA_RANGE: gl.constexpr,
):  # fmt: skip
    """Loads each chunk and makes its factors."""
    head, start, tokens, slot = place
    _stages, _slots, barriers = pipeline
    fetch_chunk(sources, place, pipeline, 0, HV // H)
    raw_gates = load_gates(gates, start, tokens, head, HV)
    for chunk in range(gl.cdiv(tokens, CHUNK)):
        left, cell = tokens - chunk * CHUNK, (slot + chunk) * HV + head
        queries, keys, _values, table = stage_of(pipeline, chunk)
        decays = activate_gates(gates, raw_gates, left, head, GATE, BETA_RANGE)
        wait_for(barriers, LOADED, chunk)
        saved, saved_rows = factors + cell.to(gl.int64) * (tiles.FACTORS * tiles.PITCH), save * tiles.FACTORS
        write_factors(queries, keys, decays, scale, table, saved, saved_rows, NORMALIZE)
        sync()
        arrive(barriers, FACTORED, chunk)
        wait_for(barriers, FREE, chunk + 1 - STAGES)
        fetch_chunk(sources, place, pipeline, chunk + 1, HV // H)
        raw_gates = load_gates(gates, start + (chunk + 1) * CHUNK, left - CHUNK, head, HV)


@gluon.jit
def solver(pairs, save, scale, place, pipeline, scratch, HV: gl.constexpr, NORMALIZE: gl.constexpr):
    """Makes each chunk's W and P."""
    head, _start, tokens, slot = place
    _stages, _slots, barriers = pipeline
    for chunk in range(gl.cdiv(tokens, CHUNK)):
        wait_for(barriers, FACTORED, chunk)
        wait_for(barriers, FREE, chunk - SLOTS)
        queries, keys, _values, table = stage_of(pipeline, chunk)
        solved, reads = slot_of(pipeline, chunk)
        solve(weigh_pairs(raw_pairs(queries, keys), table, scale, reads, True, NORMALIZE), table, scratch, solved)
        tma.store_wait(0)  # frees the other slot
        publish()
        arrive(barriers, SOLVED, chunk)
        if save != 0:
            row = ((slot + chunk) * HV + head) * (2 * CHUNK)
            tma_store(pairs, [row, 0], solved)
            tma_store(pairs, [row + CHUNK, 0], reads)
    tma.store_wait(0)
