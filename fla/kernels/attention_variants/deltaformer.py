"""DeltaFormer's corrected values: u = v - beta m, where m = P u and P is the softmax over the strictly earlier keys.

A block needs the results of all earlier ones, and in the backward pass of all later ones. One launch does it all:
programs draw their blocks in that order, and wait on a count of the finished ones. A program waits only for those that
drew before it, so they are running. The sums keep their order, so every run gives the same bits.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention.backward import launch_gradients
from fla.kernels.attention.indexing import LOWEST, load_rows
from fla.kernels.attention_variants.blocks import (
    BLOCK,
    SIZES,
    Blocks,
    has_queries,
    last_dot,
    load_tokens,
    locate_block,
    row_dots,
    softmax_step,
    store_tokens,
)
from fla.kernels.attention_variants.triangular import precise_dot, unit_inverse
from fla.kernels.common.gates import LOG2_E
from fla.kernels.common.rowwise import dense


@triton.jit
def _wait_for_more(counter, known):
    """Returns the count of finished blocks once it exceeds `known`."""
    finished = tl.atomic_add(counter, 0, sem="acquire")
    while finished <= known:
        finished = tl.atomic_add(counter, 0, sem="acquire")
    return finished


@triton.jit
def _announce(counter, finished):
    tl.debug_barrier()  # every warp has stored its rows
    tl.atomic_xchg(counter, finished, sem="release")


@triton.jit
def _load_strengths(beta, row, exists):
    if beta is None:
        return tl.where(exists, 1.0, 0.0)
    else:
        return tl.load(beta + row, exists, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=SIZES)
def deltaformer_forward(
    q, k, v, beta, u, predictions, log_sums, counters,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    HISTORY: tl.constexpr,
):  # fmt: skip
    """u and `predictions` (m) are laid out like the queries. With `HISTORY`, the values before them are corrected."""
    turn = tl.atomic_add(counters, 1)
    head, cell, first_key, first_query, past, count, start = locate_block(
        turn, cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    if not has_queries(start, past, count):
        return
    place, everywhere, block = tl.arange(0, BLOCK), tl.full([BLOCK], True, tl.int1), start // BLOCK
    position, counter = start + place, counters + 1 + cell - block
    exists = (position >= past) & (position < count)
    q_tile = load_tokens(q, first_query + start, head, exists, H, K, K_TILE)
    peak, total = tl.full([BLOCK], LOWEST, tl.float32), tl.zeros([BLOCK], tl.float32)
    for other in range(0, start, BLOCK):
        k_tile = load_tokens(k, first_key + other, head, everywhere, H, K, K_TILE)
        _weights, _shrink, peak, total = softmax_step(tl.dot(q_tile, tl.trans(k_tile)) * (scale * LOG2_E), peak, total)
    own_keys = load_tokens(k, first_key + start, head, position < count, H, K, K_TILE)
    logits = tl.dot(q_tile, tl.trans(own_keys)) * (scale * LOG2_E)
    own, _, peak, total = softmax_step(tl.where(place[:, None] > place[None, :], logits, float("-inf")), peak, total)
    total = tl.where(total == 0, 1.0, total)
    own /= total[:, None]
    strength = _load_strengths(beta, (first_query + position) * H + head, exists)[:, None]
    inverse = unit_inverse(strength * own)

    sums, known = tl.zeros([BLOCK, V_TILE], tl.float32), 0
    while known < block:
        finished = past // BLOCK
        if known >= finished:
            finished = _wait_for_more(counter, known)
        for other in range(known * BLOCK, finished * BLOCK, BLOCK):
            k_tile = load_tokens(k, first_key + other, head, everywhere, H, K, K_TILE)
            if HISTORY:
                cached = v + ((first_key + other + place) * H + head) * V
                solved = u + ((first_query + other + place) * H + head) * V
                u_tile = load_rows(tl.where(other + place < past, cached, solved), everywhere, V, V_TILE)
            else:
                u_tile = load_tokens(u, first_query + other, head, everywhere, H, V, V_TILE)
            weights = tl.exp2(tl.dot(q_tile, tl.trans(k_tile)) * (scale * LOG2_E) - peak[:, None])
            sums = last_dot(weights, u_tile, sums)
        known = finished

    sums /= total[:, None]
    v_tile = load_tokens(v, first_key + start, head, position < count, H, V, V_TILE)
    corrected = precise_dot(inverse, v_tile - strength * sums).to(v_tile.dtype)
    store_tokens(u, corrected, first_query + start, head, exists, H, V)
    _announce(counter, block + 1)
    store_tokens(predictions, tl.dot(own.to(v_tile.dtype), corrected, sums), first_query + start, head, exists, H, V)
    tl.store(log_sums + head.to(tl.int64) * all_queries + first_query + position, peak + tl.log2(total), exists)


@triton.jit(do_not_specialize=SIZES)
def deltaformer_value_gradients(
    q, k, beta, predictions, log_sums, du, dv, d_beta, d_predictions, counters,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
):  # fmt: skip
    """Solves dv = du + P^T dm, where dm = -beta dv. Every key has a query."""
    turn = tl.atomic_add(counters, 1)
    head, cell, first, _, _, count, start = locate_block(
        turn, cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, True
    )
    if start >= count:
        return
    place, block, last_block = tl.arange(0, BLOCK), start // BLOCK, (count - 1) // BLOCK
    position, counter = start + place, counters + 1 + cell - block
    exists, row = position < count, (first + position) * H + head
    log_sums += head.to(tl.int64) * all_queries + first
    k_tile = load_tokens(k, first + start, head, exists, H, K, K_TILE)
    logits = tl.dot(k_tile, tl.trans(load_tokens(q, first + start, head, exists, H, K, K_TILE))) * (scale * LOG2_E)
    logits -= tl.load(log_sums + position, exists, float("inf"))[None, :]
    strength = _load_strengths(beta, row, exists)
    inverse = unit_inverse(
        tl.exp2(tl.where(place[:, None] < place[None, :], logits, float("-inf"))) * strength[None, :]
    )

    sums, known = load_tokens(du, first + start, head, exists, H, V, V_TILE).to(tl.float32), 0
    while known < last_block - block:
        finished = _wait_for_more(counter, known)
        for back in range(known, finished):
            other = (last_block - back) * BLOCK
            is_real = other + place < count
            q_tile = load_tokens(q, first + other, head, is_real, H, K, K_TILE)
            dm_tile = load_tokens(d_predictions, first + other, head, is_real, H, V, V_TILE)
            log_sum = tl.load(log_sums + other + place, is_real, 0.0)
            weights = tl.exp2(tl.dot(k_tile, tl.trans(q_tile)) * (scale * LOG2_E) - log_sum[None, :])
            sums = last_dot(weights, dm_tile, sums)
        known = finished

    dv_tile = precise_dot(inverse, sums)
    store_tokens(d_predictions, -strength[:, None] * dv_tile, first + start, head, exists, H, V)
    _announce(counter, last_block - block + 1)
    store_tokens(dv, dv_tile, first + start, head, exists, H, V)
    tl.store(
        d_beta + row, -row_dots(dv_tile, load_tokens(predictions, first + start, head, exists, H, V, V_TILE)), exists
    )


def _ascending(cu_seqlens: Tensor | None) -> Tensor | None:
    """With offsets that fall, a block could wait for one that no program takes."""
    return None if cu_seqlens is None else cu_seqlens.cummax(0).values


def _counters(x: Blocks) -> Tensor:
    """The blocks drawn, and then at the first cell of each sequence and head its finished blocks."""
    return x.q.new_zeros(1 + x.cells, dtype=torch.int32)


def _options(x: Blocks) -> dict[str, Any]:
    return {"num_warps": 8 if x.value_tile > 128 else 4} | x.pipelined(x.key_tile + 2 * 64)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    has_history: bool,
    u: Tensor,
    predictions: Tensor,
    log_sums: Tensor,
) -> None:
    cu_keys = _ascending(cu_keys)
    x = Blocks(q, k, v, (cu_queries if has_history else cu_keys, cu_keys, lengths), scale)
    x.launch(
        deltaformer_forward, x.q, x.k, x.v, dense(beta), u, predictions, log_sums, _counters(x),
        HISTORY=has_history, **_options(x),
    )  # fmt: skip


def backward(
    q: Tensor,
    k: Tensor,
    beta: Tensor | None,
    cu_seqlens: Tensor | None,
    u: Tensor,
    predictions: Tensor,
    log_sums: Tensor,
    du: Tensor,
    scale: float,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    d_beta: Tensor,
) -> None:
    cu_seqlens = _ascending(cu_seqlens)
    x, d_predictions = Blocks(q, k, u, (cu_seqlens, cu_seqlens, None), scale), torch.empty_like(u)
    x.launch(
        deltaformer_value_gradients, x.q, x.k, dense(beta), predictions, log_sums, du.contiguous(), dv, d_beta,
        d_predictions, _counters(x), **_options(x),
    )  # fmt: skip
    x.ahead = -1  # m is plain attention in which a query does not see its own key
    launch_gradients(x, predictions, log_sums, d_predictions, dq, dk, None, torch.empty_like(log_sums), log_sums)
