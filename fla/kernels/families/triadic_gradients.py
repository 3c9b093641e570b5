"""The backward pass of the triadic delta rule. `triadic.py` describes the method and the factors."""

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import CHUNK, RUNTIME, all_dense, extent, tile_width
from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.common.rowwise import load_float
from fla.kernels.common.varlen import locate_chunk, locate_sequence
from fla.kernels.families.triadic import (
    BETA,
    KEY,
    LOG_DECAY,
    PROBE,
    QUERY,
    READ,
    WRITE,
    load_carry,
    load_slice,
    read_slices,
    scan,
    scan_tiles,
    second_scores,
    sizes_of,
    slice_decays,
    state_tile,
    write_slices,
)
from fla.kernels.recurrence.portable.tiles import (
    diagonal,
    gram_matrices,
    load_pairs,
    load_tokens,
    matmul,
    store_rows,
    store_tokens,
)
from fla.utils import hardware

# Rows of a chunk's terms for one slice. The pairs of tokens have the first group, and each tile of K another.
AS_QUERY = tl.constexpr(0)  # the gradient of a token's factor where it reads,
AS_PROBE = tl.constexpr(1)  # where it erases,
AS_KEY = tl.constexpr(2)  # and where it writes
CARRIED = tl.constexpr(3)  # sums to the gradient of the chunk's whole decay
TERMS = tl.constexpr(4)
KEY_TILE = tl.constexpr(64)


def backward(
    do: Tensor, d_last: Tensor | None, q: Tensor, k: Tensor, v: Tensor, k2: Tensor, q2: Tensor, g: Tensor, beta: Tensor,
    first: Tensor | None, cu_seqlens: Tensor | None, pairs: Tensor, factors: Tensor, scale: float, dq: Tensor,
    dk: Tensor, dv: Tensor, dk2: Tensor, dq2: Tensor, dg: Tensor, d_beta: Tensor, d_first: Tensor,
) -> None:  # fmt: skip
    do, d_last, q, k, v, first = all_dense(do, d_last, q, k, v, first)
    where, (parts, tiles), cells = extent(q, cu_seqlens), scan_tiles(q, v, k2), len(pairs)
    states, d_states = q.new_empty(2, cells, k2.shape[3], v.shape[3], q.shape[3])
    errors, d_written = v.new_empty(2, *v.shape)
    scan(q, k, v, k2, cu_seqlens, pairs, factors, first, None, None, states, errors)
    scans = where[1] * q.shape[2] * parts
    launch(
        scan_triads_backward, scans, q, k, do, pairs, factors, d_last, d_first, dv, d_states, d_written, *where, **tiles
    )

    key_tiles, sizes = ceil_div(q.shape[3], KEY_TILE.value), sizes_of(q, k2)
    d_scores, terms = pairs.new_empty(pairs.shape), factors.new_empty(cells, 1 + key_tiles, sizes["E"], TERMS.value, 64)
    widths = {"V": v.shape[3], "BV": tile_width(v.shape[3]), "KEY_TILES": key_tiles}
    launch(
        pair_gradients, cells, q, k, do, dv, errors, d_written, factors, d_scores, terms, d_beta, *where, **sizes,
        **widths,
    )  # fmt: skip
    launch(
        key_gradients, cells * key_tiles, q, k, do, dv, errors, states, d_states, factors, d_scores, terms, dq, dk,
        *where, **sizes, **widths, num_stages=2 if hardware.gpu(q.device).tile_kib >= 160 else 1,
    )  # fmt: skip
    launch(
        factor_gradients, cells * sizes["E"], factors, terms, dk2, dq2, dg, scale, *where, H=sizes["H"], E=sizes["E"],
        BE=sizes["BE"], KEY_TILES=key_tiles, num_warps=1,
    )  # fmt: skip


@triton.jit
def term_row(terms, cell, group, e, ROW: tl.constexpr, E: tl.constexpr, KEY_TILES: tl.constexpr):
    return terms + (((cell.to(tl.int64) * (1 + KEY_TILES) + group) * E + e) * TERMS + ROW) * CHUNK + tl.arange(0, CHUNK)


@triton.jit(do_not_specialize=RUNTIME)
def scan_triads_backward(
    q, k, do, pairs, factors, d_last, d_first, dv, d_states, d_written, cu_seqlens, sequences, length, H: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, E: tl.constexpr, BE: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = (V + BV - 1) // BV
    column, owner = tl.program_id(0) % PARTS * BV, tl.program_id(0) // PARTS
    start, tokens, slot = locate_sequence(cu_seqlens, owner // H, length, CHUNK)
    gradient = tl.zeros([BK, BE * BV], tl.float32)
    if d_last is not None:
        source, mask = state_tile(d_last, owner, column, E, K, V, BE, BK, BV, False)
        gradient = load_float(source, mask)
    for turn in range(tl.cdiv(tokens, CHUNK)):
        chunk = tl.cdiv(tokens, CHUNK) - 1 - turn
        cell, head, left = (
            (slot + chunk) * H + owner % H,
            (start + chunk * CHUNK) * H + owner % H,
            tokens - chunk * CHUNK,
        )
        keys, rounded = load_tokens(k + head * K, left, 0, H, K, CHUNK, BK), gradient.to(tl.bfloat16)
        kept, within = state_tile(d_states, cell, column, E, K, V, BE, BK, BV, True)
        tl.store(kept, rounded, within)
        strength = load_slice(factors, cell, BETA, 0, BE)[:, None]
        d_out = load_tokens(do + head * V, left, column, H, V, CHUNK, BV)
        z = read_slices(keys, rounded, factors, cell, WRITE, BE)
        z = matmul(tl.trans(load_pairs(pairs, 2 * cell + 1, CHUNK)), d_out, z, "bf16")
        z = matmul(tl.trans(load_pairs(pairs, 2 * cell, CHUNK)), strength * z, z, "bf16")
        store_tokens(d_written + head * V, z, left, column, H, V)
        store_tokens(dv + head * V, strength * z, left, column, H, V)
        gradient *= load_carry(factors, cell, tl.arange(0, BE * BV) // BV, BE)[None, :]
        queries = load_tokens(q + head * K, left, 0, H, K, CHUNK, BK)
        gradient = write_slices(gradient, queries, d_out.to(tl.float32), factors, cell, READ, BE)
        gradient = write_slices(gradient, keys, -strength * z, factors, cell, PROBE, BE)
    target, mask = state_tile(d_first, owner, column, E, K, V, BE, BK, BV, False)
    tl.store(target, gradient, mask)


@triton.jit(do_not_specialize=RUNTIME)
def pair_gradients(
    q, k, do, dv, errors, d_written, factors, d_scores, terms, d_beta, cu_seqlens, sequences, length, H: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, E: tl.constexpr, BE: tl.constexpr, BV: tl.constexpr, KEY_TILES: tl.constexpr,
):  # fmt: skip
    """The gradients of beta, of k k^T and q k^T, and the part of those of k2 and q2 that lies within the chunk."""
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    head, strength = start * H + cell % H, load_slice(factors, cell, BETA, 0, BE)[None, :]
    error = tl.trans(load_tokens(errors + head * V, tokens, 0, H, V, CHUNK, BV))
    with_errors = matmul(load_tokens(d_written + head * V, tokens, 0, H, V, CHUNK, BV), error, None, "bf16")
    tl.store(d_beta + head + token * H, diagonal(with_errors), token < tokens)
    d_overlaps = matmul(load_tokens(dv + head * V, tokens, 0, H, V, CHUNK, BV), error, None, "bf16")
    d_overlaps = tl.where(token[:, None] > token[None, :], -d_overlaps * strength, 0)
    d_reads = matmul(load_tokens(do + head * V, tokens, 0, H, V, CHUNK, BV), error, None, "bf16") * strength
    overlaps, reads = second_scores(factors, cell, E, BE)
    store_rows(d_scores, 2 * cell, d_overlaps * overlaps, 0, CHUNK, CHUNK)
    store_rows(d_scores, 2 * cell + 1, d_reads * reads, 0, CHUNK, CHUNK)
    overlaps, reads, _ = gram_matrices(q + head * K, k + head * K, None, tokens, H, K, CHUNK, 64, "bf16", False)
    d_overlaps, d_reads = d_overlaps * overlaps, d_reads * reads
    for e in range(E):
        between = slice_decays(factors, cell, e, BE)
        keys, queries = load_slice(factors, cell, KEY, e, BE), load_slice(factors, cell, QUERY, e, BE)
        tl.store(term_row(terms, cell, 0, e, AS_QUERY, E, KEY_TILES), tl.sum(d_reads * between * keys[None, :], 1))
        tl.store(term_row(terms, cell, 0, e, AS_PROBE, E, KEY_TILES), tl.sum(d_overlaps * between * keys[None, :], 1))
        as_key = tl.sum((d_reads * queries[:, None] + d_overlaps * keys[:, None]) * between, 0)
        tl.store(term_row(terms, cell, 0, e, AS_KEY, E, KEY_TILES), as_key)


@triton.jit(do_not_specialize=RUNTIME)
def key_gradients(
    q, k, do, dv, errors, states, d_states, factors, d_scores, terms, dq, dk, cu_seqlens, sequences, length,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, E: tl.constexpr, BE: tl.constexpr, BV: tl.constexpr,
    KEY_TILES: tl.constexpr,
):  # fmt: skip
    """One tile of dq and dk, and its part of the gradients of the factors that face the states."""
    tile, cell = tl.program_id(0) % KEY_TILES, tl.program_id(0) // KEY_TILES
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    head, column, strength = start * H + cell % H, tile * KEY_TILE, load_slice(factors, cell, BETA, 0, BE)
    queries = load_tokens(q + head * K, tokens, column, H, K, CHUNK, KEY_TILE)
    keys = load_tokens(k + head * K, tokens, column, H, K, CHUNK, KEY_TILE)
    d_overlaps, d_reads = load_pairs(d_scores, 2 * cell, CHUNK), load_pairs(d_scores, 2 * cell + 1, CHUNK)
    d_queries, d_keys = matmul(d_reads, keys, None, "bf16"), matmul(tl.trans(d_reads), queries, None, "bf16")
    d_keys = matmul(tl.trans(d_overlaps), keys, matmul(d_overlaps, keys, d_keys, "bf16"), "bf16")
    d_out = load_tokens(do + head * V, tokens, 0, H, V, CHUNK, BV)
    d_values = load_tokens(dv + head * V, tokens, 0, H, V, CHUNK, BV)
    error = load_tokens(errors + head * V, tokens, 0, H, V, CHUNK, BV)
    value, channel = tl.arange(0, BV)[:, None], column + tl.arange(0, KEY_TILE)[None, :]
    for e in range(E):
        offsets = (cell.to(tl.int64) * E + e) * (V * K) + (value * K + channel)
        state = tl.load(states + offsets, (value < V) & (channel < K), 0)
        d_state = tl.load(d_states + offsets, (value < V) & (channel < K), 0)
        image = matmul(d_out, state, None, "bf16")
        d_queries += image * load_slice(factors, cell, READ, e, BE)[:, None]
        tl.store(term_row(terms, cell, 1 + tile, e, AS_QUERY, E, KEY_TILES), tl.sum(image * queries, 1))
        image = matmul(d_values, state, None, "bf16")
        d_keys -= image * load_slice(factors, cell, PROBE, e, BE)[:, None]
        tl.store(term_row(terms, cell, 1 + tile, e, AS_PROBE, E, KEY_TILES), -tl.sum(image * keys, 1))
        image = matmul(error, d_state, None, "bf16")
        d_keys += image * (strength * load_slice(factors, cell, WRITE, e, BE))[:, None]
        tl.store(term_row(terms, cell, 1 + tile, e, AS_KEY, E, KEY_TILES), strength * tl.sum(image * keys, 1))
        carried = diagonal(matmul(tl.trans(state), d_state, None, "bf16"))
        tl.store(term_row(terms, cell, 1 + tile, e, CARRIED, E, KEY_TILES), carried)
    store_tokens(dq + head * K, d_queries, tokens, column, H, K)
    store_tokens(dk + head * K, d_keys, tokens, column, H, K)


@triton.jit
def sum_tiles(terms, cell, e, ROW: tl.constexpr, E: tl.constexpr, KEY_TILES: tl.constexpr):
    total = tl.zeros([CHUNK], tl.float32)
    for tile in tl.static_range(KEY_TILES):
        total += tl.load(term_row(terms, cell, 1 + tile, e, ROW, E, KEY_TILES))
    return total


@triton.jit(do_not_specialize=RUNTIME)
def factor_gradients(
    factors, terms, dk2, dq2, dg, scale, cu_seqlens, sequences, length, H: tl.constexpr, E: tl.constexpr,
    BE: tl.constexpr, KEY_TILES: tl.constexpr,
):  # fmt: skip
    e, cell, token = tl.program_id(0) % E, tl.program_id(0) // E, tl.arange(0, CHUNK)
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    total, keys = load_slice(factors, cell, LOG_DECAY, e, BE), load_slice(factors, cell, KEY, e, BE)
    as_query = tl.load(term_row(terms, cell, 0, e, AS_QUERY, E, KEY_TILES))
    as_query += tl.exp2(total) * sum_tiles(terms, cell, e, AS_QUERY, E, KEY_TILES)
    as_probe = tl.load(term_row(terms, cell, 0, e, AS_PROBE, E, KEY_TILES))
    as_probe += tl.exp2(total) * sum_tiles(terms, cell, e, AS_PROBE, E, KEY_TILES)
    as_key = tl.load(term_row(terms, cell, 0, e, AS_KEY, E, KEY_TILES))
    whole = tl.sum(tl.where(token == CHUNK - 1, total, 0))
    to_next = tl.exp2(whole - total) * sum_tiles(terms, cell, e, AS_KEY, E, KEY_TILES)
    arriving = load_slice(factors, cell, QUERY, e, BE) * as_query + keys * (as_probe - as_key)
    d_decay = tl.cumsum(arriving, 0, reverse=True) + (tl.cumsum(keys * to_next, 0) - keys * to_next)
    d_decay += tl.exp2(whole) * tl.sum(sum_tiles(terms, cell, e, CARRIED, E, KEY_TILES))
    offsets = ((start + token) * H + cell % H) * E + e
    tl.store(dq2 + offsets, scale * as_query, token < tokens)
    tl.store(dk2 + offsets, as_probe + as_key + to_next, token < tokens)
    tl.store(dg + offsets, d_decay, token < tokens)
