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
    afresh,
    by_column,
    by_row,
    factor_table,
    flipped,
    indices,
    narrow,
    on_diagonal,
    start_product,
    sync,
    triangle,
    widen,
)

BLOCK = gl.constexpr(16)
BLOCKS = gl.constexpr(4)
TOKENS = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))  # every warp has them all
TABLE = gl.constexpr(gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))
HALF_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [16, 2], [4, 1], [0, 1]))
STRIP = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))  # 16 columns; no warp waits for another
WHOLE_ROWS = gl.constexpr(gl.BlockedLayout([1, 1, 16], [1, 32, 1], [4, 1, 1], [2, 1, 0]))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def add(a, b):
    return a + b


@gluon.jit
def load_gates(gates, start, tokens, head, HV: gl.constexpr):
    """g and beta. They pass by the first cache, which is small and holds the spilled registers."""
    token, first = gl.arange(0, CHUNK, TOKENS), start.to(gl.int64) * HV + head
    at, real = first + token * HV, token < tokens
    return [0.0 if x is None else gl.load(x + at, real, 0, cache_modifier=".cg") for x in gates[:2]]


@gluon.jit
def activate_gates(gates, raw, tokens, head, GATE: gl.constexpr, BETA_RANGE: gl.constexpr):
    """Returns G, its last entry, and beta."""
    token = gl.arange(0, CHUNK, TOKENS)
    total, last, strength = gl.zeros([CHUNK], gl.float32, TOKENS), 0.0, 1.0
    if gates[0] is not None:
        steps = log_decay(raw[0], gates[2], gates[3], head, head, gates[4], GATE)[0]
        total = gl.associative_scan(gl.where(token < tokens, steps * LOG2_E, 0.0), 0, add)
        last = gl.sum(gl.where(token == CHUNK - 1, total, 0.0), 0)
    if gates[1] is not None:
        strength = write_strength(raw[1], BETA_RANGE)[0]
    return total, last, gl.where(token < tokens, strength, 0.0)


@gluon.jit
def inverse_lengths(tile):
    total = gl.zeros([CHUNK], gl.float32, gl.SliceLayout(1, HALF_ROWS))
    for column in gl.static_range(0, SIZE, 64):
        rows = widen(tile.slice(column, 64, 1).load(HALF_ROWS))
        total += gl.sum(rows * rows, 1)
    return gl.convert_layout(gl.rsqrt(total + NORM_EPS), TOKENS)


@gluon.jit
def new_table(STAGES: gl.constexpr):
    return gl.allocate_shared_memory(gl.float32, [STAGES, tiles.FACTORS, CHUNK], PLAIN)


@gluon.jit
def write_factors(queries, keys, gates, scale, table, saved, saved_rows, NORMALIZE: gl.constexpr):
    """Fills `table`, and the first `saved_rows` of `saved`."""
    total, last, strength = gates
    query_norm = gl.full([CHUNK], 1, gl.float32, TOKENS)
    key_norm = query_norm
    if NORMALIZE:
        query_norm, key_norm = inverse_lengths(queries), inverse_lengths(keys)
    so_far, to_come = gl.exp2(total), gl.exp2(last - total)
    rows = total, strength, query_norm, key_norm, scale * query_norm * so_far, -key_norm * so_far, key_norm * to_come
    row, token = indices(tiles.FACTORS, CHUNK, TABLE)
    factors = gl.zeros([tiles.FACTORS, CHUNK], gl.float32, TABLE) + gl.exp2(last)
    for index in gl.static_range(tiles.CARRY):
        factors = gl.where(row == index, gl.convert_layout(rows[index], gl.SliceLayout(0, TABLE))[None, :], factors)
    table.store(factors)
    gl.store(saved + row * tiles.PITCH + token, factors, row < saved_rows)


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
def new_blocks():
    return gl.allocate_shared_memory(gl.float32, [CHUNK, BLOCK], PLAIN)


@gluon.jit
def solve(pairs, memory, scratch, solved):
    """Stores W = -L (I + diag(beta) L)^-1, by substitution from the last strip to the first.

    `pairs` is what `weigh_pairs` returns. The first two of `scratch` take -beta L in two parts, and as their last strip
    the inverses of the diagonal blocks. The third takes those blocks.
    """
    overlaps, key_squares = pairs
    table, scratch = factor_table(memory), afresh(scratch)
    beta, block = by_row(table, tiles.BETA, STRIP), indices(CHUNK, BLOCK, STRIP)[0] // BLOCK
    own = overlaps[BLOCKS - 1]
    for strip in gl.static_range(BLOCKS - 1):
        own = gl.where(block == strip, overlaps[strip], own)
    scratch[2].store(own * beta)
    erase = overlaps[0] * beta, overlaps[1] * beta, overlaps[2] * beta
    store_in_two(scratch[0], scratch[1], joined(erase + erase[:1]))
    sync()
    store_in_two(strip_of(scratch[0], BLOCKS - 1), strip_of(scratch[1], BLOCKS - 1), invert_blocks(scratch[2]))
    sync()

    zeros = gl.zeros([CHUNK, BLOCK], gl.float32, STRIP)
    pending, finished, lost = overlaps, (), zeros
    for strip in gl.static_range(BLOCKS - 1, -1, -1):
        high, low = in_two(pending[strip])
        result = exact_product(high, low, scratch, strip, BLOCKS - 1, zeros)
        high, low = in_two(result)
        earlier = ()
        for other in gl.static_range(strip):
            earlier += (exact_product(high, low, scratch, strip, other, pending[other]),)
        pending, finished = earlier, (high,) + finished  # noqa: RUF005
        lost -= low * overlaps[strip] * by_column(table, tiles.BETA, STRIP, strip * BLOCK, BLOCK)
    correction = balance(gl.sum(lost, 1)[:, None], beta * key_squares)
    row, column = triangle(BLOCK, STRIP)
    balanced = ()
    for strip in gl.static_range(BLOCKS):
        balanced += (narrow(gl.where(on_diagonal(row, column + strip * BLOCK), correction, widen(finished[strip]))),)
    solved.store(joined(balanced))


@gluon.jit
def weigh_pairs(raw, memory, scale, reads, BY_HEAD: gl.constexpr):
    """From k k^T and q k^T, stores P in `reads`. Returns the strips of -L, and the squared length of each key."""
    table, raw_overlaps, raw_reads = factor_table(memory), strips(raw[0]), strips(raw[1])
    query_weight, key_norm = scale * by_row(table, tiles.QUERY_NORM, STRIP), by_row(table, tiles.KEY_NORM, STRIP)
    row, column = triangle(BLOCK, STRIP)
    overlaps, weighed, squares = (), (), gl.zeros([CHUNK, BLOCK], gl.float32, STRIP)
    for strip in gl.static_range(BLOCKS):
        between = by_column(table, tiles.KEY_NORM, STRIP, strip * BLOCK, BLOCK)
        overlap, read, causal = raw_overlaps[strip], raw_reads[strip], row >= column + strip * BLOCK
        if BY_HEAD:
            earlier = by_column(table, tiles.LOG_DECAY, STRIP, strip * BLOCK, BLOCK)
            between = between * decay_between(by_row(table, tiles.LOG_DECAY, STRIP), earlier, causal)
        else:
            overlap, read = gl.where(causal, overlap, 0.0), gl.where(causal, read, 0.0)
        weighed += (narrow(read * between * query_weight),)
        overlap, own = overlap * between * (-1.0 * key_norm), on_diagonal(row, column + strip * BLOCK)
        overlaps, squares = overlaps + (gl.where(own, 0.0, overlap),), gl.where(own, overlap, squares)  # noqa: RUF005
    reads.store(joined(weighed))
    return overlaps, -gl.sum(squares, 1)[:, None]


@gluon.jit
def raw_pairs(queries, keys):
    """k k^T and q k^T."""
    products = start_product(keys, flipped(keys), NARROW), start_product(queries, flipped(keys), NARROW)
    return warpgroup_mma_wait(0, deps=products)
