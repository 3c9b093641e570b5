"""The delta rule's forward pass in one kernel. Groups of four warps hand each chunk down a line:

`feed` loads it and works out its factors, `prepare` solves it, and two of `scan` carry 64 values of the state
each. A stage of shared memory belongs to one chunk from its load until the scans are done with it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from fla.kernels.common.triton_internals import tma_store
from fla.kernels.recurrence.hopper.factors import activate_gates, load_gates, new_table, write_factors
from fla.kernels.recurrence.hopper.state_io import clear_unused, load_state, locate, state_ends, store_state
from fla.kernels.recurrence.hopper.tiles import (
    CHUNK,
    NARROW,
    SIZE,
    TILE,
    WIDE,
    add_matmul,
    by_column,
    carry,
    factor_table,
    finish,
    flipped,
    halves,
    narrow,
    new_squares,
    operand,
    square,
    start_matmul,
    widen,
)
from fla.kernels.recurrence.hopper.tma import (
    SQUARE_BYTES,
    arrive,
    expecting,
    fetch_head,
    new_barriers,
    publish,
    retire,
    send_tokens,
    sync,
    wait_for,
)
from fla.kernels.recurrence.hopper.wy_solve import new_blocks, raw_pairs, solve, weigh_pairs
from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.portable.segments import SEGMENT_SIZES

STAGES = gl.constexpr(3)
SLOTS = gl.constexpr(2)  # of pair matrices
LOADED = gl.constexpr(0)  # the barriers of a stage: q and k are there
VALUES = gl.constexpr(1)
FACTORED = gl.constexpr(2)
SOLVED = gl.constexpr(3)
FREE = gl.constexpr(4)


@gluon.jit
def stage_of(memory, chunk):
    """q, k, v and the factors."""
    stages, _pairs = memory
    return [buffers.index(chunk % STAGES) for buffers in stages]


@gluon.jit
def pairs_of(memory, chunk):
    """W and P."""
    _stages, pairs = memory
    return pairs.index(chunk % SLOTS * 2), pairs.index(chunk % SLOTS * 2 + 1)


@gluon.jit
def feed(
    sources, gates, scale, save, place, memory, barriers, H: gl.constexpr, HV: gl.constexpr, NORMALIZE: gl.constexpr,
    GATE: gl.constexpr, BETA_RANGE: gl.constexpr,
):  # fmt: skip
    q, k, v, factors = sources
    head, start, tokens, slot = place
    for chunk in range(gl.cdiv(tokens, CHUNK)):
        token, left = start + chunk * CHUNK, tokens - chunk * CHUNK
        queries, keys, values, table = stage_of(memory, chunk)
        wait_for(barriers, FREE, chunk - STAGES)
        loaded = expecting(barriers, LOADED, chunk, 4 * SQUARE_BYTES)
        fetch_head(k, token, left, head // (HV // H), loaded, keys)
        fetch_head(q, token, left, head // (HV // H), loaded, queries)
        fetch_head(v, token, left, head, expecting(barriers, VALUES, chunk, 2 * SQUARE_BYTES), values)
        decays = activate_gates(gates, load_gates(gates, token, left, head, HV), left, head, GATE, BETA_RANGE)
        wait_for(barriers, LOADED, chunk)
        saved = factors + ((slot + chunk).to(gl.int64) * HV + head) * (tiles.FACTORS * tiles.PITCH)
        write_factors(queries, keys, decays, scale, table, saved, save * tiles.FACTORS, NORMALIZE)
        sync()
        arrive(barriers, FACTORED, chunk)


@gluon.jit
def prepare(pairs, scale, save, place, memory, scratch, barriers, HV: gl.constexpr):
    head, _, tokens, slot = place
    for chunk in range(gl.cdiv(tokens, CHUNK)):
        queries, keys, _values, table = stage_of(memory, chunk)
        solved, reads = pairs_of(memory, chunk)
        wait_for(barriers, FACTORED, chunk)
        wait_for(barriers, FREE, chunk - SLOTS)
        solve(weigh_pairs(raw_pairs(queries, keys), table, scale, reads, True), table, scratch, solved)
        tma.store_wait(0)  # frees the other slot
        publish()
        arrive(barriers, SOLVED, chunk)
        if save != 0:
            row = ((slot + chunk) * HV + head) * (2 * CHUNK)
            tma_store(pairs, [row, 0], solved)
            tma_store(pairs, [row + CHUNK, 0], reads)
    tma.store_wait(0)


@gluon.jit
def read_state(state, keys, queries):
    """S k^T and S q^T. The state is rounded half by half, as there are no registers for a whole copy."""
    parts = halves(state)
    left = operand(parts[0], NARROW)
    by_key = start_matmul(left, flipped(square(keys, 0)), NARROW)
    by_query = start_matmul(left, flipped(square(queries, 0)), NARROW)
    by_key, by_query = warpgroup_mma_wait(0, deps=[by_key, by_query])
    left = operand(parts[1], NARROW)
    by_key = add_matmul(left, flipped(square(keys, 1)), by_key)
    by_query = add_matmul(left, flipped(square(queries, 1)), by_query)
    return warpgroup_mma_wait(0, deps=[by_key, by_query])


@gluon.jit
def scan(o, ends, place, memory, outs, barriers, HALF: gl.constexpr, V_FIRST: gl.constexpr):
    """As `scan_forward`."""
    head, start, tokens, _ = place
    state = load_state(ends, HALF, V_FIRST)
    for chunk in range(gl.cdiv(tokens, CHUNK)):
        queries, keys, values, factors = stage_of(memory, chunk)
        solved, reads = pairs_of(memory, chunk)
        table = factor_table(factors)
        wait_for(barriers, FACTORED, chunk)
        error, seen = read_state(state, keys, queries)
        wait_for(barriers, VALUES, chunk)
        error = error * by_column(table, tiles.PROBE, NARROW) + widen(flipped(square(values, HALF)).load(NARROW))
        seen *= by_column(table, tiles.READ, NARROW)
        state *= carry(table, WIDE)
        written = operand(error * by_column(table, tiles.BETA, NARROW), NARROW)
        wait_for(barriers, SOLVED, chunk)
        error = finish(add_matmul(written, flipped(solved), error)) * by_column(table, tiles.BETA, NARROW)
        written, update = operand(error, NARROW), operand(error * by_column(table, tiles.WRITE, NARROW), WIDE)
        seen, state = add_matmul(written, flipped(reads), seen), add_matmul(update, keys, state)
        tma.store_wait(0)
        sync()
        seen, state = warpgroup_mma_wait(0, deps=[seen, state])
        flipped(outs.index(HALF)).store(narrow(seen))
        publish()
        arrive(barriers, FREE, chunk)
        send_tokens(o, start + chunk * CHUNK, tokens - chunk * CHUNK, head * SIZE + 64 * HALF, outs.index(HALF))
    store_state(ends, state, HALF, V_FIRST)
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
    stages = (
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, SIZE], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, SIZE], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, SIZE], TILE),
        new_table(STAGES),
    )
    memory = stages, new_squares(2 * SLOTS)
    outs, scratch = new_squares(2), (new_squares(1).index(0), new_squares(1).index(0), new_blocks())
    barriers = [new_barriers(STAGES, arrivals) for arrivals in (1, 1, 1, 1, 2)]
    publish()
    sources, gates = (q, k, v, factors), (g, beta, A_log, dt_bias, lower_bound)
    gl.warp_specialize(
        [
            (scan, (o, ends, place, memory, outs, barriers, 0, V_FIRST)),
            (scan, (o, ends, place, memory, outs, barriers, 1, V_FIRST)),
            (prepare, (pairs, scale, save, place, memory, scratch, barriers, HV)),
            (feed, (sources, gates, scale, save, place, memory, barriers, H, HV, NORMALIZE, GATE, BETA_RANGE)),
        ],
        [4, 4, 4],
        [176, 136, 24],
    )
    for event in gl.static_range(FREE + 1):
        retire(barriers[event])
