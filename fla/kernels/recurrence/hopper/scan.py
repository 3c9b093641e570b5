"""`scan_forward` and `scan_backward` for the delta rule with a decay per head, and keys of 128 or 256.

One group of four warps loads for one or two others, and each of those carries 64 values of the state. With keys of 256
the state fills half of a group's registers, so it is rounded, read and saved 64 columns at a time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from fla.kernels.common.triton_internals import tma_load, tma_store
from fla.kernels.recurrence.hopper.state_io import load_state, locate, state_ends, store_state
from fla.kernels.recurrence.hopper.tiles import (
    CHUNK,
    NARROW,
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
    fetch_tokens,
    new_barriers,
    publish,
    retire,
    send_tokens,
    sync,
    wait_for,
)
from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.portable.segments import SEGMENT_SIZES

LOADED = gl.constexpr(0)  # the barriers of a stage
FREE = gl.constexpr(1)
VALUES = gl.constexpr(2)  # this and the next: each group loads its own values


@gluon.jit
def locate_step(place, step, HV: gl.constexpr, REVERSE: gl.constexpr):
    """Returns the chunk's first token, the tokens from there on, and its cell."""
    head, _, start, tokens, slot = place
    chunk = (tokens - 1) // CHUNK - step if REVERSE else step
    return start + chunk * CHUNK, tokens - chunk * CHUNK, (slot + chunk) * HV + head


@gluon.jit
def stage_of(stages, step):
    """k with q below it, W with P below it, and the factors. Only outputs and gradients need q and P."""
    return [buffers.index(step % buffers.shape[0]) for buffers in stages]


@gluon.jit
def load(sources, place, stages, barriers, H: gl.constexpr, HV: gl.constexpr, REVERSE: gl.constexpr):
    q, k, pairs, factors = sources
    head, _part, _start, tokens, _slot = place
    SIDES: gl.constexpr = stages[0].shape[1] // CHUNK
    K: gl.constexpr = stages[0].shape[2]
    for step in range(gl.cdiv(tokens, CHUNK)):
        token, left, cell = locate_step(place, step, HV, REVERSE)
        sides, matrices, table = stage_of(stages, step)
        wait_for(barriers, FREE, step - stages[0].shape[0])
        sync()  # or a late warp could miss a whole phase
        barrier = expecting(barriers, LOADED, step, SIDES * (K // 64 + 1) * SQUARE_BYTES + TABLE_BYTES)
        for index in gl.static_range(SIDES * K // 64):
            column = head // (HV // H) * K + index // SIDES * 64
            fetch_tokens(k if index % SIDES == 0 else q, token, left, column, barrier, square(sides, index))
        for index in gl.static_range(SIDES):
            tma_load(pairs, [(2 * cell + index) * CHUNK, 0], barrier, square(matrices, index))
        tma_load(factors, [cell * tiles.FACTORS, 0], barrier, table)


@gluon.jit
def fetch_values(own, step, GROUP: gl.constexpr, HV: gl.constexpr, REVERSE: gl.constexpr):
    values, place, column, buffers, barriers = own
    if step * CHUNK < place[3]:
        token, left, _cell = locate_step(place, step, HV, REVERSE)
        barrier = expecting(barriers, VALUES + GROUP, step, SQUARE_BYTES)
        fetch_tokens(values, token, left, column, barrier, square(buffers, step % (buffers.shape[0] // 64)))


@gluon.jit
def take_values(own, step, GROUP: gl.constexpr, HV: gl.constexpr, REVERSE: gl.constexpr):
    """The group's v or dO, as values x tokens. Later ones start to load in their place."""
    _values, _place, _column, buffers, barriers = own
    AHEAD: gl.constexpr = buffers.shape[0] // 64
    wait_for(barriers, VALUES + GROUP, step)
    tile = flipped(square(buffers, step % AHEAD)).load(NARROW)
    publish()
    fetch_values(own, step + AHEAD, GROUP, HV, REVERSE)
    return tile


@gluon.jit
def stage_out(outs, turn, tile, TRANSPOSE: gl.constexpr = False):
    """Returns the buffer that `tile` is now ready to be sent from. The buffers take turns."""
    TURNS: gl.constexpr = outs.shape[0] // 64
    buffer = square(outs, turn % TURNS)
    (flipped(buffer) if TRANSPOSE else buffer).store(tile)
    tma.store_wait(TURNS - 2)  # frees the next one
    publish()
    return buffer


@gluon.jit
def squares_of(x):
    """Each 64 columns. No data moves."""
    if x.shape[1] > 64:
        left, right = halves(x)
        return squares_of(left) + squares_of(right)
    else:
        return (gl.convert_layout(x, NARROW, assert_trivial=True),)


@gluon.jit
def read_state(state, sides):
    """S k^T and S q^T. As one matmul, they share each rounded part of the state."""
    parts = squares_of(state)
    both = finish(start_matmul(operand(parts[0], WIDE), flipped(sides.slice(0, 64, 1)), WIDE))
    for index in gl.static_range(1, state.shape[1] // 64):
        both = finish(add_matmul(operand(parts[index], WIDE), flipped(sides.slice(64 * index, 64, 1)), both))
    return squares_of(both)


@gluon.jit
def save_and_read_state(state, sides, target, row, outs, turn):
    """Sends the state to `target`, from `row` on, and returns S k^T."""
    parts = squares_of(state)
    for index in gl.static_range(state.shape[1] // 64):
        rounded, keys = narrow(parts[index]), flipped(square(sides, index * sides.shape[0] // CHUNK))
        tma_store(target, [row, 64 * index], stage_out(outs, turn + index, rounded))
        if index == 0:
            total = start_matmul(operand(rounded, NARROW), keys, NARROW)
        else:
            total = add_matmul(operand(rounded, NARROW), keys, finish(total))
    return finish(total)


@gluon.jit
def scan(
    values, targets, ends, place, memory, barriers, GROUP: gl.constexpr, HV: gl.constexpr, V: gl.constexpr,
    REVERSE: gl.constexpr, V_FIRST: gl.constexpr,
):  # fmt: skip
    """In REVERSE, `state`, `error` and `written` are the gradients dS, Z and dV."""
    stages, value_buffers, out_buffers = memory
    by_token, states, errors = targets
    head, first_part, _start, tokens, _slot = place
    K: gl.constexpr = stages[0].shape[2]
    STATE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, K, 16])
    SENDS: gl.constexpr = (by_token is not None) + (states is not None) * (K // 64 + 1)  # in a step
    part, outs = first_part + GROUP, out_buffers.index(GROUP)
    column = head * V + 64 * part
    own = values, place, column, value_buffers.index(GROUP), barriers
    for early in gl.static_range(value_buffers.shape[1] // 64):
        fetch_values(own, tokens * 0 + early, GROUP, HV, REVERSE)
    state = load_state(ends, part, V_FIRST, K, V, STATE)
    for step in range(gl.cdiv(tokens, CHUNK)):
        token, left, cell = locate_step(place, step, HV, REVERSE)
        sides, matrices, factors = stage_of(stages, step)
        keys, solved, table = sides.slice(0, CHUNK), square(matrices, 0), factor_table(factors)
        row, turn = cell * V + 64 * part, step * SENDS
        wait_for(barriers, LOADED, step)
        if states is None:
            error, out = read_state(state, sides)
            out *= by_column(table, tiles.READ, NARROW)
        else:
            error = save_and_read_state(state, sides, states, row, outs, turn)
        state *= carry(table, STATE)
        given = take_values(own, step, GROUP, HV, REVERSE)
        if REVERSE:
            error *= by_column(table, tiles.WRITE, NARROW)
            error = add_matmul(operand(given, NARROW), square(matrices, 1), error)
            update = operand(widen(given) * by_column(table, tiles.READ, NARROW), STATE)
            state = add_matmul(update, sides.slice(CHUNK, CHUNK), state)
            error = warpgroup_mma_wait(1, deps=[error])
            error = add_matmul(operand(error * by_column(table, tiles.BETA, NARROW), NARROW), solved, error)
            error, state = warpgroup_mma_wait(0, deps=[error, state])
        else:
            error = error * by_column(table, tiles.PROBE, NARROW) + widen(given)
            written = operand(error * by_column(table, tiles.BETA, NARROW), NARROW)
            error = finish(add_matmul(written, flipped(solved), error))
        written = error * by_column(table, tiles.BETA, NARROW)
        update = operand(written * by_column(table, tiles.PROBE if REVERSE else tiles.WRITE, NARROW), STATE)
        if states is None:
            out = add_matmul(operand(written, NARROW), flipped(square(matrices, 1)), out)
        state = add_matmul(update, keys, state)
        if states is None:
            out = warpgroup_mma_wait(1, deps=[out])
        else:
            out = written
            tma_store(errors, [row, 0], stage_out(outs, turn + K // 64, narrow(error)))
        if by_token is not None:
            send_tokens(by_token, token, left, column, stage_out(outs, turn + SENDS - 1, narrow(out), True))
        state = finish(state)
        sync()
        arrive(barriers, FREE, step)
    store_state(ends, state, part, V_FIRST, V, STATE)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*SEGMENT_SIZES, "has_first", "has_last"])
def scan_slices(
    first_state, last_state, has_first, has_last, at_cuts, q, k, values, pairs, factors, by_token, states, errors,
    cu_seqlens, sequences, length, cuts, span, longest, H: gl.constexpr, HV: gl.constexpr, K: gl.constexpr,
    V: gl.constexpr, REVERSE: gl.constexpr, V_FIRST: gl.constexpr, GROUPS: gl.constexpr, STAGES: gl.constexpr,
    TURNS: gl.constexpr,
):  # fmt: skip
    """From v, writes either o in `by_token`, or S and E. In REVERSE, from dO, writes all three: dV, dS and Z."""
    SLICES: gl.constexpr = V // (64 * GROUPS)
    SIDES: gl.constexpr = 1 if by_token is None else 2
    program = gl.program_id(0)
    part, head, run = program % SLICES * GROUPS, program // SLICES % HV, program // (SLICES * HV)
    sequence, start, tokens, slot, opening, closing = locate(cu_seqlens, run, sequences, length, cuts, span, longest)
    if REVERSE:
        opening, closing = closing, opening
    place = head, part, start, tokens, slot
    ends = state_ends(first_state, last_state, has_first, has_last, at_cuts, sequence, head, opening, closing, HV)
    stages = (
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, SIDES * CHUNK, K], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, SIDES * CHUNK, CHUNK], TILE),
        gl.allocate_shared_memory(gl.float32, [STAGES, tiles.FACTORS, CHUNK], TABLE_BOX),
    )
    AHEAD: gl.constexpr = STAGES - 1  # values leave their buffer as soon as they are read
    memory = (
        stages,
        gl.allocate_shared_memory(gl.bfloat16, [GROUPS, AHEAD * 64, 64], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [GROUPS, TURNS * 64, 64], TILE),
    )
    barriers = new_barriers(STAGES, 1), new_barriers(STAGES, GROUPS), new_barriers(AHEAD, 1), new_barriers(AHEAD, 1)
    publish()
    targets = by_token, states, errors
    if GROUPS == 1:  # the partitions must be written out
        gl.warp_specialize(
            [
                (load, ((q, k, pairs, factors), place, stages, barriers, H, HV, REVERSE)),
                (scan, (values, targets, ends, place, memory, barriers, 0, HV, V, REVERSE, V_FIRST)),
            ],
            [4],
            [216],
        )
    else:
        gl.warp_specialize(
            [
                (load, ((q, k, pairs, factors), place, stages, barriers, H, HV, REVERSE)),
                (scan, (values, targets, ends, place, memory, barriers, 0, HV, V, REVERSE, V_FIRST)),
                (scan, (values, targets, ends, place, memory, barriers, 1, HV, V, REVERSE, V_FIRST)),
            ],
            [4, 4],
            [240, 240],
        )
    for event in gl.static_range(VALUES + 2):
        retire(barriers[event])
