"""Decoding for all variants, from pages or a dense KV cache in place, in float32 and without matmuls.

A program takes one query, one head and one split of the history, and walks from the newest key back. So the gates and
reflections after a key are met before it, and the cache holds them as they came. What the newer splits do to a split
is a number for a scalar gate or a stick, which the merge applies. For a gate by channel or reflections it changes the
query, so `decode_transitions` works that out first.
"""

from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention.forward import normalizer
from fla.kernels.attention.indexing import LOWEST, load_rows, locate_keys, store_rows
from fla.kernels.attention_variants.gates import log2_gates
from fla.kernels.attention_variants.stickbreaking import shares_and_costs
from fla.kernels.common.gates import LOG2_E
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.rowwise import dense
from fla.utils import hardware
from fla.utils.invariance import is_batch_invariant

FEWEST_KEYS_IN_SPLIT = 64
_MOST_SPLITS = tl.constexpr(32)
_FEWEST_REFLECTING_SPLITS = 5  # fewer do not pay for their transitions
_WARPS_PER_SM = 16
_ROWS = tl.constexpr(16)  # of a transition, at a time
_SIZES = ["query_tokens", "key_tokens", "entry_tokens", "pages", "columns", "window", "splits"]


@triton.jit
def _locate_split(
    part, lengths, page_table, query_tokens, key_tokens, window, splits, H: tl.constexpr, KEYS: tl.constexpr,
    OWN: tl.constexpr,
):  # fmt: skip
    """Returns the head, the batch entry, the column of its first key, the query's position, and the split's keys."""
    query = part // splits // H
    entry, column, count = locate_keys(None, lengths, page_table, query // query_tokens, key_tokens)
    own = count - query_tokens + query % query_tokens
    oldest, end = tl.maximum(own - window + 1, 0), own + OWN
    share = tl.cdiv(tl.maximum(end - oldest, 0), splits * KEYS) * KEYS
    high = end - part % splits * share
    return part // splits % H, entry, column, own, tl.maximum(high - share, oldest), high


@triton.jit
def _cells(position, is_read, page_table, entry, column, key_tokens, entry_tokens, pages, columns):
    """Each position's token in the cache, and whether it is to be read. That is false for a page outside the pool."""
    if page_table is None:
        return entry * entry_tokens + column + position, is_read
    else:
        page = tl.load(page_table + entry * columns + position // key_tokens % columns, is_read, -1)
        return page.to(tl.int64) * entry_tokens + position % key_tokens, (page >= 0) & (page < pages)


@triton.jit
def _load_reflections(w, beta, cells, is_read, kv_head, KV_HEADS: tl.constexpr, K: tl.constexpr, K_TILE: tl.constexpr):
    directions = load_rows(w + (cells * KV_HEADS + kv_head) * K, is_read, K, K_TILE).to(tl.float32)
    return directions, tl.load(beta + cells * KV_HEADS + kv_head, is_read, 0.0).to(tl.float32)[:, None]


@triton.jit
def _reflect(queries, directions, strengths, index):
    """Applies the M of token `index` to each row of `queries`."""
    is_chosen = tl.arange(0, directions.shape[0])[:, None] == index
    direction = tl.sum(tl.where(is_chosen, directions, 0.0), 0, keep_dims=True)
    strength = tl.sum(tl.where(is_chosen, strengths, 0.0), 0, keep_dims=True)
    return queries - tl.sum(queries * direction, 1, keep_dims=True) * (strength * direction)


@triton.jit(do_not_specialize=_SIZES)
def decode_transitions(
    transitions, g, w, beta,
    lengths, page_table, query_tokens, key_tokens, entry_tokens, pages, columns, window, splits,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, K_TILE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Writes what a split does to a query: the sum of its gates, or `_ROWS` rows of the product of its M."""
    PIECES: tl.constexpr = 1 if w is None else K_TILE // _ROWS
    part, channel = tl.program_id(0) // PIECES, tl.arange(0, K_TILE)[None, :]
    head, entry, column, own, low, high = _locate_split(
        part, lengths, page_table, query_tokens, key_tokens, window, splits, H, KEYS, 1
    )
    if w is None:
        tile = tl.zeros([KEYS, K_TILE], tl.float32)
    else:
        rows = tl.program_id(0) % PIECES * _ROWS + tl.arange(0, _ROWS)[:, None]
        tile = tl.where(rows == channel, 1.0, 0.0)
    for back in range(0, high - low, KEYS):
        after = high - back - tl.arange(0, KEYS)
        cells, is_read = _cells(after, (after > low) & (after <= own), page_table, entry, column, key_tokens,
                                entry_tokens, pages, columns)  # fmt: skip
        if w is None:
            tile += log2_gates(load_rows(g + (cells * H + head) * K, is_read, K, K_TILE).to(tl.float32))
        else:
            directions, strengths = _load_reflections(w, beta, cells, is_read, head // GROUP, H // GROUP, K, K_TILE)
            for index in tl.static_range(KEYS):
                tile = _reflect(tile, directions, strengths, index)
    if w is None:
        tl.store(transitions + part.to(tl.int64) * K_TILE + channel, tl.sum(tile, 0, keep_dims=True))
    else:
        tl.store(transitions + (part.to(tl.int64) * K_TILE + rows) * K_TILE + channel, tile)


@triton.jit
def _after_newer_splits(query, transitions, part, splits, IS_MATRIX: tl.constexpr):
    K_TILE: tl.constexpr = query.shape[1]
    channel = tl.arange(0, K_TILE)[None, :]
    if IS_MATRIX:
        for newer in range(part - part % splits, part):
            carried = tl.zeros([_ROWS, K_TILE], tl.float32)
            for first in tl.static_range(0, K_TILE, _ROWS):
                rows = first + tl.arange(0, _ROWS)[:, None]
                factors = tl.sum(tl.where(rows == channel, query, 0.0), 1, keep_dims=True)
                carried += factors * tl.load(
                    transitions + (tl.cast(newer, tl.int64) * K_TILE + rows) * K_TILE + channel
                )
            query = tl.sum(carried, 0, keep_dims=True)
    else:
        split = tl.arange(0, _MOST_SPLITS)[:, None]
        sums = tl.load(
            transitions + (part - part % splits + split).to(tl.int64) * K_TILE + channel, split < part % splits, 0.0
        )
        query *= tl.exp2(tl.sum(sums, 0, keep_dims=True))
    return query


@triton.jit(do_not_specialize=_SIZES)
def decode_splits(
    q, r, k, v, gate, g, w, beta, transitions, partials, statistics, scale, gate_scale,
    lengths, page_table, query_tokens, key_tokens, entry_tokens, pages, columns, window, splits,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, K_TILE: tl.constexpr, KEYS: tl.constexpr,
    V_GROUP: tl.constexpr, V: tl.constexpr, V_TILE: tl.constexpr, OWN: tl.constexpr, STICK: tl.constexpr,
):  # fmt: skip
    """`partials` [parts, 2, V] gets sum(p v) and sum(p a v). `statistics`: p's peak, sum(p), sum(p a) and the decay."""
    part, channel, back_in_tile = tl.program_id(0), tl.arange(0, K_TILE)[None, :], tl.arange(0, KEYS)
    head, entry, column, own, low, high = _locate_split(
        part, lengths, page_table, query_tokens, key_tokens, window, splits, H, KEYS, OWN
    )
    q_row = (part // splits).to(tl.int64) * K + channel
    query = tl.load(q + q_row, channel < K, 0.0).to(tl.float32) * (scale * LOG2_E)
    if transitions is not None:
        query = _after_newer_splits(query, transitions, part, splits, w is not None)
    if r is not None:
        second_query = tl.load(r + q_row, channel < K, 0.0).to(tl.float32)
    peak, decay = tl.full([], 0.0 if STICK else LOWEST, tl.float32), tl.zeros([], tl.float32)
    totals, tilts = tl.zeros([KEYS], tl.float32), tl.zeros([KEYS], tl.float32)
    sums, tilted_sums = tl.zeros([KEYS, V_TILE], tl.float32), tl.zeros([KEYS, V_TILE], tl.float32)

    for back in range(0, high - low, KEYS):
        key = high - 1 - back - back_in_tile
        cells, is_read = _cells(key, key >= low, page_table, entry, column, key_tokens, entry_tokens, pages, columns)
        # A key meets the gate or the M of the token after it.
        next_cells, has_next = _cells(key + 1, (key >= low) & (key < own), page_table, entry, column, key_tokens,
                                      entry_tokens, pages, columns)  # fmt: skip
        keys = load_rows(k + (cells * (H // GROUP) + head // GROUP) * K, is_read, K, K_TILE).to(tl.float32)
        values = load_rows(v + (cells * (H // V_GROUP) + head // V_GROUP) * V, is_read, V, V_TILE).to(tl.float32)
        queries = tl.broadcast_to(query, KEYS, K_TILE)
        if g is not None:
            steps = log2_gates(load_rows(g + (next_cells * H + head) * K, has_next, K, K_TILE).to(tl.float32))
            queries *= tl.exp2(tl.cumsum(steps, 0))
            query *= tl.exp2(tl.sum(steps, 0, keep_dims=True))
        if w is not None:
            reflections = _load_reflections(w, beta, next_cells, has_next, head // GROUP, H // GROUP, K, K_TILE)
            for index in tl.static_range(KEYS):
                query = _reflect(query, reflections[0], reflections[1], index)
                queries = tl.where(back_in_tile[:, None] == index, query, queries)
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
    H: tl.constexpr, V: tl.constexpr, V_TILE: tl.constexpr, TILTED: tl.constexpr, STICK: tl.constexpr,
):  # fmt: skip
    row, split, channel = tl.program_id(0).to(tl.int64), tl.arange(0, _MOST_SPLITS), tl.arange(0, V_TILE)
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
    # Reflections follow each other, and one warp needs no barrier between them.
    warps, keys = (4, 4096 // max(key_tile, value_tile, 64)) if w is None else (1, 8)
    columns = 1 if page_table is None else page_table.shape[1]
    window = min(window or 2**30, 2**30)
    rows = q.shape[0] * q.shape[1] * heads
    longest = window if is_batch_invariant() else min(k.shape[1] * columns, window)
    wanted = ceil_div(_WARPS_PER_SM * hardware.gpu(q.device).sms, rows * warps)
    splits = min(wanted, ceil_div(longest, FEWEST_KEYS_IN_SPLIT), _MOST_SPLITS.value)
    if w is not None and splits < _FEWEST_REFLECTING_SPLITS:
        splits = 1
    layout = (dense(lengths), dense(page_table), q.shape[1], k.shape[1], entry_tokens, len(k), columns, window, splits)
    constants = {"H": heads, "GROUP": heads // k.shape[2], "K": key_width, "K_TILE": key_tile, "KEYS": keys}
    transitions = None
    if splits > 1 and (g is not None or w is not None):
        transitions = q.new_empty(rows * splits, 1 if w is None else key_tile, key_tile, dtype=torch.float32)
        programs = len(transitions) * ceil_div(transitions.shape[1], _ROWS.value)
        launch(decode_transitions, programs, transitions, g, w, beta, *layout, **constants, num_warps=warps)
    partials = q.new_empty(rows * splits, 2, value_width, dtype=torch.float32)
    statistics = partials.new_empty(rows * splits, 4)
    values = {"V": value_width, "V_TILE": value_tile, "STICK": breaks_stick}
    launch(
        decode_splits, rows * splits, q.contiguous(), dense(r), k_cells, v_cells, gate, g, w, beta, transitions,
        partials, statistics, scale, gate_scale, *layout,
        **constants, **values, V_GROUP=heads // v.shape[2], OWN=int(sees_own_key), num_warps=warps,
    )  # fmt: skip
    launch(
        decode_merge,
        rows,
        partials,
        statistics,
        dense(sink),
        o,
        remainders,
        splits,
        H=heads,
        **values,
        TILTED=r is not None,
    )
