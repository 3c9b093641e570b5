"""The forward pass: an online softmax over tiles of keys, optionally split along the history.

Logits are kept in base 2. `log_sums` [H, tokens] holds each query's log2 of its softmax denominator.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention import tiles
from fla.kernels.attention.indexing import (
    LOWEST,
    SIZES,
    is_chosen,
    is_edge,
    is_visible,
    last_token,
    load_rows,
    load_totals,
    locate_keys,
    locate_queries,
    query_rows,
    seen_keys,
    store_rows,
)
from fla.kernels.attention.problem import Problem, paging
from fla.kernels.common.chain import launch_chained, wait_for_inputs
from fla.kernels.common.gates import LOG2_E
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.varlen import count_slots, locate_chunk


@triton.jit
def _count_work(
    cu_queries, cu_keys, lengths, page_table, first, sequences, query_tokens, key_tokens, window,
    TOKENS: tl.constexpr, KEYS: tl.constexpr, POOL: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """For `LANES` sequences from `first` on: their blocks of queries, and the tiles of keys that a block sees."""
    members = first + tl.arange(0, LANES)
    sequence = tl.minimum(members, sequences - 1)
    _, queries = locate_queries(cu_queries, sequence, query_tokens)
    _, _, keys = locate_keys(cu_keys, lengths, page_table, sequence, key_tokens)
    seen = tl.minimum(keys, window + TOKENS) // POOL
    return tl.where(members < sequences, tl.cdiv(queries, TOKENS), 0), tl.cdiv(seen, KEYS)


@triton.jit
def _find_split(
    cu_queries, cu_keys, lengths, page_table, item, budget, sequences, query_tokens, key_tokens, window,
    TOKENS: tl.constexpr, KEYS: tl.constexpr, POOL: tl.constexpr, LANES: tl.constexpr, FEWEST_TILES: tl.constexpr,
):  # fmt: skip
    """Shares `budget` programs among the sequences by their lengths, and gives every block of queries at least one.

    Returns the sequence of program `item`, its rank among that sequence's programs, and the splits of each of the
    sequence's blocks, which are 0 for a spare program.
    """
    total = 0
    for first in range(0, sequences, LANES):
        blocks, key_tiles = _count_work(cu_queries, cu_keys, lengths, page_table, first, sequences, query_tokens,
                                        key_tokens, window, TOKENS, KEYS, POOL, LANES)  # fmt: skip
        total += tl.sum(blocks * key_tiles, 0)
    share = tl.maximum(tl.cdiv(total, budget), FEWEST_TILES)
    taken, sequence, rank, splits = 0, 0, 0, 0
    for first in range(0, sequences, LANES):
        blocks, key_tiles = _count_work(cu_queries, cu_keys, lengths, page_table, first, sequences, query_tokens,
                                        key_tokens, window, TOKENS, KEYS, POOL, LANES)  # fmt: skip
        parts = tl.maximum(key_tiles // share, 1)
        items = blocks * parts
        ranks = item - (taken + tl.cumsum(items, 0) - items)
        is_own = (ranks >= 0) & (ranks < items)
        sequence += tl.sum(tl.where(is_own, first + tl.arange(0, LANES), 0), 0)
        rank += tl.sum(tl.where(is_own, ranks, 0), 0)
        splits += tl.sum(tl.where(is_own, parts, 0), 0)
        taken += tl.sum(items, 0)
    return sequence, rank, splits


@triton.jit
def _look_up(table, start, page_size, columns, KEYS: tl.constexpr, SMALL_PAGE: tl.constexpr):
    """The page of the tile of keys from `start` on, or of each key if a tile can cross pages."""
    column = (start + tl.arange(0, KEYS)) // SMALL_PAGE if SMALL_PAGE else start // page_size
    return tl.load(table + column % columns)


@triton.jit
def normalizer(peak, total, sink, head, exists):
    """Returns the factor that turns weights relative to `peak` into probabilities, and log2 of the denominator."""
    factor = 1.0
    if sink is not None:
        logit = tl.load(sink + head, exists, 0.0).to(tl.float32) * LOG2_E
        top = tl.maximum(peak, logit)
        factor = tl.exp2(peak - top)
        total = total * factor + tl.exp2(logit - top)
        peak = top
    total = tl.where(total == 0, 1.0, total)
    return factor / total, peak + tl.log2(total)


@triton.jit(do_not_specialize=[*SIZES, "budget", "pages", "columns", "table_stride"])
def attention_forward(
    q, k, v, totals, chosen, sink, cu_queries, cu_keys, lengths, page_table,
    o, log_sums, partials, statistics, directory,
    k_entry, k_token, k_head, v_entry, v_token, v_head, table_stride, pages, page_size, columns, budget,
    scale, sequences, slots, query_tokens, key_tokens, all_queries, all_keys, window, ahead,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, K_REST: tl.constexpr,
    V_TILE: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SMALL_PAGE: tl.constexpr,
    VALUES_IN_KEYS: tl.constexpr, FEWEST_TILES: tl.constexpr, PRECISION: tl.constexpr, POOL: tl.constexpr,
    LANES: tl.constexpr, CHAINED: tl.constexpr = False,
):  # fmt: skip
    """A program takes one tile of queries. With `partials` it takes a part of their keys, for `attention_merge`."""
    TOKENS: tl.constexpr = ROWS // HEADS
    HEAD_BLOCKS: tl.constexpr = H // GROUP * ((GROUP + HEADS - 1) // HEADS)
    wait_for_inputs(CHAINED)
    if partials is None:
        head_block = tl.program_id(0) // slots
        slot = slots - 1 - tl.program_id(0) % slots  # late queries see the most keys, so they start first
        sequence, _, before, remaining = locate_chunk(cu_queries, slot, sequences, query_tokens, TOKENS)
        if remaining <= 0:
            return
    else:
        head_block, item = tl.program_id(0) % HEAD_BLOCKS, tl.program_id(0) // HEAD_BLOCKS
        sequence, rank, splits = _find_split(
            cu_queries, cu_keys, lengths, page_table, item, budget, sequences, query_tokens, key_tokens, window,
            TOKENS, KEYS, POOL, LANES, FEWEST_TILES,
        )  # fmt: skip
        if splits == 0:
            return
        splits = tl.maximum(splits, 1)  # Triton 3.8 crashes as it folds a division by a loop's first value, 0
        before, split = rank // splits * TOKENS, rank % splits
    first_query, queries = locate_queries(cu_queries, sequence, query_tokens)
    entry, column, count = locate_keys(cu_keys, lengths, page_table, sequence, key_tokens)
    kv_head, token, head, exists = query_rows(head_block, queries - before, GROUP, HEADS, ROWS)
    query = first_query + before + token
    first = count - queries + before
    last = tl.minimum(first + TOKENS, count) - 1
    low, high = seen_keys(first, last, count, window, ahead)
    column, high = column // POOL, high // POOL
    begin, end = low // KEYS * KEYS, high
    if partials is not None:
        key_tiles = tl.cdiv(high - begin, KEYS)
        share, longer = key_tiles // splits, key_tiles % splits
        begin += (split * share + tl.minimum(split, longer)) * KEYS
        end = tl.minimum(begin + tl.where(split < longer, share + 1, share) * KEYS, high)

    q_rows = q + (query * H + head) * K
    q_tile = load_rows(q_rows, exists, K, K_TILE)
    if K_REST:
        q_rest = load_rows(q_rows + K_TILE, exists, K - K_TILE, K_REST)
    if totals is not None:
        first_key = entry * key_tokens + column
        own, own_rest = load_totals(totals, head, first_key + first + token, exists & (first + token >= 0), all_keys)
    k += kv_head.to(tl.int64) * k_head
    v += kv_head.to(tl.int64) * v_head
    peak = tl.full([ROWS], LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, V_TILE], tl.float32)
    if page_table is not None:
        table = page_table + entry * table_stride
        next_page = _look_up(table, begin, page_size, columns, KEYS, SMALL_PAGE)
        lacks_page = tl.zeros(next_page.shape, tl.int1)

    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        is_read = (key >= low) & (key < high)
        if page_table is None:
            holder, place = entry, column + key
        else:
            # Looked up one tile ahead, or the loads of the keys would wait for it.
            holder = tl.minimum(tl.maximum(next_page, 0), pages - 1).to(tl.int64)
            lacks_page |= (holder != next_page) & is_read if SMALL_PAGE else holder != next_page
            next_page = _look_up(table, start + KEYS, page_size, columns, KEYS, SMALL_PAGE)
            place = (key % SMALL_PAGE if SMALL_PAGE else start % page_size + tl.arange(0, KEYS)).to(tl.int64)
        k_rows = k + holder * k_entry + place * k_token
        k_tile = load_rows(k_rows, is_read, K, K_TILE)
        logits = tl.dot(q_tile, tl.trans(k_tile), input_precision=PRECISION)
        if K_REST:
            k_rest = load_rows(k_rows + K_TILE, is_read, K - K_TILE, K_REST)
            logits = tl.dot(q_rest, tl.trans(k_rest), logits, input_precision=PRECISION)
        logits *= scale * LOG2_E
        if totals is not None:  # a tile has one head
            theirs, their_rest = load_totals(totals, head_block, first_key + key, is_read, all_keys)
            logits += (own[:, None] - theirs[None, :]) + (own_rest[:, None] - their_rest[None, :])
        if chosen is not None:
            is_kept = is_chosen(chosen, query[:, None], exists[:, None], start, tl.arange(0, KEYS)[None, :],
                                all_queries, key_tokens, KEYS)  # fmt: skip
            logits = tl.where(is_kept, logits, float("-inf"))
        if is_edge(first, last, last_token(start, POOL), last_token(start + KEYS - 1, POOL), count, window, ahead):
            visible = is_visible(first + token[:, None], last_token(key, POOL)[None, :], count, window, ahead)
            logits = tl.where(visible, logits, float("-inf"))
        top = tl.maximum(peak, tl.max(logits, 1))
        weights, shrink = tl.exp2(logits - top[:, None]), tl.exp2(peak - top)
        peak, total = top, total * shrink + tl.sum(weights, 1)
        v_tile = k_tile if VALUES_IN_KEYS else load_rows(v + holder * v_entry + place * v_token, is_read, V, V_TILE)
        sums = tl.dot(weights.to(v_tile.dtype), v_tile, sums * shrink[:, None], input_precision=PRECISION)

    if page_table is not None:
        oldest, _ = seen_keys(count - queries, last, count, window, ahead)
        is_bad = tl.cdiv(count - oldest, page_size) > columns
        is_bad |= tl.max(lacks_page.to(tl.int32), 0) > 0 if SMALL_PAGE else lacks_page
        total = tl.where(is_bad, float("nan"), total)
    if partials is None:
        factor, log_sum = normalizer(peak, total, sink, head, exists)
        store_rows(o + (query * H + head) * V, sums * factor[:, None], exists, V)
        tl.store(log_sums + head.to(tl.int64) * all_queries + query, log_sum, exists)
    else:
        part = (item.to(tl.int64) * TOKENS + token) * H + head
        store_rows(partials + part * V, sums, exists, V)
        tl.store(statistics + 2 * part, peak, exists)
        tl.store(statistics + 2 * part + 1, total, exists)
        is_writer = exists & (head == 0) & (split == 0)
        tl.store(directory + 2 * query, item * TOKENS + token, is_writer)
        tl.store(directory + 2 * query + 1, tl.minimum(splits, budget + slots - item), is_writer)


@triton.jit(do_not_specialize=["all_queries"])
def attention_merge(
    partials, statistics, directory, sink, o, log_sums, all_queries,
    H: tl.constexpr, V: tl.constexpr, TOKENS: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Joins the parts of one query and head. `directory` [tokens, 2] holds a query's first part and their number."""
    V_BLOCKS: tl.constexpr = (V + CHANNELS - 1) // CHANNELS
    row = (tl.program_id(0) // V_BLOCKS).to(tl.int64)
    query, head = row // H, row % H
    channel = tl.program_id(0) % V_BLOCKS * CHANNELS + tl.arange(0, CHANNELS)
    wait_for_inputs(CHAINED)
    first_part, splits = tl.load(directory + 2 * query).to(tl.int64), tl.load(directory + 2 * query + 1)
    peak, total = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    sums = tl.zeros([CHANNELS], tl.float32)
    for start in range(0, splits, SPLITS):
        split = start + tl.arange(0, SPLITS)
        part, exists = (first_part + split * TOKENS) * H + head, split < splits
        tile = tl.load(partials + part[:, None] * V + channel[None, :], exists[:, None] & (channel < V)[None, :], 0.0)
        peaks = tl.load(statistics + 2 * part, exists, LOWEST)
        part_totals = tl.load(statistics + 2 * part + 1, exists, 0.0)
        top = tl.maximum(peak, tl.max(peaks, 0))
        weights, shrink = tl.exp2(peaks - top), tl.exp2(peak - top)
        peak, total = top, total * shrink + tl.sum(weights * part_totals, 0)
        sums = sums * shrink + tl.sum(weights[:, None] * tile, 0)
    factor, log_sum = normalizer(peak, total, sink, head, splits > 0)
    tl.store(o + row * V + channel, (sums * factor).to(o.dtype.element_ty), channel < V)
    tl.store(log_sums + head * all_queries + query, log_sum, tl.program_id(0) % V_BLOCKS == 0)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    totals: Tensor | None,
    sink: Tensor | None,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    page_table: Tensor | None,
    scale: float,
    window: int | None,
    causal: bool,
    o: Tensor,
    log_sums: Tensor,
) -> None:
    """The launcher of the op `attention_forward`."""
    x = Problem(q, k, v, totals, cu_queries, cu_keys, lengths, page_table, scale, window, causal)
    launch_forward(x, sink, o, log_sums)


def launch_forward(x: Problem, sink: Tensor | None, o: Tensor, log_sums: Tensor) -> None:
    """Fills `o` and `log_sums`, in one launch, or two if the history is split."""
    q, k, cu_queries = x.q, x.k, x.layout[0]
    tile = tiles.forward_tile(x)
    heads = x.heads_in_tile(tile.rows)
    tokens, head_blocks = tile.rows // heads, k.shape[2] * ceil_div(x.group, heads)
    slots = count_slots(len(q), q.shape[1], cu_queries, tokens)
    budget = tiles.split_budget(x, tile, slots, head_blocks)
    partials = statistics = directory = None
    if budget:
        partials = q.new_empty((budget + slots) * tokens * x.heads, x.value_width, dtype=torch.float32)
        statistics = partials.new_empty(len(partials), 2)
        directory = (q.new_empty if cu_queries is None else q.new_zeros)((x.all_queries, 2), dtype=torch.int32)
    small_page = k.shape[1] if x.page_table is not None and k.shape[1] % tile.keys else 0
    sink = None if sink is None else sink.contiguous()
    key_tile, key_rest = tiles.key_parts(x.key_width)
    (launch_chained if budget else launch)(  # a split history takes microseconds, so the gaps between launches count
        attention_forward, (budget + slots) * head_blocks,
        q, k, x.v, x.totals, x.chosen, sink, *x.layout, x.page_table, o, log_sums, partials, statistics, directory,
        *x.strides, *paging(k, x.page_table), budget, *x.sizes(slots),
        **x.constants, K_TILE=key_tile, K_REST=key_rest, V_TILE=tiles.padded(x.value_width), HEADS=heads,
        ROWS=tile.rows, KEYS=tile.keys, SMALL_PAGE=small_page, POOL=x.pool,
        VALUES_IN_KEYS=tiles.reads_values_from_keys(x),
        FEWEST_TILES=ceil_div(tiles.FEWEST_KEYS_IN_SPLIT, tile.keys), LANES=32 if x.sequences <= 32 else 128,
        PRECISION="ieee" if q.dtype == torch.float32 else None, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if budget:
        # Few blocks of queries have many splits each, and need more programs to read them.
        splits, channels = (256, 16) if budget > 16 * slots else (16, min(power_of_two(x.value_width), 256))
        launch_chained(
            attention_merge, x.all_queries * x.heads * ceil_div(x.value_width, channels),
            partials, statistics, directory, sink, o, log_sums, x.all_queries,
            H=x.heads, V=x.value_width, TOKENS=tokens, SPLITS=splits, CHANNELS=channels, num_stages=1,
        )  # fmt: skip
