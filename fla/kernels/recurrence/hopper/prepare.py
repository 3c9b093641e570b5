"""`prepare_chunks` for the delta rule by head with keys of 64, 128 or 256, where `fused_forward` does not run."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fla.kernels.common.triton_internals import tma_store
from fla.kernels.common.varlen import locate_chunk
from fla.kernels.recurrence.hopper.factors import activate_gates, load_gates, new_table, write_factors
from fla.kernels.recurrence.hopper.state_io import LINE, clear_unused
from fla.kernels.recurrence.hopper.tiles import CHUNK, TILE, new_squares, square
from fla.kernels.recurrence.hopper.tma import SQUARE_BYTES, fetch_head, new_barriers, publish, sync
from fla.kernels.recurrence.hopper.wy_solve import new_blocks, raw_pairs, solve, weigh_pairs
from fla.kernels.recurrence.portable import tiles


@gluon.jit
def two_squares(tile):
    """The memory of a tile that is no longer read, and more if it has only 64 columns."""
    return square(tile, 0), square(tile, 1) if tile.shape[1] > 64 else new_squares(1).index(0)


@gluon.jit(do_not_specialize=["sequences", "length", "longer_than"])
def prepare_pairs(
    factors, o, q, k, pairs, g, beta, A_log, dt_bias, cu_seqlens, scale, lower_bound, sequences, length,
    longer_than, H: gl.constexpr, HV: gl.constexpr, K: gl.constexpr, V: gl.constexpr, NORMALIZE: gl.constexpr,
    GATE: gl.constexpr, BETA_RANGE: gl.constexpr,
):  # fmt: skip
    cell, head = gl.program_id(0), gl.program_id(0) % HV
    if cu_seqlens is not None and o is not None:
        clear_unused(o, cu_seqlens, sequences, length, HV * V)
    _, start, before, tokens = locate_chunk(cu_seqlens, cell // HV, sequences, length, CHUNK, gl.arange(0, 128, LINE))
    if (tokens <= 0) | (gl.cdiv(before + tokens, CHUNK) <= longer_than):
        return
    queries = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, K], TILE)
    keys = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, K], TILE)
    table, loaded = new_table(1).index(0), new_barriers(1, 1).index(0)
    publish()
    mbarrier.expect(loaded, K // 32 * SQUARE_BYTES)
    fetch_head(q, start.to(gl.int32), tokens, head // (HV // H), loaded, queries)
    fetch_head(k, start.to(gl.int32), tokens, head // (HV // H), loaded, keys)
    gates = g, beta, A_log, dt_bias, lower_bound
    raw, saved = load_gates(gates, start, tokens, head, HV), factors + cell.to(gl.int64) * (tiles.FACTORS * tiles.PITCH)
    decays = activate_gates(gates, raw, tokens, head, GATE, BETA_RANGE)
    mbarrier.wait(loaded, 0)
    write_factors(queries, keys, decays, scale, table, saved, tiles.FACTORS, NORMALIZE)
    publish()
    matmuls = raw_pairs(queries, keys)
    sync()  # the results and the solver take the places of q and k
    solved, reads = two_squares(queries)
    overlaps = weigh_pairs(matmuls, table, scale, reads, True, NORMALIZE)
    high, low = two_squares(keys)
    solve(overlaps, table, (high, low, new_blocks()), solved)
    publish()
    tma_store(pairs, [2 * cell * CHUNK, 0], solved)
    tma_store(pairs, [(2 * cell + 1) * CHUNK, 0], reads)
    tma.store_wait(0)
    mbarrier.invalidate(loaded)
