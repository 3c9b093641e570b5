"""RWKV-6's work around its pass: a shift by one token within each sequence, and the bonus for the current token."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.launch import launch, power_of_two
from fla.kernels.common.rowwise import dense, load_float
from fla.kernels.common.varlen import count_slots, locate_chunk
from fla.kernels.recurrence.portable.tiles import load_tokens, store_tokens, token_tile

TILE = 2048
RUNTIME = ["sequences", "length", "step"]


@triton.jit
def locate_tile(cu_seqlens, sequences, length, H: tl.constexpr, TOKENS: tl.constexpr):
    """The program's first row among all tokens and heads, and its sequence's tokens before it and from it on."""
    _, start, before, tokens = locate_chunk(cu_seqlens, tl.program_id(0) // H, sequences, length, TOKENS)
    return start * H + tl.program_id(0) % H, before, tokens


@triton.jit
def load_shifted(x, step, before, tokens, H: tl.constexpr, D: tl.constexpr, TOKENS: tl.constexpr, BD: tl.constexpr):
    pointers, mask = token_tile(x + step * (H * D), tokens, 0, H, D, TOKENS, BD)
    source = tl.arange(0, TOKENS)[:, None] + step
    return tl.load(pointers, mask & (source >= -before) & (source < tokens), other=0)


@triton.jit
def load_terms(
    r, k, v, u, row, tokens, scale,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TOKENS: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BK)[None, :].broadcast_to(TOKENS, BK)
    return (
        load_tokens(r + row * K, tokens, 0, H, K, TOKENS, BK).to(tl.float32),
        load_tokens(k + row * K, tokens, 0, H, K, TOKENS, BK).to(tl.float32),
        load_tokens(v + row * V, tokens, 0, H, V, TOKENS, BV).to(tl.float32),
        load_float(u + tl.program_id(0) % H * K + column, column < K) * tl.cast(scale, tl.float32),
    )


@triton.jit(do_not_specialize=RUNTIME)
def shift_tokens(
    x, y, step, cu_seqlens, sequences, length,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TOKENS: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    row, before, tokens = locate_tile(cu_seqlens, sequences, length, H, TOKENS)
    store_tokens(y + row * K, load_shifted(x + row * K, step, before, tokens, H, K, TOKENS, BK), tokens, 0, H, K)


@triton.jit(do_not_specialize=RUNTIME)
def add_bonus(
    early, r, k, v, u, o, scale, cu_seqlens, sequences, length,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TOKENS: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    row, before, tokens = locate_tile(cu_seqlens, sequences, length, H, TOKENS)
    queries, keys, values, bonus = load_terms(r, k, v, u, row, tokens, scale, H, K, V, TOKENS, BK, BV)
    out = load_shifted(early + row * V, -1, before, tokens, H, V, TOKENS, BV).to(tl.float32)
    store_tokens(o + row * V, out + tl.sum(queries * bonus * keys, 1)[:, None] * values, tokens, 0, H, V)


@triton.jit(do_not_specialize=RUNTIME)
def bonus_gradients(
    do, r, k, v, u, dr, dk, dv, sums, scale, cu_seqlens, sequences, length,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TOKENS: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    row, _, tokens = locate_tile(cu_seqlens, sequences, length, H, TOKENS)
    queries, keys, values, bonus = load_terms(r, k, v, u, row, tokens, scale, H, K, V, TOKENS, BK, BV)
    d_out = load_tokens(do + row * V, tokens, 0, H, V, TOKENS, BV).to(tl.float32)
    d_weight, column = tl.sum(d_out * values, 1)[:, None], tl.arange(0, BK)
    store_tokens(dr + row * K, d_weight * bonus * keys, tokens, 0, H, K)
    store_tokens(dk + row * K, d_weight * bonus * queries, tokens, 0, H, K)
    store_tokens(dv + row * V, tl.sum(queries * bonus * keys, 1)[:, None] * d_out, tokens, 0, H, V)
    by_bonus = scale * tl.sum(d_weight * queries * keys, 0)
    tl.store(sums + tl.program_id(0).to(tl.int64) * K + column, by_bonus, column < K)


def _tiles(k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> tuple[int, tuple[Any, ...], dict[str, int]]:
    """The number of programs, and the last arguments of each kernel."""
    (batch, length, heads, keys), values = k.shape, v.shape[3]
    sizes = {"H": heads, "K": keys, "V": values, "BK": power_of_two(keys), "BV": power_of_two(values)}
    tokens = max(1, TILE // max(sizes["BK"], sizes["BV"]))
    layout = dense(cu_seqlens), batch if cu_seqlens is None else len(cu_seqlens) - 1, length
    return count_slots(batch, length, cu_seqlens, tokens) * heads, layout, sizes | {"TOKENS": tokens}


def shift(x: Tensor, cu_seqlens: Tensor | None, step: int, y: Tensor) -> None:
    programs, layout, sizes = _tiles(x, x, cu_seqlens)
    launch(shift_tokens, programs, dense(x), y, step, *layout, **sizes)


def forward(
    early: Tensor, r: Tensor, k: Tensor, v: Tensor, u: Tensor, cu_seqlens: Tensor | None, scale: float, o: Tensor
) -> None:
    programs, layout, sizes = _tiles(k, v, cu_seqlens)
    launch(add_bonus, programs, *map(dense, (early, r, k, v, u)), o, scale, *layout, **sizes)


def backward(
    do: Tensor, r: Tensor, k: Tensor, v: Tensor, u: Tensor, cu_seqlens: Tensor | None, scale: float, dr: Tensor,
    dk: Tensor, dv: Tensor, du: Tensor,
) -> None:  # fmt: skip
    programs, layout, sizes = _tiles(k, v, cu_seqlens)
    sums = du.new_empty(programs // len(du), *du.shape)
    launch(bonus_gradients, programs, *map(dense, (do, r, k, v, u)), dr, dk, dv, sums, scale, *layout, **sizes)
    torch.sum(sums, 0, out=du)
