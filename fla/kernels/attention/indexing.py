"""Device functions that find a sequence's queries and keys, and load their tiles.

A position counts from the first real key of a sequence. Its queries have the last positions, so those that are
padding have negative ones. A query at position t sees the keys s with `-ahead <= t - s < window`.
"""

import triton
import triton.language as tl

from fla.kernels.common.varlen import read_offset

LOWEST = tl.constexpr(-1e30)  # a finite running maximum, so that a query that sees no key gets no NaN
# Compiling a variant for each of these that is 1, or a multiple of 16, would gain nothing.
SIZES = ["sequences", "slots", "query_tokens", "key_tokens", "all_queries", "all_keys", "window", "ahead"]


@triton.jit
def locate_queries(cu_queries, sequence, query_tokens):
    """Returns the sequence's first query in the flattened batch, and their number. `sequence` may be a vector."""
    if cu_queries is None:
        first = sequence.to(tl.int64) * query_tokens
        count = sequence * 0 + query_tokens
    else:
        start = read_offset(cu_queries, sequence, query_tokens)
        count = tl.maximum(read_offset(cu_queries, sequence + 1, query_tokens) - start, 0)
        first = start.to(tl.int64)
    return first, count


@triton.jit
def locate_keys(cu_keys, lengths, page_table, sequence, key_tokens):
    """Returns the sequence's batch entry, the column of its first real key, and the number of real keys."""
    entry = sequence.to(tl.int64)
    if page_table is not None:
        column = entry * 0
        count = tl.maximum(tl.load(lengths + sequence), 0).to(tl.int32)
    elif cu_keys is not None:
        column, count = locate_queries(cu_keys, sequence, key_tokens)
        entry = entry * 0
    else:
        count = sequence * 0 + key_tokens
        if lengths is not None:
            count = read_offset(lengths, sequence, key_tokens)
        column = (key_tokens - count).to(tl.int64)
    return entry, column, count


@triton.jit
def query_rows(head_block, remaining, GROUP: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr):
    """Lays `HEADS` query heads of one KV head, for `ROWS // HEADS` tokens, along a tile's rows.

    Returns the KV head, and for each row its token within the tile, its query head and whether it exists.
    """
    BLOCKS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    kv_head = head_block // BLOCKS
    token = tl.arange(0, ROWS) // HEADS
    member = head_block % BLOCKS * HEADS + tl.arange(0, ROWS) % HEADS
    exists = (token < tl.minimum(remaining, ROWS // HEADS)) & (member < GROUP)
    return kv_head, token, kv_head * GROUP + member, exists


@triton.jit
def seen_keys(first, last, count, window, ahead):
    """The range of keys that the queries at positions `first` to `last` see between them."""
    low = tl.maximum(first - window + 1, 0)
    return low, tl.maximum(tl.minimum(last + ahead + 1, count), low)


@triton.jit
def last_token(key, POOL: tl.constexpr):
    """The position of the last token that a key stands for."""
    return key * POOL + (POOL - 1)


@triton.jit
def is_visible(query, key, count, window, ahead):
    age = query - key
    return (age >= -ahead) & (age < window) & (query >= 0) & (key >= 0) & (key < count)


@triton.jit
def is_edge(first_query, last_query, first_key, last_key, count, window, ahead):
    """Whether any pair of a tile is hidden. The other tiles skip the mask."""
    is_cut = (first_query - last_key < -ahead) | (last_query - first_key >= window)
    return is_cut | (first_query < 0) | (first_key < 0) | (last_key >= count)


@triton.jit
def _load_bits(chosen, word, query, exists, all_queries, key_tokens):
    is_read = exists & (word >= 0) & (word < tl.cdiv(key_tokens, 32))
    return tl.load(chosen + word.to(tl.int64) * all_queries + query, is_read, 0).to(tl.uint32).to(tl.int64)


@triton.jit
def is_chosen(chosen, query, exists, first_key, lane, all_queries, key_tokens, KEYS: tl.constexpr):
    """Each query's bit in `chosen` for the keys `first_key + lane`. `query` and `lane` lie along different axes."""
    word = first_key >> 5
    low = _load_bits(chosen, word, query, exists, all_queries, key_tokens)
    bits = lane * 0 + (query * 0).to(tl.int32)
    for index in tl.static_range((KEYS + 31) // 32):
        high = _load_bits(chosen, word + index + 1, query, exists, all_queries, key_tokens)
        aligned = ((high << 32 | low) >> (first_key & 31)).to(tl.int32)
        bits, low = tl.where(lane >= 32 * index, aligned, bits), high
    return (bits >> (lane & 31)) & 1 != 0


@triton.jit
def load_rows(starts, exists, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """[rows, TILE]: `WIDTH` channels from each pointer of `starts`, and zeros elsewhere."""
    channel = tl.arange(0, TILE)[None, :]
    mask = exists[:, None]
    if WIDTH < TILE:
        mask = mask & (channel < WIDTH)
    return tl.load(starts[:, None] + channel, mask, 0.0)


@triton.jit
def store_rows(starts, tile, exists, WIDTH: tl.constexpr):
    channel = tl.arange(0, tile.shape[1])[None, :]
    tl.store(starts[:, None] + channel, tile.to(starts.dtype.element_ty), exists[:, None] & (channel < WIDTH))


@triton.jit
def load_totals(totals, head, token, exists, all_keys):
    """Running sums of the gate, [H, 2, all_keys], as a rounded part and a rest. Their differences stay exact."""
    rounded = totals + head.to(tl.int64) * 2 * all_keys + token
    return tl.load(rounded, exists, 0.0), tl.load(rounded + all_keys, exists, 0.0)
