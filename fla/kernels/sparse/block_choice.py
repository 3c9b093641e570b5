"""Chooses a few blocks for each query by their mean keys, as NSA and MoBA do. No score reaches memory."""

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention import tiles
from fla.kernels.attention.indexing import LOWEST, load_rows, locate_keys
from fla.kernels.common.gates import LOG2_E
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.rowwise import dense
from fla.kernels.common.varlen import count_slots, locate_chunk
from fla.kernels.sparse.problem import FEW_QUERIES
from fla.kernels.sparse.ranking import sortable
from fla.utils import hardware

_NO_BLOCK = tl.constexpr(-(2**63))
_LAST_BLOCK = tl.constexpr(2**31 - 1)


@triton.jit
def _load_means(means, block, complete, stride, dtype: tl.constexpr, K: tl.constexpr, K_TILE: tl.constexpr):
    """Each float32 mean as a rounded part and a rest, since rounding alone would change choices."""
    tile = load_rows(means + block.to(tl.int64) * stride, block < complete, K, K_TILE)
    rounded = tile.to(dtype)
    return rounded, (tile - rounded.to(tl.float32)).to(dtype)


@triton.jit
def _scores(q_rows, exists, rounded, rest, K: tl.constexpr):
    q_tile = load_rows(q_rows, exists, K, rounded.shape[1])
    return tl.dot(q_tile, tl.trans(rounded), tl.dot(q_tile, tl.trans(rest)))


@triton.jit
def _keep_best(best, candidates, COUNT: tl.constexpr):
    """The `COUNT` largest in each row of both tiles, largest first. All but `_NO_BLOCK` are distinct."""
    place = tl.arange(0, best.shape[1])[None, :]
    kept = tl.full(best.shape, _NO_BLOCK, tl.int64)
    for rank in range(COUNT):
        top = tl.maximum(tl.max(best, 1), tl.max(candidates, 1))[:, None]
        kept = tl.where(place == rank, top, kept)
        best, candidates = tl.where(best == top, _NO_BLOCK, best), tl.where(candidates == top, _NO_BLOCK, candidates)
    return kept


@triton.jit(do_not_specialize=["sequences", "slots", "query_tokens", "key_tokens"])
def choose_blocks(
    q, means, cu_queries, cu_keys, lengths, indices, scale, sequences, slots, query_tokens, key_tokens,
    H: tl.constexpr, H_KV: tl.constexpr, CHOOSERS: tl.constexpr, K: tl.constexpr, K_TILE: tl.constexpr,
    SIZE: tl.constexpr, COUNT: tl.constexpr, COUNT_TILE: tl.constexpr, HEADS: tl.constexpr, TOKENS: tl.constexpr,
    TURNS_TILE: tl.constexpr, BLOCKS: tl.constexpr, BY_ATTENTION: tl.constexpr,
):  # fmt: skip
    """A program takes `TOKENS` queries of one chooser, and its heads in turns of `HEADS`."""
    SHARERS: tl.constexpr = H // CHOOSERS
    TURNS: tl.constexpr = (SHARERS + HEADS - 1) // HEADS
    chooser, slot = tl.program_id(0) // slots, slots - 1 - tl.program_id(0) % slots
    sequence, first_query, _, remaining = locate_chunk(cu_queries, slot, sequences, query_tokens, TOKENS)
    if remaining <= 0:
        return
    entry, column, count = locate_keys(cu_keys, lengths, None, sequence, key_tokens)
    first = count - remaining
    last = tl.minimum(first + TOKENS, count) - 1
    complete = (last + 1) // SIZE
    token, member = tl.arange(0, TOKENS * HEADS) // HEADS, tl.arange(0, TOKENS * HEADS) % HEADS
    q_rows = q + ((first_query + token) * H + chooser * SHARERS + member) * K
    heads_left = tl.where(token < remaining, SHARERS - member, 0)  # a row exists in the turns with fewer heads before
    means += ((entry * (key_tokens // SIZE + 1) + column // SIZE) * H_KV + chooser * H_KV // CHOOSERS) * K

    if BY_ATTENTION:
        seen, turns = (first + token + 1) // SIZE, tl.arange(0, TURNS_TILE)[None, :]
        log_sums = tl.full([TOKENS * HEADS, TURNS_TILE], LOWEST, tl.float32)
        for start in range(0, complete, BLOCKS):
            block = start + tl.arange(0, BLOCKS)
            rounded, rest = _load_means(means, block, complete, H_KV * K, q.dtype.element_ty, K, K_TILE)
            for turn in range(TURNS):
                logits = _scores(q_rows + turn * HEADS * K, turn * HEADS < heads_left, rounded, rest, K)
                logits = tl.where(block[None, :] < seen[:, None], logits * (scale * LOG2_E), float("-inf"))
                old = tl.sum(tl.where(turns == turn, log_sums, 0.0), 1)
                top = tl.maximum(old, tl.max(logits, 1))
                new = top + tl.log2(tl.exp2(old - top) + tl.sum(tl.exp2(logits - top[:, None]), 1))
                log_sums = tl.where(turns == turn, new[:, None], log_sums)

    position = (first + tl.arange(0, TOKENS))[:, None]
    own = tl.where(position < 0, -1, position // SIZE)
    best = tl.full([TOKENS, COUNT_TILE], _NO_BLOCK, tl.int64)
    for start in range(0, last // SIZE + 1, BLOCKS):
        block = start + tl.arange(0, BLOCKS)
        rounded, rest = _load_means(means, block, complete, H_KV * K, q.dtype.element_ty, K, K_TILE)
        number = block[None, :]
        if BY_ATTENTION:
            weights = tl.zeros([TOKENS * HEADS, BLOCKS], tl.float32)
            for turn in range(TURNS):
                exists = turn * HEADS < heads_left
                logits = _scores(q_rows + turn * HEADS * K, exists, rounded, rest, K) * (scale * LOG2_E)
                logits -= tl.sum(tl.where(turns == turn, log_sums, 0.0), 1)[:, None]
                weights += tl.exp2(tl.where(number < tl.where(exists, seen, 0)[:, None], logits, float("-inf")))
            scores = tl.sum(tl.reshape(weights, [TOKENS, HEADS, BLOCKS]), 1) if HEADS > 1 else weights
            is_forced = (number == 0) | (number >= own - 1)
            scores = tl.where(is_forced, (H + 1 + number).to(tl.float32), scores)  # above any sum, newest first
        else:
            scores = tl.where(number == own, float("inf"), _scores(q_rows, heads_left > 0, rounded, rest, K))
        ranked = sortable(scores).to(tl.int64) << 32 | (_LAST_BLOCK - number)  # ties go to the older block
        best = _keep_best(best, tl.where(number <= own, ranked, _NO_BLOCK), COUNT)

    token, rank = tl.arange(0, TOKENS)[:, None], tl.arange(0, COUNT_TILE)[None, :]
    chosen = tl.where(best == _NO_BLOCK, -1, _LAST_BLOCK - best.to(tl.int32))
    rows = indices + ((first_query + token) * CHOOSERS + chooser) * COUNT
    tl.store(rows + rank, chosen, (token < remaining) & (rank < COUNT))


def choose(
    q: Tensor,
    means: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    size: int,
    key_tokens: int,
    count: int,
    by_attention: bool,
    indices: Tensor,
) -> None:
    """Fills `indices` [B, T, choosers, count]: see `fla.ops.softmax.sparse.choose_blocks`."""
    choosers, width = indices.shape[2], tiles.padded(q.shape[3])
    sequences, sharers = len(q) if cu_queries is None else len(cu_queries) - 1, q.shape[2] // choosers
    # The queries and both parts of the means lie in shared memory, before Ampere in float32.
    rows = blocks = 64 if 3 * 64 * width * 4 < hardware.gpu(q.device).shared_bytes else 16
    # Ranking is cheapest where each row is a token of its own. Few queries fill the rows with their heads instead.
    heads = min(power_of_two(sharers), rows) if len(q) * q.shape[1] <= FEW_QUERIES * sequences else 1
    tokens = rows // heads
    slots = count_slots(len(q), q.shape[1], cu_queries, tokens)
    launch(
        choose_blocks, slots * choosers,
        q.contiguous(), means, *map(dense, (cu_queries, cu_keys, lengths)), indices, scale, sequences, slots,
        q.shape[1], key_tokens,
        H=q.shape[2], H_KV=means.shape[2], CHOOSERS=choosers, K=q.shape[3], K_TILE=width, SIZE=size, COUNT=count,
        COUNT_TILE=power_of_two(count), HEADS=heads, TOKENS=tokens,
        TURNS_TILE=power_of_two(ceil_div(sharers, heads)), BLOCKS=blocks, BY_ATTENTION=by_attention,
        num_stages=2 if by_attention else 1,
    )  # fmt: skip
