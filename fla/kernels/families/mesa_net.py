"""MesaNet's conjugate gradients. A program runs all the iterations of a chunk, with its keys and state on chip."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import CHUNK, RUNTIME, all_dense, extent, load_decays, running_decays, tile_width
from fla.kernels.common.launch import launch
from fla.kernels.common.varlen import locate_chunk, locate_sequence
from fla.kernels.recurrence.portable.tiles import (
    decay_between,
    load_rows,
    load_tokens,
    matmul,
    store_rows,
    store_tokens,
)
from fla.utils.allocation import allocate_tokens


def solve(
    target: Tensor, k: Tensor, g: Tensor, beta: Tensor, lamb: Tensor, first: Tensor | None, cu_seqlens: Tensor | None,
    steps: int, damping: float, relative: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    target, k, beta, lamb, first = all_dense(target, k, beta, lamb, first)
    totals, (heads, size) = running_decays(g, cu_seqlens), k.shape[2:]
    x, last = allocate_tokens(k, cu_seqlens), totals.new_empty(extent(k, cu_seqlens)[1], heads, size, size)
    sizes = {"H": heads, "K": size, "BK": tile_width(size)}
    cells, states = len(totals) * heads, totals.new_empty(len(totals), heads, size, size)
    launch(
        sum_keys, len(last) * heads * sizes["BK"] // 64, k, beta, totals, first, states, last, *extent(k, cu_seqlens),
        **sizes, num_stages=1 if torch.version.hip else 3,
    )  # fmt: skip
    launch(
        descend_chunks, cells, target, k, beta, lamb, totals, states, x, steps, damping, float(relative),
        *extent(k, cu_seqlens), **sizes,
    )  # fmt: skip
    return x, last


def step(system: Tensor, residual: Tensor, steps: int, damping: float, x: Tensor) -> None:
    size = x.shape[2]
    launch(
        descend_token, x.numel() // size, *all_dense(system, residual), x, steps, damping, K=size, BK=tile_width(size)
    )


@triton.jit(do_not_specialize=RUNTIME)
def sum_keys(
    k,
    beta,
    totals,
    first,
    states,
    last,
    cu_seqlens,
    sequences,
    length,
    H: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
):
    """64 rows of the C that enters each chunk. It is inverted, so it needs more digits than the shared scan keeps."""
    row, owner = tl.program_id(0) % (BK // 64) * 64, tl.program_id(0) // (BK // 64)
    start, tokens, slot = locate_sequence(cu_seqlens, owner // H, length, CHUNK)
    state = tl.zeros([64, BK], tl.float32)
    if first is not None:
        state = load_rows(first, owner, row, K, K, 64, BK).to(tl.float32)
    for chunk in range(tl.cdiv(tokens, CHUNK)):
        cell, head = (slot + chunk) * H + owner % H, (start + chunk * CHUNK) * H + owner % H
        token, left = tl.arange(0, CHUNK), tokens - chunk * CHUNK
        store_rows(states, cell, state, row, K, K)
        total, whole = load_decays(totals, cell)
        weight = tl.load(beta + head + token * H, token < left, 0).to(tl.float32) * tl.exp2(whole - total)
        written = tl.trans(load_tokens(k + head * K, left, row, H, K, CHUNK, 64)).to(tl.float32) * weight[None, :]
        keys = load_tokens(k + head * K, left, 0, H, K, CHUNK, BK)
        state = matmul(written, keys, state * tl.exp2(whole), "bf16")
        state = matmul(written - written.to(tl.bfloat16).to(tl.float32), keys, state, "bf16")
    store_rows(last, owner, state, row, K, K)


@triton.jit
def bound(x, AXIS: tl.constexpr = None):
    """The divisor that makes `x` fit float16."""
    largest = tl.max(tl.abs(x), AXIS)
    return tl.where(largest > 0, largest, 1)


@triton.jit(do_not_specialize=[*RUNTIME, "steps"])
def descend_chunks(
    target, k, beta, lamb, totals, states, solution, steps, damping, relative, cu_seqlens, sequences, length,
    H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Each row is one token's system. Operands are float16, each scaled to at most 1; the rest is float32."""
    cell, token, channel = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, BK)
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    head = start * H + cell % H
    keys = load_tokens(k + head * K, tokens, 0, H, K, CHUNK, BK).to(tl.float32)
    key_size = tl.exp2(tl.ceil(tl.log2(tl.maximum(bound(keys), 2.0**-20))))  # a power of two rounds nothing
    keys = (keys * (1 / key_size)).to(tl.float16)
    strength = tl.load(beta + head + token * H, token < tokens, 0).to(tl.float32)
    unit = tl.maximum(bound(strength), 1.0)
    total, _ = load_decays(totals, cell)
    between = decay_between(total[:, None], total[None, :], token[:, None] >= token[None, :])
    between = (between * (strength / unit)[None, :]).to(tl.float16)
    unit *= key_size * key_size  # the whole system is divided by it
    state = load_rows(states, cell, 0, K, K, BK, BK)
    state_size = tl.maximum(bound(state), 2.0**-100)
    state, carried = (state * (1 / state_size)).to(tl.float16), tl.exp2(total) * (state_size / unit)
    ridge = tl.load(lamb + cell % H * K + channel, channel < K, 0).to(tl.float32) / unit

    residual = load_tokens(target + head * K, tokens, 0, H, K, CHUNK, BK).to(tl.float32)
    reach = tl.maximum(bound(residual, 1), 2.0**-120)
    residual *= (1 / reach)[:, None]
    floor = tl.maximum(tl.where(relative != 0, damping, damping / reach / reach), 1e-10)
    x, direction, size = tl.zeros([CHUNK, BK], tl.float32), residual.to(tl.float16), tl.sum(residual * residual, 1)
    for _step in range(steps):
        pairs = matmul(direction, tl.trans(keys), None, "fp16").to(tl.float16) * between
        image = matmul(direction, state, None, "fp16") * carried[:, None] + direction.to(tl.float32) * ridge[None, :]
        image = matmul(pairs, keys, image, "fp16")
        rate = size / (unit * tl.sum(direction.to(tl.float32) * image, 1) + floor)
        x += rate[:, None] * direction.to(tl.float32)
        residual -= (unit * rate)[:, None] * image
        size, before = tl.sum(residual * residual, 1), size
        direction = (residual + direction.to(tl.float32) * (size / (before + floor))[:, None]).to(tl.float16)
    store_tokens(solution + head * K, x * reach[:, None], tokens, 0, H, K)


@triton.jit(do_not_specialize=["steps"])
def descend_token(system, target, solution, steps, damping, K: tl.constexpr, BK: tl.constexpr):
    owner, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BK)
    matrix, residual = load_rows(system, owner, 0, K, K, BK, BK), tl.load(target + owner * K + channel, channel < K, 0)
    x, direction, size = tl.zeros([BK], tl.float32), residual, tl.sum(residual * residual)
    for _step in range(steps):
        image = tl.sum(matrix * direction[:, None], 0)
        rate = size / (tl.sum(direction * image) + damping)
        x, residual = x + rate * direction, residual - rate * image
        size, before = tl.sum(residual * residual), size
        direction = residual + direction * (size / (before + damping))
    tl.store(solution + owner * K + channel, x, channel < K)
