"""Causal attention whose weights are a quadratic f of q^T k. It visits every pair, so no features cancel."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import CHUNK, RUNTIME, all_dense, extent, tile_width
from fla.kernels.common.launch import launch
from fla.kernels.common.varlen import count_slots, locate_chunk
from fla.kernels.recurrence.portable.tiles import load_tokens, matmul, store_tokens
from fla.utils import hardware


def forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, terms: Sequence[float], eps: float | None, o: Tensor,
    totals: Tensor,
) -> None:  # fmt: skip
    _run(
        *all_dense(q, k, None, v),
        o,
        None,
        totals,
        None,
        None,
        None,
        cu_seqlens=cu_seqlens,
        terms=terms,
        eps=eps,
        role="o",
    )


def backward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, o: Tensor, totals: Tensor, do: Tensor, d_totals: Tensor,
    terms: Sequence[float], eps: float | None, dq: Tensor, dk: Tensor, dv: Tensor,
) -> None:  # fmt: skip
    q, k, v, o, totals, do, d_totals = all_dense(q, k, v, o, totals, do, d_totals)
    rows = totals, d_totals, torch.empty_like(totals), torch.empty_like(totals)
    _run(q, k, do, v, o, dq, *rows, cu_seqlens=cu_seqlens, terms=terms, eps=eps, role="dq")
    _run(k, q, v, do, dv, dk, *rows, cu_seqlens=cu_seqlens, terms=terms, eps=eps, role="dk")


def _run(*tensors: Any, cu_seqlens: Tensor | None, terms: Sequence[float], eps: float | None, role: str) -> None:
    (batch, length, heads, keys), values = tensors[0].shape, tensors[3].shape[3]
    kib = hardware.gpu(tensors[0].device).tile_kib
    launch(
        sum_pairs, count_slots(batch, length, cu_seqlens, CHUNK.value) * heads, *tensors, *terms, eps,
        *extent(tensors[0], cu_seqlens), H=heads, K=keys, V=values, BK=16 if keys <= 16 else tile_width(keys),
        BV=tile_width(values), ROLE=role, num_stages=3 if kib > 200 else 2 if kib > 160 else 1,
    )  # fmt: skip


@triton.jit(do_not_specialize=RUNTIME)
def sum_pairs(
    own, other, own_values, other_values, out, d_own, totals, d_totals, inverses, shifts, constant, linear, square,
    eps, cu_seqlens, sequences, length,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, ROLE: tl.constexpr,
):  # fmt: skip
    """A chunk meets the other chunks of its sequence, and then itself. Without `eps` nothing is divided.

    ROLE  own  own_values  other_values  writes
    o     q                v             o in `out`, and the weights' `totals`, [H, tokens]
    dq    q    do          v             dq, and each query's `inverses` and `shifts`; it reads o from `out`
    dk    k    v           do            dk, and dv in `out`

    A weight's gradient is inverse (do . v) + shift.
    """
    slots = tl.num_programs(0) // H
    head, slot = tl.program_id(0) // slots, tl.program_id(0) % slots
    slot = slot if ROLE == "dk" else slots - 1 - slot  # the longest start first
    _, start, before, tokens = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
    if tokens <= 0:
        return
    row, column, first = tl.arange(0, CHUNK), tl.arange(0, CHUNK), start * H + head
    by_token = head.to(tl.int64) * length * (sequences if cu_seqlens is None else 1) + start
    mine = load_tokens(own + first * K, tokens, 0, H, K, CHUNK, BK)
    if ROLE != "o":
        my_values = load_tokens(own_values + first * V, tokens, 0, H, V, CHUNK, BV)
    if ROLE == "dq":
        inverse, shift = tl.full([CHUNK], 1, tl.float32), tl.load(d_totals + by_token + row, row < tokens, 0)
        if eps is not None:
            inverse = 1 / (tl.load(totals + by_token + row, row < tokens, 1) + eps)
            result = load_tokens(out + first * V, tokens, 0, H, V, CHUNK, BV).to(tl.float32)
            shift -= inverse * tl.sum(result * my_values.to(tl.float32), 1)
        tl.store(inverses + by_token + row, inverse, row < tokens)
        tl.store(shifts + by_token + row, shift, row < tokens)
    sums, gradient = tl.zeros([CHUNK, BV], tl.float32), tl.zeros([CHUNK, BK], tl.float32)
    total = tl.zeros([CHUNK], tl.float32)

    for diagonal in tl.static_range(2):
        if diagonal:
            begin, end = 0, tl.minimum(tokens, CHUNK)
        elif ROLE == "dk":
            begin, end = CHUNK, tokens
        else:
            begin, end = -before, 0
        for gap in tl.range(begin, end, CHUNK, num_stages=1 if diagonal else None):
            theirs = load_tokens(other + (start + gap) * H * K + head * K, tokens - gap, 0, H, K, CHUNK, BK)
            values = load_tokens(other_values + (start + gap) * H * V + head * V, tokens - gap, 0, H, V, CHUNK, BV)
            c = matmul(mine, tl.trans(theirs), None, "bf16")
            causal = gap + column[None, :] >= row[:, None] if ROLE == "dk" else gap + column[None, :] <= row[:, None]
            if ROLE == "dk":
                scales = tl.load(inverses + by_token + gap + column, column < tokens - gap, 0)[None, :]
                added = tl.load(shifts + by_token + gap + column, column < tokens - gap, 0)[None, :]
            elif ROLE == "dq":
                scales, added = inverse[:, None], shift[:, None]
            if ROLE != "o":
                dc = (matmul(my_values, tl.trans(values), None, "bf16") * scales + added) * (linear + 2 * square * c)
                gradient = matmul(tl.where(causal, dc, 0) if diagonal else dc, theirs, gradient, "bf16")
            if ROLE != "dq":
                weights = constant + c * (linear + square * c)
                weights = weights * scales if ROLE == "dk" else weights
                weights = (tl.where(causal, weights, 0) if diagonal else weights).to(tl.bfloat16)
                sums = matmul(weights, values, sums, "bf16")
                if ROLE == "o":
                    total += tl.sum(weights.to(tl.float32), 1)

    if ROLE == "o":
        tl.store(totals + by_token + row, total, row < tokens)
        sums = sums if eps is None else sums * (1 / (total + eps))[:, None]
    else:
        store_tokens(d_own + first * K, gradient, tokens, 0, H, K)
    if ROLE != "dq":
        store_tokens(out + first * V, sums, tokens, 0, H, V)
