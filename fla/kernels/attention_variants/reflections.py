"""PaTH's M = I - beta w w^T in decoding. A query meets those of a tile's tokens in order, from the newest back.

One triangular solve applies a whole tile of them, in matmuls with 16 bits of mantissa. Without `BY_MATMUL` they are
applied one by one in float32. To split a history, each split's M are multiplied out, and the query is then carried
through these products.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention.indexing import load_rows
from fla.kernels.attention_variants.splits import SIZES, locate_cells, locate_split
from fla.kernels.attention_variants.triangular import precise_dot, unit_inverse
from fla.kernels.common.launch import launch

_PIECE_VALUES = 4096  # of a product, at a time


@triton.jit
def load_reflections(w, beta, cells, is_read, kv_head, KV_HEADS: tl.constexpr, K: tl.constexpr, K_TILE: tl.constexpr):
    directions = load_rows(w + (cells * KV_HEADS + kv_head) * K, is_read, K, K_TILE).to(tl.float32)
    return directions, tl.load(beta + cells * KV_HEADS + kv_head, is_read, 0.0).to(tl.float32)


@triton.jit
def _reflect(queries, directions, strengths, index):
    """Applies the M of token `index` to each row of `queries`."""
    is_chosen = tl.arange(0, directions.shape[0])[:, None] == index
    direction = tl.sum(tl.where(is_chosen, directions, 0.0), 0, keep_dims=True)
    strength = tl.sum(tl.where(is_chosen, strengths[:, None], 0.0), 0, keep_dims=True)
    return queries - tl.sum(queries * direction, 1, keep_dims=True) * (strength * direction)


@triton.jit
def _removals(queries, directions, strengths):
    """[queries, tokens]: the multiple of its direction that each token takes from each query."""
    token = tl.arange(0, directions.shape[0])
    overlaps = precise_dot(directions, tl.trans(directions)) * strengths[None, :]
    inverse = unit_inverse(tl.where(token[:, None] < token[None, :], overlaps, 0.0))
    return precise_dot(precise_dot(queries, tl.trans(directions)) * strengths[None, :], inverse)


@triton.jit
def after_each(query, directions, strengths, BY_MATMUL: tl.constexpr):
    """Returns the query [1, K] after each token of a tile, and after all of them."""
    TOKENS: tl.constexpr = directions.shape[0]
    token, queries = tl.arange(0, TOKENS), tl.broadcast_to(query, directions.shape)
    if BY_MATMUL:
        removals = tl.where(token[:, None] >= token[None, :], _removals(queries, directions, strengths), 0.0)
        queries = precise_dot(-removals, directions, queries)
        query = tl.sum(tl.where(token[:, None] == TOKENS - 1, queries, 0.0), 0, keep_dims=True)
    else:
        for index in tl.static_range(TOKENS):
            query = _reflect(query, directions, strengths, index)
            queries = tl.where(token[:, None] == index, query, queries)
    return queries, query


@triton.jit(do_not_specialize=SIZES)
def multiply_reflections(
    products, w, beta,
    lengths, page_table, query_tokens, key_tokens, entry_tokens, pages, columns, window, splits,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, K_TILE: tl.constexpr, GRAIN: tl.constexpr,
    KEYS: tl.constexpr, SMALL_PAGES: tl.constexpr, ROWS: tl.constexpr, BY_MATMUL: tl.constexpr,
):  # fmt: skip
    """Writes `ROWS` rows of a part's product, for the first query head of each group."""
    PIECES: tl.constexpr = K_TILE // ROWS
    part, channel = tl.program_id(0) // PIECES, tl.arange(0, K_TILE)[None, :]
    head, entry, column, own, low, high = locate_split(
        part, lengths, page_table, query_tokens, key_tokens, window, splits, H, GRAIN, 1
    )
    if (head % GROUP != 0) | (high <= low):
        return
    rows = tl.program_id(0) % PIECES * ROWS + tl.arange(0, ROWS)[:, None]
    tile = tl.where(rows == channel, 1.0, 0.0)
    for back in range(0, high - low, KEYS):
        after = high - back - tl.arange(0, KEYS)
        cells, is_read = locate_cells(high - back, (after > low) & (after <= own), page_table, entry, column,
                                      key_tokens, entry_tokens, pages, columns, SMALL_PAGES)  # fmt: skip
        directions, strengths = load_reflections(w, beta, cells, is_read, head // GROUP, H // GROUP, K, K_TILE)
        if BY_MATMUL:
            tile = precise_dot(-_removals(tile, directions, strengths), directions, tile)
        else:
            for index in tl.static_range(KEYS):
                tile = _reflect(tile, directions, strengths, index)
    tl.store(products + (part.to(tl.int64) * K_TILE + rows) * K_TILE + channel, tile)


@triton.jit(do_not_specialize=SIZES)
def carry_queries(
    q, products, carried,
    lengths, page_table, query_tokens, key_tokens, entry_tokens, pages, columns, window, splits,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, K_TILE: tl.constexpr, GRAIN: tl.constexpr,
    KEYS: tl.constexpr, SMALL_PAGES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Writes one query and head as it enters each of its splits that has keys."""
    PIECES: tl.constexpr = K_TILE // ROWS
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, K_TILE)
    head, _, _, own, low, high = locate_split(
        tl.program_id(0) * splits, lengths, page_table, query_tokens, key_tokens, window, splits, H, GRAIN, 1
    )
    splits_with_keys = tl.cdiv(tl.minimum(own + 1, window), tl.maximum(high - low, 1))
    products += (row - head % GROUP) * splits * K_TILE * K_TILE + (tl.arange(0, ROWS)[:, None] * K_TILE + channel)
    carried += row * splits * K_TILE + channel
    query = tl.load(q + row * K + channel, channel < K, 0.0).to(tl.float32)
    tl.store(carried, query)
    total = tl.zeros([K_TILE], tl.float32)
    for step in tl.range(0, (splits_with_keys - 1) * PIECES, num_stages=4):
        is_piece = tl.arange(0, PIECES)[:, None] == step % PIECES
        factors = tl.sum(tl.where(is_piece, tl.reshape(query, [PIECES, ROWS]), 0.0), 0)
        total += tl.sum(factors[:, None] * tl.load(products + step * (ROWS * K_TILE)), 0)
        is_whole = step % PIECES == PIECES - 1
        query, total = tl.where(is_whole, total, query), tl.where(is_whole, 0.0, total)
        tl.store(carried + (step // PIECES + 1) * K_TILE, query, is_whole)


def queries_of_splits(
    q: Tensor, w: Tensor, beta: Tensor, layout: tuple[Any, ...], constants: dict[str, int], by_matmul: bool
) -> Tensor:
    """float32 [parts, K_TILE]. `layout` and `constants` are the arguments that all decode kernels share."""
    rows, splits, width = q.shape[:3].numel(), layout[-1], constants["K_TILE"]
    products = q.new_empty(rows * splits, width, width, dtype=torch.float32)
    carried = products.new_empty(rows * splits, width)
    piece, warps = (min(_PIECE_VALUES // width, width), 2 if width >= 64 else 1) if by_matmul else (16, 1)
    launch(
        multiply_reflections, len(products) * (width // piece), products, w, beta, *layout, **constants,
        ROWS=piece, BY_MATMUL=by_matmul, num_warps=warps,
    )  # fmt: skip
    launch(
        carry_queries, rows, q, products, carried, *layout, **constants, ROWS=min(_PIECE_VALUES // width, width)
    )  # fmt: skip
    return carried
