"""Stick-breaking attention. A key's `cost` is -log2(1 - sigmoid(logit)), and `spent` sums the costs of newer keys.

A key's weight is sigmoid(logit) 2^-spent. Once every query of a block has spent 150, that is zero in float32 for all
older keys, so they are skipped. `reaches` holds the oldest position that a query's block has visited.

With G the weights times dO . v, a logit's gradient is G - sigmoid(logit) * `older`, which sums G over its own and the
older keys, and the remainder's share. The backward pass walks from the oldest key on, so no sum is a difference. The
query kernel leaves `spent` and `older` at each block of keys in `carries` for the key kernel. They run in waves over
the keys, which bounds that workspace.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention_variants.blocks import (
    BLOCK,
    SIZES,
    Blocks,
    has_queries,
    last_dot,
    load_tokens,
    locate_block,
    store_tokens,
)
from fla.kernels.common.gates import LOG2_E
from fla.kernels.common.launch import ceil_div

WAVE_BLOCKS = 64
_ALL_SPENT = tl.constexpr(150.0)
_STRIDE = tl.constexpr(4 * BLOCK.value)  # keys between two tests for that. Loads are pipelined only in between
_LANES = tl.constexpr(128)
_WAVE_SIZES = [*SIZES, "wave_start", "wave_blocks"]


@triton.jit
def shares_and_costs(logits):
    """log2 of sigmoid, and the cost, for logits in base 2. Costs are capped to fit float16."""
    x = tl.exp2(-tl.abs(logits))
    # log2(1 + x) to a relative error of 2e-6. Adding the 1 would round small costs away.
    tail = ((0.01992994385 * x - 0.09436294971) * x + 0.2136410919) * x - 0.3382170535
    tail = (((tail * x + 0.4774577787) * x - 0.7211406761) * x + 1.442692936) * x
    return tl.minimum(logits, 0.0) - tail, tl.minimum(tl.maximum(logits, 0.0) + tail, 2 * _ALL_SPENT)


@triton.jit
def _score_block(q_tile, k_tile, scale, is_diagonal, OWN: tl.constexpr):
    """Returns log2 of each key's sigmoid, the costs of the newer keys in the block, and each query's sum of costs."""
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    logits = tl.dot(q_tile, tl.trans(k_tile)) * (scale * LOG2_E)
    if is_diagonal:
        logits = tl.where(columns < rows + OWN, logits, float("-inf"))
    log_shares, costs = shares_and_costs(logits)
    return log_shares, tl.dot(costs.to(tl.float16), (rows > columns).to(tl.float16)), tl.sum(costs, 1)


@triton.jit
def _logit_gradients(log_shares, newer_costs, spent, older, do_tile, v_tile):
    """Returns the weights, the logits' gradient, and each query's sum of G."""
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    weights = tl.exp2(log_shares - newer_costs - spent[:, None])
    gains = weights * tl.dot(do_tile, tl.trans(v_tile))
    before = tl.dot(gains.to(v_tile.dtype), (rows < columns).to(tl.float32).to(v_tile.dtype))
    return weights, gains - tl.exp2(log_shares) * (gains + before + older[:, None]), tl.sum(gains, 1)


@triton.jit(do_not_specialize=SIZES)
def stickbreaking_forward(
    q, k, v, o, remainders, all_spent, reaches,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    OWN: tl.constexpr,
):  # fmt: skip
    head, _, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, True
    )
    if not has_queries(start, past, count):
        return
    position = start + tl.arange(0, BLOCK)
    exists = (position >= past) & (position < count)
    q_tile = load_tokens(q, first_query + start, head, exists, H, K, K_TILE)
    # In float64, as the backward pass takes the costs off again.
    spent = tl.where(exists, 0.0, _ALL_SPENT).to(tl.float64)
    sums = tl.zeros([BLOCK, V_TILE], tl.float32)

    reach = start + BLOCK
    while (reach > 0) & (tl.min(spent.to(tl.float32), 0) < _ALL_SPENT):
        for back in range(BLOCK, tl.minimum(reach, _STRIDE) + 1, BLOCK):
            other = reach - back
            is_real = other + tl.arange(0, BLOCK) < count
            k_tile = load_tokens(k, first_key + other, head // GROUP, is_real, H // GROUP, K, K_TILE)
            v_tile = load_tokens(v, first_key + other, head // GROUP, is_real, H // GROUP, V, V_TILE)
            log_shares, newer_costs, cost = _score_block(q_tile, k_tile, scale, other == start, OWN)
            weights = tl.exp2(log_shares - newer_costs - spent.to(tl.float32)[:, None])
            sums = last_dot(weights, v_tile, sums)
            spent += cost.to(tl.float64)
        reach = tl.maximum(reach - _STRIDE, 0)

    store_tokens(o, sums, first_query + start, head, exists, H, V)
    remainder = tl.exp2(-spent.to(tl.float32)).to(remainders.dtype.element_ty)
    tl.store(remainders + (first_query + position) * H + head, remainder, exists)
    statistic = head.to(tl.int64) * all_queries + first_query + position
    tl.store(all_spent + statistic, spent, exists)
    tl.store(reaches + statistic, reach, exists)


@triton.jit(do_not_specialize=_WAVE_SIZES)
def stickbreaking_query_gradients(
    q, k, v, do, reaches, carries, all_spent, all_older, dq, wave_start, wave_blocks,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    OWN: tl.constexpr, CONTINUES: tl.constexpr,
):  # fmt: skip
    """If there are several waves, each `CONTINUES` the last one's `all_spent`, `all_older` and dq in place."""
    head, _, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, True
    )
    if not has_queries(start, past, count):
        return
    statistics = head.to(tl.int64) * all_queries + first_query
    low = tl.maximum(tl.load(reaches + statistics + tl.maximum(start, past)), wave_start)
    high = tl.minimum(start + BLOCK, wave_start + wave_blocks * BLOCK)
    if low >= high:
        return
    position, query = start + tl.arange(0, BLOCK), first_query + start
    exists = (position >= past) & (position < count)
    q_tile = load_tokens(q, query, head, exists, H, K, K_TILE)
    do_tile = load_tokens(do, query, head, exists, H, V, V_TILE)
    spent = tl.load(all_spent + statistics + position, exists, float("inf"))
    older = tl.load(all_older + statistics + position, exists, 0.0)
    dq_tile = tl.zeros([BLOCK, K_TILE], tl.float32)

    for other in range(low, high, BLOCK):
        is_real = other + tl.arange(0, BLOCK) < count
        k_tile = load_tokens(k, first_key + other, head // GROUP, is_real, H // GROUP, K, K_TILE)
        v_tile = load_tokens(v, first_key + other, head // GROUP, is_real, H // GROUP, V, V_TILE)
        log_shares, newer_costs, cost = _score_block(q_tile, k_tile, scale, other == start, OWN)
        spent -= cost.to(tl.float64)
        carry = carries + 2 * (other - wave_start) // BLOCK * H * all_queries.to(tl.int64) + statistics + position
        tl.store(carry, spent.to(tl.float32), exists)
        tl.store(carry + H * all_queries.to(tl.int64), older, exists)
        _weights, d_logits, gain = _logit_gradients(
            log_shares, newer_costs, spent.to(tl.float32), older, do_tile, v_tile
        )
        dq_tile = last_dot(d_logits, k_tile, dq_tile)
        older += gain

    dq_tile *= scale
    if CONTINUES:
        dq_tile += load_tokens(dq, query, head, exists, H, K, K_TILE)
        tl.store(all_spent + statistics + position, spent, exists)
        tl.store(all_older + statistics + position, older, exists)
    store_tokens(dq, dq_tile, query, head, exists, H, K)


@triton.jit
def _end_of_readers(reaches, start, past, count):
    """The position after the last block of queries that has visited the keys at `start`."""
    ends = tl.zeros([_LANES], tl.int32)
    for first in range(tl.maximum(start, past // BLOCK * BLOCK), count, _LANES * BLOCK):
        other = first + tl.arange(0, _LANES) * BLOCK
        position = tl.maximum(other, past)
        ends = tl.where(tl.load(reaches + position, position < count, 2**30) <= start, other + BLOCK, ends)
    return tl.minimum(tl.max(ends, 0), count)


@triton.jit(do_not_specialize=_WAVE_SIZES)
def stickbreaking_key_gradients(
    q, k, v, do, reaches, carries, dk, dv, wave_start, wave_blocks,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    OWN: tl.constexpr,
):  # fmt: skip
    """dk and dv have a head for each query head. They are summed transposed, so the queries stay the tiles' rows."""
    head, _, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    if (start < wave_start) | (start >= tl.minimum(count, wave_start + wave_blocks * BLOCK)):
        return
    is_real, statistics = start + tl.arange(0, BLOCK) < count, head.to(tl.int64) * all_queries + first_query
    k_tile = load_tokens(k, first_key + start, head // GROUP, is_real, H // GROUP, K, K_TILE)
    v_tile = load_tokens(v, first_key + start, head // GROUP, is_real, H // GROUP, V, V_TILE)
    carries += 2 * (start - wave_start) // BLOCK * H * all_queries.to(tl.int64) + statistics
    dk_tile, dv_tile = tl.zeros([K_TILE, BLOCK], tl.float32), tl.zeros([V_TILE, BLOCK], tl.float32)

    high = _end_of_readers(reaches + statistics, start, past, count)
    for other in range(tl.maximum(start, past // BLOCK * BLOCK), high, BLOCK):
        position = other + tl.arange(0, BLOCK)
        exists = (position >= past) & (position < count)
        q_tile = load_tokens(q, first_query + other, head, exists, H, K, K_TILE)
        do_tile = load_tokens(do, first_query + other, head, exists, H, V, V_TILE)
        has_visited = tl.load(reaches + statistics + position, exists, 2**30) <= start
        spent = tl.where(has_visited, tl.load(carries + position, exists), float("inf"))
        older = tl.where(has_visited, tl.load(carries + H * all_queries.to(tl.int64) + position, exists), 0.0)
        log_shares, newer_costs, _cost = _score_block(q_tile, k_tile, scale, other == start, OWN)
        weights, d_logits, _gain = _logit_gradients(log_shares, newer_costs, spent, older, do_tile, v_tile)
        dv_tile = tl.dot(tl.trans(do_tile), weights.to(do_tile.dtype), dv_tile)
        dk_tile = last_dot(tl.trans(q_tile), d_logits.to(q_tile.dtype), dk_tile)

    store_tokens(dk, tl.trans(dk_tile) * scale, first_key + start, head, is_real, H, K)
    store_tokens(dv, tl.trans(dv_tile), first_key + start, head, is_real, H, V)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    attend_current: bool,
    o: Tensor,
    remainders: Tensor,
    spent: Tensor,
    reaches: Tensor,
) -> None:
    x = Blocks(q, k, v, (cu_queries, cu_keys, lengths), scale)
    x.launch(
        stickbreaking_forward, x.q, x.k, x.v, o, remainders, spent, reaches,
        OWN=int(attend_current), **x.pipelined(x.key_tile + 64, three_to_an_sm=True),
    )  # fmt: skip


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    spent: Tensor,
    reaches: Tensor,
    do: Tensor,
    d_remainders: Tensor | None,
    scale: float,
    attend_current: bool,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
) -> None:
    x = Blocks(q, k, v, (cu_queries, cu_keys, lengths), scale)
    blocks = ceil_div(k.shape[1], BLOCK.value)
    wave_blocks, continues = min(blocks, WAVE_BLOCKS), blocks > WAVE_BLOCKS
    if d_remainders is None:
        older = torch.zeros_like(spent, dtype=torch.float32)
    else:
        older = ((-spent).exp2() * d_remainders.permute(2, 0, 1)).float().contiguous()
    dq_sums, spent = (torch.zeros_like(dq, dtype=torch.float32), spent.clone()) if continues else (dq, spent)
    inputs = (x.q, x.k, x.v, do.contiguous(), reaches, x.workspace(wave_blocks, 2, *spent.shape))
    held = x.key_tile + x.value_tile + 2 * 64  # with the two triangles
    for first_block in range(0, blocks, wave_blocks):
        wave = (first_block * BLOCK.value, wave_blocks)
        x.launch(
            stickbreaking_query_gradients, *inputs, spent, older, dq_sums, *wave,
            OWN=int(attend_current), CONTINUES=continues, **x.pipelined(held),
        )  # fmt: skip
        x.launch(
            stickbreaking_key_gradients, *inputs, dk, dv, *wave,
            OWN=int(attend_current), num_warps=8 if x.is_wide else 4, **x.pipelined(held + 2 * 64),
        )  # fmt: skip
    if continues:
        dq.copy_(dq_sums)
