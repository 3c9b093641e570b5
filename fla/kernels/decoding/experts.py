"""A mixture of experts for a few tokens. Each token reads its own experts' weights, so nothing is sorted."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chain import launch_chained, wait_for_inputs
from fla.kernels.common.launch import ceil_div, power_of_two
from fla.kernels.decoding import tiles
from fla.kernels.decoding.projection import ACTIVATIONS, activate, multiply_add

_CLOSED = tl.constexpr(float("-inf"))


class Routing(NamedTuple):
    """The settings of a `fla.modules.moe.Router`."""

    top_k: int
    scoring: str
    num_groups: int
    top_groups: int
    correction_bias: Tensor | None
    normalize: bool
    routed_scale: float


@triton.jit
def _first_best(merit, index, LAST: tl.constexpr):
    """The index of the largest merit. It is in range even if all are NaN."""
    return tl.min(tl.where(merit == tl.max(merit), tl.minimum(index, LAST), LAST))


@triton.jit
def route_kernel(
    choices, shares, logits, correction, logits_stride, scale, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    BG: tl.constexpr, BS: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr, BC: tl.constexpr,
    SOFTMAX: tl.constexpr, NORMALIZE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token, group, member = tl.program_id(0).to(tl.int64), tl.arange(0, BG)[:, None], tl.arange(0, BS)[None, :]
    exists = (group < GROUPS) & (member < SIZE)
    expert = tl.where(exists, group * SIZE + member, GROUPS * SIZE)
    wait_for_inputs(CHAINED)
    scores = tl.load(logits + token * logits_stride + expert, exists, _CLOSED)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    merit = tl.where(exists, scores if correction is None else scores + tl.load(correction + expert, exists), _CLOSED)
    if TOP_GROUPS < GROUPS:  # a group is as good as its two best experts
        worth, best = tl.max(merit, 1, return_indices=True, keep_dims=True)
        if SIZE > 1:
            worth += tl.max(tl.where(member == best, _CLOSED, merit), 1, keep_dims=True)
        for _ in range(TOP_GROUPS):
            worth = tl.where(group == _first_best(worth, group, GROUPS - 1), _CLOSED, worth)
        merit = tl.where(worth == _CLOSED, merit, _CLOSED)
    rank = tl.arange(0, BC)
    chosen, weights = tl.zeros([BC], tl.int32), tl.zeros([BC], tl.float32)
    for place in tl.static_range(TOP_K):
        winner = _first_best(merit, expert, GROUPS * SIZE - 1)
        chosen = tl.where(rank == place, winner, chosen)
        weights = tl.where(rank == place, tl.sum(tl.where(expert == winner, scores, 0)), weights)
        merit = tl.where(expert == winner, _CLOSED, merit)
    if NORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    tl.store(choices + token * TOP_K + rank, chosen, rank < TOP_K)
    tl.store(shares + token * TOP_K + rank, weights * scale, rank < TOP_K)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The chosen experts and their weights [tokens, top_k], for float32 `logits` [tokens, experts]."""
    shares = logits.new_empty(len(logits), routing.top_k)
    choices = torch.empty_like(shares, dtype=torch.int32)
    groups = routing.num_groups if routing.top_groups < routing.num_groups else 1
    size = logits.shape[1] // groups
    launch_chained(
        route_kernel, len(logits), choices, shares, logits, routing.correction_bias, logits.stride(0),
        float(routing.routed_scale), GROUPS=groups, SIZE=size, BG=power_of_two(groups), BS=power_of_two(size),
        TOP_GROUPS=routing.top_groups, TOP_K=routing.top_k, BC=power_of_two(routing.top_k),
        SOFTMAX=routing.scoring == "softmax", NORMALIZE=routing.normalize, num_warps=1,
    )  # fmt: skip
    return choices, shares


@triton.jit
def expand_kernel(
    hidden, x, weight, choices, x_stride, TOP_K: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program computes BN inner channels of one token's choice."""
    BLOCKS: tl.constexpr = (SIZE + BN - 1) // BN
    pair, row = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BN + tl.arange(0, BN)
    wait_for_inputs(CHAINED)
    first_row = tl.load(choices + pair).to(tl.int64) * (2 * SIZE if GATED else SIZE)
    rows = weight + (first_row + tl.minimum(row, SIZE - 1))[:, None] * D
    total, total_up = tl.zeros([BN, BK // 8], tl.float32), tl.zeros([BN, BK // 8], tl.float32)
    for start in range(0, D, BK):
        column = start + tl.arange(0, BK)[None, :]
        tile, weights = (
            tl.load(x + pair // TOP_K * x_stride + column, column < D, 0),
            tl.load(rows + column, column < D, 0),
        )
        if GATED:
            total_up = multiply_add(total_up, tl.load(rows + SIZE * D + column, column < D, 0), tile)
        total = multiply_add(total, weights, tile)
    result = activate(tl.sum(total, 1), ACTIVATION)
    tl.store(hidden + pair * SIZE + row, result * tl.sum(total_up, 1) if GATED else result, row < SIZE)


def expand(x: Tensor, weight: Tensor, choices: Tensor, gated: bool) -> Tensor:
    """The inner channels [tokens, top_k, size] of the chosen experts: SwiGLU if `gated`, and else squared ReLU."""
    size, width = weight.shape[1] // (2 if gated else 1), weight.shape[2]
    hidden, (rows, depth, warps) = x.new_empty(*choices.shape, size), tiles.expand_tile(width)
    launch_chained(
        expand_kernel, choices.numel() * ceil_div(size, rows), hidden, x, weight, choices, x.stride(0),
        TOP_K=choices.shape[1], SIZE=size, D=width, BN=rows, BK=depth, GATED=gated,
        ACTIVATION=ACTIVATIONS.index("silu" if gated else "sqrelu"), num_warps=warps,
    )  # fmt: skip
    return hidden


@triton.jit
def contract_kernel(
    y, hidden, weight, choices, shares, shared, shared_gate, residual, gate_stride, scale, TOP_K: tl.constexpr,
    BC: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program computes BN output channels of one token, over all of its choices."""
    BLOCKS: tl.constexpr = (D + BN - 1) // BN
    token, row = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BN + tl.arange(0, BN)
    rank = tl.arange(0, BC)[:, None, None]
    pair = token * TOP_K + rank
    wait_for_inputs(CHAINED)
    expert, share = tl.load(choices + pair, rank < TOP_K, 0).to(tl.int64), tl.load(shares + pair, rank < TOP_K, 0)
    rows = weight + (expert * D + tl.minimum(row, D - 1)[None, :, None]) * SIZE
    total = tl.zeros([BC, BN, BK // 8], tl.float32)
    for start in range(0, SIZE, BK):
        column = start + tl.arange(0, BK)[None, None, :]
        mask = (rank < TOP_K) & (column < SIZE)
        products = tl.load(rows + column, mask, 0).to(tl.float32) * tl.load(hidden + pair * SIZE + column, mask, 0)
        total += tl.sum(tl.reshape(products, [BC, BN, BK // 8, 8]), 3)
    result = tl.sum(tl.sum(total * share, 2), 0)
    if shared is not None:
        opening = 1.0 if shared_gate is None else tl.sigmoid(tl.load(shared_gate + token * gate_stride).to(tl.float32))
        result += opening * tl.load(shared + token * D + row, row < D, 0).to(tl.float32)
    if residual is not None:
        result = tl.load(residual + token * D + row, row < D, 0) + scale * result
    tl.store(y + token * D + row, result, row < D)


def contract(
    hidden: Tensor,
    weight: Tensor,
    choices: Tensor,
    shares: Tensor,
    shared: Tensor | None,
    shared_gate: Tensor | None,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    """The weighted sum [tokens, D] of the experts' outputs, plus `shared` times the sigmoid of `shared_gate`.

    With `residual`, it returns `residual + scale * sum`. That and `shared` are contiguous.
    """
    (tokens, top_k, size), width = hidden.shape, weight.shape[1]
    y, (rows, depth, warps) = hidden.new_empty(tokens, width), tiles.contract_tile(size, top_k)
    launch_chained(
        contract_kernel, tokens * ceil_div(width, rows), y, hidden, weight, choices, shares, shared, shared_gate,
        residual, 0 if shared_gate is None else shared_gate.stride(0), float(scale), TOP_K=top_k,
        BC=power_of_two(top_k), SIZE=size, D=width, BN=rows, BK=depth, num_warps=warps,
    )  # fmt: skip
    return y
