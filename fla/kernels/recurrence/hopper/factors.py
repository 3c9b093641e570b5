"""A chunk's table of factors, as `portable/tiles.py` lists them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.kernels.common.gates import LOG2_E, NORM_EPS, log_decay, write_strength
from fla.kernels.recurrence.hopper.tiles import (
    BLOCK,
    CHUNK,
    PLAIN,
    STRIP,
    add_gram_blocks,
    indices,
    on_block_diagonal,
    opaque_zero,
    square,
)
from fla.kernels.recurrence.portable import tiles

TOKENS = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))  # every warp has them all
TABLE = gl.constexpr(gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, STRIP.value, 2))
TOKEN_PAIRS = gl.constexpr(gl.BlockedLayout([2, 2], [32, 1], [4, 1], [1, 0]))


@gluon.jit
def add(a, b):
    return a + b


@gluon.jit
def load_gates(gates, start, tokens, head, HV: gl.constexpr):
    """g and beta. They pass by the first cache, which is small and holds the spilled registers."""
    g, beta, _, _, _ = gates
    token, first = gl.arange(0, CHUNK, TOKENS), start.to(gl.int64) * HV + head
    at, real = first + token * HV, token < tokens
    return [0.0 if x is None else gl.load(x + at, real, 0, cache_modifier=".cg") for x in (g, beta)]


@gluon.jit
def activate_gates(gates, raw, tokens, head, GATE: gl.constexpr, BETA_RANGE: gl.constexpr):
    """Returns G, its last entry, and beta."""
    g, beta, A_log, dt_bias, lower_bound = gates
    raw_decay, raw_beta = raw
    token = gl.arange(0, CHUNK, TOKENS)
    total, last, strength = gl.zeros([CHUNK], gl.float32, TOKENS), 0.0, 1.0
    if g is not None:
        steps = log_decay(raw_decay, A_log, dt_bias, head, head, lower_bound, GATE)[0]
        total = gl.associative_scan(gl.where(token < tokens, steps * LOG2_E, 0.0), 0, add)
        last = gl.sum(gl.where(token == CHUNK - 1, total, 0.0), 0)
    if beta is not None:
        strength = write_strength(raw_beta, BETA_RANGE)[0]
    return total, last, gl.where(token < tokens, strength, 0.0)


@gluon.jit
def add_squares(tile, total):
    """Adds the dot products between each warp's 16 rows of a 64 x 64 `tile`."""
    for first in gl.static_range(0, 64, BLOCK):
        total = add_gram_blocks(tile.slice(first, BLOCK, 1).load(LEFT), total)
    return total


@gluon.jit
def block_diagonals(blocks):
    return gl.sum(gl.where(on_block_diagonal(), gl.convert_layout(blocks, STRIP, assert_trivial=True), 0.0), 1)


@gluon.jit
def inverse_lengths(queries, keys):
    """From the diagonal of x x^T, which takes the fewest instructions."""
    of_keys = gl.zeros([CHUNK, BLOCK], gl.float32, LEFT)
    of_queries = of_keys
    for part in range(opaque_zero(), keys.shape[1] // 64):  # not unrolled
        of_keys = add_squares(square(keys, part), of_keys)
        of_queries = add_squares(square(queries, part), of_queries)
    both = gl.convert_layout(gl.join(block_diagonals(of_queries), block_diagonals(of_keys)), TOKEN_PAIRS)
    return [gl.convert_layout(norms, TOKENS, assert_trivial=True) for norms in gl.split(gl.rsqrt(both + NORM_EPS))]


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
        query_norm, key_norm = inverse_lengths(queries, keys)
    so_far, to_come = gl.exp2(total), gl.exp2(last - total)
    rows = total, strength, query_norm, key_norm, scale * query_norm * so_far, -key_norm * so_far, key_norm * to_come
    row, token = indices(tiles.FACTORS, CHUNK, TABLE)
    factors = gl.zeros([tiles.FACTORS, CHUNK], gl.float32, TABLE) + gl.exp2(last)
    for index in gl.static_range(tiles.CARRY):
        factors = gl.where(row == index, gl.convert_layout(rows[index], gl.SliceLayout(0, TABLE))[None, :], factors)
    table.store(factors)
    gl.store(saved + row * tiles.PITCH + token, factors, row < saved_rows)
