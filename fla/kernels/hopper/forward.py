"""The delta rule's forward pass in one kernel. Groups of four warps hand each chunk down a line:

`feed` loads it and works out its factors, `prepare` solves it, and one or two of `scan` carry 64 values of the state
each. A stage of shared memory belongs to one chunk from its load until the scans are done with it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fla.kernels.chunked import tiles
from fla.kernels.hopper.prepare import decay_pairs, new_scratch, read_gates, solve, start_pairs, write_factors
from fla.kernels.hopper.tiles import (
    CHUNK,
    NARROW,
    SIZE,
    SQUARE_BYTES,
    TILE,
    VECTOR,
    WIDE,
    add_product,
    arrive,
    by_column,
    carry,
    factor_table,
    fetch_tokens,
    finish,
    flipped,
    indices,
    locate,
    narrow,
    new_barriers,
    operand,
    publish,
    send_tokens,
    square,
    start_product,
    state_pointers,
    sync,
    wait_for,
    widen,
)
from fla.kernels.ragged import read_offset

STAGES = gl.constexpr(3)
SLOTS = gl.constexpr(2)  # of pair matrices
LOADED = gl.constexpr(0)  # the barriers of a stage: q and k are there
VALUES = gl.constexpr(1)
FACTORED = gl.constexpr(2)
SOLVED = gl.constexpr(3)
FREE = gl.constexpr(4)


@gluon.jit
def feed(
    q, k, v, gates, factors, scale, save, place, column, memory, barriers, H: gl.constexpr, HV: gl.constexpr,
    SCANS: gl.constexpr, NORMALIZE: gl.constexpr, GATE: gl.constexpr, BETA_RANGE: gl.constexpr, MAPS: gl.constexpr,
):  # fmt: skip
    head, start, tokens, slot = place
    queries, keys, values, tables, squares, _ = memory
    for chunk in range(gl.cdiv(tokens, CHUNK)):
        stage, token, left = chunk % STAGES, start + chunk * CHUNK, tokens - chunk * CHUNK
        loaded, with_values = barriers[LOADED].index(stage), barriers[VALUES].index(stage)
        wait_for(barriers, FREE, chunk - STAGES)
        mbarrier.expect(loaded, (2 if MAPS else 4) * SQUARE_BYTES)
        for half in gl.static_range(2):
            at = head // (HV // H) * SIZE + 64 * half
            fetch_tokens(k, token, left, at, loaded, square(keys.index(stage), half))
            if not MAPS:
                fetch_tokens(q, token, left, at, loaded, square(queries.index(stage), half))
        mbarrier.expect(with_values, SCANS * SQUARE_BYTES)
        for scan in gl.static_range(SCANS):
            target = values.index(stage * SCANS + scan)
            fetch_tokens(v, token, gl.where(column < SIZE, left, 0), head * SIZE + column + 64 * scan, with_values, target)
        decays = read_gates(gates, token, left, head, HV, GATE, BETA_RANGE)
        wait_for(barriers, LOADED, chunk)
        saved = factors + ((slot + chunk).to(gl.int64) * HV + head) * (tiles.FACTORS * tiles.PITCH)
        write_factors(
            None if MAPS else queries.index(stage), keys.index(stage), decays, scale, factor_table(tables.index(stage)),
            squares.index(stage), saved, save, NORMALIZE,
        )  # fmt: skip
        sync()
        arrive(barriers, FACTORED, chunk)


@gluon.jit
def prepare(pairs, scale, save, place, memory, scratch, barriers, HV: gl.constexpr, MAPS: gl.constexpr):
    head, _, tokens, slot = place
    queries, keys, _, tables, squares, matrices = memory
    for chunk in range(gl.cdiv(tokens, CHUNK)):
        stage = chunk % STAGES
        table = factor_table(tables.index(stage))
        solved, reads = matrices.index(chunk % SLOTS * 2), matrices.index(chunk % SLOTS * 2 + 1)
        wait_for(barriers, FACTORED, chunk)
        wait_for(barriers, FREE, chunk - SLOTS)
        started = start_pairs(None if MAPS else queries.index(stage), keys.index(stage))
        solve(decay_pairs(started, table, scale, None if MAPS else reads), table, squares.index(stage), scratch, solved)
        tma.store_wait(0)  # frees the other slot
        publish()
        arrive(barriers, SOLVED, chunk)
        if not MAPS and save != 0:
            row = ((slot + chunk) * HV + head) * (2 * CHUNK)
            tma.async_copy_shared_to_global(pairs, [row, 0], solved)
            tma.async_copy_shared_to_global(pairs, [row + CHUNK, 0], reads)
    tma.store_wait(0)


@gluon.jit
def scan(
    o, ends, place, column, memory, out, barriers, SCAN: gl.constexpr, SCANS: gl.constexpr, V_FIRST: gl.constexpr,
    MAPS: gl.constexpr,
):  # fmt: skip
    """As `scan_forward` of `chunked/scan.py`."""
    head, start, tokens, _ = place
    queries, keys, values, tables, _, matrices = memory
    first_state, run, has_first, last_state, owner, has_last = ends
    column += 64 * SCAN
    if MAPS:
        rows, columns = indices(64, SIZE, WIDE)
        state = gl.where(column - SIZE + rows == columns, 1.0, 0.0)
    else:
        pointers = state_pointers(first_state, run, column, V_FIRST)
        state = gl.load(pointers, has_first != 0, 0).to(gl.float32)

    for chunk in range(gl.cdiv(tokens, CHUNK)):
        stage = chunk % STAGES
        table, own_keys = factor_table(tables.index(stage)), keys.index(stage)
        entering = operand(state, NARROW)
        wait_for(barriers, FACTORED, chunk)
        state *= carry(table, WIDE)
        error = start_product(entering, flipped(own_keys), NARROW)
        wait_for(barriers, VALUES, chunk)
        targets = flipped(values.index(stage * SCANS + SCAN)).load(NARROW)
        error = finish(error) * by_column(table, tiles.PROBE, NARROW) + widen(targets)
        written = operand(error * by_column(table, tiles.BETA, NARROW), NARROW)
        wait_for(barriers, SOLVED, chunk)
        error = finish(add_product(written, flipped(matrices.index(chunk % SLOTS * 2)), error))
        error *= by_column(table, tiles.BETA, NARROW)
        written, update = operand(error, NARROW), operand(error * by_column(table, tiles.WRITE, NARROW), WIDE)
        state = finish(add_product(update, own_keys, state))
        if not MAPS:  # any sooner, there would not be the registers for it
            seen = start_product(entering, flipped(queries.index(stage)), NARROW)
            tma.store_wait(0)
            sync()
            seen = finish(seen) * by_column(table, tiles.READ, NARROW)
            seen = add_product(written, flipped(matrices.index(chunk % SLOTS * 2 + 1)), seen)
            flipped(out).store(narrow(finish(seen)))
        publish()
        arrive(barriers, FREE, chunk)
        if not MAPS:
            send_tokens(o, start + chunk * CHUNK, tokens - chunk * CHUNK, head * SIZE + column, out)

    if MAPS:
        gl.store(state_pointers(last_state, 2 * run, column, True), state)
    else:
        gl.store(state_pointers(last_state, owner, column, V_FIRST), state, has_last)
        tma.store_wait(0)


@gluon.jit
def clear_unused(o, offsets, sequences, length, HV: gl.constexpr):
    """Zeroes the output of the tokens outside every packed sequence."""
    first, end = read_offset(offsets, 0, length), read_offset(offsets, sequences, length)
    end, columns = gl.maximum(first, end), gl.arange(0, 1024, gl.BlockedLayout([8], [32], [4], [0]))
    for unused in range(gl.program_id(0), length - (end - first), gl.num_programs(0)):
        token = gl.where(unused < first, unused, unused + end - first).to(gl.int64)
        for column in range(0, HV * SIZE, 1024):
            gl.store(o + token * (HV * SIZE) + column + columns, 0.0, column + columns < HV * SIZE)


@gluon.jit(do_not_specialize=["sequences", "length", "segments", "has_first", "has_last", "save"])
def fused_forward(
    output, q, k, v, o, pairs, g, beta, A_log, dt_bias, offsets, factors, first_state, last_state, scale, sequences,
    length, segments, has_first, has_last, save, lower_bound,
    H: gl.constexpr, HV: gl.constexpr, SCANS: gl.constexpr, NORMALIZE: gl.constexpr, GATE: gl.constexpr,
    BETA_RANGE: gl.constexpr, V_FIRST: gl.constexpr, MAPS: gl.constexpr,
):  # fmt: skip
    """Writes `output`, which `o` describes, and if `save`, the workspaces. With MAPS, only those, to `last_state`."""
    PARTS: gl.constexpr = (4 if MAPS else 2) // SCANS
    part, head, sequence, segment, start, tokens, slot = locate(offsets, sequences, length, segments, HV, PARTS)
    if offsets is not None and not MAPS:
        clear_unused(output, offsets, sequences, length, HV)
    place, column, save = (head, start, tokens, slot), part * (64 * SCANS), gl.where(part == 0, save, 0)
    run, is_last = (sequence * segments + segment) * HV + head, (has_last != 0) & (segment == segments - 1)
    ends = first_state, run, has_first, last_state, sequence * HV + head, is_last
    memory = (
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, SIZE], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, SIZE], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES * SCANS, CHUNK, 64], TILE),
        gl.allocate_shared_memory(gl.float32, [STAGES, tiles.FACTORS * CHUNK], VECTOR),
        gl.allocate_shared_memory(gl.float32, [STAGES, CHUNK], VECTOR),
        gl.allocate_shared_memory(gl.bfloat16, [2 * SLOTS, CHUNK, CHUNK], TILE),
    )
    out, scratch = gl.allocate_shared_memory(gl.bfloat16, [SCANS, CHUNK, 64], TILE), new_scratch()
    barriers = [new_barriers(STAGES, arrivals) for arrivals in (1, 1, 1, 1, SCANS)]
    publish()
    gates = g, beta, A_log, dt_bias, lower_bound
    if SCANS == 1:
        gl.warp_specialize(
            [
                (scan, (o, ends, place, column, memory, out.index(0), barriers, 0, SCANS, V_FIRST, MAPS)),
                (prepare, (pairs, scale, save, place, memory, scratch, barriers, HV, MAPS)),
                (feed, (q, k, v, gates, factors, scale, save, place, column, memory, barriers, H, HV, SCANS, NORMALIZE, GATE, BETA_RANGE, MAPS)),
            ],
            [4, 4],
            [200, 80],
        )
    else:
        gl.warp_specialize(
            [
                (scan, (o, ends, place, column, memory, out.index(0), barriers, 0, SCANS, V_FIRST, MAPS)),
                (scan, (o, ends, place, column, memory, out.index(1), barriers, 1, SCANS, V_FIRST, MAPS)),
                (prepare, (pairs, scale, save, place, memory, scratch, barriers, HV, MAPS)),
                (feed, (q, k, v, gates, factors, scale, save, place, column, memory, barriers, H, HV, SCANS, NORMALIZE, GATE, BETA_RANGE, MAPS)),
            ],
            [4, 4, 4],
            [176, 136, 24],
        )
