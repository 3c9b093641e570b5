"""`scan_forward` and `scan_backward` for the delta rule with a decay per channel.

One group of four warps loads, and two carry 64 values of the state each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from fla.kernels.common.triton_internals import reinterpret, tma_load, tma_store
from fla.kernels.recurrence.hopper.scan import FREE, LOADED, locate_step
from fla.kernels.recurrence.hopper.state_io import load_state, locate, state_ends, store_state
from fla.kernels.recurrence.hopper.tiles import (
    CHUNK,
    NARROW,
    SIZE,
    TILE,
    VECTOR,
    WIDE,
    add_matmul,
    by_column,
    factor_table,
    finish,
    flipped,
    indices,
    narrow,
    new_squares,
    operand,
    square,
    start_matmul,
    widen,
)
from fla.kernels.recurrence.hopper.tma import (
    SQUARE_BYTES,
    TABLE_BOX,
    TABLE_BYTES,
    arrive,
    expecting,
    fetch_head,
    fetch_matrix,
    new_barriers,
    publish,
    retire,
    send_tokens,
    sync,
    wait_for,
)
from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.portable.segments import SEGMENT_SIZES


@gluon.jit
def stage_of(stages, step):
    """The decayed keys, probes and queries; W and P; v or dO; and the factors."""
    return [buffers.index(step % buffers.shape[0]) for buffers in stages]


@gluon.jit
def load(sources, place, with_values, stages, barriers, HV: gl.constexpr, REVERSE: gl.constexpr, READS: gl.constexpr):
    v, scaled, pairs, factors = sources
    STAGES: gl.constexpr = stages[0].shape[0]
    for step in range(gl.cdiv(place[3], CHUNK)):
        token, left, cell = locate_step(place, step, HV, REVERSE)
        keys, probes, queries, solved, reads, values, table = stage_of(stages, step)
        wait_for(barriers, FREE, step - STAGES)
        sync()  # or a late warp could miss a whole phase of that barrier
        loaded = expecting(barriers, LOADED, step, (7 + 3 * READS) * SQUARE_BYTES + TABLE_BYTES)
        fetch_matrix(scaled, 3 * cell + 1, loaded, keys)
        fetch_matrix(scaled, 3 * cell + 2, loaded, probes)
        fetch_matrix(pairs, 2 * cell, loaded, solved)
        if READS:
            fetch_matrix(scaled, 3 * cell, loaded, queries)
            fetch_matrix(pairs, 2 * cell + 1, loaded, reads)
        fetch_head(v, token, left * with_values, place[0], loaded, values)
        tma_load(factors, [cell * tiles.FACTORS, 0], loaded, table)


@gluon.jit
def chunk_decay(table):
    by_channel = reinterpret(table, gl.float32, [tiles.FACTORS * CHUNK // SIZE, SIZE], VECTOR)
    return by_column(by_channel, tiles.READ * CHUNK // SIZE, WIDE, 0, SIZE)


@gluon.jit
def wait_until_sent():
    tma.store_wait(0)
    sync()


@gluon.jit
def send_rows(target, cell, rows, buffer, HALF: gl.constexpr):
    """Stores a group's rows of a cell's matrix."""
    wait_until_sent()
    buffer.store(rows)
    publish()
    for column in gl.static_range(buffer.shape[1] // 64):
        tma_store(target, [cell * SIZE + 64 * HALF, 64 * column], square(buffer, column))


@gluon.jit
def step_forward(state, stage, targets, cell, out, HALF: gl.constexpr):
    """Returns the next state, and the output if it is wanted."""
    keys, probes, queries, solved, reads, values, table = stage
    o, states, errors = targets
    entering = narrow(state)
    if states is not None:
        send_rows(states, cell, entering, out, HALF)
    state *= chunk_decay(table)
    error = add_matmul(operand(entering, NARROW), flipped(probes), widen(flipped(square(values, HALF)).load(NARROW)))
    if o is not None:
        error, seen = warpgroup_mma_wait(
            0, deps=[error, start_matmul(operand(entering, NARROW), flipped(queries), NARROW)]
        )
    else:
        error = finish(error)
        seen = error
    beta = by_column(factor_table(table), tiles.BETA, NARROW)
    error = finish(add_matmul(operand(error * beta, NARROW), flipped(solved), error))
    written, rounded = narrow(error * beta), narrow(error)
    state = add_matmul(operand(written, WIDE), keys, state)
    if errors is not None:
        send_rows(errors, cell, rounded, square(out, 0), HALF)
    if o is not None:
        return warpgroup_mma_wait(0, deps=[state, add_matmul(operand(written, NARROW), flipped(reads), seen)])
    else:
        return finish(state), seen


@gluon.jit
def step_back(state, stage, targets, cell, out, HALF: gl.constexpr):
    """Returns the gradients of the state that entered the chunk, and of the values."""
    keys, probes, queries, solved, reads, d_out, table = stage
    _, d_states, d_written = targets
    leaving, own_d_out = narrow(state), flipped(square(d_out, HALF))
    if d_states is not None:
        send_rows(d_states, cell, leaving, out, HALF)
    state *= chunk_decay(table)
    total = add_matmul(own_d_out, reads, start_matmul(operand(leaving, NARROW), flipped(keys), NARROW))
    total, state = warpgroup_mma_wait(0, deps=[total, add_matmul(own_d_out, queries, state)])
    beta = by_column(factor_table(table), tiles.BETA, NARROW)
    total = finish(add_matmul(operand(total * beta, NARROW), solved, total))
    d_values, rounded = total * beta, narrow(total)
    state = add_matmul(operand(d_values, WIDE), probes, state)
    if d_written is not None:
        send_rows(d_written, cell, rounded, square(out, 0), HALF)
    return finish(state), d_values


@gluon.jit
def scan(
    targets, ends, transition, place, stages, outs, barriers, HALF: gl.constexpr, HV: gl.constexpr,
    REVERSE: gl.constexpr, V_FIRST: gl.constexpr,
):  # fmt: skip
    state, out = load_state(ends, HALF, V_FIRST), outs.index(HALF)
    transitions, transition_index = transition
    if transitions is not None:
        row, column = indices(64, SIZE, WIDE)
        state = gl.where((transition_index >= 0) & (row + 64 * HALF == column), 1.0, state)
    for step in range(gl.cdiv(place[3], CHUNK)):
        token, left, cell = locate_step(place, step, HV, REVERSE)
        wait_for(barriers, LOADED, step)
        if REVERSE:
            state, by_token = step_back(state, stage_of(stages, step), targets, cell, out, HALF)
        else:
            state, by_token = step_forward(state, stage_of(stages, step), targets, cell, out, HALF)
        if targets[1] is None:  # otherwise the second square of `out` is free already
            tma.store_wait(0)
        sync()
        arrive(barriers, FREE, step)
        if targets[0] is not None:
            flipped(square(out, 1)).store(narrow(by_token))
            publish()
            send_tokens(targets[0], token, left, place[0] * SIZE + 64 * HALF, square(out, 1))
    store_state(ends, state, HALF, V_FIRST)
    if transitions is not None:
        store_state((transitions, transition_index, transitions, transition_index), state, HALF, True)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*SEGMENT_SIZES, "has_first", "has_last"])
def scan_by_channel(
    first_state, last_state, has_first, has_last, at_cuts, v, scaled, pairs, factors, cu_seqlens, o, states, errors,
    transitions, sequences, length, cuts, span, longest, HV: gl.constexpr, REVERSE: gl.constexpr, V_FIRST: gl.constexpr,
):  # fmt: skip
    """In REVERSE, `v` is dO, and `o`, `states` and `errors` take dV, dS and Z.

    Without any of those three it finds the segments' maps. Going forward, a second program then takes M.
    """
    MAPS: gl.constexpr = o is None and states is None
    READS: gl.constexpr = REVERSE or o is not None
    PARTS: gl.constexpr = 1 if transitions is None else 2
    STAGES: gl.constexpr = 2 if READS else 3
    program = gl.program_id(0)
    finds_transition, head, run = program % PARTS == 1, program // PARTS % HV, program // (PARTS * HV)
    sequence, start, tokens, slot, opening, closing = locate(
        cu_seqlens, run, sequences, length, cuts, span, longest, transitions is not None
    )
    from_cut, to_cut = (closing, opening) if REVERSE else (opening, closing)
    idle = (sequence < 0) | (finds_transition & (from_cut < 0))  # a first segment starts from its true state
    tokens, at_cut = gl.where(idle, 0, tokens), gl.where(idle, -1, to_cut * HV + head)
    ends = state_ends(first_state, last_state, has_first, has_last, at_cuts, sequence, head, from_cut, to_cut, HV)
    if MAPS:
        ends = first_state, gl.where(from_cut < 0, ends[1], -1), at_cuts, gl.where(finds_transition, -1, at_cut)
    transition = transitions, gl.where(finds_transition, at_cut, -1)
    keys = gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, SIZE], TILE)
    solved = new_squares(STAGES)
    stages = (
        keys,
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, SIZE], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, SIZE], TILE) if READS else keys,
        solved,
        new_squares(STAGES) if READS else solved,
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, SIZE], TILE),
        gl.allocate_shared_memory(gl.float32, [STAGES, tiles.FACTORS, CHUNK], TABLE_BOX),
    )
    outs = gl.allocate_shared_memory(gl.bfloat16, [2, 64, SIZE], TILE)
    barriers = new_barriers(STAGES, 1), new_barriers(STAGES, 2)
    publish()
    place, sources, targets = (head, 0, start, tokens, slot), (v, scaled, pairs, factors), (o, states, errors)
    gl.warp_specialize(
        [
            (load, (sources, place, gl.where(finds_transition, 0, 1), stages, barriers, HV, REVERSE, READS)),
            (scan, (targets, ends, transition, place, stages, outs, barriers, 0, HV, REVERSE, V_FIRST)),
            (scan, (targets, ends, transition, place, stages, outs, barriers, 1, HV, REVERSE, V_FIRST)),
        ],
        [4, 4],
        [232, 232],
    )
    retire(barriers[LOADED])
    retire(barriers[FREE])
