"""`pair_gradients`, `key_gradients` and `norm_gradients` for the delta rule with a decay per channel, in one kernel.

Tiles are transposed: each of eight warps has 16 channels of all tokens. So the decayed q and k are left operands, which
stay in registers, and a decay over whole blocks is a factor for each row. The next chunk loads once the matmuls with
the states are done. The gradient of a step sums only the pairs that lie on both sides of it, so nothing cancels.
"""

# mypy: disable-error-code="assignment"
# ruff: noqa: RUF005

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, mma_v2, tma, warpgroup_mma_wait

from fla.kernels.common.gates import LOG2_E
from fla.kernels.common.triton_internals import keep_alive, reinterpret, tma_load
from fla.kernels.recurrence.hopper.channel_blocks import LEVELS, from_strips, nth_block
from fla.kernels.recurrence.hopper.channel_gates import channel_log_decay
from fla.kernels.recurrence.hopper.tiles import (
    CHUNK,
    SIZE,
    TILE,
    afresh,
    by_column,
    by_row,
    factor_table,
    finish,
    flipped,
    indices,
    narrow,
    narrow_fma,
    new_squares,
    opaque_zero,
    operand,
    start_matmul,
    widen,
)
from fla.kernels.recurrence.hopper.tma import (
    SQUARE_BYTES,
    TABLE_BOX,
    TABLE_BYTES,
    fetch_whole_head,
    new_barriers,
    publish,
    send_whole_head,
    sync,
)
from fla.kernels.recurrence.hopper.wy_solve import BLOCK, BLOCKS, BY_STRIP, strips
from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.portable.channel_decay import FIRST_LEVEL, NOTHING, SO_FAR, TO_COME, level_pairs, span_of
from fla.kernels.recurrence.portable.gradients import BETA_TERM
from fla.kernels.recurrence.portable.segments import SEGMENT_SIZES, locate_segment

WARPS = gl.constexpr(8)
CHANNELS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [WARPS.value, 1], [16, 64, 16]))
STRIP = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [WARPS.value, 1], [16, 8]))  # one block of tokens
RIGHT = gl.constexpr(gl.DotOperandLayout(1, STRIP.value, 2))
PAIRS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
LINE = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS.value], [0]))


@gluon.jit
def new_patterns():
    """Each span of a block in float16 and in bfloat16, and a mask of its pairs. That of NOTHING is the diagonal."""
    row, other = indices((FIRST_LEVEL + LEVELS) * BLOCK, BLOCK, STRIP)
    which, token = row // BLOCK, row % BLOCK
    spans = gl.where(span_of(which, token, other, BLOCK), 1.0, 0.0)
    pairs = gl.where(which == NOTHING, token == other, level_pairs(token, other, gl.maximum(which - FIRST_LEVEL, 0)))
    patterns = spans.to(gl.float16), narrow(spans), narrow(gl.where(pairs, 1.0, 0.0))
    return [gl.allocate_shared_memory(x.dtype, x.shape, BY_STRIP, x) for x in patterns]


@gluon.jit
def new_strip():
    return gl.zeros([SIZE, BLOCK], gl.float32, STRIP)


@gluon.jit
def decay_over(patterns, which, steps):
    return gl.exp2(mma_v2(steps, flipped(nth_block(patterns[0], which)).load(RIGHT), new_strip()))


@gluon.jit
def spread_over(patterns, which, by_exponent, total):
    """Adds the gradients of exponents to those of the steps that they sum."""
    return mma_v2(operand(by_exponent, STRIP), nth_block(patterns[1], which).load(RIGHT), total)


@gluon.jit
def masked(x, mask):
    return narrow_fma(x, mask, gl.zeros_like(x))


@gluon.jit
def row_sums(x):
    return gl.sum(x, 1)[:, None]


@gluon.jit
def load_block(tile, INDEX: gl.constexpr):
    return flipped(tile.slice(BLOCK * INDEX, BLOCK)).load(STRIP)


@gluon.jit
def is_real(left, INDEX: gl.constexpr):
    token = indices(SIZE, BLOCK, STRIP)[1]
    return (token & ~6) + BLOCK * INDEX < left - ((token & 6) + opaque_zero())


@gluon.jit
def gate_block(base, left, INDEX: gl.constexpr, HV: gl.constexpr):
    """Pointers and mask for a block of g or dg: one address for each thread, plus constants."""
    channel, token = indices(SIZE, BLOCK, STRIP)
    own_token, fixed_token = (token & 6) + opaque_zero(), (token & ~6) + BLOCK * INDEX
    by_thread, by_register = own_token * (HV * SIZE) + (channel & ~8), fixed_token * (HV * SIZE) + (channel & 8)
    return base + by_thread + by_register, is_real(left, INDEX)


@gluon.jit
def load_gates(g, left, INDEX: gl.constexpr, HV: gl.constexpr):
    pointers, real = gate_block(g, left, INDEX, HV)
    return gl.load(pointers, real, 0), real


@gluon.jit
def activate(raw, settings, head, GATE: gl.constexpr):
    return channel_log_decay(raw, settings, head, head * SIZE + indices(SIZE, BLOCK, STRIP)[0], GATE)


@gluon.jit
def state_products(state, d_state):
    """The dot product of each channel of S with that of dS'."""
    products = new_strip()
    for index in gl.static_range(SIZE // BLOCK):
        products = gl.fma(widen(load_block(state, index)), widen(load_block(d_state, index)), products)
    return row_sums(products)


@gluon.jit
def store_pairs(d_reads, d_overlaps, d_pairs, table, scale, d_beta):
    """Stores the gradients of q k^T and k k^T with their decays but not their norms, and that of beta."""
    later, earlier = indices(CHUNK, CHUNK, PAIRS)
    later += opaque_zero()
    gl.store(d_beta + later + 0 * earlier, d_overlaps, later == earlier)
    between = by_column(table, tiles.BETA, PAIRS) * by_column(table, tiles.KEY_NORM, PAIRS)
    d_reads *= between * (scale * by_row(table, tiles.QUERY_NORM, PAIRS))
    d_overlaps *= between * (-1.0 * by_row(table, tiles.BETA, PAIRS) * by_row(table, tiles.KEY_NORM, PAIRS))
    d_pairs[0].store(narrow(gl.where(later >= earlier, d_reads, 0.0)))
    d_pairs[1].store(narrow(gl.where(later > earlier, d_overlaps, 0.0)))


@gluon.jit
def start_state_matmuls(memory, d_pairs, table, scale, d_beta):
    """Stores the pairs' gradients. Starts those as queries, probes and writes of the state. Also `state_products`."""
    d_out, state, error, d_state, d_target = afresh(memory)
    d_reads, d_overlaps = start_matmul(d_out, error, PAIRS), start_matmul(flipped(d_target), error, PAIRS)
    carried = state_products(state, d_state)
    d_reads, d_overlaps = warpgroup_mma_wait(0, deps=[d_reads, d_overlaps])
    store_pairs(d_reads, d_overlaps, d_pairs, table, scale, d_beta)
    d_out, state, error, d_state, d_target = afresh(memory)
    as_query = start_matmul(flipped(state), flipped(d_out), CHANNELS)
    as_probe = start_matmul(flipped(state), d_target, CHANNELS)
    as_write = start_matmul(flipped(d_state), error, CHANNELS)
    return (as_query, as_probe, as_write), carried


@gluon.jit
def weigh_tokens(by_state, table, scale):
    """Applies beta and the norms, and splits each gradient into blocks."""
    as_query, as_probe, as_write = by_state
    weight = by_column(table, tiles.BETA, CHANNELS) * by_column(table, tiles.KEY_NORM, CHANNELS)
    as_query *= scale * by_column(table, tiles.QUERY_NORM, CHANNELS)
    return strips(as_query, STRIP), strips(as_probe * (-1.0 * weight), STRIP), strips(as_write * weight, STRIP)


@gluon.jit
def block_steps(raw_gates, left, settings, head, GATE: gl.constexpr):
    """The log2 decays, in shared memory for want of registers, and each block's whole decay."""
    steps, decays = (), ()
    for block in gl.static_range(BLOCKS):
        own = activate(raw_gates[block], settings, head, GATE)[0] * LOG2_E
        if GATE != "given":
            own = gl.where(is_real(left, block), own, 0.0)
        steps, decays = steps + (own.to(gl.float16),), decays + (gl.exp2(row_sums(own)),)
    return gl.allocate_shared_memory(gl.float16, [SIZE, CHUNK], BY_STRIP, from_strips(steps, CHANNELS)), decays


@gluon.jit
def steps_of(memory, BLOCK_INDEX: gl.constexpr):
    blocks = reinterpret(memory, gl.float16, [BLOCKS, SIZE, BLOCK], BY_STRIP)
    return blocks.index(BLOCK_INDEX).load(gl.DotOperandLayout(0, STRIP, 2))


@gluon.jit
def decay_of_blocks(x, decays, FIRST: gl.constexpr, END: gl.constexpr):
    for block in gl.static_range(FIRST, END):
        x *= decays[block]
    return x


@gluon.jit
def keys_at_block_ends(all_keys, steps, decays, as_write, carried, patterns):
    """Returns the first three blocks' keys, decayed to their ends, and each block's gradient from pairs with dS'."""
    earlier, crossing = (), (decay_of_blocks(carried, decays, 0, BLOCKS),)
    for block in gl.static_range(BLOCKS - 1):
        keys = widen(load_block(all_keys, block)) * decay_over(patterns, TO_COME, steps_of(steps, block))
        earlier += (operand(keys, STRIP),)
        crossing += (crossing[block] + decay_of_blocks(row_sums(keys * as_write[block]), decays, block + 1, BLOCKS),)
    return earlier, crossing


@gluon.jit
def as_later_block(queries, keys, dq, dk, earlier, decays, crossing, d_pairs, OWN: gl.constexpr):
    """Adds the pairs with earlier blocks to the gradients of q and k as decayed from this block's start.

    Before a block is added, those hold just the pairs that cross it. Their sum joins `crossing`.
    """
    more = ()
    for block in gl.static_range(OWN):
        more += (crossing[block] + decay_of_blocks(row_sums(queries * dq + keys * dk), decays, block, OWN),)
        d_reads, d_overlaps = [flipped(nth_block(x, block * BLOCKS + OWN)).load(RIGHT) for x in d_pairs]
        dq, dk = (
            mma_v2(earlier[block], d_reads, dq * decays[block]),
            mma_v2(earlier[block], d_overlaps, dk * decays[block]),
        )
    return dq, dk, more


@gluon.jit
def as_earlier_block(dk, later, decays, d_pairs, OWN: gl.constexpr):
    """Adds the pairs with `later` blocks, last first, to the gradient of k as decayed to this block's end."""
    for block in gl.static_range(BLOCKS - 1, OWN, -1):
        d_reads, d_overlaps = [nth_block(x, OWN * BLOCKS + block).load(RIGHT) for x in d_pairs]
        queries, keys = later[BLOCKS - 1 - block]
        dk = mma_v2(keys, d_overlaps, mma_v2(queries, d_reads, dk * decays[block]))
    return dk


@gluon.jit
def add_level(queries, keys, steps, own_pairs, patterns, which, dq, dk, dg):
    d_reads, d_reads_flipped, d_overlaps = own_pairs
    decay, mask = decay_over(patterns, which, steps), nth_block(patterns[2], which).load(RIGHT)
    queries, keys = queries * decay, keys * decay
    rounded = operand(keys, STRIP)
    by_query = mma_v2(rounded, masked(d_reads_flipped, mask), new_strip())
    by_key = mma_v2(rounded, masked(d_overlaps, mask), new_strip())
    by_key = mma_v2(operand(queries, STRIP), masked(d_reads, mask), by_key)
    dg = spread_over(patterns, which, queries * by_query + keys * by_key, dg)
    return gl.fma(by_query, decay, dq), gl.fma(by_key, decay, dk), dg


@gluon.jit
def within_block(raw_queries, raw_keys, steps, d_pairs, patterns, dq, dk, dg, OWN: gl.constexpr):
    """Adds the pairs of the block's own tokens. On a level both sides have one factor, so dL is made symmetric."""
    d_reads, d_overlaps = [nth_block(x, OWN * BLOCKS + OWN) for x in d_pairs]
    ones = gl.full([BLOCK, BLOCK], 1, gl.bfloat16, RIGHT)
    symmetric = narrow_fma(d_overlaps.load(RIGHT), ones, flipped(d_overlaps).load(RIGHT))
    own_pairs = d_reads.load(RIGHT), flipped(d_reads).load(RIGHT), symmetric
    diagonal = masked(own_pairs[0], nth_block(patterns[2], NOTHING).load(RIGHT))
    dq, dk = mma_v2(operand(raw_keys, STRIP), diagonal, dq), mma_v2(operand(raw_queries, STRIP), diagonal, dk)
    queries, keys = widen(raw_queries), widen(raw_keys)
    for which in range(FIRST_LEVEL, FIRST_LEVEL + LEVELS):
        dq, dk, dg = add_level(queries, keys, steps, own_pairs, patterns, which, dq, dk, dg)
    return dq, dk, dg


@gluon.jit
def between_blocks(sides, steps, decays, by_state, carried, d_pairs, patterns):
    """Each block's dq, dk and dg from its pairs with the states and with other blocks."""
    as_query, as_probe, as_write = by_state
    earlier, crossing = keys_at_block_ends(sides[1], steps, decays, as_write, carried, patterns)
    later, by_block = (), ()
    sync()  # or the assembler keeps those keys and decays in registers
    for block in gl.static_range(BLOCKS - 1, -1, -1):
        patterns = afresh(patterns)  # or their blocks would stay in registers
        queries, keys = [widen(load_block(side, block)) for side in afresh(sides)]
        decay = decay_over(patterns, TO_COME, steps_of(steps, block))
        as_earlier = as_earlier_block(as_write[block], later, decays, d_pairs, block) * decay
        dg = spread_over(patterns, TO_COME, keys * as_earlier, new_strip() + crossing[block])

        decay = decay_over(patterns, SO_FAR, steps_of(steps, block))
        queries, keys = queries * decay, keys * decay
        dq, dk, crossing = as_later_block(
            queries, keys, as_query[block], as_probe[block], earlier, decays, crossing, d_pairs, block
        )
        later += ((operand(queries, STRIP), operand(keys, STRIP)),)
        dg = spread_over(patterns, SO_FAR, queries * dq + keys * dk, dg)
        by_block = ((dq * decay, gl.fma(dk, decay, as_earlier), dg),) + by_block
    return by_block


@gluon.jit
def within_blocks(
    by_block, sides, steps, d_pairs, patterns, gates, settings, left, head, HV: gl.constexpr, GATE: gl.constexpr,
):  # fmt: skip
    """Completes `by_block`. Stores dg and its sums for the gate's parameters, and returns dq and dk before the norm."""
    g, d_gates, sums = gates
    all_dq, all_dk = (), ()
    by_rate, by_bias = gl.zeros([SIZE, 1], gl.float32, STRIP), gl.zeros([SIZE, 1], gl.float32, STRIP)
    for block in gl.static_range(BLOCKS):
        if GATE != "given":
            raw, real = load_gates(g, left, block, HV)
        queries, keys = [load_block(side, block) for side in afresh(sides)]
        dq, dk, dg = by_block[block]
        dq, dk, dg = within_block(queries, keys, steps_of(steps, block), d_pairs, afresh(patterns), dq, dk, dg, block)
        all_dq, all_dk = all_dq + (dq,), all_dk + (dk,)
        if GATE != "given":  # otherwise the steps that the floor replaced have a gradient of zero as it is
            _decay, by_x, by_log_rate = activate(raw, settings, head, GATE)
            dg = gl.where(real, dg, 0.0)
            by_rate += row_sums(dg * by_log_rate)
            dg *= by_x
            by_bias += row_sums(dg)
        pointers, real = gate_block(d_gates, left, block, HV)
        gl.store(pointers, dg, real)
    if GATE != "given":
        channel = indices(SIZE, BLOCK, STRIP)[0]
        gl.store(sums + channel, by_rate)
        gl.store(sums + SIZE + channel, by_bias)
    return from_strips(all_dq, CHANNELS), from_strips(all_dk, CHANNELS)


@gluon.jit
def sum_over_group(gradient, kept, member, MEMBERS: gl.constexpr):
    """Adds the gradient of the value heads before, which each thread has `kept` in global memory for itself."""
    channel, token = indices(SIZE, CHUNK, CHANNELS)
    pointers = kept + ((channel & ~8) * CHUNK + (token & 6) + opaque_zero()) + ((channel & 8) * CHUNK + (token & ~6))
    gradient += gl.load(pointers, member > 0, 0)
    gl.store(pointers, gradient, member < MEMBERS - 1)
    return gradient


@gluon.jit
def through_norms(sides, gradients, table):
    """As `through_norm`. A matmul with ones sums each token's products over the warps, and hands the sum to all."""
    scratch = new_squares(2)
    for index in gl.static_range(2):
        products = widen(flipped(sides[index]).load(CHANNELS)) * gradients[index]
        products = gl.sum(products.reshape([WARPS, 2, 8, CHUNK]), 1)  # a thread's two channels
        scratch.index(index).store(narrow(products.reshape([SIZE // 2, CHUNK])))
    publish()
    ones = operand(gl.full([SIZE, SIZE // 2], 1, gl.float32, CHANNELS) + opaque_zero(), CHANNELS)
    results = ()
    for index in gl.static_range(2):
        along = start_matmul(ones, scratch.index(index), CHANNELS)
        x, norm = widen(flipped(sides[index]).load(CHANNELS)), by_column(table, tiles.QUERY_NORM + index, CHANNELS)
        results += (gradients[index] - x * (norm * norm) * finish(along),)
    return results


@gluon.jit
def locate_step(place, step, HV: gl.constexpr, MEMBERS: gl.constexpr):
    """Steps go through a key head's value heads, chunk by chunk. Returns (token, left, head, cell)."""
    key_head, start, tokens, slot = place
    chunk, head = step // MEMBERS, key_head * MEMBERS + step % MEMBERS
    return start + chunk * CHUNK, tokens - chunk * CHUNK, head, (slot + chunk) * HV + head


@gluon.jit
def load_step_gates(g, place, step, HV: gl.constexpr, MEMBERS: gl.constexpr):
    token, left, head, _cell = locate_step(place, step, HV, MEMBERS)
    return [load_gates(g + (token.to(gl.int64) * HV + head) * SIZE, left, block, HV)[0] for block in (0, 1, 2, 3)]


@gluon.jit
def fetch_states(sources, place, step, memory, loaded, HV: gl.constexpr, MEMBERS: gl.constexpr):
    """Starts a step's loads, which `fetch_tokens` completes. A copy stalls all warps, so each takes a whole tile."""
    cell = locate_step(place, step, HV, MEMBERS)[3]
    mbarrier.expect(loaded, 18 * SQUARE_BYTES + TABLE_BYTES)
    for index in gl.static_range(4):
        tma_load(sources[index], [cell * SIZE, 0], loaded, memory[1 + index])


@gluon.jit
def fetch_tokens(sources, place, step, stages, d_out, loaded, HV: gl.constexpr, MEMBERS: gl.constexpr):
    q, k, factors, do = sources
    token, left, head, cell = locate_step(place, step, HV, MEMBERS)
    fetch_whole_head(q, token, left, place[0], loaded, stages[0].index(step % 2))
    fetch_whole_head(k, token, left, place[0], loaded, stages[1].index(step % 2))
    tma_load(factors, [cell * tiles.FACTORS, 0], loaded, stages[2].index(step % 2))
    fetch_whole_head(do, token, left, head, loaded, d_out)


@gluon.jit(do_not_specialize=SEGMENT_SIZES)
def gradients_by_channel(
    terms, q, k, do, dq, dk, factors, states, errors, d_states, d_written, kept_dq, kept_dk, g, dg, A_log, dt_bias,
    sums, cu_seqlens, scale, lower_bound, sequences, length, cuts, span, longest, H: gl.constexpr, HV: gl.constexpr,
    TERMS: gl.constexpr, NORMALIZE: gl.constexpr, GATE: gl.constexpr,
):  # fmt: skip
    """A cell has TERMS numbers in `terms`. Grouped heads sum in `kept_dq` and `kept_dk`, which may overlay S and dS."""
    MEMBERS: gl.constexpr = HV // H
    key_head, run = gl.program_id(0) % H, gl.program_id(0) // H
    sequence, start, tokens, slot, _opening, _closing = locate_segment(
        cu_seqlens, run, sequences, length, cuts, span, longest, CHUNK, False, indices(64, 64, PAIRS),
        gl.arange(0, 128, LINE),
    )  # fmt: skip
    if (sequence < 0) | (tokens <= 0):
        return
    place, steps = (key_head, start.to(gl.int32), tokens, slot), gl.cdiv(tokens, CHUNK) * MEMBERS
    stages = (
        gl.allocate_shared_memory(gl.bfloat16, [2, CHUNK, SIZE], TILE),  # q, then dq
        gl.allocate_shared_memory(gl.bfloat16, [2, CHUNK, SIZE], TILE),  # k, then dk
        gl.allocate_shared_memory(gl.float32, [2, tiles.FACTORS, CHUNK], TABLE_BOX),
    )
    memory = (
        gl.allocate_shared_memory(gl.bfloat16, [CHUNK, SIZE], TILE),  # dO
        gl.allocate_shared_memory(gl.bfloat16, [SIZE, SIZE], TILE),  # S
        gl.allocate_shared_memory(gl.bfloat16, [SIZE, CHUNK], TILE),  # E
        gl.allocate_shared_memory(gl.bfloat16, [SIZE, SIZE], TILE),  # dS'
        gl.allocate_shared_memory(gl.bfloat16, [SIZE, CHUNK], TILE),  # Z
    )
    d_pairs = (
        gl.allocate_shared_memory(gl.bfloat16, [CHUNK, CHUNK], BY_STRIP),  # dP
        gl.allocate_shared_memory(gl.bfloat16, [CHUNK, CHUNK], BY_STRIP),  # dL
    )
    loaded = new_barriers(1, 1).index(0)
    by_cell, by_token = (states, errors, d_states, d_written), (q, k, factors, do)
    publish()
    fetch_states(by_cell, place, steps * 0, memory, loaded, HV, MEMBERS)
    fetch_tokens(by_token, place, steps * 0, stages, memory[0], loaded, HV, MEMBERS)
    patterns, settings = new_patterns(), (A_log, dt_bias, lower_bound)
    raw_gates = load_step_gates(g, place, steps * 0, HV, MEMBERS)
    for step in range(steps):
        token, left, head, cell = locate_step(place, step, HV, MEMBERS)
        queries, keys, table = stages[0].index(step % 2), stages[1].index(step % 2), stages[2].index(step % 2)
        table, cell, first_gate = factor_table(table), cell.to(gl.int64), (token.to(gl.int64) * HV + head) * SIZE
        mbarrier.wait(loaded, step % 2)
        d_beta = terms + cell * TERMS + BETA_TERM * CHUNK
        matmuls, carried = start_state_matmuls(memory, d_pairs, table, scale, d_beta)
        own_steps, decays = block_steps(raw_gates, left, settings, head, GATE)
        by_state = warpgroup_mma_wait(0, deps=matmuls)
        sync()
        if step + 1 < steps:
            fetch_states(by_cell, place, step + 1, afresh(memory), loaded, HV, MEMBERS)
        gates = g + first_gate, dg + first_gate, None if sums is None else sums + cell * (2 * SIZE)
        by_state = weigh_tokens(by_state, table, scale)
        by_block = between_blocks((queries, keys), own_steps, decays, by_state, carried, d_pairs, patterns)
        tma.store_wait(0)  # the other stage's dq and dk have left
        sync()
        if step + 1 < steps:
            fetch_tokens(by_token, place, step + 1, stages, memory[0], loaded, HV, MEMBERS)
        query_sum, key_sum = within_blocks(
            by_block, (queries, keys), own_steps, d_pairs, patterns, gates, settings, left, head, HV, GATE
        )
        member = step % MEMBERS
        if MEMBERS > 1:
            query_sum = sum_over_group(query_sum, kept_dq + (cell - member) * (SIZE * CHUNK), member, MEMBERS)
            key_sum = sum_over_group(key_sum, kept_dk + (cell - member) * (SIZE * CHUNK), member, MEMBERS)
        if MEMBERS == 1 or member == MEMBERS - 1:
            if NORMALIZE:
                query_sum, key_sum = through_norms((queries, keys), (query_sum, key_sum), table)
            flipped(queries).store(narrow(query_sum))
            flipped(keys).store(narrow(key_sum))
            publish()
            send_whole_head(dq, token, left, key_head, queries)
            send_whole_head(dk, token, left, key_head, keys)
        sync()
        # Any earlier, `publish` would wait for these loads. They read nothing past the last token.
        raw_gates = load_step_gates(g, place, step + 1, HV, MEMBERS)
    tma.store_wait(0)
    keep_alive(stages[0])
    keep_alive(stages[1])
    mbarrier.invalidate(loaded)
