"""`prepare_chunks` for the delta rule with a decay per channel. A warp has one block of tokens.

The kernel takes 16 channels at a time, so that three programs fit an SM and hide each other's loads. One matmul gives
the pairs within a block. Only a chunk with a steep token takes the levels too.
"""

# mypy: disable-error-code="assignment"
# ruff: noqa: RUF005

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, mma_v2, tma

from fla.kernels.common.chain import prefetch
from fla.kernels.common.gates import LOG2_E, NORM_EPS, write_strength
from fla.kernels.common.triton_internals import keep_alive, reinterpret, tma_store
from fla.kernels.common.varlen import locate_chunk
from fla.kernels.recurrence.hopper.channel_blocks import LEVELS, from_strips, nth_block
from fla.kernels.recurrence.hopper.channel_gates import channel_log_decay
from fla.kernels.recurrence.hopper.state_io import LINE, clear_unused
from fla.kernels.recurrence.hopper.tiles import (
    CHUNK,
    NARROW,
    PLAIN,
    SIZE,
    TILE,
    factor_table,
    flipped,
    indices,
    narrow,
    operand,
    square,
    widen,
)
from fla.kernels.recurrence.hopper.tma import SQUARE_BYTES, fetch_whole_head, new_barriers, publish, sync
from fla.kernels.recurrence.hopper.wy_solve import BLOCK, BLOCKS, STRIP, new_blocks, part_of, solve, weigh_pairs
from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.portable.channel_decay import (
    FIRST_LEVEL,
    MIDDLE,
    RANGE,
    SO_FAR,
    TO_COME,
    level_pairs,
    span_of,
)

BY_BLOCK = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))  # a strip, as a batch of matmuls
AS_RIGHT = gl.constexpr(  # a strip whose blocks are the right sides of that batch
    gl.DistributedLinearLayout(
        [[1, 0], [8, 0], [0, 8]], [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]], [[16, 0], [32, 0]], [], [64, 16]
    )
)
AS_EARLIER = gl.constexpr(  # likewise, transposed
    gl.DistributedLinearLayout(
        [[0, 1], [0, 8], [8, 0]], [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 16]
    )
)
GATES = gl.constexpr(gl.BlockedLayout([16, 4], [1, 32], [4, 1], [1, 0]))
BY_CHANNEL = gl.constexpr(gl.BlockedLayout([16, 4, 1], [1, 1, 32], [1, 1, 4], [2, 1, 0]))
# Kinds of decay over whole blocks, to a block's start from: the chunk's start, and the ends of the first two blocks.
FROM_START = gl.constexpr(0)
FROM_BLOCK = gl.constexpr(1)
TO_END = gl.constexpr(3)  # from its end to the chunk's
KINDS = gl.constexpr(4)
STEEP = gl.constexpr(RANGE.value / BLOCK.value)  # the log2 decay of a token; a bound of -5 stays below it
SHIFT = gl.constexpr(RANGE.value // 2)  # log2 of MIDDLE


@gluon.jit
def read_gates(g, settings, start, tokens, head, saved, HV: gl.constexpr, GATE: gl.constexpr):
    """Returns in shared memory the log2 decays and the decays over whole blocks, and whether any token is steep.

    The decay over the chunk is `saved`.
    """
    token, channel = indices(CHUNK, SIZE, GATES)
    raw = gl.load(g + (start.to(gl.int64) * HV + head) * SIZE + (token * (HV * SIZE) + channel), token < tokens, 0)
    steps = channel_log_decay(raw, settings, head, head * SIZE + channel, GATE)[0]
    steps = steps * LOG2_E if GATE == "given" else gl.where(token < tokens, steps * LOG2_E, 0.0)
    step_memory = gl.allocate_shared_memory(gl.float16, [CHUNK, SIZE], TILE)
    step_memory.store(steps.to(gl.float16))

    totals = gl.convert_layout(gl.sum(steps.reshape([BLOCKS, BLOCK, SIZE]), 1), gl.SliceLayout(0, BY_CHANNEL))
    channel = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(0, BY_CHANNEL)))
    gl.store(saved + tiles.READ * tiles.PITCH + channel, gl.exp2(gl.sum(totals, 0)))
    row, other = indices(KINDS * BLOCKS, BLOCKS, gl.SliceLayout(2, BY_CHANNEL))
    kind, block = row // BLOCKS, row % BLOCKS
    crossed = gl.where(kind == TO_END, other > block, (other >= kind) & (other < block))
    decays = gl.exp2(gl.sum(gl.where(crossed[:, :, None], totals[None, :, :], 0.0), 1))
    block_memory = gl.allocate_shared_memory(gl.float32, [2 * KINDS * BLOCKS, 64], PLAIN)
    block_memory.store(decays.reshape([KINDS * BLOCKS, 2, 64]).permute(1, 0, 2).reshape([2 * KINDS * BLOCKS, 64]))
    return (step_memory, block_memory), gl.max(gl.abs(steps).reshape([CHUNK * SIZE]), 0) > STEEP


@gluon.jit
def strip_of(tile, half, INDEX: gl.constexpr):
    return square(tile, half).slice(BLOCK * INDEX, BLOCK, 1)


@gluon.jit
def load_strip(tile, half, INDEX: gl.constexpr, LAYOUT: gl.constexpr):
    return strip_of(tile, half, INDEX).load(LAYOUT)


@gluon.jit
def in_blocks(x, LAYOUT: gl.constexpr):
    return gl.convert_layout(x.reshape([BLOCKS, BLOCK, BLOCK]), LAYOUT, assert_trivial=True)


@gluon.jit
def in_strip(x):
    return gl.convert_layout(x.reshape([CHUNK, BLOCK]), STRIP, assert_trivial=True)


@gluon.jit
def own_span(WHICH: gl.constexpr):
    token, step = indices(CHUNK, BLOCK, STRIP)
    return gl.where(span_of(WHICH, token % BLOCK, step, BLOCK), 1.0, 0.0).to(gl.float16)


@gluon.jit
def new_level_spans():
    """A strip for each level. From registers, the assembler would piece each together for every matmul."""
    spans = ()
    for bit in gl.static_range(LEVELS):
        spans += (own_span(FIRST_LEVEL + bit),)
    return gl.allocate_shared_memory(gl.float16, [CHUNK, LEVELS * BLOCK], TILE, from_strips(spans, NARROW))


@gluon.jit
def sum_over(span, steps, START: gl.constexpr = 0):
    """Each token's log2 decay over a span of its own block."""
    span = in_blocks(span, gl.DotOperandLayout(0, BY_BLOCK, 2))
    steps = in_blocks(steps, gl.DotOperandLayout(1, BY_BLOCK, 2))
    return in_strip(mma_v2(span, steps, gl.full([BLOCKS, BLOCK, BLOCK], START, gl.float32, BY_BLOCK)))


@gluon.jit
def over_blocks(x, memory, half, INDEX: gl.constexpr, KIND: gl.constexpr):
    """Decays a strip over whole blocks."""
    decays = reinterpret(memory, gl.float32, [2 * KINDS, BLOCKS, 64], PLAIN).index(half * KINDS + KIND)
    decays = decays.slice(BLOCK * INDEX, BLOCK, 1).load(gl.SliceLayout(1, BY_BLOCK))
    return in_strip(in_blocks(x, BY_BLOCK) * decays[:, None, :])


@gluon.jit
def add_own_pairs(later, earlier, total):
    """Adds the dot products of the rows of each block. Both sides stay in their registers."""
    right = earlier.reshape([BLOCKS, BLOCK, BLOCK]).permute(0, 2, 1)
    right = gl.convert_layout(right, gl.DotOperandLayout(1, BY_BLOCK, 2), assert_trivial=True)
    return in_strip(mma_v2(in_blocks(later, gl.DotOperandLayout(0, BY_BLOCK, 2)), right, in_blocks(total, BY_BLOCK)))


@gluon.jit
def plain_pairs(all_queries, all_keys):
    """The diagonal blocks of k k^T, q k^T and q q^T, without decays."""
    zeros = gl.zeros([CHUNK, BLOCK], gl.float32, STRIP)
    overlaps, reads, query_squares = zeros, zeros, zeros
    for half in gl.static_range(2):
        for strip in gl.static_range(BLOCKS):
            queries, keys = load_strip(all_queries, half, strip, STRIP), load_strip(all_keys, half, strip, STRIP)
            right = load_strip(all_keys, half, strip, AS_EARLIER)  # one load is cheaper than moving the registers
            overlaps, reads = add_own_pairs(keys, right, overlaps), add_own_pairs(queries, right, reads)
            query_squares = add_own_pairs(queries, load_strip(all_queries, half, strip, AS_EARLIER), query_squares)
    return overlaps, reads, query_squares


@gluon.jit
def pairs_by_level(all_queries, all_keys, all_steps, overlaps, reads):
    """Decays the diagonal blocks with factors of at most 1. Also returns each token's largest exponent in its block."""
    spans, zeros = new_level_spans(), gl.zeros([CHUNK, BLOCK], gl.float32, STRIP)
    by_level, reach = ((zeros, zeros), (zeros, zeros), (zeros, zeros), (zeros, zeros)), zeros
    sync()
    for half in range(2):
        for strip in gl.static_range(BLOCKS):
            queries, keys = load_strip(all_queries, half, strip, STRIP), load_strip(all_keys, half, strip, STRIP)
            steps = load_strip(all_steps, half, strip, AS_RIGHT)
            reach = gl.maximum(reach, gl.abs(sum_over(own_span(SO_FAR), steps)))
            by_level = add_levels(widen(queries), widen(keys), steps, spans, by_level)
    token, other = indices(CHUNK, BLOCK, STRIP)
    for bit in gl.static_range(LEVELS):
        level = level_pairs(token % BLOCK, other, bit)
        overlaps, reads = gl.where(level, by_level[bit][0], overlaps), gl.where(level, by_level[bit][1], reads)
    return overlaps, reads, gl.max(reach, 1)


@gluon.jit
def add_levels(queries, keys, steps, spans, by_level):
    sums = ()
    for bit in gl.static_range(LEVELS):
        decay = gl.exp2(sum_over(load_strip(spans, 0, bit, STRIP), steps))
        decayed = narrow(keys * decay)
        overlaps = add_own_pairs(decayed, decayed, by_level[bit][0])
        sums += ((overlaps, add_own_pairs(narrow(queries * decay), decayed, by_level[bit][1])),)
    return sums


@gluon.jit
def add_earlier_blocks(queries, keys, earlier, block_decays, half, STRIP_INDEX: gl.constexpr, by_block):
    """Adds one strip of channels to the pairs with each of the first three blocks."""
    sums = ()
    for block in gl.static_range(BLOCKS - 1):
        right = flipped(nth_block(earlier, STRIP_INDEX * BLOCKS + block)).load(gl.DotOperandLayout(1, STRIP, 2))
        pairs, sides = (), (keys, queries)
        for side in gl.static_range(2):
            left = sides[side]
            if block < BLOCKS - 2:  # no block lies between the last two
                left = over_blocks(left, block_decays, half, STRIP_INDEX, FROM_BLOCK + block)
            pairs += (mma_v2(operand(left, STRIP), right, by_block[block][side]),)
        sums += (pairs,)
    return sums


@gluon.jit
def decayed_pairs(all_queries, all_keys, decays, weights, buffers, scaled, cell):
    """Returns k k^T and q k^T in the diagonal blocks, right up to the first steep token, and by strip below them.

    It saves the decayed q and k, overwriting the raw.
    """
    all_steps, block_decays = decays
    query_weight, key_weight, probe_weight = weights[0] * (1 / MIDDLE), weights[1] * MIDDLE, weights[1] * (-1 / MIDDLE)
    earlier, leaving = buffers
    zeros = gl.zeros([CHUNK, BLOCK], gl.float32, STRIP)
    own, by_block = (zeros, zeros), ((zeros, zeros), (zeros, zeros), (zeros, zeros))
    for half in range(2):
        to_chunk_end = ()
        for strip in gl.static_range(BLOCKS):
            exponent = sum_over(own_span(TO_COME), load_strip(all_steps, half, strip, AS_RIGHT), -SHIFT)
            keys = widen(load_strip(all_keys, half, strip, STRIP)) * gl.exp2(exponent)
            part_of(earlier, CHUNK, strip).store(narrow(keys))
            to_chunk_end += (narrow(over_blocks(keys, block_decays, half, strip, TO_END) * key_weight),)
        tma.store_wait(0)
        sync()
        leaving.store(from_strips(to_chunk_end, NARROW))
        for strip in gl.static_range(BLOCKS):
            exponent = sum_over(own_span(SO_FAR), load_strip(all_steps, half, strip, AS_RIGHT), SHIFT)
            queries = widen(load_strip(all_queries, half, strip, STRIP)) * gl.exp2(exponent)
            keys = widen(load_strip(all_keys, half, strip, STRIP))
            keys, grown = keys * gl.exp2(exponent), narrow(keys * gl.exp2(-1.0 * exponent))
            own = add_own_pairs(narrow(keys), grown, own[0]), add_own_pairs(narrow(queries), grown, own[1])
            by_block = add_earlier_blocks(queries, keys, earlier, block_decays, half, strip, by_block)
            queries = narrow(over_blocks(queries, block_decays, half, strip, FROM_START) * query_weight)
            keys = narrow(over_blocks(keys, block_decays, half, strip, FROM_START) * probe_weight)
            strip_of(all_queries, half, strip).store(queries)
            strip_of(all_keys, half, strip).store(keys)
        publish()
        tma_store(scaled, [3 * cell * CHUNK, 64 * half], square(all_queries, half))
        tma_store(scaled, [(3 * cell + 1) * CHUNK, 64 * half], leaving)
        tma_store(scaled, [(3 * cell + 2) * CHUNK, 64 * half], square(all_keys, half))
    return own, by_block


@gluon.jit
def whole_pairs(within, by_block, SIDE: gl.constexpr):
    """What lies above the diagonal is left for `weigh_pairs` to clear."""
    block, strips = indices(CHUNK, BLOCK, STRIP)[0] // BLOCK, ()
    for strip in gl.static_range(BLOCKS - 1):
        strips += (gl.where(block == strip, within, by_block[strip][SIDE]),)
    return from_strips(strips + (within,), NARROW)


@gluon.jit
def inverse_lengths(squares, NORMALIZE: gl.constexpr):
    token, other = indices(CHUNK, BLOCK, STRIP)
    if NORMALIZE:
        return gl.rsqrt(gl.sum(gl.where(token % BLOCK == other, squares, 0.0), 1) + NORM_EPS)
    else:
        return gl.full([CHUNK], 1, gl.float32, gl.SliceLayout(1, STRIP))


@gluon.jit
def keep_factor(table, saved, ROW: gl.constexpr, factor):
    factor_table(table).index(ROW).store(factor)
    gl.store(saved + ROW * tiles.PITCH + gl.arange(0, CHUNK, gl.SliceLayout(1, STRIP)), factor)


@gluon.jit
def prefetch_gates(g, first, all_tokens, head, HV: gl.constexpr, BYTES: gl.constexpr):
    """A chunk's gates are one run of memory, of which the program of each head brings a share to the L2 cache."""
    thread = gl.arange(0, 128, LINE)
    size = gl.where((thread == 0) & (first + CHUNK <= all_tokens), CHUNK * SIZE * BYTES, 0)
    prefetch(g + (first * HV + head * CHUNK) * SIZE + gl.zeros_like(thread), size)


@gluon.jit(do_not_specialize=["sequences", "length", "ahead"])
def prepare_by_channel(
    factors, o, q, k, pairs, scaled, g, beta, A_log, dt_bias, cu_seqlens, scale, lower_bound, sequences, length,
    ahead, H: gl.constexpr, HV: gl.constexpr, V: gl.constexpr, NORMALIZE: gl.constexpr, GATE: gl.constexpr,
    GATE_BYTES: gl.constexpr, BETA_RANGE: gl.constexpr,
):  # fmt: skip
    """The programs that start when this one ends are `ahead` tokens further on."""
    cell, head = gl.program_id(0), gl.program_id(0) % HV
    if cu_seqlens is not None and o is not None:
        clear_unused(o, cu_seqlens, sequences, length, HV * V)
    _, start, _before, tokens = locate_chunk(cu_seqlens, cell // HV, sequences, length, CHUNK, gl.arange(0, 128, LINE))
    if tokens <= 0:
        return
    queries = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, SIZE], TILE)
    keys = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, SIZE], TILE)
    loaded = new_barriers(1, 1).index(0)
    publish()
    mbarrier.expect(loaded, 4 * SQUARE_BYTES)
    fetch_whole_head(q, start.to(gl.int32), tokens, head // (HV // H), loaded, queries)
    fetch_whole_head(k, start.to(gl.int32), tokens, head // (HV // H), loaded, keys)
    token = gl.arange(0, CHUNK, gl.SliceLayout(1, STRIP))
    raw_beta = 1.0 if beta is None else gl.load(beta + (start.to(gl.int64) + token) * HV + head, token < tokens, 0)
    saved = factors + cell.to(gl.int64) * (tiles.FACTORS * tiles.PITCH)
    decays, steep = read_gates(g, (A_log, dt_bias, lower_bound), start, tokens, head, saved, HV, GATE)
    table = gl.allocate_shared_memory(gl.float32, [tiles.FACTORS, CHUNK], PLAIN)
    strength = 1.0 if beta is None else write_strength(raw_beta, BETA_RANGE)[0]
    keep_factor(table, saved, tiles.BETA, gl.where(token < tokens, strength, 0.0))
    mbarrier.wait(loaded, 0)
    sync()

    overlaps, reads, query_squares = plain_pairs(queries, keys)
    query_norm, key_norm = inverse_lengths(query_squares, NORMALIZE), inverse_lengths(overlaps, NORMALIZE)
    keep_factor(table, saved, tiles.QUERY_NORM, query_norm)
    keep_factor(table, saved, tiles.KEY_NORM, key_norm)
    reach = gl.zeros_like(key_norm)
    if steep:
        overlaps, reads, reach = pairs_by_level(queries, keys, decays[0], overlaps, reads)
    earlier = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, 64], TILE)
    leaving = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, 64], TILE)
    weights = scale * query_norm[:, None], key_norm[:, None]
    own, by_block = decayed_pairs(queries, keys, decays, weights, (earlier, leaving), scaled, cell)
    all_tokens = length * sequences.to(gl.int64) if cu_seqlens is None else length
    prefetch_gates(g, start.to(gl.int64) + ahead, all_tokens, head, HV, GATE_BYTES)

    # Each token chooses by the gates up to its own, so that no later gate changes its rounding.
    row, column = indices(CHUNK, BLOCK, STRIP)
    fits = (reach[:, None] <= RANGE) & (row % BLOCK != column)
    overlaps, reads = gl.where(fits, own[0], overlaps), gl.where(fits, own[1], reads)
    raw = whole_pairs(overlaps, by_block, 0), whole_pairs(reads, by_block, 1)
    weighed = weigh_pairs(raw, table, scale, earlier, False)
    tma.store_wait(0)  # the solver and its result take the places of the decayed operands
    sync()
    solve(weighed, table, (square(keys, 0), square(keys, 1), new_blocks()), leaving)
    publish()
    tma_store(pairs, [2 * cell * CHUNK, 0], leaving)
    tma_store(pairs, [(2 * cell + 1) * CHUNK, 0], earlier)
    tma.store_wait(0)
    keep_alive(queries)
    mbarrier.invalidate(loaded)
