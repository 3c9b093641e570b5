"""The triadic delta rule: the delta rule with keys k2 ⊗ k, which are never formed.

Within a chunk, a score is the score of k times that of k2 under its decays. The E slices of the state lie side by side
in one tile, so one matmul reads them all, and k2 weighs the results. The symbols are those of docs/kernels.md.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import CHUNK, RUNTIME, all_dense, extent, tile_width
from fla.kernels.common.gates import DECAY_FLOOR, LOG2_E
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.rowwise import load_float
from fla.kernels.common.varlen import count_slots, locate_chunk, locate_sequence
from fla.kernels.recurrence.portable.prepare import balance_rounding, solve
from fla.kernels.recurrence.portable.tiles import (
    decay_between,
    diagonal,
    gram_matrices,
    inside,
    load_pairs,
    load_tokens,
    matmul,
    store_rows,
    store_tokens,
)
from fla.utils import hardware

# A chunk's factors, each [slices, tokens]. G is the log2 decay summed from the start of the chunk.
LOG_DECAY = tl.constexpr(0)  # G
QUERY = tl.constexpr(1)  # scale q2
KEY = tl.constexpr(2)  # k2
READ = tl.constexpr(3)  # scale q2 2^G: how a query sees the entering state
PROBE = tl.constexpr(4)  # k2 2^G: how a key sees it
WRITE = tl.constexpr(5)  # k2 2^(last G - G): how a key reaches the leaving state
BETA = tl.constexpr(6)  # in the first slice
FACTORS = tl.constexpr(7)


def sizes_of(q: Tensor, k2: Tensor) -> dict[str, int]:
    return {"H": q.shape[2], "K": q.shape[3], "E": k2.shape[3], "BE": power_of_two(k2.shape[3])}


def scan_tiles(q: Tensor, v: Tensor, k2: Tensor) -> tuple[int, dict[str, Any]]:
    """The programs for each head, and their settings. Triton 3.6's ptxas miscompiles a second stage on Hopper."""
    values = 64 if k2.shape[3] <= 2 else 16
    tiles = {"V": v.shape[3], "BK": tile_width(q.shape[3]), "BV": values, "num_stages": 1}
    return ceil_div(v.shape[3], values), sizes_of(q, k2) | tiles


def scan(q: Tensor, k: Tensor, v: Tensor, k2: Tensor, cu_seqlens: Tensor | None, *buffers: Tensor | None) -> None:
    """`buffers` are those of `scan_triads`, from `pairs` to `errors`."""
    where, (parts, tiles), kernel = extent(q, cu_seqlens), scan_tiles(q, v, k2), scan_triads
    if k2.shape[3] == 2:
        kernel, tiles = scan_two_slices, tiles | {"num_warps": 8}
        tiles["STAGES"] = 3 if hardware.gpu(q.device).tile_kib >= 224 else 1
    launch(kernel, where[1] * q.shape[2] * parts, q, k, v, *buffers, *where, **tiles)


def workspaces(q: Tensor, k2: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each chunk's W and P, and its factors."""
    cells = count_slots(q.shape[0], q.shape[1], cu_seqlens, CHUNK.value) * q.shape[2]
    factors = q.new_empty(cells, FACTORS.value, power_of_two(int(k2.shape[3])), CHUNK.value, dtype=torch.float32)
    return q.new_empty(cells, 2, CHUNK.value, CHUNK.value), factors


def forward(
    q: Tensor, k: Tensor, v: Tensor, k2: Tensor, q2: Tensor, g: Tensor, beta: Tensor, first: Tensor | None,
    cu_seqlens: Tensor | None, scale: float, o: Tensor, last: Tensor, pairs: Tensor, factors: Tensor,
) -> None:  # fmt: skip
    q, k, v, k2, q2, g, beta, first = all_dense(q, k, v, k2, q2, g, beta, first)
    where = extent(q, cu_seqlens)
    launch(prepare_triads, len(pairs), q, k, k2, q2, g, beta, pairs, factors, scale, *where, **sizes_of(q, k2))
    scan(q, k, v, k2, cu_seqlens, pairs, factors, first, last, o, None, None)


def step(
    q: Tensor, k: Tensor, v: Tensor, k2: Tensor, q2: Tensor, g: Tensor, beta: Tensor, first: Tensor | None,
    cu_seqlens: Tensor | None, scale: float, o: Tensor, last: Tensor,
) -> None:  # fmt: skip
    (cu_seqlens, sequences, length), sizes, values = extent(q, cu_seqlens), sizes_of(q, k2), v.shape[3]
    keys = power_of_two(q.shape[3])
    rows = keys * sizes["BE"]
    columns = min(power_of_two(values), max(8, 16384 // max(rows, 256)))
    launch(
        step_triads, sequences * q.shape[2] * ceil_div(values, columns), *all_dense(q, k, v, k2, q2, g, beta, first), o,
        last, scale, cu_seqlens, length, **sizes, V=values, BK=keys, BV=columns, num_warps=4,
    )  # fmt: skip


@triton.jit
def factor_tile(factors, cell, KIND: tl.constexpr, BE: tl.constexpr):
    """Pointers [tokens, slices]."""
    offsets = tl.arange(0, CHUNK)[:, None] + tl.arange(0, BE)[None, :] * CHUNK
    return factors + (cell.to(tl.int64) * FACTORS + KIND) * (BE * CHUNK) + offsets


@triton.jit
def load_slice(factors, cell, KIND: tl.constexpr, e, BE: tl.constexpr):
    return tl.load(factors + ((cell.to(tl.int64) * FACTORS + KIND) * BE + e) * CHUNK + tl.arange(0, CHUNK))


@triton.jit
def load_carry(factors, cell, e, BE: tl.constexpr):
    """The decay over the whole chunk."""
    return tl.exp2(tl.load(factors + ((cell.to(tl.int64) * FACTORS + LOG_DECAY) * BE + e) * CHUNK + CHUNK - 1))


@triton.jit
def slice_decays(factors, cell, e, BE: tl.constexpr):
    total, token = load_slice(factors, cell, LOG_DECAY, e, BE), tl.arange(0, CHUNK)
    return decay_between(total[:, None], total[None, :], token[:, None] >= token[None, :])


@triton.jit
def second_scores(factors, cell, E: tl.constexpr, BE: tl.constexpr):
    """The decayed scores of k2 with k2, and of q2 with k2."""
    overlaps = tl.zeros([CHUNK, CHUNK], tl.float32)
    reads = overlaps
    for e in range(E):
        keys = load_slice(factors, cell, KEY, e, BE)
        seen = slice_decays(factors, cell, e, BE) * keys[None, :]
        overlaps += keys[:, None] * seen
        reads += load_slice(factors, cell, QUERY, e, BE)[:, None] * seen
    return overlaps, reads


@triton.jit(do_not_specialize=RUNTIME)
def prepare_triads(
    q, k, k2, q2, g, beta, pairs, factors, scale, cu_seqlens, sequences, length, H: tl.constexpr, K: tl.constexpr,
    E: tl.constexpr, BE: tl.constexpr,
):  # fmt: skip
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    head, e = start * H + cell % H, tl.arange(0, BE)[:, None]
    at, real = (head + token[None, :] * H) * E + e, (token[None, :] < tokens) & (e < E)
    steps, keys, queries = load_float(g + at, real), load_float(k2 + at, real), scale * load_float(q2 + at, real)
    strength = load_float(beta + head + token * H, token < tokens)
    total = tl.cumsum(tl.where(steps < DECAY_FLOOR, DECAY_FLOOR, steps) * LOG2_E, 1)
    whole = tl.sum(tl.where(token[None, :] == CHUNK - 1, total, 0), 1, keep_dims=True)
    own = factors + cell.to(tl.int64) * (FACTORS * BE * CHUNK)
    tile = own + e * CHUNK + token[None, :]
    tl.store(tile + LOG_DECAY * BE * CHUNK, total)
    tl.store(tile + QUERY * BE * CHUNK, queries)
    tl.store(tile + KEY * BE * CHUNK, keys)
    tl.store(tile + READ * BE * CHUNK, queries * tl.exp2(total))
    tl.store(tile + PROBE * BE * CHUNK, keys * tl.exp2(total))
    tl.store(tile + WRITE * BE * CHUNK, keys * tl.exp2(whole - total))
    tl.store(own + BETA * BE * CHUNK + token, strength)
    tl.debug_barrier()  # other threads read those factors
    second_overlaps, second_reads = second_scores(factors, cell, E, BE)
    overlaps, reads, _ = gram_matrices(q + head * K, k + head * K, None, tokens, H, K, CHUNK, 64, "bf16", False)
    store_rows(pairs, 2 * cell + 1, reads * second_reads, 0, CHUNK, CHUNK)
    overlaps *= second_overlaps
    key_squares, overlaps = diagonal(overlaps), tl.where(token[:, None] > token[None, :], overlaps, 0)
    solved = balance_rounding(solve(overlaps, strength, "bf16"), overlaps, strength, key_squares, pairs)
    store_rows(pairs, 2 * cell, solved, 0, CHUNK, CHUNK)


@triton.jit
def state_tile(
    base, index, first, E: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BE: tl.constexpr, BK: tl.constexpr,
    BV: tl.constexpr, V_FIRST: tl.constexpr,
):  # fmt: skip
    """Pointers and mask [BK, BE * BV]: BV columns, from `first` on, of each slice of state `index`."""
    key, column = tl.arange(0, BK)[:, None], tl.arange(0, BE * BV)[None, :]
    e, value = column // BV, first + column % BV
    within = e * (K * V) + (value * K + key if V_FIRST else key * V + value)
    return base + index.to(tl.int64) * (E * K * V) + within, (key < K) & (e < E) & (value < V)


@triton.jit
def read_slices(rows, state, factors, cell, KIND: tl.constexpr, BE: tl.constexpr):
    """Each token's reads of the slices, weighted by its factors and summed."""
    reads = tl.reshape(matmul(rows, state, None, "bf16"), [CHUNK, BE, state.shape[1] // BE])
    return tl.sum(reads * tl.load(factor_tile(factors, cell, KIND, BE))[:, :, None], 1)


@triton.jit
def write_slices(state, rows, values, factors, cell, KIND: tl.constexpr, BE: tl.constexpr):
    """The transpose of `read_slices`, added to the state."""
    spread = values[:, None, :] * tl.load(factor_tile(factors, cell, KIND, BE))[:, :, None]
    return matmul(tl.trans(rows), tl.reshape(spread, [CHUNK, state.shape[1]]), state, "bf16")


@triton.jit(do_not_specialize=RUNTIME)
def scan_triads(
    q, k, v, pairs, factors, first, last, o, states, errors, cu_seqlens, sequences, length, H: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, E: tl.constexpr, BE: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """Writes `o` and `last`, or for the backward pass each chunk's entering state and errors."""
    PARTS: tl.constexpr = (V + BV - 1) // BV
    column, owner = tl.program_id(0) % PARTS * BV, tl.program_id(0) // PARTS
    start, tokens, slot = locate_sequence(cu_seqlens, owner // H, length, CHUNK)
    state = tl.zeros([BK, BE * BV], tl.float32)
    if first is not None:
        source, mask = state_tile(first, owner, column, E, K, V, BE, BK, BV, False)
        state = load_float(source, mask)
    for chunk in range(tl.cdiv(tokens, CHUNK)):
        cell, head, left = (
            (slot + chunk) * H + owner % H,
            (start + chunk * CHUNK) * H + owner % H,
            tokens - chunk * CHUNK,
        )
        keys, rounded = load_tokens(k + head * K, left, 0, H, K, CHUNK, BK), state.to(tl.bfloat16)
        strength = load_slice(factors, cell, BETA, 0, BE)[:, None]
        error = load_tokens(v + head * V, left, column, H, V, CHUNK, BV) - read_slices(
            keys, rounded, factors, cell, PROBE, BE
        )
        error = matmul(load_pairs(pairs, 2 * cell, CHUNK), strength * error, error, "bf16")
        if o is None:
            kept, within = state_tile(states, cell, column, E, K, V, BE, BK, BV, True)
            tl.store(kept, rounded, within)
            store_tokens(errors + head * V, error, left, column, H, V)
        else:
            out = read_slices(load_tokens(q + head * K, left, 0, H, K, CHUNK, BK), rounded, factors, cell, READ, BE)
            out = matmul(load_pairs(pairs, 2 * cell + 1, CHUNK), strength * error, out, "bf16")
            store_tokens(o + head * V, out, left, column, H, V)
        state *= load_carry(factors, cell, tl.arange(0, BE * BV) // BV, BE)[None, :]
        state = write_slices(state, keys, strength * error, factors, cell, WRITE, BE)
    if last is not None:
        target, mask = state_tile(last, owner, column, E, K, V, BE, BK, BV, False)
        tl.store(target, state, mask)


@triton.jit
def by_slice(factors, cell, KIND: tl.constexpr, e):
    """A factor for each token, in the rows of slice `e`."""
    first, second = load_slice(factors, cell, KIND, 0, 2), load_slice(factors, cell, KIND, 1, 2)
    return tl.where(e[:, None] == 0, first[None, :], second[None, :])


@triton.jit
def add_slices(x):
    """Returns the sums of the two rows of each value: [rows / 2, tokens], and repeated in the shape of x."""
    ROWS: tl.constexpr = x.shape[0]
    sums = tl.sum(tl.reshape(x, [ROWS // 16, 2, 8, CHUNK]), 1, keep_dims=True)
    return tl.reshape(sums, [ROWS // 2, CHUNK]), tl.reshape(tl.broadcast_to(sums, [ROWS // 16, 2, 8, CHUNK]), x.shape)


@triton.jit(do_not_specialize=RUNTIME)
def scan_two_slices(
    q, k, v, pairs, factors, first, last, o, states, errors, cu_seqlens, sequences, length, H: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, E: tl.constexpr, BE: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """`scan_triads` on the transposed state, which stays in registers as the left operand of each matmul.

    The slices take turns every 8 rows, so one thread holds both rows of a value, and each gets half of what is shared.
    """
    PARTS: tl.constexpr = (V + BV - 1) // BV
    column, owner = tl.program_id(0) % PARTS * BV, tl.program_id(0) // PARTS
    start, tokens, slot = locate_sequence(cu_seqlens, owner // H, length, CHUNK)
    row, key, token = tl.arange(0, 2 * BV), tl.arange(0, BK)[None, :], tl.arange(0, CHUNK)[:, None]
    e, value = row // 8 % 2, column + row // 16 * 8 + row % 8
    real = inside(value, V, BV)[:, None] & inside(key, K, BK)
    at_ends = owner.to(tl.int64) * (E * K * V) + ((e * (K * V) + value)[:, None] + key * V)
    state = tl.zeros([2 * BV, BK], tl.float32) if first is None else load_float(first + at_ends, real)
    half = tl.where(token == tl.arange(0, CHUNK)[None, :], 0.5, 0.0).to(tl.bfloat16)
    for chunk in tl.range(tl.cdiv(tokens, CHUNK), num_stages=STAGES):
        cell, head = (slot + chunk) * H + owner % H, (start + chunk * CHUNK) * H + owner % H
        left = tokens - chunk * CHUNK
        keys, rounded = load_tokens(k + head * K, left, 0, H, K, CHUNK, BK), state.to(tl.bfloat16)
        if o is None:
            tl.store(states + cell.to(tl.int64) * (E * K * V) + ((e * V + value)[:, None] * K + key), rounded, real)
        error = matmul(rounded, tl.trans(keys), None, "bf16") * -by_slice(factors, cell, PROBE, e)
        if o is not None:
            out = matmul(rounded, tl.trans(load_tokens(q + head * K, left, 0, H, K, CHUNK, BK)), None, "bf16")
        has_value = (token < left) & inside(value, V, BV)[None, :]
        values = tl.load(v + head * V + (token * (H * V) + value[None, :]), has_value, 0)
        _, error = add_slices(matmul(tl.trans(values), half, error, "bf16"))
        strength = load_slice(factors, cell, BETA, 0, BE)[None, :]
        error = matmul(error * strength, tl.trans(load_pairs(pairs, 2 * cell, CHUNK)), error, "bf16")
        written = error * strength
        if o is None:
            store_tokens(errors + head * V, tl.trans(add_slices(0.5 * error)[0].to(tl.bfloat16)), left, column, H, V)
        else:
            out *= by_slice(factors, cell, READ, e)
            out = matmul(0.5 * written, tl.trans(load_pairs(pairs, 2 * cell + 1, CHUNK)), out, "bf16")
            store_tokens(o + head * V, tl.trans(add_slices(out)[0].to(tl.bfloat16)), left, column, H, V)
        state *= load_carry(factors, cell, e, BE)[:, None]
        state = matmul(written * by_slice(factors, cell, WRITE, e), keys, state, "bf16")
    if last is not None:
        tl.store(last + at_ends, state, real)


@triton.jit(do_not_specialize=["length"])
def step_triads(
    q, k, v, k2, q2, g, beta, first, o, last, scale, cu_seqlens, length, H: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, E: tl.constexpr, BE: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """Token by token, with the slices of the state one below the other."""
    PARTS: tl.constexpr = (V + BV - 1) // BV
    value, owner = tl.program_id(0) % PARTS * BV + tl.arange(0, BV), tl.program_id(0) // PARTS
    start, tokens, _ = locate_sequence(cu_seqlens, owner // H, length, 1)
    e, channel = tl.arange(0, BE * BK) // BK, tl.arange(0, BE * BK) % BK
    real = (e < E) & (channel < K)
    offsets = owner.to(tl.int64) * (E * K * V) + (e * K + channel)[:, None] * V + value[None, :]
    mask = real[:, None] & (value < V)[None, :]
    state = tl.zeros([BE * BK, BV], tl.float32) if first is None else load_float(first + offsets, mask)
    for token in range(tokens):
        head = (start + token) * H + owner % H
        key = load_float(k + head * K + channel, real) * load_float(k2 + head * E + e, real)
        query = load_float(q + head * K + channel, real) * load_float(q2 + head * E + e, real)
        state *= tl.exp(load_float(g + head * E + e, real))[:, None]
        error = load_float(v + head * V + value, value < V) - tl.sum(state * key[:, None], 0)
        state += key[:, None] * (tl.load(beta + head).to(tl.float32) * error)[None, :]
        tl.store(o + head * V + value, scale * tl.sum(state * query[:, None], 0), value < V)
    tl.store(last + offsets, state, mask)
