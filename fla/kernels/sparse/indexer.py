"""Chooses many keys for each query by the scores of a small indexer, as DSA does.

The scores of some queries are written to memory, a search for each one's threshold follows, and then the next queries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention import tiles
from fla.kernels.attention.indexing import load_rows, locate_keys
from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.common.rowwise import dense
from fla.kernels.common.varlen import count_slots, locate_chunk
from fla.kernels.sparse.problem import FEW_QUERIES
from fla.kernels.sparse.ranking import sortable
from fla.utils import hardware

MOST_SCORES = 2**25  # in memory at a time
SEARCH_TILE = 2048
_SIZES = ["first_slot", "parts", "sequences", "query_tokens", "key_tokens"]


@triton.jit(do_not_specialize=[*_SIZES, "entry_rows"])
def score_keys(
    q, k, w, cu_queries, cu_keys, lengths, scores, scale, first_slot, parts, sequences, query_tokens, key_tokens,
    entry_rows, score_stride,
    H: tl.constexpr, D: tl.constexpr, D_TILE: tl.constexpr, SIZE: tl.constexpr, TOKENS: tl.constexpr,
    KEYS: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    """A program takes `TOKENS` queries, and one in every `parts` tiles of their keys."""
    slot, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    sequence, first_query, _, remaining = locate_chunk(cu_queries, first_slot + slot, sequences, query_tokens, TOKENS)
    if remaining <= 0:
        return
    entry, column, count = locate_keys(cu_keys, lengths, None, sequence, key_tokens)
    complete = tl.minimum(count - remaining + TOKENS, count) // SIZE
    token = tl.arange(0, TOKENS)
    exists, heads = token < remaining, (first_query + token) * H
    rows = scores + (slot.to(tl.int64) * TOKENS + token) * score_stride
    k += (entry * entry_rows + column // SIZE) * D
    for start in range(part * KEYS, complete, parts * KEYS):
        key = start + tl.arange(0, KEYS)
        k_tile = load_rows(k + key.to(tl.int64) * D, key < complete, D, D_TILE)
        total = tl.zeros([TOKENS, KEYS], tl.float32)
        for head in range(H):
            term = tl.dot(load_rows(q + (heads + head) * D, exists, D, D_TILE), tl.trans(k_tile)) * scale
            if RELU:
                term = tl.maximum(term, 0.0)
            if w is not None:
                term *= tl.load(w + heads + head, exists, 0.0).to(tl.float32)[:, None]
            total += term
        tl.store(rows[:, None] + key[None, :], sortable(total), exists[:, None])


@triton.jit
def _count_from(scores, candidates, low, middle, high, TILE: tl.constexpr):
    """How many of the scores reach each of three thresholds."""
    at_low, at_middle, at_high = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int32)
    for start in range(0, candidates, TILE):
        key = start + tl.arange(0, TILE)
        score = tl.load(scores + key, key < candidates, -(2**31))
        at_low += (score >= low).to(tl.int32)
        at_middle += (score >= middle).to(tl.int32)
        at_high += (score >= high).to(tl.int32)
    return tl.sum(at_low, 0), tl.sum(at_middle, 0), tl.sum(at_high, 0)


@triton.jit(do_not_specialize=_SIZES)
def keep_best_keys(
    scores, cu_queries, cu_keys, lengths, indices, kept_scores, first_slot, sequences, query_tokens, key_tokens,
    score_stride,
    SIZE: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program takes one query, and lists its `COUNT` best keys in their own order. Ties go to the older."""
    slot, token = tl.program_id(0) // TOKENS, tl.program_id(0) % TOKENS
    sequence, first_query, _, remaining = locate_chunk(cu_queries, first_slot + slot, sequences, query_tokens, TOKENS)
    if token >= remaining:
        return
    _, _, count = locate_keys(cu_keys, lengths, None, sequence, key_tokens)
    position = count - remaining + token
    if position < 0:
        return
    candidates = (position + 1) // SIZE
    scores += tl.program_id(0).to(tl.int64) * score_stride

    # The score of the last key that is kept, two bits at a time, and the number of scores above it.
    threshold, above = tl.full([], -(2**31), tl.int64), tl.zeros([], tl.int32)
    step = tl.full([], 2**30, tl.int64)
    for _digit in range(tl.where(candidates > COUNT, 16, 0)):
        low, middle, high = threshold + step, threshold + 2 * step, threshold + 3 * step
        at_low, at_middle, at_high = _count_from(scores, candidates, low.to(tl.int32), middle.to(tl.int32),
                                                 high.to(tl.int32), TILE)  # fmt: skip
        threshold = tl.where(at_low >= COUNT, tl.where(at_middle >= COUNT, middle, low), threshold)
        threshold = tl.where(at_high >= COUNT, high, threshold)
        above = tl.where(at_high < COUNT, tl.where(at_middle < COUNT, at_middle, at_high), above)
        above = tl.where(at_low < COUNT, at_low, above)
        step >>= 2

    row = (first_query + token) * WIDTH
    taken, ties = 0, 0
    for start in range(0, candidates, TILE):
        key = start + tl.arange(0, TILE)
        score = tl.load(scores + key, key < candidates, -(2**31))
        is_tie = (score == threshold.to(tl.int32)) & (key < candidates)
        is_kept = is_tie & (ties + tl.cumsum(is_tie.to(tl.int32), 0) <= COUNT - above)
        is_kept |= score > threshold.to(tl.int32)
        rank = taken + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.store(indices + row + rank, key, is_kept)
        if kept_scores is not None:
            tl.store(kept_scores + row + rank, score, is_kept)
        taken += tl.sum(is_kept.to(tl.int32), 0)
        ties += tl.sum(is_tie.to(tl.int32), 0)
    if WIDTH > COUNT:
        tl.store(indices + row + taken, candidates)


def choose(
    q: Tensor,
    k: Tensor,
    w: Tensor | None,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    size: int,
    key_tokens: int,
    count: int,
    relu: bool,
    best_first: bool,
    adds_incomplete: bool,
    indices: Tensor,
) -> None:
    """Fills `indices`, which hold -1: see `fla.ops.softmax.sparse.choose_by_indexer`."""
    gpu, width = hardware.gpu(q.device), tiles.padded(q.shape[3])
    sequences = len(q) if cu_queries is None else len(cu_queries) - 1
    tokens = 16 if len(q) * q.shape[1] <= FEW_QUERIES * sequences else 64
    tokens, keys = (tokens, 64) if 4 * width * (2 * tokens + 64) < gpu.shared_bytes else (16, 16)
    slots = count_slots(len(q), q.shape[1], cu_queries, tokens)
    key_tiles = ceil_div(key_tokens // size + 1, keys)
    at_once = max(min(MOST_SCORES // (tokens * key_tiles * keys), slots), 1)
    scores = q.new_empty(at_once * tokens, key_tiles * keys, dtype=torch.int32)
    kept_scores = torch.full_like(indices, -(2**31)) if best_first else None
    q, k, w = q.contiguous(), k.contiguous(), dense(w)
    layout, sizes = (dense(cu_queries), dense(cu_keys), dense(lengths)), (sequences, q.shape[1], key_tokens)
    for first_slot in range(0, slots, at_once):
        taken = min(at_once, slots - first_slot)
        parts = min(ceil_div(8 * gpu.sms, taken), key_tiles)
        launch(
            score_keys, taken * parts,
            q, k, w, *layout, scores, scale, first_slot, parts, *sizes, k.shape[1], scores.shape[1],
            H=q.shape[2], D=q.shape[3], D_TILE=width, SIZE=size, TOKENS=tokens, KEYS=keys, RELU=relu, num_stages=2,
        )  # fmt: skip
        launch(
            keep_best_keys, taken * tokens,
            scores, *layout, indices, kept_scores, first_slot, *sizes, scores.shape[1],
            SIZE=size, COUNT=count, WIDTH=count + adds_incomplete, TOKENS=tokens, TILE=SEARCH_TILE, num_stages=1,
        )  # fmt: skip
    if kept_scores is not None:
        indices.copy_(indices.gather(-1, kept_scores.argsort(dim=-1, descending=True, stable=True)))
