"""A decay for each key channel, by the method of `chunked/channels.py`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from fla.kernels.common.gates import LOG2_E, log_decay
from fla.kernels.common.triton_internals import keep_alive, tma_store
from fla.kernels.recurrence.hopper.tiles import (
    CHUNK,
    NARROW,
    SIZE,
    TILE,
    by_row,
    factor_table,
    finish,
    flipped,
    indices,
    narrow,
    operand,
    square,
    start_matmul,
    widen,
)
from fla.kernels.recurrence.hopper.tma import publish, sync
from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.portable.channel_decay import (
    BLOCK_BITS,
    FIRST_LEVEL,
    IN_BLOCK,
    NOTHING,
    SO_FAR,
    TO_COME,
    facing,
    fits,
    level_pairs,
    span_of,
)

COLUMNS = gl.constexpr(gl.BlockedLayout([16, 4], [1, 32], [4, 1], [1, 0]))


@gluon.jit
def read_steps(gates, start, tokens, head, saved, HV: gl.constexpr, GATE: gl.constexpr):
    """Returns the log2 decays in shared memory, as float16. The decay over the whole chunk goes to `saved`."""
    g, _, A_log, dt_bias, lower_bound = gates
    token, channel = indices(CHUNK, SIZE, COLUMNS)
    raw = gl.load(g + (start.to(gl.int64) * HV + head) * SIZE + (token * (HV * SIZE) + channel), token < tokens, 0)
    steps = log_decay(raw, A_log, dt_bias, head, head * SIZE + channel, lower_bound, GATE)[0]
    steps = gl.where(token < tokens, steps * LOG2_E, 0.0)
    memory = gl.allocate_shared_memory(gl.float16, [CHUNK, SIZE], TILE)
    memory.store(steps.to(gl.float16))
    gl.store(saved + tiles.READ * tiles.PITCH + channel, gl.exp2(gl.sum(steps, 0))[None, :])
    return memory


@gluon.jit
def span_matrix(which):
    token, step = indices(CHUNK, CHUNK, NARROW)
    return gl.where(span_of(which, token, step, CHUNK), 1.0, 0.0).to(gl.float16)


@gluon.jit
def exponents(which, steps):
    """`which` must change with every loop around this: see `channel_pairs`."""
    return finish(start_matmul(gl.convert_layout(span_matrix(which), gl.DotOperandLayout(0, NARROW, 2)), steps, NARROW))


@gluon.jit
def fitting(exponent):
    return fits(gl.max(gl.abs(exponent), 1), "bf16")[:, None]


@gluon.jit
def add_pairs(sums, mask, queries, keys, later, earlier, right):
    """Adds to the `sums` k k^T and q k^T, with a factor on each side, where `mask` holds."""
    own_keys = widen(keys.load(NARROW))
    sync()
    right.store(narrow(own_keys * earlier))
    publish()
    overlaps = start_matmul(operand(own_keys * later, NARROW), flipped(right), NARROW)
    reads = start_matmul(operand(widen(queries.load(NARROW)) * later, NARROW), flipped(right), NARROW)
    overlaps, reads = warpgroup_mma_wait(0, deps=[overlaps, reads])
    return gl.where(mask, sums[0] + overlaps, sums[0]), gl.where(mask, sums[1] + reads, sums[1])


@gluon.jit
def channel_pairs(all_queries, all_keys, all_steps, factors, scale, scaled, cell):
    """As `prepare_channels`."""
    table = factor_table(factors)
    rows, columns = indices(CHUNK, CHUNK, NARROW)
    out = gl.allocate_shared_memory(gl.bfloat16, [3, CHUNK, 64], TILE)
    right = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, 64], TILE)
    # Not in registers: ptxas overwrites a matmul's operand there if it is the same in every pass of a loop.
    to_come_span = gl.allocate_shared_memory(gl.float16, [CHUNK, CHUNK], TILE)
    so_far_span = gl.allocate_shared_memory(gl.float16, [CHUNK, CHUNK], TILE)
    to_come_span.store(span_matrix(TO_COME))
    so_far_span.store(span_matrix(SO_FAR))
    publish()
    zeros = gl.zeros([CHUNK, CHUNK], gl.float32, NARROW)
    sums = zeros, zeros
    for half in range(2):
        queries, keys, steps = square(all_queries, half), square(all_keys, half), square(all_steps, half)
        to_come, exponent = start_matmul(to_come_span, steps, NARROW), start_matmul(so_far_span, steps, NARROW)
        unit_keys = widen(keys.load(NARROW)) * by_row(table, tiles.KEY_NORM, NARROW)
        tma.store_wait(0)
        sync()
        to_come, exponent = warpgroup_mma_wait(0, deps=[to_come, exponent])
        so_far, query_weight = gl.exp2(exponent), scale * by_row(table, tiles.QUERY_NORM, NARROW)
        out.index(1).store(narrow(unit_keys * gl.exp2(to_come)))
        out.index(2).store(narrow(-unit_keys * so_far))
        out.index(0).store(narrow(widen(queries.load(NARROW)) * so_far * query_weight))
        publish()
        for side in gl.static_range(3):
            tma_store(scaled, [(3 * cell + side) * CHUNK, 64 * half], out.index(side))
        pending = ~fitting(exponent)
        later, earlier = facing(exponent)
        sums = add_pairs(sums, ~pending, queries, keys, later, earlier, right)  # `weigh_pairs` clears the upper part
        bits = 6
        while (gl.max(gl.max(pending.to(gl.int32), 1), 0) > 0) & (bits > 0):
            smaller = gl.where(bits > BLOCK_BITS, BLOCK_BITS, 0)
            for bit in range(smaller, bits):
                decay = gl.exp2(exponents(FIRST_LEVEL + bit, steps))
                sums = add_pairs(sums, level_pairs(rows, columns, bit) & pending, queries, keys, decay, decay, right)
            bits = smaller
            exponent = exponents(gl.where(bits > 0, IN_BLOCK, NOTHING), steps)
            ready = pending & fitting(exponent)
            later, earlier = facing(exponent)
            sums = add_pairs(sums, (rows >> bits == columns >> bits) & ready, queries, keys, later, earlier, right)
            pending = pending & ~ready
    tma.store_wait(0)
    sync()
    keep_alive(out)
    return sums
