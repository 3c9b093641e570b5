"""Decoding for all variants, from pages or a dense KV cache in place, in float32.

A program takes one query, one head and one split of the history, and walks from the newest key back. So the gates and
reflections after a key are met before it, and the cache holds them as they came. What the newer splits do to a split
is a number for a scalar gate or a stick, which the merge applies. For a gate by channel or reflections it changes the
query, so other kernels work that out first.
"""

from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention.forward import normalizer
from fla.kernels.attention.indexing import LOWEST, load_rows, store_rows
from fla.kernels.attention_variants import reflections
from fla.kernels.attention_variants.gates import log2_gates
from fla.kernels.attention_variants.reflections import after_each, load_reflections
from fla.kernels.attention_variants.splits import SIZES, locate_cells, locate_split
from fla.kernels.attention_variants.stickbreaking import shares_and_costs
from fla.kernels.common.gates import LOG2_E
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.rowwise import dense
from fla.utils import hardware
from fla.utils.invariance import is_batch_invariant

FEWEST_KEYS_IN_SPLIT = 64
_MOST_SPLITS = tl.constexpr(32)
_WARPS_PER_SM = 16
_FEWEST_REFLECTING_SPLITS = 4  # fewer do not pay for their products
_MOST_REFLECTING_SPLITS = 64
_REFLECTING_WARPS_PER_SM = 8  # as many as its registers hold


@triton.jit(do_not_specialize=SIZES)
def sum_channel_gates(
    gate_sums, g,
    lengths, page_table, query_tokens, key_tokens, entry_tokens, pages, columns, window, splits,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, K_TILE: tl.constexpr, GRAIN: tl.constexpr,
    KEYS: tl.constexpr, SMALL_PAGES: tl.constexpr,
):  # fmt: skip
    """Writes the sum of the gates that a query meets in one split."""
    part = tl.program_id(0)
    head, entry, column, own, low, high = locate_split(
        part, lengths, page_table, query_tokens, key_tokens, window, splits, H, GRAIN, 1
    )
    sums = tl.zeros([KEYS, K_TILE], tl.float32)
    for back in range(0, high - low, KEYS):
        after = high - back - tl.arange(0, KEYS)
        cells, is_read = locate_cells(high - back, (after > low) & (after <= own), page_table, entry, column,
                                      key_tokens, entry_tokens, pages, columns, SMALL_PAGES)  # fmt: skip
        sums += log2_gates(load_rows(g + (cells * H + head) * K, is_read, K, K_TILE).to(tl.float32))
    tl.store(gate_sums + part.to(tl.int64) * K_TILE + tl.arange(0, K_TILE), tl.sum(sums, 0))


@triton.jit(do_not_specialize=SIZES)
def decode_splits(
    q, r, k, v, gate, g, w, beta, gate_sums, carried, partials, statistics, scale, gate_scale,
    lengths, page_table, query_tokens, key_tokens, entry_tokens, pages, columns, window, splits,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, K_TILE: tl.constexpr, GRAIN: tl.constexpr,
    KEYS: tl.constexpr, SMALL_PAGES: tl.constexpr, V_GROUP: tl.constexpr, V: tl.constexpr, V_TILE: tl.constexpr,
    OWN: tl.constexpr, STICK: tl.constexpr, BY_MATMUL: tl.constexpr,
):  # fmt: skip
    """`partials` [parts, 2, V] gets sum(p v) and sum(p a v). `statistics`: p's peak, sum(p), sum(p a) and the decay."""
    part, channel, back_in_tile = tl.program_id(0), tl.arange(0, K_TILE)[None, :], tl.arange(0, KEYS)
    head, entry, column, own, low, high = locate_split(
        part, lengths, page_table, query_tokens, key_tokens, window, splits, H, GRAIN, OWN
    )
    q_row = (part // splits).to(tl.int64) * K + channel
    if carried is None:
        query = tl.load(q + q_row, channel < K, 0.0).to(tl.float32) * (scale * LOG2_E)
    else:
        query = tl.load(carried + part.to(tl.int64) * K_TILE + channel, high > low, 0.0) * (scale * LOG2_E)
    if gate_sums is not None:
        newer = part - part % splits + tl.arange(0, _MOST_SPLITS)[:, None]
        skipped = tl.load(gate_sums + newer.to(tl.int64) * K_TILE + channel, newer < part, 0.0)
        query *= tl.exp2(tl.sum(skipped, 0, keep_dims=True))
    if r is not None:
        second_query = tl.load(r + q_row, channel < K, 0.0).to(tl.float32)
    peak, decay = tl.full([], 0.0 if STICK else LOWEST, tl.float32), tl.zeros([], tl.float32)
    totals, tilts = tl.zeros([KEYS], tl.float32), tl.zeros([KEYS], tl.float32)
    sums, tilted_sums = tl.zeros([KEYS, V_TILE], tl.float32), tl.zeros([KEYS, V_TILE], tl.float32)

    for back in range(0, high - low, KEYS):
        key = high - 1 - back - back_in_tile
        cells, is_read = locate_cells(high - 1 - back, key >= low, page_table, entry, column, key_tokens,
                                      entry_tokens, pages, columns, SMALL_PAGES)  # fmt: skip
        # A key meets the gate or the M of the token after it.
        next_cells, has_next = locate_cells(high - back, (key >= low) & (key < own), page_table, entry, column,
                                            key_tokens, entry_tokens, pages, columns, SMALL_PAGES)  # fmt: skip
        keys = load_rows(k + (cells * (H // GROUP) + head // GROUP) * K, is_read, K, K_TILE).to(tl.float32)
        values = load_rows(v + (cells * (H // V_GROUP) + head // V_GROUP) * V, is_read, V, V_TILE).to(tl.float32)
        queries = tl.broadcast_to(query, KEYS, K_TILE)
        if g is not None:
            steps = log2_gates(load_rows(g + (next_cells * H + head) * K, has_next, K, K_TILE).to(tl.float32))
            queries *= tl.exp2(tl.cumsum(steps, 0))
            query *= tl.exp2(tl.sum(steps, 0, keep_dims=True))
        if w is not None:
            directions, strengths = load_reflections(
                w, beta, next_cells, has_next, head // GROUP, H // GROUP, K, K_TILE
            )
            queries, query = after_each(query, directions, strengths, BY_MATMUL)
        logits = tl.where(key >= low, tl.sum(queries * keys, 1), float("-inf"))
        if gate is not None:
            gates = log2_gates(tl.load(gate + next_cells * H + head, has_next, 0.0).to(tl.float32) * gate_scale)
            logits += decay + tl.cumsum(gates, 0)
            decay += tl.sum(gates, 0)
        shrink = 1.0
        if STICK:
            log_shares, costs = shares_and_costs(logits)
            weights = tl.exp2(log_shares + decay - (tl.cumsum(costs, 0) - costs))
            decay -= tl.sum(costs, 0)
        else:
            top = tl.maximum(peak, tl.max(logits, 0))
            weights, shrink, peak = tl.exp2(logits - top), tl.exp2(peak - top), top
        weights = tl.where((key >= low) & ~is_read, float("nan"), weights)
        totals, sums = totals * shrink + weights, sums * shrink + weights[:, None] * values
        if r is not None:
            tilted = weights * tl.sum(second_query * keys, 1)
            tilts, tilted_sums = tilts * shrink + tilted, tilted_sums * shrink + tilted[:, None] * values

    result, has_room = tl.sum(sums, 0, keep_dims=True), tl.full([1], True, tl.int1)
    if page_table is not None:  # the table must hold the window and all of the call's tokens
        count = tl.load(lengths + entry)
        is_lost = (high > low) & (tl.cdiv(count - low, key_tokens) > columns)
        result = tl.where(is_lost, float("nan"), result)
    first = partials + (part.to(tl.int64) * 2 + tl.arange(0, 1)) * V
    store_rows(first, result, has_room, V)
    if r is not None:
        store_rows(first + V, tl.sum(tilted_sums, 0, keep_dims=True), has_room, V)
    statistics += part.to(tl.int64) * 4
    tl.store(statistics, peak)
    tl.store(statistics + 1, tl.sum(totals, 0))
    tl.store(statistics + 2, tl.sum(tilts, 0))
    tl.store(statistics + 3, tl.where(own < 0, LOWEST, decay))  # padding leaves no remainder


@triton.jit(do_not_specialize=["splits"])
def decode_merge(
    partials, statistics, sink, o, remainders, splits,
    H: tl.constexpr, V: tl.constexpr, V_TILE: tl.constexpr, SPLITS: tl.constexpr, TILTED: tl.constexpr,
    STICK: tl.constexpr,
):  # fmt: skip
    row, split, channel = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, V_TILE)
    part, exists = row * splits + split, split < splits
    newer = tl.cumsum(tl.load(statistics + 4 * (part - 1) + 3, exists & (split > 0), 0.0), 0)
    peaks = tl.load(statistics + 4 * part, exists, LOWEST) + newer
    sums = load_rows(partials + part * 2 * V, exists, V, V_TILE)
    if STICK:
        weights = tl.exp2(peaks)
        remainder = tl.exp2(tl.sum(tl.load(statistics + 4 * part + 3, exists, 0.0), 0))
        tl.store(remainders + row, remainder.to(remainders.dtype.element_ty))
    else:
        peak = tl.max(peaks, 0)
        weights = tl.exp2(peaks - peak)
        total = tl.sum(weights * tl.load(statistics + 4 * part + 1, exists, 0.0), 0)
        weights *= normalizer(peak, total, sink, row % H, True)[0]
    if TILTED:
        mean_tilt = tl.sum(weights * tl.load(statistics + 4 * part + 2, exists, 0.0), 0)
        sums = (1 + mean_tilt) * sums - load_rows(partials + (part * 2 + 1) * V, exists, V, V_TILE)
    tl.store(o + row * V + channel, tl.sum(weights[:, None] * sums, 0).to(o.dtype.element_ty), channel < V)


def _with_one_pitch(tensors: list[Tensor | None]) -> tuple[list[Tensor | None], int]:
    """The tensors [entries, tokens, ...] with dense tokens and one distance between their entries, and that in tokens.

    Pages have it, and so has a cache with spare room. Anything else is copied.
    """
    given = [x for x in tensors if x is not None]
    pitches = {divmod(x.stride(0), prod(x.shape[2:])) if x[0].is_contiguous() else None for x in given}
    if len(pitches) == 1 and (pitch := pitches.pop()) is not None and pitch[1] == 0:
        return tensors, pitch[0]
    return [dense(x) for x in tensors], given[0].shape[1]


def decode(
    q: Tensor,
    r: Tensor | None,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    g: Tensor | None,
    w: Tensor | None,
    beta: Tensor | None,
    sink: Tensor | None,
    lengths: Tensor | None,
    page_table: Tensor | None,
    scale: float,
    gate_scale: float,
    window: int | None,
    sees_own_key: bool,
    breaks_stick: bool,
    o: Tensor,
    remainders: Tensor,
) -> None:
    (k_cells, v_cells, gate, g, w, beta), entry_tokens = _with_one_pitch([k, v, gate, g, w, beta])
    heads, key_width, value_width = q.shape[2], q.shape[3], v.shape[3]
    key_tile, value_tile = max(power_of_two(key_width), 16), max(power_of_two(value_width), 16)
    gpu, width = hardware.gpu(q.device), max(key_tile, value_tile, 64)
    # GPUs before Ampere lack the matmuls in bfloat16.
    by_matmul = w is not None and q.dtype != torch.float32 and width <= 128 and not 0 < gpu.arch < 80
    columns = 1 if page_table is None else page_table.shape[1]
    window = min(window or 2**30, 2**30)
    rows = q.shape[0] * q.shape[1] * heads
    longest = window if is_batch_invariant() else min(k.shape[1] * columns, window)
    possible = ceil_div(longest, FEWEST_KEYS_IN_SPLIT)
    if w is None:
        warps, keys, grain, most_splits = 4, 4096 // width, 4096 // width, _MOST_SPLITS.value
        splits = min(ceil_div(_WARPS_PER_SM * gpu.sms, rows * warps), possible, most_splits)
    else:  # reflections follow each other, and one warp needs no barrier between them
        warps, keys = (width // 64, 16) if by_matmul else (1, 8)
        grain, most_splits = FEWEST_KEYS_IN_SPLIT, _MOST_REFLECTING_SPLITS
        splits = min(_REFLECTING_WARPS_PER_SM * gpu.sms // (rows * warps), possible, most_splits)
        splits = 1 if splits < _FEWEST_REFLECTING_SPLITS else splits
    layout = (dense(lengths), dense(page_table), q.shape[1], k.shape[1], entry_tokens, len(k), columns, window, splits)
    constants = {"H": heads, "GROUP": heads // k.shape[2], "K": key_width, "K_TILE": key_tile, "GRAIN": grain}
    constants |= {"KEYS": keys, "SMALL_PAGES": page_table is not None and k.shape[1] < keys}
    q, gate_sums, carried = q.contiguous(), None, None
    if splits > 1 and g is not None:
        gate_sums = q.new_empty(rows * splits, key_tile, dtype=torch.float32)
        launch(sum_channel_gates, rows * splits, gate_sums, g, *layout, **constants, num_warps=warps)
    if splits > 1 and w is not None and beta is not None:
        carried = reflections.queries_of_splits(q, w, beta, layout, constants, by_matmul)
    partials = q.new_empty(rows * splits, 2, value_width, dtype=torch.float32)
    statistics = partials.new_empty(rows * splits, 4)
    values = {"V": value_width, "V_TILE": value_tile, "STICK": breaks_stick}
    launch(
        decode_splits, rows * splits, q, dense(r), k_cells, v_cells, gate, g, w, beta, gate_sums, carried,
        partials, statistics, scale, gate_scale, *layout, **constants, **values,
        V_GROUP=heads // v.shape[2], OWN=int(sees_own_key), BY_MATMUL=by_matmul, num_warps=warps,
    )  # fmt: skip
    launch(
        decode_merge, rows, partials, statistics, dense(sink), o, remainders, splits,
        H=heads, **values, SPLITS=most_splits, TILTED=r is not None,
    )  # fmt: skip
