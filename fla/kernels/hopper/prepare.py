"""A chunk's factors and pair matrices, as `chunked/prepare.py` defines them, made in shared memory by four warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2, warpgroup_mma_wait

from fla.kernels.chunked import tiles
from fla.kernels.chunked.prepare import balance
from fla.kernels.chunked.tiles import decay_between
from fla.kernels.gates import LOG2_E, NORM_EPS, log_decay, write_strength
from fla.kernels.hopper.tiles import (
    CHUNK,
    NARROW,
    SIZE,
    TILE,
    afresh,
    by_column,
    by_row,
    flipped,
    indices,
    narrow,
    start_product,
    sync,
    widen,
)

BLOCK = gl.constexpr(16)
BLOCKS = gl.constexpr(4)
TOKENS = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))  # every warp has them all
HALF_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [16, 2], [4, 1], [0, 1]))
STRIP = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))  # 16 columns; no warp waits for another
WHOLE_ROWS = gl.constexpr(gl.BlockedLayout([1, 1, 16], [1, 32, 1], [4, 1, 1], [2, 1, 0]))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def add(a, b):
    return a + b


@gluon.jit
def read_gates(gates, start, tokens, head, HV: gl.constexpr, GATE: gl.constexpr, BETA_RANGE: gl.constexpr):
    """Returns G, its last entry, and beta."""
    g, beta, A_log, dt_bias, lower_bound = gates
    token = gl.arange(0, CHUNK, TOKENS)
    real, first = token < tokens, start.to(gl.int64) * HV + head
    steps, strength = gl.zeros([CHUNK], gl.float32, TOKENS), 1.0
    if beta is not None:
        strength = write_strength(gl.load(beta + first + token * HV, real, 0), BETA_RANGE)[0]
    if g is not None:
        steps = log_decay(gl.load(g + first + token * HV, real, 0), A_log, dt_bias, head, head, lower_bound, GATE)[0]
    total = gl.associative_scan(gl.where(real, steps * LOG2_E, 0.0), 0, add)
    return total, gl.sum(gl.where(token == CHUNK - 1, total, 0.0), 0), gl.where(real, strength, 0.0)


@gluon.jit
def squared_lengths(tile):
    total = gl.zeros([CHUNK], gl.float32, gl.SliceLayout(1, HALF_ROWS))
    for column in gl.static_range(0, SIZE, 64):
        rows = widen(tile.slice(column, 64, 1).load(HALF_ROWS))
        total += gl.sum(rows * rows, 1)
    return gl.convert_layout(total, TOKENS)


@gluon.jit
def write_factors(queries, keys, gates, scale, table, squares, saved, save, NORMALIZE: gl.constexpr):
    """Fills `table`, and `saved` too if `save`. `squares` gets the squared length of each key as it is used."""
    total, last, strength = gates
    query_norm = gl.full([CHUNK], 1, gl.float32, TOKENS)
    key_norm, key_squares = query_norm, squared_lengths(keys)
    if NORMALIZE:
        key_norm = gl.rsqrt(key_squares + NORM_EPS)
        if queries is not None:
            query_norm = gl.rsqrt(squared_lengths(queries) + NORM_EPS)
    squares.store(key_squares * key_norm * key_norm)
    so_far, to_come = gl.exp2(total), gl.exp2(last - total)
    whole = gl.exp2(last) + gl.zeros_like(total)
    rows = total, strength, query_norm, key_norm, scale * query_norm * so_far, -key_norm * so_far, key_norm * to_come
    rows += (whole,)
    for row in gl.static_range(tiles.FACTORS):
        table.index(row).store(rows[row])
        gl.store(saved + row * tiles.PITCH + gl.arange(0, CHUNK, TOKENS), rows[row], save != 0)


@gluon.jit
def strips(x):
    """The four strips of 16 columns. No data moves."""
    even, odd = gl.split(x.reshape([CHUNK, 2, 2, BLOCK]).permute(0, 3, 1, 2))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return [gl.convert_layout(strip, STRIP, assert_trivial=True) for strip in (first, second, third, fourth)]


@gluon.jit
def joined(x):
    """The reverse of `strips`. Triton puts a barrier between two stores to one buffer, so a tile is stored whole."""
    return gl.join(gl.join(x[0], x[2]), gl.join(x[1], x[3])).permute(0, 2, 3, 1).reshape([CHUNK, CHUNK])


@gluon.jit
def strip_of(tile, INDEX: gl.constexpr):
    return tile.slice(INDEX * BLOCK, BLOCK, 1)


@gluon.jit
def in_two(x):
    """`x` as bfloat16, and what that leaves out."""
    high = narrow(x)
    return high, x - widen(high)


@gluon.jit
def store_in_two(high_target, low_target, x):
    high, low = in_two(x)
    high_target.store(high)
    low_target.store(narrow(low))


@gluon.jit
def exact_product(high, low, scratch, ROW: gl.constexpr, COLUMN: gl.constexpr, total):
    """Adds (high + low) times a block of `scratch`, to 16 bits. Nearly parallel keys amplify any less."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, STRIP, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, STRIP, 2)
    high, low = gl.convert_layout(high, LEFT), gl.convert_layout(narrow(low), LEFT)
    right_high = strip_of(scratch[0], COLUMN).slice(ROW * BLOCK, BLOCK).load(RIGHT)
    right_low = strip_of(scratch[1], COLUMN).slice(ROW * BLOCK, BLOCK).load(RIGHT)
    return mma_v2(low, right_high, mma_v2(high, right_low, mma_v2(high, right_high, total)))


@gluon.jit
def invert_blocks(memory):
    """(I - N)^-1 for four strictly lower triangular blocks N, by substitution in float32. A thread has a row."""
    PLANE: gl.constexpr = gl.SliceLayout(0, WHOLE_ROWS)
    rows, columns = indices(BLOCK, BLOCK, PLANE)
    rows, columns = rows[None, :, :], columns[None, :, :]
    inverse = gl.where(rows == columns, 1.0, gl.zeros([BLOCKS, BLOCK, BLOCK], gl.float32, WHOLE_ROWS))
    blocks = memory._reinterpret(gl.float32, [BLOCKS, BLOCK * BLOCK], PLAIN)
    for done in gl.static_range(1, BLOCK):
        step = blocks.slice((BLOCK - done) * BLOCK, BLOCK, 1).load(gl.SliceLayout(1, WHOLE_ROWS))[:, None, :]
        known = column_of(inverse, columns == BLOCK - done)
        inverse = gl.where(columns < BLOCK - done, inverse + known * step, inverse)
    return inverse.reshape([CHUNK, BLOCK])


@gluon.jit
def column_of(x, mask):
    """Adding -0 compiles to nothing, so this only picks a register."""
    nothing = gl.zeros_like(x) * -1.0
    return gl.sum(gl.where(mask, x, nothing), 2)[:, :, None]


@gluon.jit
def new_scratch():
    """For `solve`: -beta L below the diagonal blocks, in two parts, with their inverses as the last strip; and they."""
    high = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, CHUNK], TILE)
    low = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, CHUNK], TILE)
    return high, low, gl.allocate_shared_memory(gl.float32, [CHUNK, BLOCK], PLAIN)


@gluon.jit
def solve(overlaps, table, squares, scratch, solved):
    """Stores W = -L (I + diag(beta) L)^-1, from the strips of -L, by substitution from the last strip to the first."""
    rows, columns = indices(CHUNK, BLOCK, STRIP)
    scratch = afresh(scratch)
    beta = by_row(table, tiles.BETA, STRIP)
    own = overlaps[BLOCKS - 1]
    for strip in gl.static_range(BLOCKS - 1):
        own = gl.where(rows // BLOCK == strip, overlaps[strip], own)
    scratch[2].store(own * beta)
    zeros = gl.zeros([CHUNK, BLOCK], gl.float32, STRIP)
    store_in_two(scratch[0], scratch[1], joined((overlaps[0] * beta, overlaps[1] * beta, overlaps[2] * beta, zeros)))
    sync()
    store_in_two(strip_of(scratch[0], BLOCKS - 1), strip_of(scratch[1], BLOCKS - 1), invert_blocks(scratch[2]))
    sync()

    pending, finished, lost = overlaps, (), zeros
    for strip in gl.static_range(BLOCKS - 1, -1, -1):
        high, low = in_two(pending[strip])
        high, low = in_two(exact_product(high, low, scratch, strip, BLOCKS - 1, zeros))
        earlier = ()
        for other in gl.static_range(strip):
            earlier += (exact_product(high, low, scratch, strip, other, pending[other]),)
        pending, finished = earlier, (high,) + finished  # noqa: RUF005
        lost -= low * overlaps[strip] * by_column(table, tiles.BETA, STRIP, strip * BLOCK, BLOCK)
    correction = balance(gl.sum(lost, 1)[:, None], beta * squares.load(gl.SliceLayout(1, STRIP))[:, None])
    balanced = ()
    for strip in gl.static_range(BLOCKS):
        balanced += (gl.where(rows == columns + strip * BLOCK, correction.to(gl.bfloat16), finished[strip]),)
    solved.store(joined(balanced))


@gluon.jit
def start_pairs(queries, keys):
    overlaps = start_product(keys, flipped(keys), NARROW)
    return overlaps, overlaps if queries is None else start_product(queries, flipped(keys), NARROW)


@gluon.jit
def decay_pairs(started, table, scale, reads):
    """Stores P in `reads`, unless that is None, and returns the strips of -L."""
    rows, columns = indices(CHUNK, BLOCK, STRIP)
    total, between = by_row(table, tiles.LOG_DECAY, STRIP), ()
    for strip in gl.static_range(BLOCKS):
        earlier = by_column(table, tiles.LOG_DECAY, STRIP, strip * BLOCK, BLOCK)
        decay = decay_between(total, earlier, rows >= columns + strip * BLOCK)
        between += (decay * by_column(table, tiles.KEY_NORM, STRIP, strip * BLOCK, BLOCK),)
    if reads is None:
        raw_overlaps = strips(warpgroup_mma_wait(0, deps=[started[0]]))
    else:
        started = warpgroup_mma_wait(0, deps=started)
        raw_overlaps, raw_reads = strips(started[0]), strips(started[1])
        query_weight = scale * by_row(table, tiles.QUERY_NORM, STRIP)
        reads.store(joined([narrow(raw_reads[strip] * between[strip] * query_weight) for strip in (0, 1, 2, 3)]))
    probe_weight, overlaps = -by_row(table, tiles.KEY_NORM, STRIP), ()
    for strip in gl.static_range(BLOCKS):
        overlaps += (gl.where(rows > columns + strip * BLOCK, raw_overlaps[strip] * between[strip] * probe_weight, 0.0),)
    return overlaps
