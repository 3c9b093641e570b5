"""The queries and keys of a program that keeps queries on chip, on the routes by query and by block.

`order` is None on the route by query. A result has `PARTS` parts for each query and head: on that route each covers a
share of the list, and on the other one choice.
"""

import triton
import triton.language as tl

from fla.kernels.attention.indexing import locate_keys, locate_queries, query_rows
from fla.kernels.attention.tiles import Tile
from fla.kernels.common.launch import ceil_div
from fla.kernels.common.varlen import count_slots, locate_chunk
from fla.kernels.sparse.problem import SparseProblem

SIZES = ["sequences", "slots", "query_tokens", "key_tokens", "key_slots", "pairs"]


def count_programs(x: SparseProblem, tile: Tile, parts: int) -> tuple[int, int]:
    """The kernel argument `slots`, and the programs."""
    if x.route == "block":
        slots = x.indices.numel() // (tile.rows // x.team) + x.choosers * x.key_slots
        return slots, slots * x.teams_of_chooser
    slots = count_slots(len(x.q), x.q.shape[1], x.layout[0], 1)
    return slots, slots * x.heads // x.team * ceil_div(x.team, tile.rows) * parts


@triton.jit
def locate_bucket(
    bucket, cu_queries, cu_keys, lengths, sequences, query_tokens, key_tokens, key_slots, SPAN: tl.constexpr
):  # fmt: skip
    """Its chooser, its sequence's entry, column and keys, its first position, and a query's position less its index."""
    sequence, _, first_key, _ = locate_chunk(cu_keys, bucket % key_slots, sequences, key_tokens, SPAN)
    entry, column, count = locate_keys(cu_keys, lengths, None, sequence, key_tokens)
    first_query, queries = locate_queries(cu_queries, sequence, query_tokens)
    return bucket // key_slots, entry, column, count, first_key, (count - queries - first_query).to(tl.int32)


@triton.jit
def locate_work(
    indices, order, starts, cu_queries, cu_keys, lengths, sequences, slots, query_tokens, key_tokens, key_slots, pairs,
    H: tl.constexpr, GROUP: tl.constexpr, CHOOSERS: tl.constexpr, TEAM: tl.constexpr, COUNT: tl.constexpr,
    SIZE: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The program's work.

    Returns:
        Whether it has any.
        For each row: its index among all queries and heads, whether it exists, its position and its part.
        The entry, column and KV head of the keys.
        The list, and the range of steps for `listed_keys`.
    """
    slot, rest = tl.program_id(0) % slots, tl.program_id(0) // slots
    if order is None:
        sequence, query, _, remaining = locate_chunk(cu_queries, slot, sequences, query_tokens, 1)
        entry, column, count = locate_keys(cu_keys, lengths, None, sequence, key_tokens)
        team, _, head, exists = query_rows(rest // PARTS, 1, TEAM, TEAM if TEAM < ROWS else ROWS, ROWS)
        position, part = count - remaining, rest % PARTS
        choices = indices + (query * CHOOSERS + team * TEAM * CHOOSERS // H) * COUNT
        steps = tl.where(position < 0, 0, tl.minimum(position // SIZE + 1, COUNT) * SIZE)
        share = tl.cdiv(steps, PARTS * KEYS) * KEYS
        begin, end = part * share, tl.minimum((part + 1) * share, steps)
    else:
        bucket, first, _, remaining = locate_chunk(starts, slot, CHOOSERS * key_slots, pairs, ROWS // TEAM)
        member = tl.arange(0, ROWS)
        exists = member // TEAM < tl.minimum(remaining, ROWS // TEAM)
        pair = tl.load(order + first + member // TEAM, exists, 0).to(tl.int32)
        chooser, entry, column, count, begin, shift = locate_bucket(
            bucket, cu_queries, cu_keys, lengths, sequences, query_tokens, key_tokens, key_slots, SIZE
        )
        team = chooser * (H // CHOOSERS // TEAM) + rest
        query, head, part = (pair // (CHOOSERS * COUNT)).to(tl.int64), team * TEAM + member % TEAM, pair % COUNT
        position = tl.where(exists, query.to(tl.int32) + shift, -1)
        choices, end = indices, tl.minimum(tl.minimum(begin + SIZE, tl.max(position, 0) + 1), count)
    kv_head = (team * TEAM // GROUP).to(tl.int64)
    return remaining > 0, query * H + head, exists, position, part, entry, column, kv_head, choices, begin, end


@triton.jit
def listed_keys(order, choices, start, end, position, SIZE: tl.constexpr, KEYS: tl.constexpr):
    """The positions of the keys from step `start` on, whether each is read, and whether each row sees it."""
    step = start + tl.arange(0, KEYS)
    if order is None:
        if SIZE % KEYS == 0:
            block = tl.load(choices + start // SIZE)
            key = block * SIZE + start % SIZE + tl.arange(0, KEYS)
        else:
            block = tl.load(choices + step // SIZE, step < end, -1)
            key = block * SIZE + step % SIZE
        is_read = (block >= 0) & (key <= position)
        visible = is_read[None, :]
    else:
        key, is_read = step, step < end
        visible = is_read[None, :] & (key[None, :] <= position[:, None])
    return key, is_read, visible
