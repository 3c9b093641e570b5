"""`pair_gradients`, `key_gradients` and `norm_gradients` in one kernel, for the delta rule by head at other sizes.

A program takes one chunk, and goes through its values twice, 64 at a time: for dP and dL, and then for dq and dk. With
keys of 256 there are no registers for both at once. Eight warps split the keys in two, and both halves make the pairs.
Loads run ahead in two rings. That of the slices holds dO, E and Z. That of the sides holds q and k, then each S and
dS, and then q and k again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from fla.kernels.common.triton_internals import tma_load
from fla.kernels.common.varlen import locate_chunk
from fla.kernels.recurrence.hopper.tiles import (
    CHUNK,
    TILE,
    add_matmul,
    by_column,
    by_row,
    factor_table,
    flipped,
    fold_products,
    indices,
    narrow,
    new_squares,
    offset_by,
    opaque_zero,
    square,
    start_matmul,
    widen,
)
from fla.kernels.recurrence.hopper.tma import (
    SQUARE_BYTES,
    TABLE_BOX,
    TABLE_BYTES,
    expecting,
    fetch_head,
    fetch_tokens,
    new_barriers,
    publish,
    retire,
    send_tokens,
    sync,
    wait_for,
)
from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.portable.gradients import BETA_TERM, GROUP, READ_TERM, RUNTIME, WRITE_TERM
from fla.kernels.recurrence.portable.tiles import decay_between

SIDES = gl.constexpr(0)  # the barriers
SLICES = gl.constexpr(1)
TABLE = gl.constexpr(2)
MOST_SLICES = gl.constexpr(3)  # in their ring. No more than these are loaded only once.


@gluon.jit
def sides_of(sides, step):
    return sides.index(step % 2 * 2), sides.index(step % 2 * 2 + 1)


@gluon.jit
def slice_of(slices, step):
    """dO, E and Z."""
    first = step % (slices.shape[0] // 3) * 3
    return slices.index(first), slices.index(first + 1), slices.index(first + 2)


@gluon.jit
def fetch_sides(loads, step, V: gl.constexpr):
    sources, place, sides, _slices, barriers = loads
    q, k, _do, states, _errors, d_states, _d_written = sources
    start, tokens, head, cell = place
    K: gl.constexpr = sides.shape[2]
    first, second = sides_of(sides, step)
    barrier = expecting(barriers, SIDES, step, K // 32 * SQUARE_BYTES)
    if (step == 0) | (step > V // 64):
        fetch_head(q, start, tokens, head, barrier, first)
        fetch_head(k, start, tokens, head, barrier, second)
    else:
        for part in gl.static_range(K // 64):
            tma_load(states, [cell * V + 64 * (step - 1), 64 * part], barrier, square(first, part))
            tma_load(d_states, [cell * V + 64 * (step - 1), 64 * part], barrier, square(second, part))


@gluon.jit
def fetch_slice(loads, step, V: gl.constexpr):
    sources, place, _sides, slices, barriers = loads
    _q, _k, do, _states, errors, _d_states, d_written = sources
    start, tokens, head, cell = place
    d_out, error, d_target = slice_of(slices, step)
    barrier, row = expecting(barriers, SLICES, step, 3 * SQUARE_BYTES), 64 * step % V
    fetch_tokens(do, start, tokens, head * V + row, barrier, d_out)
    tma_load(errors, [cell * V + row, 0], barrier, error)
    tma_load(d_written, [cell * V + row, 0], barrier, d_target)


@gluon.jit
def store_term(terms, ROW: gl.constexpr, term, LAYOUT: gl.constexpr):
    BY_TOKEN: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    gl.store(terms + ROW * CHUNK + gl.arange(0, CHUNK, BY_TOKEN), gl.convert_layout(term, BY_TOKEN))


@gluon.jit
def pair_share(loads, table, d_pairs, terms, scale, V: gl.constexpr, WARPS: gl.constexpr):
    """Stores dP, dL, and the terms that come from them."""
    _sources, _place, sides, slices, barriers = loads
    PAIRS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, 64, 16])
    d_reads = gl.zeros([CHUNK, CHUNK], gl.float32, PAIRS)
    d_overlaps = d_reads
    for step in range(V // 64):
        d_out, error, d_target = slice_of(slices, step)
        wait_for(barriers, SLICES, step)
        matmuls = add_matmul(d_out, error, d_reads), add_matmul(flipped(d_target), error, d_overlaps)
        d_reads, d_overlaps = warpgroup_mma_wait(0, deps=matmuls)
        if V // 64 > MOST_SLICES:
            sync()
            fetch_slice(loads, step + MOST_SLICES, V)

    wait_for(barriers, TABLE, 0)
    row, column = indices(CHUNK, CHUNK, PAIRS)
    later, earlier = by_row(table, tiles.LOG_DECAY, PAIRS), by_column(table, tiles.LOG_DECAY, PAIRS)
    weights = by_column(table, tiles.KEY_NORM, PAIRS) * by_column(table, tiles.BETA, PAIRS)
    between = decay_between(later, earlier, row >= column) * weights
    store_term(terms, BETA_TERM, gl.sum(gl.where(row == column, d_overlaps, 0.0), 1), PAIRS)
    weight = -1.0 * by_row(table, tiles.BETA, PAIRS) * by_row(table, tiles.KEY_NORM, PAIRS)
    d_overlaps = gl.where(row == column, 0.0, d_overlaps * between * weight)
    d_reads *= between * (scale * by_row(table, tiles.QUERY_NORM, PAIRS))
    d_pairs[0].store(narrow(d_reads))
    d_pairs[1].store(narrow(d_overlaps))

    queries, keys = sides_of(sides, 0)
    wait_for(barriers, SIDES, 0)
    publish()
    raw = start_matmul(queries, flipped(keys), PAIRS), start_matmul(keys, flipped(keys), PAIRS)
    reads, overlaps = warpgroup_mma_wait(0, deps=raw)
    if V > 64:
        sync()
        fetch_sides(loads, 2, V)
    # A pair counts for the decays from its earlier token's next to its later token's own.
    by_decay = gl.where(row == column, 0.0, d_reads * reads) + d_overlaps * overlaps
    ended = gl.convert_layout(gl.sum(by_decay, 0), gl.SliceLayout(1, PAIRS))
    store_term(terms, READ_TERM, gl.sum(by_decay, 1) - ended, PAIRS)


@gluon.jit
def state_share(loads, V: gl.constexpr, WARPS: gl.constexpr, KEYS: gl.constexpr):
    """Returns dO S, E dS', Z S, and the inner product of S and dS'."""
    _sources, _place, sides, slices, barriers = loads
    K: gl.constexpr = sides.shape[2]
    STRIPE: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0])
    as_query = gl.zeros([CHUNK, K], gl.float32, KEYS)
    as_write, as_probe, carried = as_query, as_query, gl.zeros([4 * WARPS, 64], gl.float32, STRIPE)
    for step in range(V // 64):
        state, d_state = sides_of(sides, step + 1)
        d_out, error, d_target = slice_of(slices, V // 64 + step)
        wait_for(barriers, SIDES, step + 1)
        if V // 64 > MOST_SLICES:
            wait_for(barriers, SLICES, V // 64 + step)
        matmuls = (
            add_matmul(d_out, state, as_query),
            add_matmul(flipped(error), d_state, as_write),
            add_matmul(flipped(d_target), state, as_probe),
        )
        for part in gl.static_range(K // 64):
            for row in gl.static_range(0, 64, 4 * WARPS):
                stripe = square(state, part).slice(row, 4 * WARPS).load(STRIPE)
                d_stripe = square(d_state, part).slice(row, 4 * WARPS).load(STRIPE)
                carried = gl.fma(widen(stripe), widen(d_stripe), carried)
        as_query, as_write, as_probe = warpgroup_mma_wait(0, deps=matmuls)
        publish()
        if step + 1 < V // 64:
            fetch_sides(loads, step + 3, V)
        if V // 64 > MOST_SLICES:  # noqa: SIM102 (known at compile time)
            if step + MOST_SLICES < V // 64:
                fetch_slice(loads, V // 64 + step + MOST_SLICES, V)
    return as_query, as_write, as_probe, gl.sum(carried.reshape([4 * WARPS * 64]), 0)


@gluon.jit
def along(gradient, side, WARPS: gl.constexpr, KEYS: gl.constexpr):
    """The dot product of each token's gradient with its q or k. Each four warps first sum their own columns."""
    SHAPE: gl.constexpr = [CHUNK * WARPS // 4, side.shape[1] * 4 // WARPS]
    sums = fold_products(gradient.reshape(SHAPE), widen(offset_by(side, opaque_zero()).load(KEYS)).reshape(SHAPE), None)
    return gl.convert_layout(gl.sum(sums.reshape([CHUNK, 2 * WARPS]), 1), gl.SliceLayout(1, KEYS))


@gluon.jit
def send_gradient(target, gradient, side, norm, out, place, WARPS: gl.constexpr, KEYS: gl.constexpr):
    start, tokens, head, _cell = place
    if norm is not None:  # as `through_norm`
        gradient -= (along(gradient, side, WARPS, KEYS)[:, None] * norm * norm) * widen(side.load(KEYS))
    out.store(narrow(gradient))
    publish()
    for part in gl.static_range(out.shape[1] // 64):
        send_tokens(target, start, tokens, head * out.shape[1] + 64 * part, square(out, part))


@gluon.jit(do_not_specialize=RUNTIME)
def chunk_gradients(
    terms, q, k, do, dq, dk, factors, states, errors, d_states, d_written, cu_seqlens, scale, sequences, length,
    H: gl.constexpr, K: gl.constexpr, V: gl.constexpr, WARPS: gl.constexpr, NORMALIZE: gl.constexpr,
):  # fmt: skip
    """Takes no grouped heads, as their sum would need more accumulators."""
    KEYS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, WARPS // 4], [16, K * 4 // WARPS, 16])
    DEPTH: gl.constexpr = min(V // 64, MOST_SLICES)
    cell, lanes = gl.program_id(0), gl.arange(0, 128, gl.BlockedLayout([1], [32], [WARPS], [0]))
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK, lanes)
    if tokens <= 0:
        return
    sides, slices = gl.allocate_shared_memory(gl.bfloat16, [4, CHUNK, K], TILE), new_squares(3 * DEPTH)
    d_reads, d_overlaps = new_squares(1).index(0), new_squares(1).index(0)
    table_box = gl.allocate_shared_memory(gl.float32, [tiles.FACTORS, CHUNK], TABLE_BOX)
    barriers = new_barriers(2, 1), new_barriers(DEPTH, 1), new_barriers(1, 1)
    publish()
    place = start.to(gl.int32), tokens, cell % H, cell
    loads = (q, k, do, states, errors, d_states, d_written), place, sides, slices, barriers
    for step in gl.static_range(DEPTH):
        fetch_slice(loads, step, V)
    tma_load(factors, [cell * tiles.FACTORS, 0], expecting(barriers, TABLE, 0, TABLE_BYTES), table_box)
    fetch_sides(loads, 0, V)
    fetch_sides(loads, 1, V)
    table, terms = factor_table(table_box), terms + cell.to(gl.int64) * (2 * GROUP * CHUNK)
    pair_share(loads, table, (d_reads, d_overlaps), terms, scale, V, WARPS)
    as_query, as_write, as_probe, carried = state_share(loads, V, WARPS, KEYS)

    queries, keys = sides_of(sides, V // 64 + 1)
    if V > 64:
        wait_for(barriers, SIDES, V // 64 + 1)
    beta, last = by_row(table, tiles.BETA, KEYS), indices(CHUNK, K, KEYS)[0] == CHUNK - 1
    read = gl.sum(gl.where(last, carried * by_row(table, tiles.CARRY, KEYS), 0.0), 1)
    as_write *= beta * by_row(table, tiles.WRITE, KEYS)
    store_term(terms, GROUP + WRITE_TERM, along(as_write, keys, WARPS, KEYS), KEYS)
    as_probe *= beta * by_row(table, tiles.PROBE, KEYS)
    read += along(as_probe, keys, WARPS, KEYS)
    as_key = add_matmul(flipped(d_reads), queries, as_write + as_probe)
    as_key = add_matmul(flipped(d_overlaps), keys, add_matmul(d_overlaps, keys, as_key))
    as_query *= by_row(table, tiles.READ, KEYS)
    store_term(terms, GROUP + READ_TERM, read + along(as_query, queries, WARPS, KEYS), KEYS)
    as_key, as_query = warpgroup_mma_wait(0, deps=[as_key, add_matmul(d_reads, keys, as_query)])

    outs = sides_of(sides, V // 64)
    query_norm = by_row(table, tiles.QUERY_NORM, KEYS) if NORMALIZE else None
    key_norm = by_row(table, tiles.KEY_NORM, KEYS) if NORMALIZE else None
    send_gradient(dq, as_query, queries, query_norm, outs[0], place, WARPS, KEYS)
    send_gradient(dk, as_key, keys, key_norm, outs[1], place, WARPS, KEYS)
    tma.store_wait(0)
    for event in gl.static_range(TABLE + 1):
        retire(barriers[event])
