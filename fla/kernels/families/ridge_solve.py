"""Gated KalmaNet's Chebyshev iteration. A program runs all the iterations of a chunk, with its keys and state on chip.

Each token's system is divided by its Frobenius norm f, and the unknown is lambda x, which is no longer than the target.
So every operand fits float16, whose three more bits the system's condition number needs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels import args
from fla.kernels.common.chunk_decay import CHUNK, RUNTIME, all_dense, extent, load_decays, running_decays, tile_width
from fla.kernels.common.launch import launch, power_of_two
from fla.kernels.common.rowwise import load_float
from fla.kernels.common.varlen import locate_chunk, locate_sequence
from fla.kernels.families.mesa_net import bound
from fla.kernels.recurrence.portable.tiles import (
    decay_between,
    load_rows,
    load_tokens,
    matmul,
    store_rows,
    store_tokens,
)
from fla.utils.allocation import allocate_tokens

SMALLEST_NORM = tl.constexpr(args.SMALLEST_NORM)


class Systems(NamedTuple):
    """What each chunk needs of the tokens before it."""

    totals: Tensor  # the running log2 decays
    states: Tensor  # the entering A over its norm, in float16
    sizes: Tensor  # that norm
    last: Tensor  # the final A


def sum_keys(k: Tensor, gk: Tensor, first: Tensor | None, cu_seqlens: Tensor | None) -> Systems:
    totals, (heads, size) = running_decays(gk, cu_seqlens), k.shape[2:]
    cu_seqlens, sequences, length = extent(k, cu_seqlens)
    states = totals.new_empty(len(totals), heads, size, size, dtype=torch.float16)
    sizes, last = totals.new_empty(len(totals), heads), totals.new_empty(sequences, heads, size, size)
    launch(
        scan_keys, sequences * heads, k, totals, first, states, sizes, last, cu_seqlens, length, H=heads, K=size,
        BK=tile_width(size), num_warps=8 if size > 64 else 4, num_stages=1 if torch.version.hip else 2,
    )  # fmt: skip
    return Systems(totals, states, sizes, last)


def solve_systems(
    systems: Systems, target: Tensor, k: Tensor, alpha: Tensor | None, cu_seqlens: Tensor | None, ratio: float,
    steps: int,
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    """Returns target + alpha (x - target), x if there is an alpha, and each chunk's norms f."""
    totals, states, sizes, _ = systems
    mixed, solution = allocate_tokens(k, cu_seqlens), None if alpha is None else allocate_tokens(k, cu_seqlens)
    norms, (heads, size) = torch.empty_like(totals), k.shape[2:]
    launch(
        solve_chunks, sizes.numel(), target, k, alpha, totals, states, sizes, mixed, solution, norms, ratio, steps,
        *extent(k, cu_seqlens), H=heads, K=size, BK=tile_width(size),
    )  # fmt: skip
    return mixed, solution, norms


def in_chunks(
    q: Tensor, k: Tensor, gk: Tensor, alpha: Tensor | None, first: Tensor | None, cu_seqlens: Tensor | None,
    ratio: float, steps: int,
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    """Returns q + alpha (x - q), x if there is an alpha, and the final A."""
    q, k, alpha, first = all_dense(q, k, alpha, first)
    systems = sum_keys(k, gk, first, cu_seqlens)
    mixed, solution, _ = solve_systems(systems, q, k, alpha, cu_seqlens, ratio, steps)
    return mixed, solution, systems.last


def token_by_token(
    q: Tensor, k: Tensor, gk: Tensor, alpha: Tensor | None, first: Tensor | None, cu_seqlens: Tensor | None,
    ratio: float, steps: int,
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    """`in_chunks` in float32, for a few tokens or for other dtypes."""
    (cu_seqlens, sequences, length), (heads, size) = extent(k, cu_seqlens), k.shape[2:]
    mixed, solution = allocate_tokens(k, cu_seqlens), None if alpha is None else allocate_tokens(k, cu_seqlens)
    last = k.new_empty(sequences, heads, size, size, dtype=torch.float32)
    launch(
        solve_tokens, sequences * heads, *all_dense(q, k, gk, alpha, first), mixed, solution, last, ratio, steps,
        cu_seqlens, length, H=heads, K=size, BK=power_of_two(size), num_warps=4 if size <= 128 else 16,
    )  # fmt: skip
    return mixed, solution, last


@triton.jit(do_not_specialize=["length"])
def scan_keys(
    k, totals, first, states, sizes, last, cu_seqlens, length, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr
):
    owner = tl.program_id(0)
    start, tokens, slot = locate_sequence(cu_seqlens, owner // H, length, CHUNK)
    state = tl.zeros([BK, BK], tl.float32)
    if first is not None:
        state = load_rows(first, owner, 0, K, K, BK, BK).to(tl.float32)
    for chunk in range(tl.cdiv(tokens, CHUNK)):
        cell, head = (slot + chunk) * H + owner % H, (start + chunk * CHUNK) * H + owner % H
        size = tl.sqrt(tl.sum(tl.sum(state * state, 1)))
        tl.store(sizes + cell, size)
        store_rows(states, cell, state * (1 / tl.maximum(size, 1e-30)), 0, K, K)
        total, whole = load_decays(totals, cell)
        keys = load_tokens(k + head * K, tokens - chunk * CHUNK, 0, H, K, CHUNK, BK)
        written = tl.trans(keys).to(tl.float32) * tl.exp2(whole - total)[None, :]
        state = matmul(written, keys, state * tl.exp2(whole), "bf16")
        state = matmul(written - written.to(tl.bfloat16).to(tl.float32), keys, state, "bf16")
    store_rows(last, owner, state, 0, K, K)


@triton.jit
def unit_rows(x):
    """Returns the rows in float16, at most 1 long, and the log2 of the factor by which their squares shrank.

    A power of two rounds nothing.
    """
    squares = tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)
    exponent = tl.ceil(0.5 * tl.log2(tl.maximum(squares, 1e-36)))
    shrunk = (x.to(tl.float32) * tl.exp2(-exponent)[:, None]).to(tl.float16)
    return shrunk, tl.where(squares == 0, -float("inf"), 2 * exponent)


@triton.jit
def next_weight(weight, ratio):
    return 1 / (1 - 0.25 * weight / (2 * ratio + 1) / (2 * ratio + 1))


@triton.jit(do_not_specialize=[*RUNTIME, "steps"])
def solve_chunks(
    target, k, alpha, totals, states, sizes, mixed, solution, norms, ratio, steps, cu_seqlens, sequences, length,
    H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Each row is one token's system: `carried` times the entering state, plus the keys weighted by `between`."""
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    head = start * H + cell % H
    keys, shrinkage = unit_rows(load_tokens(k + head * K, tokens, 0, H, K, CHUNK, BK))
    total, _ = load_decays(totals, cell)
    between = decay_between(total[:, None], (total - shrinkage)[None, :], token[:, None] >= token[None, :])
    state, carried = load_rows(states, cell, 0, K, K, BK, BK), tl.exp2(total) * tl.load(sizes + cell)

    unit = tl.maximum(tl.maximum(tl.max(between, 1), carried), 1e-30)
    between, carried = between * (1 / unit)[:, None], carried / unit
    with_state = tl.sum(matmul(keys, tl.trans(state), None, "fp16") * keys.to(tl.float32), 1)
    overlaps = matmul(keys, tl.trans(keys), None, "fp16")
    with_keys = matmul(between, overlaps * overlaps, None, "fp16")
    root = tl.sqrt(carried * carried + tl.sum(between * (2 * carried[:, None] * with_state[None, :] + with_keys), 1))
    norm = tl.where(root * unit < SMALLEST_NORM, 0, root * unit)
    tl.store(norms + cell.to(tl.int64) * CHUNK + token, norm)
    rate = 2 / (2 * ratio + 1)
    descent = tl.where(norm == 0, 0, -rate / tl.maximum(root, 1e-30))
    between, carried = (between * descent[:, None]).to(tl.float16), carried * descent

    aim = load_tokens(target + head * K, tokens, 0, H, K, CHUNK, BK).to(tl.float32)
    reach = tl.maximum(bound(aim, 1), 2.0**-120)
    source = (aim * (1 / reach)[:, None] * (rate * ratio)).to(tl.float16)
    x, before, weight = source, tl.zeros([CHUNK, BK], tl.float16), tl.full([], 2, tl.float32)
    leak = tl.full([], rate * ratio, tl.float32).to(tl.float16)
    for _step in range(steps):
        weight = next_weight(weight, ratio)
        pairs = matmul(x, tl.trans(keys), None, "fp16").to(tl.float16) * between
        # In float16, or the loop would spill. The weight follows the rounded momentum, so the fixed point stays.
        momentum = (1 / weight - 1).to(tl.float16)
        rest = x + (before * momentum + (source - x * leak))
        rest = matmul(x, tl.trans(state), None, "fp16") * carried[:, None] + rest
        x, before = (matmul(pairs, keys, rest, "fp16") * (1 / (1 + momentum.to(tl.float32)))).to(tl.float16), x
    result = x.to(tl.float32) * tl.where(norm == 0, 0, reach / (ratio * tl.maximum(norm, SMALLEST_NORM)))[:, None]
    if alpha is not None:
        store_tokens(solution + head * K, result, tokens, 0, H, K)
        aim = load_tokens(target + head * K, tokens, 0, H, K, CHUNK, BK).to(tl.float32)
        result = aim + load_float(alpha + head + token * H, token < tokens)[:, None] * (result - aim)
    store_tokens(mixed + head * K, result, tokens, 0, H, K)


@triton.jit(do_not_specialize=["length", "steps"])
def solve_tokens(
    q, k, gk, alpha, first, mixed, solution, last, ratio, steps, cu_seqlens, length, H: tl.constexpr, K: tl.constexpr,
    BK: tl.constexpr,
):  # fmt: skip
    owner, channel = tl.program_id(0), tl.arange(0, BK)
    start, tokens, _ = locate_sequence(cu_seqlens, owner // H, length, 1)
    state, rate = tl.zeros([BK, BK], tl.float32), 2 / (2 * ratio + 1)
    if first is not None:
        state = load_rows(first, owner, 0, K, K, BK, BK).to(tl.float32)
    for token in range(tokens):
        head = (start + token) * H + owner % H
        row = head * K + channel
        query, key = load_float(q + row, channel < K), load_float(k + row, channel < K)
        state = state * tl.exp(tl.load(gk + head).to(tl.float32)) + key[:, None] * key[None, :]
        norm = tl.sqrt(tl.sum(tl.sum(state * state, 0)))
        inverse = tl.where(norm < SMALLEST_NORM, 0, 1 / tl.maximum(norm, SMALLEST_NORM))
        source = rate * ratio * query
        x, before, weight = source, tl.zeros([BK], tl.float32), 2.0
        for _step in range(steps):
            weight = next_weight(weight, ratio)
            image = tl.sum(state * x[:, None], 0) * inverse + ratio * x  # the state is symmetric
            x, before = before + weight * (x - rate * image + source - before), x
        x *= inverse / ratio
        if alpha is not None:
            tl.store(solution + row, x, channel < K)
            x = query + tl.load(alpha + head).to(tl.float32) * (x - query)
        tl.store(mixed + row, x, channel < K)
    store_rows(last, owner, state, 0, K, K)
