"""The gradients for a decay per head in one kernel: `pair_gradients`, `key_gradients` and, if FUSED, `scan_backward`.

One group of four warps loads, and two compute. In each step these first scan half of the values each. Then one takes
the pairs and dq, and the other dk. Only q, k and the factors have two stages; the rest is loaded again once it is read.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from fla.kernels.common.triton_internals import tma_load
from fla.kernels.recurrence.hopper.state_io import load_state, locate, state_ends, store_state
from fla.kernels.recurrence.hopper.tiles import (
    CHUNK,
    NARROW,
    SIZE,
    TILE,
    WIDE,
    add_matmul,
    afresh,
    by_column,
    by_row,
    carry,
    factor_table,
    finish,
    flipped,
    fold_products,
    halves,
    indices,
    narrow,
    on_diagonal,
    operand,
    square,
    start_matmul,
    triangle,
    unshared,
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
from fla.kernels.recurrence.portable.gradients import BETA_TERM, GROUP, READ_TERM, WARPS, WRITE_TERM
from fla.kernels.recurrence.portable.segments import SEGMENT_SIZES
from fla.kernels.recurrence.portable.tiles import decay_between

# The barriers. The first four end loads, and the others wait for both groups, but PAIRED only for the first.
WITH_KEYS = gl.constexpr(0)
WITH_PAIRS = gl.constexpr(1)
WITH_D_OUT = gl.constexpr(2)
WITH_STATES = gl.constexpr(3)
SCANNED = gl.constexpr(4)
STATES_READ = gl.constexpr(5)
PAIRED = gl.constexpr(6)
DONE = gl.constexpr(7)
BY_WARP = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 8], [0, 16], [0, 32]], [[0, 2], [0, 4], [0, 0], [0, 0], [0, 0]], [[1, 0], [2, 0]], [], [4, 64]
    )
)
BY_TOKEN = gl.constexpr(gl.SliceLayout(1, NARROW))
ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def locate_step(place, step, HV: gl.constexpr, MEMBERS: gl.constexpr):
    """Steps go through a key head's value heads, chunk by chunk from the last. Returns (token, left, head, cell)."""
    key_head, start, tokens, slot, _ = place
    chunk, head = (tokens - 1) // CHUNK - step // MEMBERS, key_head * MEMBERS + step % MEMBERS
    return start + chunk * CHUNK, tokens - chunk * CHUNK, head, (slot + chunk) * HV + head


@gluon.jit
def load(sources, place, buffers, HV: gl.constexpr, MEMBERS: gl.constexpr):
    """All warps pass a wait before the next load starts, or a late one could miss a whole phase of its barrier."""
    sides, memory, pairs_memory, barriers = buffers
    q, k, v, do, pairs, factors, states, errors, d_states, d_written = sources
    d_out, state, error, d_state, d_target, _ = memory
    query_stages, key_stages, table_stages = sides
    key_head, _start, _tokens, _slot, steps = place
    for step in range(steps):
        token, left, head, cell = locate_step(place, step, HV, MEMBERS)
        wait_for(barriers, DONE, step - 2)
        barrier = expecting(barriers, WITH_KEYS, step, 4 * SQUARE_BYTES + TABLE_BYTES)
        fetch_head(q, token, left, key_head, barrier, query_stages.index(step % 2))
        fetch_head(k, token, left, key_head, barrier, key_stages.index(step % 2))
        tma_load(factors, [cell * tiles.FACTORS, 0], barrier, table_stages.index(step % 2))
        if d_states is None and errors is not None:
            wait_for(barriers, SCANNED, step - 1)
            sync()
            fetch_matrix(pairs, cell, expecting(barriers, WITH_PAIRS, step, 2 * SQUARE_BYTES), pairs_memory)
        wait_for(barriers, STATES_READ, step - 1)
        sync()
        fetch_head(do, token, left, head, expecting(barriers, WITH_D_OUT, step, 2 * SQUARE_BYTES), d_out)
        SQUARES: gl.constexpr = 6 + 4 * (d_states is not None) + 2 * (d_written is not None)
        barrier = expecting(barriers, WITH_STATES, step, SQUARES * SQUARE_BYTES)
        fetch_matrix(states, cell, barrier, state)
        if errors is None:
            fetch_head(v, token, left, head, barrier, error)
        else:
            fetch_matrix(errors, cell, barrier, error)
        if d_states is not None:
            fetch_matrix(d_states, cell, barrier, d_state)
        if d_written is not None:
            fetch_matrix(d_written, cell, barrier, d_target)


@gluon.jit
def decays_between(table, weights):
    """The decay between each two tokens, times the earlier one's entry of `weights`."""
    row, column = triangle(CHUNK, NARROW)
    later, earlier = by_row(table, tiles.LOG_DECAY, NARROW), by_column(table, tiles.LOG_DECAY, NARROW)
    return decay_between(later, earlier, row >= column) * weights


@gluon.jit
def scan_step(state, chunk, memory, pairs, barriers, step, scale, HALF: gl.constexpr, ERASE: gl.constexpr):
    """As `scan_backward`. It leaves dS' and Z in their buffers, and dV in that of the pairs' gradients."""
    queries, keys, table = chunk
    queries, keys, pairs = afresh((queries, keys, pairs))
    d_out, _, _, d_state, d_target, d_pairs = afresh(memory)
    leaving = operand(state, NARROW)
    state *= carry(table, WIDE)
    total = start_matmul(leaving, flipped(keys), NARROW)
    tma.store_wait(0)  # dq or dk has left
    sync()
    d_state.slice(64 * HALF, 64).store(leaving)
    total = finish(total) * by_column(table, tiles.WRITE, NARROW)
    reads = square(pairs, 1 if ERASE else HALF)
    if ERASE:
        wait_for(barriers, WITH_PAIRS, step)
    else:
        raw = start_matmul(queries, flipped(keys), NARROW)
        weights = decays_between(table, by_column(table, tiles.KEY_NORM, NARROW))
        weights *= scale * by_row(table, tiles.QUERY_NORM, NARROW)
        reads.store(narrow(finish(raw) * weights))
        publish()
    wait_for(barriers, WITH_D_OUT, step)
    own_d_out = flipped(square(d_out, HALF)).load(NARROW)
    total = add_matmul(operand(own_d_out, NARROW), reads, total)
    state = add_matmul(operand(widen(own_d_out) * by_column(table, tiles.READ, NARROW), WIDE), queries, state)
    total = warpgroup_mma_wait(1, deps=[total])
    if ERASE:
        total = add_matmul(operand(total * by_column(table, tiles.BETA, NARROW), NARROW), square(pairs, 0), total)
        total, state = warpgroup_mma_wait(0, deps=[total, state])
        target = narrow(total)
        total *= by_column(table, tiles.BETA, NARROW)
        state = add_matmul(operand(total * by_column(table, tiles.PROBE, NARROW), WIDE), keys, state)
    wait_for(barriers, DONE, step - 1)
    if ERASE:
        square(d_target, HALF).store(target)
    flipped(square(d_pairs, HALF)).store(narrow(total))
    state = finish(state)
    publish()
    arrive(barriers, SCANNED, step)
    wait_for(barriers, SCANNED, step)
    return state


@gluon.jit
def store_term(terms, ROW: gl.constexpr, term):
    gl.store(terms + ROW * CHUNK + gl.arange(0, CHUNK, BY_TOKEN), gl.convert_layout(term, BY_TOKEN))


@gluon.jit
def along(gradient, side):
    """The dot product of each token's gradient with its q or k."""
    return gl.convert_layout(gl.sum(fold_products(gradient, widen(side.load(WIDE)), None), 1), gl.SliceLayout(1, WIDE))


@gluon.jit
def query_share(chunk, memory, barriers, step, terms, scale, ERASE: gl.constexpr):
    """Stores dP and dL, and returns dq before the norm."""
    queries, keys, table = chunk
    queries, keys = afresh((queries, keys))
    d_out, state, error, _, d_target, d_pairs = afresh(memory)
    written = error if ERASE else flipped(error)
    d_reads = start_matmul(d_out, written, NARROW)
    if ERASE:
        d_overlaps = start_matmul(flipped(d_target), written, NARROW)
    between = decays_between(table, by_column(table, tiles.KEY_NORM, NARROW) * by_column(table, tiles.BETA, NARROW))
    row, column = triangle(CHUNK, NARROW)
    own = on_diagonal(row, column)
    tma.store_wait(0)  # dV has left
    sync()
    if ERASE:
        d_reads, d_overlaps = warpgroup_mma_wait(0, deps=[d_reads, d_overlaps])
        d_beta = gl.sum(gl.where(own, d_overlaps, 0.0), 1)
        weight = -1.0 * by_row(table, tiles.BETA, NARROW) * by_row(table, tiles.KEY_NORM, NARROW)
        d_overlaps = gl.where(own, 0.0, d_overlaps * between * weight)
        square(d_pairs, 1).store(narrow(d_overlaps))
    else:
        d_reads = finish(d_reads)
    d_reads *= between * (scale * by_row(table, tiles.QUERY_NORM, NARROW))
    square(d_pairs, 0).store(narrow(d_reads))
    publish()
    arrive(barriers, PAIRED, step)

    # A pair counts for the decays from its earlier token's next to its later token's own.
    keys = unshared(keys, step, 1)
    reads = start_matmul(queries, flipped(keys), NARROW)
    if ERASE:
        reads, overlaps = warpgroup_mma_wait(0, deps=[reads, start_matmul(keys, flipped(keys), NARROW)])
        by_decay = gl.where(own, 0.0, d_reads * reads) + d_overlaps * overlaps
    else:
        by_decay = gl.where(own, 0.0, d_reads * finish(reads))
    read = gl.sum(by_decay, 1)
    if ERASE:  # a store here also keeps the assembler from starting dq before that sum has freed its registers
        store_term(terms, BETA_TERM, d_beta)
    dq = start_matmul(unshared(d_out, step, 2), state, WIDE)
    earlier = -gl.sum(by_decay.reshape([WARPS, CHUNK // WARPS, CHUNK]), 1)
    dq = finish(dq)
    sync()
    arrive(barriers, STATES_READ, step)
    warp, token = indices(WARPS, CHUNK, BY_WARP)
    gl.store(terms + (2 * GROUP + warp) * CHUNK + token, gl.convert_layout(earlier, BY_WARP, assert_trivial=True))
    dq *= by_row(table, tiles.READ, WIDE)
    store_term(terms, READ_TERM, read + gl.convert_layout(along(dq, queries), BY_TOKEN))
    return finish(add_matmul(square(d_pairs, 0), keys, dq))


@gluon.jit
def key_share(chunk, memory, barriers, step, terms, ERASE: gl.constexpr):
    """Returns dk before the norm."""
    queries, keys, table = chunk
    queries, keys = afresh((queries, keys))
    _, state, error, d_state, d_target, d_pairs = afresh(memory)
    dk = start_matmul(flipped(error) if ERASE else error, d_state, WIDE)
    carried = gl.zeros([16, 64], gl.float32, ROWS)
    for index in gl.static_range(4):
        for row in gl.static_range(0, 64, 16):
            part = square(state, index).slice(row, 16).load(ROWS)
            d_part = square(d_state, index).slice(row, 16).load(ROWS)
            carried = gl.fma(widen(part), widen(d_part), carried)
    carried = gl.sum(carried.reshape([16 * 64]), 0)
    if ERASE:  # only now are there registers for it
        dk, dp = warpgroup_mma_wait(0, deps=[dk, start_matmul(flipped(d_target), state, WIDE)])
    else:
        dk = finish(dk)
    sync()
    arrive(barriers, STATES_READ, step)
    beta, rows = by_row(table, tiles.BETA, WIDE), indices(CHUNK, SIZE, WIDE)[0]
    read = gl.sum(gl.where(rows == CHUNK - 1, carried * by_row(table, tiles.CARRY, WIDE), 0.0), 1)
    dk *= beta * by_row(table, tiles.WRITE, WIDE)
    written = along(dk, keys)
    if ERASE:
        probe = beta * by_row(table, tiles.PROBE, WIDE)
        read += along(dp, keys) * gl.sum(probe, 1)
        dk = gl.fma(dp, probe, dk)
    store_term(terms, GROUP + WRITE_TERM, written)
    store_term(terms, GROUP + READ_TERM, read)
    wait_for(barriers, PAIRED, step)
    dk = add_matmul(flipped(square(d_pairs, 0)), queries, dk)
    if ERASE:
        dk = add_matmul(flipped(square(d_pairs, 1)), keys, add_matmul(square(d_pairs, 1), keys, dk))
    return finish(dk)


@gluon.jit
def send_gradient(target, gradient, chunk, out, token, left, head, HALF: gl.constexpr, NORMALIZE: gl.constexpr):
    if NORMALIZE:  # as `through_norm`
        queries, keys, table = chunk
        norm, side = by_row(table, tiles.QUERY_NORM + HALF, WIDE), queries if HALF == 0 else keys
        gradient -= (along(gradient, side)[:, None] * norm * norm) * widen(side.load(WIDE))
    rounded = halves(narrow(gradient))
    for column in gl.static_range(2):
        if column == 0 or out.shape[1] == 64:
            tma.store_wait(0)
            sync()
        part = square(out, 64 * column % out.shape[1] // 32 + HALF)
        part.store(rounded[column])
        publish()
        send_tokens(target, token, left, head * SIZE + 64 * column, part)


@gluon.jit
def compute(
    targets, ends, scale, place, buffers, HALF: gl.constexpr, HV: gl.constexpr, MEMBERS: gl.constexpr,
    ERASE: gl.constexpr, FUSED: gl.constexpr, NORMALIZE: gl.constexpr, V_FIRST: gl.constexpr,
):  # fmt: skip
    sides, memory, spare, barriers = buffers
    query_stages, key_stages, table_stages = sides
    _d_out, _state, _error, d_state, _d_target, d_pairs = memory
    dq, dk, terms, dv = targets
    key_head, _start, _tokens, _slot, steps = place
    kept = gl.zeros([CHUNK, SIZE], gl.float32, WIDE)  # the state's gradient, or else a sum over value heads
    if FUSED:
        kept = load_state(ends, HALF, V_FIRST)
    for step in range(steps):
        token, left, head, cell = locate_step(place, step, HV, MEMBERS)
        chunk = query_stages.index(step % 2), key_stages.index(step % 2), factor_table(table_stages.index(step % 2))
        own_terms = terms + cell.to(gl.int64) * ((2 * GROUP + WARPS) * CHUNK)
        wait_for(barriers, WITH_KEYS, step)
        if FUSED:
            kept = scan_step(kept, chunk, memory, spare, barriers, step, scale, HALF, ERASE)
            if HALF == 0:
                for half in gl.static_range(2):
                    send_tokens(dv, token, left, head * SIZE + 64 * half, square(d_pairs, half))
        else:
            wait_for(barriers, WITH_D_OUT, step)
        wait_for(barriers, WITH_STATES, step)
        if HALF == 0:
            wait_for(barriers, DONE, step - 1)
            gradient = query_share(chunk, memory, barriers, step, own_terms, scale, ERASE)
        else:
            gradient = key_share(chunk, memory, barriers, step, own_terms, ERASE)
        if FUSED:
            wait_for(barriers, STATES_READ, step)
        elif MEMBERS > 1:
            gradient += gl.where(step % MEMBERS == 0, 0.0, kept)
            kept = gradient
        if MEMBERS == 1 or step % MEMBERS == MEMBERS - 1:
            out = d_state if FUSED else spare
            send_gradient(dq if HALF == 0 else dk, gradient, chunk, out, token, left, key_head, HALF, NORMALIZE)
        sync()
        arrive(barriers, DONE, step)
    if FUSED:
        store_state(ends, kept, HALF, V_FIRST)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*SEGMENT_SIZES, "has_first", "has_last"])
def fused_backward(
    terms, q, k, v, do, dq, dk, dv, pairs, factors, states, errors, d_states, d_written, cu_seqlens, first_state,
    last_state, has_first, has_last, at_cuts, scale, sequences, length, cuts, span, longest,
    H: gl.constexpr, HV: gl.constexpr, NORMALIZE: gl.constexpr, V_FIRST: gl.constexpr,
):  # fmt: skip
    """Without `d_states` it carries them itself, and then takes no grouped heads."""
    ERASE: gl.constexpr = errors is not None
    FUSED: gl.constexpr = d_states is None
    head, run = gl.program_id(0) % H, gl.program_id(0) // H
    sequence, start, tokens, slot, opening, closing = locate(cu_seqlens, run, sequences, length, cuts, span, longest)
    place = head, start, tokens, slot, gl.cdiv(tokens, CHUNK) * (HV // H)  # and the number of steps
    ends = state_ends(first_state, last_state, has_first, has_last, at_cuts, sequence, head, closing, opening, H)
    sides = (
        gl.allocate_shared_memory(gl.bfloat16, [2, CHUNK, SIZE], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [2, CHUNK, SIZE], TILE),
        gl.allocate_shared_memory(gl.float32, [2, tiles.FACTORS, CHUNK], TABLE_BOX),
    )
    memory = (
        gl.allocate_shared_memory(gl.bfloat16, [CHUNK, SIZE], TILE),  # dO
        gl.allocate_shared_memory(gl.bfloat16, [SIZE, SIZE], TILE),  # S
        gl.allocate_shared_memory(gl.bfloat16, [SIZE, CHUNK] if ERASE else [CHUNK, SIZE], TILE),  # E, or V
        gl.allocate_shared_memory(gl.bfloat16, [SIZE, SIZE], TILE),  # dS'; if FUSED, then dq and dk
        gl.allocate_shared_memory(gl.bfloat16, [SIZE, CHUNK], TILE),  # Z
        gl.allocate_shared_memory(gl.bfloat16, [2 * CHUNK, CHUNK], TILE),  # dP and dL
    )
    spare = gl.allocate_shared_memory(gl.bfloat16, [2 * CHUNK, CHUNK], TILE)  # if FUSED, W and P; else dq and dk
    # For each event, its number of stages and of arrivals.
    barriers = [new_barriers(n[0], n[1]) for n in ((2, 1), (1, 1), (1, 1), (1, 1), (1, 2), (1, 2), (1, 1), (2, 2))]
    publish()
    sources, targets = (q, k, v, do, pairs, factors, states, errors, d_states, d_written), (dq, dk, terms, dv)
    buffers = sides, memory, spare, barriers
    # The first partition inherits this function's registers. After the search for a packed sequence, only the loader
    # has room for them. But there it has four warps that wait for each other, which is a tenth slower.
    if cu_seqlens is None:
        gl.warp_specialize(
            [
                (compute, (targets, ends, scale, place, buffers, 0, HV, HV // H, ERASE, FUSED, NORMALIZE, V_FIRST)),
                (compute, (targets, ends, scale, place, buffers, 1, HV, HV // H, ERASE, FUSED, NORMALIZE, V_FIRST)),
                (load, (sources, place, buffers, HV, HV // H)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (load, (sources, place, buffers, HV, HV // H)),
                (compute, (targets, ends, scale, place, buffers, 0, HV, HV // H, ERASE, FUSED, NORMALIZE, V_FIRST)),
                (compute, (targets, ends, scale, place, buffers, 1, HV, HV // H, ERASE, FUSED, NORMALIZE, V_FIRST)),
            ],
            [4, 4],
            [240, 240],
        )
    for event in gl.static_range(DONE + 1):
        retire(barriers[event])
