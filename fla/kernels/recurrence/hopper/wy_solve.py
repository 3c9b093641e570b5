"""A chunk's two pair matrices, made in shared memory by four warps. Tuples hold a tile's strips of 16 columns."""

# mypy: disable-error-code="assignment"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2, warpgroup_mma_wait

from fla.kernels.common.gates import NORM_EPS
from fla.kernels.common.triton_internals import reinterpret
from fla.kernels.recurrence.hopper.tiles import (
    BLOCK,
    CHUNK,
    NARROW,
    PLAIN,
    STRIP,
    by_column,
    by_row,
    factor_table,
    flipped,
    indices,
    multiply,
    narrow,
    narrow_fma,
    on_block_diagonal,
    on_diagonal,
    opaque_zero,
    own_block,
    start_matmul,
    triangle,
    widen,
)
from fla.kernels.recurrence.hopper.tma import sync
from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.portable.prepare import balance
from fla.kernels.recurrence.portable.tiles import decay_between

BLOCKS = gl.constexpr(4)
BY_STRIP = gl.constexpr(gl.NVMMASharedLayout(32, 16))  # one strip after another, so all blocks have one pattern
WHOLE_ROWS = gl.constexpr(gl.BlockedLayout([1, 1, 16], [1, 32, 1], [4, 1, 1], [2, 1, 0]))


@gluon.jit
def strips(x, LAYOUT: gl.constexpr = STRIP):
    """The four strips of 16 columns. No data moves."""
    even, odd = gl.split(x.reshape([x.shape[0], 2, 2, BLOCK]).permute(0, 3, 1, 2))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return [gl.convert_layout(strip, LAYOUT, assert_trivial=True) for strip in (first, second, third, fourth)]


@gluon.jit
def joined(x):
    """The reverse of `strips`. Triton puts a barrier between two stores to one buffer, so a tile is stored whole."""
    return gl.join(gl.join(x[0], x[2]), gl.join(x[1], x[3])).permute(0, 2, 3, 1).reshape([x[0].shape[0], CHUNK])


@gluon.jit
def part_of(tile, ROWS: gl.constexpr, INDEX: gl.constexpr):
    """ROWS rows of a strip. They count down each strip in turn."""
    return reinterpret(tile, gl.bfloat16, [BLOCKS * CHUNK // ROWS, ROWS, BLOCK], BY_STRIP).index(INDEX)


@gluon.jit
def raw_pairs(queries, keys):
    """k k^T and q k^T."""
    matmuls = start_matmul(keys, flipped(keys), NARROW), start_matmul(queries, flipped(keys), NARROW)
    return warpgroup_mma_wait(0, deps=matmuls)


@gluon.jit
def weigh_pairs(raw, memory, scale, reads, BY_HEAD: gl.constexpr, NORMALIZE: gl.constexpr = True):
    """From k k^T and q k^T, stores P in `reads`. Returns the strips of -L, and the squared length of each key."""
    table, raw_overlaps, raw_reads = factor_table(memory), strips(raw[0]), strips(raw[1])
    query_norm, key_norm = 1.0, 1.0
    if NORMALIZE:
        query_norm, key_norm = by_row(table, tiles.QUERY_NORM, STRIP), by_row(table, tiles.KEY_NORM, STRIP)
    row, column = triangle(BLOCK, STRIP)
    overlaps, weighed, squares = (), (), gl.zeros([CHUNK, BLOCK], gl.float32, STRIP)
    for strip in gl.static_range(BLOCKS):
        causal, own, between = row >= column + strip * BLOCK, on_diagonal(row, column + strip * BLOCK), 1.0
        if NORMALIZE:
            between = by_column(table, tiles.KEY_NORM, STRIP, strip * BLOCK, BLOCK)
        overlap, read = raw_overlaps[strip], raw_reads[strip]
        if BY_HEAD:
            earlier = by_column(table, tiles.LOG_DECAY, STRIP, strip * BLOCK, BLOCK)
            between = between * decay_between(by_row(table, tiles.LOG_DECAY, STRIP), earlier, causal)
        else:
            overlap, read = gl.where(causal, overlap, 0.0), gl.where(causal, read, 0.0)
        weighed += (narrow(read * between * (scale * query_norm)),)
        overlap = multiply(overlap, between * (-1.0 * key_norm))
        overlaps, squares = overlaps + (gl.where(own, 0.0, overlap),), gl.where(own, overlap, squares)  # noqa: RUF005
    reads.store(joined(weighed))
    if NORMALIZE and BY_HEAD:
        return overlaps, 1.0 - NORM_EPS * key_norm * key_norm
    else:
        return overlaps, -gl.sum(squares, 1)[:, None]


@gluon.jit
def in_two(x):
    """`x` as bfloat16, and what that leaves out."""
    high = narrow(x)
    return high, x - widen(high)


@gluon.jit
def exact_matmul(high, low, scratch, ROW: gl.constexpr, COLUMN: gl.constexpr, total):
    """Adds (high + low) times a block of `scratch`, to 16 bits. Nearly parallel keys amplify any less."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, STRIP, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, STRIP, 2)
    high, low = gl.convert_layout(high, LEFT), gl.convert_layout(low, LEFT)
    right_high = part_of(scratch[0], BLOCK, COLUMN * BLOCKS + ROW).load(RIGHT)
    right_low = part_of(scratch[1], BLOCK, COLUMN * BLOCKS + ROW).load(RIGHT)
    return mma_v2(low, right_high, mma_v2(high, right_low, mma_v2(high, right_high, total)))


@gluon.jit
def invert_blocks(memory):
    """(I - N)^-1 for four strictly lower triangular blocks N, by substitution in float32. A thread has a row."""
    PLANE: gl.constexpr = gl.SliceLayout(0, WHOLE_ROWS)
    rows, columns = indices(BLOCK, BLOCK, PLANE)
    rows, columns = rows[None, :, :] + opaque_zero(), columns[None, :, :]
    inverse = gl.where(rows == columns, 1.0, gl.zeros([BLOCKS, BLOCK, BLOCK], gl.float32, WHOLE_ROWS))
    blocks = reinterpret(memory, gl.float32, [BLOCKS, BLOCK * BLOCK], PLAIN)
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
def by_strips(scratch):
    return [reinterpret(tile, gl.bfloat16, [CHUNK, CHUNK], BY_STRIP) for tile in scratch[:2]]


@gluon.jit
def factorise(pairs, memory, scratch):
    """Fills the first two of `scratch` with -beta L in two parts. Their last strip takes the diagonal blocks' inverses.

    The third of `scratch` takes those blocks.
    """
    overlaps, _key_squares = pairs
    table, blocks, scratch = factor_table(memory), scratch[2], by_strips(scratch)
    beta, block, own = by_row(table, tiles.BETA, STRIP), own_block(), overlaps[BLOCKS - 1]
    for strip in gl.static_range(BLOCKS - 1):
        own = gl.where(block == strip, overlaps[strip], own)
    blocks.store(own * beta)
    erase = [in_two(overlaps[strip] * beta) for strip in (0, 1, 2, 0)]
    scratch[0].store(joined([parts[0] for parts in erase]))
    scratch[1].store(joined([narrow(parts[1]) for parts in erase]))
    sync()
    high, low = in_two(invert_blocks(blocks))
    part_of(scratch[0], CHUNK, BLOCKS - 1).store(high)
    part_of(scratch[1], CHUNK, BLOCKS - 1).store(narrow(low))
    sync()


@gluon.jit
def substitute(pairs, memory, scratch):
    """W = -L (I + diag(beta) L)^-1, by substitution from the last strip to the first, after `factorise`."""
    pending, key_squares = pairs
    table, scratch = factor_table(memory), by_strips(scratch)
    zeros = gl.zeros([CHUNK, BLOCK], gl.float32, STRIP)
    finished, lost = (), zeros.to(gl.bfloat16)
    erase = narrow(pending[BLOCKS - 1] * by_row(table, tiles.BETA, STRIP))
    for strip in gl.static_range(BLOCKS - 1, -1, -1):
        high, low = in_two(pending[strip])
        high, low = in_two(exact_matmul(high, narrow(low), scratch, strip, BLOCKS - 1, zeros))
        low, earlier = narrow(low), ()
        for other in gl.static_range(strip):
            earlier += (exact_matmul(high, low, scratch, strip, other, pending[other]),)
        pending, finished = earlier, (high,) + finished  # noqa: RUF005
        # As `balance_rounding`, times each row's beta. A correction needs few bits.
        if strip < BLOCKS - 1:
            erase = part_of(scratch[0], CHUNK, strip).load(STRIP)
        weights = narrow(by_column(table, tiles.BETA, STRIP, strip * BLOCK, BLOCK))
        lost = narrow_fma(low, narrow_fma(erase, weights, zeros.to(gl.bfloat16)), lost)
    beta = by_row(table, tiles.BETA, STRIP)
    correction = balance(-gl.sum(widen(lost), 1)[:, None] / beta, beta * key_squares)
    correction, block = narrow(gl.where(on_block_diagonal(), correction, 0.0)), own_block()
    balanced = ()
    for strip in gl.static_range(BLOCKS):
        balanced += (narrow_fma(correction, narrow(gl.where(block == strip, 1.0, zeros)), finished[strip]),)
    return joined(balanced)


@gluon.jit
def solve(pairs, memory, scratch, solved):
    """Stores W, from what `weigh_pairs` returns."""
    factorise(pairs, memory, scratch)
    solved.store(substitute(pairs, memory, scratch))
