"""Gated KalmaNet's Chebyshev iteration. A program runs all the iterations of a chunk, with its keys and state on chip.

Each token's system is divided by its Frobenius norm f, and the unknown is lambda x, which is no longer than the target.
So every operand fits float16, whose three more bits the system's condition number needs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels import args
from fla.kernels.common.chunk_decay import CHUNK, RUNTIME, all_dense, extent, load_decays, tile_width
from fla.kernels.common.launch import launch, power_of_two
from fla.kernels.common.rowwise import load_float
from fla.kernels.common.varlen import locate_chunk, locate_sequence
from fla.kernels.families.ridge_read import read_values
from fla.kernels.families.ridge_states import States, sum_states, tiles_of
from fla.kernels.families.scaled_tiles import TINY, load_wide, store_sizes, store_wide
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
Rows = tuple[Tensor, Tensor | None]  # as `scaled_tiles.py` keeps them, or a plain tensor and None


def solve_systems(
    a: States, target: Rows, k: Tensor, alpha: Tensor, mixed: Rows, solution: Rows, cu_seqlens: Tensor | None,
    ratio: float, steps: int,
) -> Tensor:  # fmt: skip
    """Writes x into `solution`, and target + alpha (x - target) into `mixed`. Returns each chunk's norms f."""
    norms, (heads, size) = torch.empty_like(a.totals), k.shape[2:]
    launch(
        solve_chunks, a.sizes.numel(), *target, k, alpha, *a, *mixed, *solution, norms, ratio, steps,
        *extent(k, cu_seqlens), H=heads, K=size, BK=tile_width(size),
    )  # fmt: skip
    return norms


def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, gk: Tensor, alpha: Tensor, first_a: Tensor | None,
    first_u: Tensor | None, cu_seqlens: Tensor | None, scale: float, ratio: float, steps: int, o: Tensor,
    last_a: Tensor, last_u: Tensor, mixed: Tensor, mixed_sizes: Tensor, x: Tensor, x_sizes: Tensor,
) -> None:  # fmt: skip
    q, k, v, alpha, first_a, first_u = all_dense(q, k, v, alpha, first_a, first_u)
    a, u = sum_states(k, v, gk, g, first_a, first_u, last_a, last_u, cu_seqlens)
    solve_systems(a, (q, None), k, alpha, (mixed, mixed_sizes), (x, x_sizes), cu_seqlens, ratio, steps)
    where = extent(k, cu_seqlens)
    launch(read_values, a.sizes.numel(), mixed, mixed_sizes, k, v, *u, o, scale, *where, **tiles_of(k, v), num_stages=1)


def token_by_token(
    q: Tensor, k: Tensor, gk: Tensor, alpha: Tensor | None, first: Tensor | None, cu_seqlens: Tensor | None,
    ratio: float, steps: int,
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    """The solve alone, in float32. Returns q + alpha (x - q), x if there is an alpha, and the final A."""
    (cu_seqlens, sequences, length), (heads, size) = extent(k, cu_seqlens), k.shape[2:]
    mixed = allocate_tokens(k, cu_seqlens, torch.float32)
    solution = None if alpha is None else allocate_tokens(mixed, cu_seqlens)
    last = k.new_empty(sequences, heads, size, size, dtype=torch.float32)
    launch(
        solve_tokens, sequences * heads, *all_dense(q, k, gk, alpha, first), mixed, solution, last, ratio, steps,
        cu_seqlens, length, H=heads, K=size, BK=power_of_two(size), num_warps=4 if size <= 128 else 16,
    )  # fmt: skip
    return mixed, solution, last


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


@triton.jit
def add_image(total, x, system):
    """Adds -rate A x / f to each row of `total`, in float32."""
    keys, between, state, carried, _ = system
    pairs = matmul(x, tl.trans(keys), None, "fp16").to(tl.float16) * between
    return matmul(pairs, keys, matmul(x, tl.trans(state), None, "fp16") * carried[:, None] + total, "fp16")


@triton.jit
def iterate(x, before, weight, source, system, ratio, steps):
    """Returns x, its predecessor and the weight after `steps` more steps."""
    _, _, _, _, leak = system
    for _step in range(steps):
        weight = next_weight(weight, ratio)
        # In float16, or the loop would spill. The weight follows the rounded momentum, so the fixed point stays.
        momentum = (1 / weight - 1).to(tl.float16)
        total = add_image(x + (before * momentum + (source - x * leak)), x, system)
        x, before = (total * (1 / (1 + momentum.to(tl.float32)))).to(tl.float16), x
    return x, before, weight


@triton.jit(do_not_specialize=[*RUNTIME, "steps"])
def solve_chunks(
    target, target_sizes, k, alpha, totals, states, sizes, mixed, mixed_sizes, solution, solution_sizes, norms, ratio,
    steps, cu_seqlens, sequences, length, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr,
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

    aim = load_wide(target, target_sizes, head, tokens, 0, H, K, BK)
    reach = tl.maximum(tl.max(tl.abs(aim), 1), TINY)
    source = (aim * (1 / reach)[:, None] * (rate * ratio)).to(tl.float16)
    leak = tl.full([], rate * ratio, tl.float32).to(tl.float16)
    system, weight = (keys, between, state, carried, leak), tl.full([], 2, tl.float32)
    base, before, weight = iterate(source, tl.zeros_like(source), weight, source, system, ratio, steps // 2)
    # The iteration magnifies the rounding of x about fourfold. It is linear, so its second half can run on the small
    # change of x instead, while the first half's rounding dies away.
    residual = add_image(source - base.to(tl.float32) * leak, base, system).to(tl.float16)
    change, _, _ = iterate(tl.zeros_like(base), before - base, weight, residual, system, ratio, steps - steps // 2)
    x = base.to(tl.float32) + change
    size = tl.where(norm == 0, 0, reach / (ratio * tl.maximum(norm, SMALLEST_NORM)))
    store_tokens(solution + head * K, x, tokens, 0, H, K)
    store_sizes(solution_sizes, size, head, tokens, H)
    share = load_float(alpha + head + token * H, token < tokens)
    aim = load_wide(target, target_sizes, head, tokens, 0, H, K, BK) * (1 - share)[:, None]
    store_wide(mixed, mixed_sizes, aim + x * (share * size)[:, None], head, tokens, H, K)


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
