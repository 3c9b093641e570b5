"""The gradients of attention to chosen blocks. Sums have a fixed order, so every run gives the same bits.

dk and dv come from the lists of `buckets.py`. All queries may choose one block, so long lists are cut into chunks, each
with a program and a float32 result of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention import tiles
from fla.kernels.attention.backward import launch_gradients
from fla.kernels.attention.indexing import load_rows, locate_keys, store_rows
from fla.kernels.common.gates import LOG2_E
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.varlen import locate_chunk, locate_sequence
from fla.kernels.sparse.buckets import Buckets, sort_into_buckets, table_of_bits
from fla.kernels.sparse.problem import SparseProblem
from fla.kernels.sparse.walk import SIZES, count_programs, listed_keys, locate_bucket, locate_work

ROWS_FOR_EACH_KEY = 4  # in a chunk, times the count. The chunks' results then take as much memory as q does.
_SUMMED_KEYS = 16  # by one program


@triton.jit(do_not_specialize=SIZES)
def sparse_query_gradients(
    q, k, v, indices, order, starts, cu_queries, cu_keys, lengths, o, log_sums, do, dq, deltas,
    k_entry, k_token, k_head, v_entry, v_token, v_head,
    scale, sequences, slots, query_tokens, key_tokens, key_slots, pairs,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    CHOOSERS: tl.constexpr, TEAM: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Writes one part of `dq` [tokens, H, PARTS, K]. All parts of a row write the same dO . O to `deltas`."""
    has_work, row, exists, position, part, entry, column, kv_head, choices, begin, end = locate_work(
        indices, order, starts, cu_queries, cu_keys, lengths, sequences, slots, query_tokens, key_tokens, key_slots,
        pairs, H, GROUP, CHOOSERS, TEAM, COUNT, SIZE, PARTS, ROWS, KEYS,
    )  # fmt: skip
    if not has_work:
        return
    q_tile = load_rows(q + row * K, exists, K, K_TILE)
    do_tile = load_rows(do + row * V, exists, V, V_TILE)
    delta = tl.sum(do_tile.to(tl.float32) * load_rows(o + row * V, exists, V, V_TILE).to(tl.float32), 1)
    tl.store(deltas + row, delta, exists)
    log_sum = tl.load(log_sums + row, exists, float("inf"))
    k += entry * k_entry + kv_head * k_head
    v += entry * v_entry + kv_head * v_head
    dq_tile = tl.zeros([ROWS, K_TILE], tl.float32)
    for start in range(begin, end, KEYS):
        key, is_read, visible = listed_keys(order, choices, start, end, position, SIZE, KEYS)
        k_tile = load_rows(k + (column + key) * k_token, is_read, K, K_TILE)
        v_tile = load_rows(v + (column + key) * v_token, is_read, V, V_TILE)
        logits = tl.dot(q_tile, tl.trans(k_tile)) * (scale * LOG2_E) - log_sum[:, None]
        weights = tl.exp2(tl.where(visible, logits, float("-inf")))
        d_logits = weights * (tl.dot(do_tile, tl.trans(v_tile)) - delta[:, None])
        dq_tile = tl.dot(d_logits.to(k_tile.dtype), k_tile, dq_tile)
    store_rows(dq + (row * PARTS + part) * K, dq_tile * scale, exists, K)


@triton.jit(do_not_specialize=SIZES)
def sparse_key_gradients(
    q, k, v, indices, order, starts, cu_queries, cu_keys, lengths, log_sums, do, deltas, dk_parts, dv_parts,
    k_entry, k_token, k_head, v_entry, v_token, v_head,
    scale, sequences, slots, query_tokens, key_tokens, key_slots, pairs,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    CHOOSERS: tl.constexpr, TEAM: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, SPAN: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes a chunk of a bucket's pairs, a team and a tile of keys. Parts are [slots, teams, SPAN, width]."""
    TILES: tl.constexpr = (SPAN + KEYS - 1) // KEYS
    TEAMS: tl.constexpr = H // CHOOSERS // TEAM
    part = tl.program_id(0) // TILES
    bucket, first, _, remaining = locate_chunk(starts, part // TEAMS, CHOOSERS * key_slots, pairs, CHUNK)
    if remaining <= 0:
        return
    chooser, entry, column, count, first_key, shift = locate_bucket(
        bucket, cu_queries, cu_keys, lengths, sequences, query_tokens, key_tokens, key_slots, SPAN
    )
    first_head = (chooser * TEAMS + part % TEAMS) * TEAM
    kv_head = (first_head // GROUP).to(tl.int64)
    lane = tl.program_id(0) % TILES * KEYS + tl.arange(0, KEYS)
    key = first_key + lane
    is_real = (lane < SPAN) & (key < count)
    k_tile = load_rows(k + entry * k_entry + kv_head * k_head + (column + key) * k_token, is_real, K, K_TILE)
    if dk_parts is not None:
        v_tile = load_rows(v + entry * v_entry + kv_head * v_head + (column + key) * v_token, is_real, V, V_TILE)
        dk_tile = tl.zeros([KEYS, K_TILE], tl.float32)
    if dv_parts is not None:
        dv_tile = tl.zeros([KEYS, V_TILE], tl.float32)

    rows = tl.minimum(remaining, CHUNK) * TEAM
    member = tl.arange(0, ROWS)
    next_pair = tl.load(order + first + member // TEAM, member < rows, 0).to(tl.int32)
    for start in range(0, rows, ROWS):
        # Pairs are read one tile ahead, or the loads of the queries would wait for them.
        pair, member = next_pair, start + tl.arange(0, ROWS)
        next_pair = tl.load(order + first + (member + ROWS) // TEAM, member + ROWS < rows, 0).to(tl.int32)
        query, is_read = pair // (CHOOSERS * COUNT), member < rows
        row = query.to(tl.int64) * H + first_head + member % TEAM
        q_tile = load_rows(q + row * K, is_read, K, K_TILE)
        do_tile = load_rows(do + row * V, is_read, V, V_TILE)
        visible = key[:, None] <= tl.where(is_read, query + shift, -1)[None, :]
        if SIZE < SPAN:
            visible &= (key // SIZE)[:, None] == tl.load(indices + pair)[None, :]
        logits = tl.dot(k_tile, tl.trans(q_tile)) * (scale * LOG2_E) - tl.load(log_sums + row, is_read, 0.0)[None, :]
        weights = tl.exp2(tl.where(visible, logits, float("-inf")))
        if dv_parts is not None:
            dv_tile = tl.dot(weights.to(do_tile.dtype), do_tile, dv_tile)
        if dk_parts is not None:
            d_logits = weights * (tl.dot(v_tile, tl.trans(do_tile)) - tl.load(deltas + row, is_read, 0.0)[None, :])
            dk_tile = tl.dot(d_logits.to(q_tile.dtype), q_tile, dk_tile)

    place = part.to(tl.int64) * SPAN + lane
    if dv_parts is not None:
        store_rows(dv_parts + place * V, dv_tile, is_real, V)
    if dk_parts is not None:
        store_rows(dk_parts + place * K, dk_tile * scale, is_real, K)


@triton.jit(do_not_specialize=SIZES)
def sum_key_gradients(
    parts, starts, cu_keys, lengths, gradient, sequences, key_tokens, key_slots, pairs,
    H_KV: tl.constexpr, TEAMS_OF_HEAD: tl.constexpr, TEAMS: tl.constexpr, D: tl.constexpr, D_TILE: tl.constexpr,
    SPAN: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Adds up the parts of some keys of one KV head. `TEAMS` counts those of a chooser."""
    TILES: tl.constexpr = (SPAN + KEYS - 1) // KEYS
    key_slot, kv_head = tl.program_id(0) // TILES // H_KV, tl.program_id(0) // TILES % H_KV
    sequence, _, first_key, remaining = locate_chunk(cu_keys, key_slot, sequences, key_tokens, SPAN)
    if remaining <= 0:
        return
    entry, column, count = locate_keys(cu_keys, lengths, None, sequence, key_tokens)
    lane = tl.program_id(0) % TILES * KEYS + tl.arange(0, KEYS)
    is_real = (lane < SPAN) & (first_key + lane < count)
    total = tl.zeros([KEYS, D_TILE], tl.float32)
    for index in range(TEAMS_OF_HEAD):
        team = kv_head * TEAMS_OF_HEAD + index
        _, listed, first_slot = locate_sequence(starts, team // TEAMS * key_slots + key_slot, pairs, CHUNK)
        for chunk in range(tl.cdiv(listed, CHUNK)):
            part = (first_slot + chunk).to(tl.int64) * TEAMS + team % TEAMS
            total += load_rows(parts + (part * SPAN + lane) * D, is_real, D, D_TILE)
    store_rows(gradient + ((entry * key_tokens + column + first_key + lane) * H_KV + kv_head) * D, total, is_real, D)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    o: Tensor,
    log_sums: Tensor,
    do: Tensor,
    scale: float,
    size: int,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
) -> None:
    """Fills the gradients, but for those of padding and of tokens outside every sequence."""
    x = SparseProblem(q, k, v, indices, cu_queries, cu_keys, lengths, None, scale, size)
    do, deltas = do.contiguous(), torch.empty_like(log_sums)
    if x.route == "bits":
        x.chosen = table_of_bits(x)
        return launch_gradients(x, o, log_sums, do, dq, dk, dv, deltas, log_sums.new_empty(0))
    buckets = sort_into_buckets(x)
    _query_gradients(x, buckets, o, log_sums, do, dq, deltas)
    if tiles.fits_both_key_gradients(x):
        return _key_gradients(x, buckets, log_sums, do, deltas, dk, dv)
    _key_gradients(x, buckets, log_sums, do, deltas, dk, None)
    _key_gradients(x, buckets, log_sums, do, deltas, None, dv)


def _query_gradients(
    x: SparseProblem, buckets: Buckets, o: Tensor, log_sums: Tensor, do: Tensor, dq: Tensor, deltas: Tensor
) -> None:
    by_block, tile = x.route == "block", x.query_tile(is_backward=True)
    parts = dq.new_zeros(*dq.shape[:3], x.count, x.key_width) if by_block else dq
    slots, programs = count_programs(x, tile, 1)
    launch(
        sparse_query_gradients, programs,
        x.q, x.k, x.v, x.indices, *(buckets if by_block else (None, None)), *x.layout, o, log_sums, do, parts, deltas,
        *x.strides, *x.list_sizes(slots), **x.list_constants, PARTS=x.count if by_block else 1, ROWS=tile.rows,
        KEYS=tile.keys, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if by_block:
        torch.sum(parts, 3, out=dq)


def _key_gradients(
    x: SparseProblem,
    buckets: Buckets,
    log_sums: Tensor,
    do: Tensor,
    deltas: Tensor,
    dk: Tensor | None,
    dv: Tensor | None,
) -> None:
    tile, chunk = x.key_tile(), power_of_two(ceil_div(ROWS_FOR_EACH_KEY * x.count * x.span, x.team))
    slots = x.indices.numel() // chunk + x.choosers * x.key_slots
    shape = slots * x.teams_of_chooser, x.span
    parts = [None if g is None else log_sums.new_empty(*shape, g.shape[3]) for g in (dk, dv)]
    launch(
        sparse_key_gradients, shape[0] * ceil_div(x.span, tile.keys),
        x.q, x.k, x.v, x.indices, *buckets, *x.layout, log_sums, do, deltas, *parts, *x.strides, *x.list_sizes(slots),
        **x.list_constants, SPAN=x.span, CHUNK=chunk, ROWS=tile.rows, KEYS=tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    for summands, gradient in zip(parts, (dk, dv), strict=True):
        if gradient is not None:
            kv_heads, width = gradient.shape[2:]
            launch(
                sum_key_gradients, x.key_slots * kv_heads * ceil_div(x.span, _SUMMED_KEYS),
                summands, buckets.starts, *x.layout[1:], gradient, x.sequences, x.key_tokens, x.key_slots,
                x.indices.numel(), H_KV=kv_heads, TEAMS_OF_HEAD=x.group // x.team, TEAMS=x.teams_of_chooser, D=width,
                D_TILE=power_of_two(width), SPAN=x.span, CHUNK=chunk, KEYS=_SUMMED_KEYS,
            )  # fmt: skip
