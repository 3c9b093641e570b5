"""The choices as seen from the keys: as a list of queries for each bucket of keys, or as a table of bits.

A pair is an index into the flattened `indices`. Buckets are numbered by chooser, and then as the chunks of
`fla.kernels.common.varlen` are. Sorted by bucket, the pairs are like packed tokens, with buckets for sequences.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention.indexing import locate_keys
from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.common.varlen import count_slots, locate_chunk, locate_sequence
from fla.kernels.sparse.problem import SparseProblem

_TILE = 1024


class Buckets(NamedTuple):
    order: Tensor  # the pairs, by bucket and then by query
    starts: Tensor  # [buckets + 1], into `order`


@triton.jit(do_not_specialize=["sequences", "query_tokens", "key_tokens", "key_slots"])
def number_buckets(
    indices, cu_queries, cu_keys, lengths, buckets, sequences, query_tokens, key_tokens, key_slots,
    CHOOSERS: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, SPAN: tl.constexpr, TOKENS: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Writes the bucket of each pair whose query sees a key of its block."""
    sequence, first_query, _, remaining = locate_chunk(cu_queries, tl.program_id(0), sequences, query_tokens, TOKENS)
    _, _, count = locate_keys(cu_keys, lengths, None, sequence, key_tokens)
    _, _, first_slot = locate_sequence(cu_keys, sequence, key_tokens, SPAN)
    pairs = tl.minimum(remaining, TOKENS) * (CHOOSERS * COUNT)
    for start in range(0, pairs, TILE):
        lane = start + tl.arange(0, TILE)
        pair, position = first_query * (CHOOSERS * COUNT) + lane, count - remaining + lane // (CHOOSERS * COUNT)
        block = tl.load(indices + pair, lane < pairs, -1)
        bucket = lane // COUNT % CHOOSERS * key_slots + first_slot + block // (SPAN // SIZE)
        is_seen = (block >= 0) & (position >= 0) & (block <= position // SIZE)
        tl.store(buckets + pair, bucket.to(buckets.dtype.element_ty), is_seen)


@triton.jit(do_not_specialize=["all_queries", "key_tokens"])
def set_bits(indices, chosen, all_queries, key_tokens, COUNT: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    """A program takes one query. The order of its atomics changes no bit."""
    query = tl.program_id(0).to(tl.int64)
    for start in range(0, COUNT * SIZE, TILE):
        lane = start + tl.arange(0, TILE)
        block = tl.load(indices + query * COUNT + lane // SIZE, lane < COUNT * SIZE, -1)
        key = block.to(tl.int64) * SIZE + lane % SIZE
        bit = tl.full([TILE], 1, tl.int32) << (key & 31).to(tl.int32)
        tl.atomic_or(chosen + (key >> 5) * all_queries + query, bit, (block >= 0) & (key < key_tokens), sem="relaxed")


def sort_into_buckets(x: SparseProblem) -> Buckets:
    if x.indices.numel() >= 2**31:
        raise ValueError(f"sparse attention takes fewer than 2**31 choices in one call, got {x.indices.numel()}")
    total, tokens = x.choosers * x.key_slots, max(_TILE // (x.choosers * x.count), 1)
    dtype = torch.int16 if total < 2**15 else torch.int32  # a radix sort takes a pass for each byte
    buckets = x.indices.new_full((x.indices.numel(),), total, dtype=dtype)
    launch(
        number_buckets, count_slots(len(x.q), x.q.shape[1], x.layout[0], tokens),
        x.indices, *x.layout, buckets, x.sequences, x.q.shape[1], x.key_tokens, x.key_slots,
        CHOOSERS=x.choosers, COUNT=x.count, SIZE=x.size, SPAN=x.span, TOKENS=tokens, TILE=_TILE, num_stages=1,
    )  # fmt: skip
    buckets, order = buckets.sort(stable=True)
    numbers = torch.arange(total + 1, dtype=dtype, device=buckets.device)
    return Buckets(order, torch.searchsorted(buckets, numbers, out_int32=True))


def table_of_bits(x: SparseProblem) -> Tensor:
    """`Problem.chosen`, for one chooser."""
    chosen = x.indices.new_zeros(ceil_div(x.key_tokens, 32), x.all_queries, dtype=torch.int32)
    launch(
        set_bits, x.all_queries, x.indices, chosen, x.all_queries, x.key_tokens,
        COUNT=x.count, SIZE=x.size, TILE=_TILE, num_stages=1,
    )  # fmt: skip
    return chosen
