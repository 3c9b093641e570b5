"""Chooses a token from each row of logits, without a sort. A program takes one block of a row, whatever the batch.

Top-k and top-p each keep the logits from some cutoff on. A search finds four bits of it in each launch: every block
sums its tokens' counts or weights above 16 thresholds, and the next launch continues between two of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch, power_of_two

_BLOCK = 4096
_THRESHOLDS = tl.constexpr(16)
_ROUNDS = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 8}  # that tell all of a dtype's values apart


@triton.jit
def _load_block(logits, block, vocabulary, BLOCK: tl.constexpr):
    token = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + token, token < vocabulary, 0).to(tl.float32)
    return token, tl.where(token < vocabulary, x, float("-inf"))


@triton.jit
def _largest(values, tokens):
    """The largest value, and the first token that has it."""
    peak = tl.max(values, 0)
    return peak, tl.min(tl.where(values == peak, tokens, 2**31 - 1), 0)


@triton.jit
def _row_peak(peaks, best, row, blocks, BLOCKS: tl.constexpr):
    block = tl.arange(0, BLOCKS)
    values = tl.load(peaks + row * blocks + block, block < blocks, float("-inf"))
    return _largest(values, tl.load(best + row * blocks + block, block < blocks, 2**31 - 1))


@triton.jit
def _ranks(x):
    """int32 values in the order of the float32 `x`."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _cutoff(sums, row, rounds, blocks, wanted, IS_SHARE: tl.constexpr, BLOCKS: tl.constexpr, ROUNDS: tl.constexpr):
    """Follows a search's first `rounds` to the highest rank from which the sum reaches `wanted`.

    Returns that rank, the goal, the sum from that rank on, and the sum from the next threshold on.
    """
    block, threshold = tl.arange(0, BLOCKS)[:, None], tl.arange(0, _THRESHOLDS)
    rank, goal = tl.full([], -(2**31), tl.int64), wanted.to(tl.float32)
    reached, above = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for done in range(rounds):
        place = ((row * ROUNDS + done) * blocks + block) * _THRESHOLDS + threshold[None, :]
        totals = tl.sum(tl.load(sums + place, block < blocks, 0.0), 0)
        if IS_SHARE:  # the largest weight is 1, and always stays
            goal = tl.where(done == 0, tl.maximum(goal * tl.max(totals, 0), 1.0), goal)
        last = tl.max(tl.where(totals >= goal, threshold, 0), 0)
        reached = tl.sum(tl.where(threshold == last, totals, 0.0), 0)
        above = tl.where(last == _THRESHOLDS - 1, above, tl.sum(tl.where(threshold == last + 1, totals, 0.0), 0))
        rank += last.to(tl.int64) << (28 - 4 * done)
    return rank, goal, reached, above


@triton.jit
def _weights(
    x, peak, settings, counts, masses, row, blocks, vocabulary,
    MIN_P: tl.constexpr, BLOCKS: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    """The tokens' weights after the temperature, the searches that are given, and maybe min-p."""
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    weights = tl.exp((x - peak) / tl.minimum(tl.maximum(temperature.to(tl.float32), 1e-30), 1e30))
    if MIN_P:
        weights = tl.where(weights >= tl.load(settings + 3).to(tl.float32), weights, 0.0)
    if counts is not None:  # noqa: SIM102 (decided when compiling)
        if top_k < vocabulary:
            lowest = _cutoff(counts, row, ROUNDS, blocks, top_k, False, BLOCKS, ROUNDS)[0]
            weights = tl.where(_ranks(x) >= lowest.to(tl.int32), weights, 0.0)
    if masses is not None:  # noqa: SIM102
        if top_p < 1:
            rank, goal, reached, above = _cutoff(masses, row, ROUNDS, blocks, top_p, True, BLOCKS, ROUNDS)
            each = tl.maximum(weights, 1e-30)
            ties = tl.maximum(tl.floor((reached - above) / each + 0.5), 1.0)
            kept = tl.minimum(tl.maximum(tl.ceil((goal - above) / each), 1.0), ties)
            offset = _ranks(x).to(tl.int64) - rank
            weights *= tl.where(offset < 0, 0.0, tl.where(offset >> (32 - 4 * ROUNDS) == 0, kept / ties, 1.0))
    return weights


@triton.jit
def _is_sampled(settings, peak):
    return (tl.load(settings) > 0) & (tl.abs(peak) < float("inf"))


@triton.jit
def find_peaks(logits, peaks, best, stride, vocabulary, blocks, BLOCK: tl.constexpr):
    """Each block's largest logit and its token. NaN counts as +inf."""
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    token, x = _load_block(logits + row * stride, block, vocabulary, BLOCK)
    peak, first = _largest(tl.where(x == x, x, float("inf")), token)
    tl.store(peaks + tl.program_id(0), peak)
    tl.store(best + tl.program_id(0), first)


@triton.jit(do_not_specialize=["done"])
def search_cutoff(
    logits, settings, peaks, best, counts, masses, stride, vocabulary, blocks, done,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    """The round after `done` others: of the search for top-p if `masses` is given, and else for top-k."""
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    settings += row * 5
    if masses is None:
        sums, wanted, everything = counts, tl.load(settings + 1), vocabulary
    else:
        sums, wanted, everything = masses, tl.load(settings + 2), 1
    peak, _ = _row_peak(peaks, best, row, blocks, BLOCKS)
    if _is_sampled(settings, peak) & (wanted < everything):
        token, x = _load_block(logits + row * stride, block, vocabulary, BLOCK)
        if masses is None:
            terms = (token < vocabulary).to(tl.float32)
        else:
            terms = _weights(x, peak, settings, counts, None, row, blocks, vocabulary, False, BLOCKS, ROUNDS)
        rank = _cutoff(sums, row, done, blocks, wanted, masses is not None, BLOCKS, ROUNDS)[0]
        ranks, step = _ranks(x), tl.full([], 1, tl.int64) << (28 - 4 * done)
        own = sums + ((row * ROUNDS + done) * blocks + block) * _THRESHOLDS
        for threshold in tl.static_range(_THRESHOLDS):
            lowest = (rank + threshold * step).to(tl.int32)
            tl.store(own + threshold, tl.sum(tl.where(ranks >= lowest, terms, 0.0), 0))


@triton.jit
def weigh_blocks(
    logits, settings, noise, peaks, best, counts, masses, totals, winners, stride, vocabulary, blocks,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    """Each block's sum of weights, or with `noise` its largest weight over noise and the token of that."""
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    settings += row * 5
    peak, _ = _row_peak(peaks, best, row, blocks, BLOCKS)
    if _is_sampled(settings, peak):
        token, x = _load_block(logits + row * stride, block, vocabulary, BLOCK)
        weights = _weights(x, peak, settings, counts, masses, row, blocks, vocabulary, True, BLOCKS, ROUNDS)
        if noise is None:
            total = tl.sum(weights, 0)
        else:
            total, winner = _largest(
                weights / tl.load(noise + row * vocabulary + token, token < vocabulary, 1.0), token
            )
            tl.store(winners + tl.program_id(0), winner)
        tl.store(totals + tl.program_id(0), total)


@triton.jit
def _invert(weights, places, draw):
    """The place at which the running sum passes the share `draw` of all weights, and how far into its weight."""
    weights = weights.to(tl.float64)
    sums = tl.cumsum(weights, 0)
    goal = draw * tl.max(sums, 0)
    last = tl.max(tl.where(weights > 0, places, 0), 0)
    place = tl.min(tl.where((sums > goal) & (weights > 0), places, last), 0)
    is_chosen = places == place
    weight = tl.sum(tl.where(is_chosen, weights, 0.0), 0)
    return place, 1 - (tl.sum(tl.where(is_chosen, sums, 0.0), 0) - goal) / weight


@triton.jit
def pick_tokens(
    logits, settings, peaks, best, counts, masses, totals, winners, tokens, checked, stride, vocabulary, blocks,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    peak, chosen = _row_peak(peaks, best, row, blocks, BLOCKS)
    if settings is not None:
        own = settings + row * 5
        if _is_sampled(own, peak):
            if winners is None:
                places = tl.arange(0, BLOCKS)
                block, draw = _invert(
                    tl.load(totals + row * blocks + places, places < blocks, 0.0), places, tl.load(own + 4)
                )
                token, x = _load_block(logits + row * stride, block, vocabulary, BLOCK)
                weights = _weights(x, peak, own, counts, masses, row, blocks, vocabulary, True, BLOCKS, ROUNDS)
                chosen = _invert(weights, token, draw)[0]
            else:
                chosen = _row_peak(totals, winners, row, blocks, BLOCKS)[1]
    tl.store(tokens + row, chosen)
    tl.store(checked + row, tl.where(tl.abs(peak) < float("inf"), chosen, -1))


def choose(
    logits: Tensor,
    settings: Tensor | None,
    noise: Tensor | None,
    has_top_k: bool,
    has_top_p: bool,
    tokens: Tensor,
    checked: Tensor,
) -> None:
    """Fills `tokens` and `checked`: see `fla.ops.nn.sampling`."""
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    rows, vocabulary = logits.shape
    block = min(max(power_of_two(vocabulary), 32), _BLOCK)
    blocks, rounds = ceil_div(vocabulary, block), _ROUNDS[logits.dtype]
    sizes = (logits.stride(0), vocabulary, blocks)
    tiles = {"BLOCK": block, "BLOCKS": max(power_of_two(blocks), 2), "ROUNDS": rounds, "num_warps": 8}
    peaks = logits.new_empty(rows, blocks, dtype=torch.float32)
    best = torch.empty_like(peaks, dtype=torch.int32)
    launch(find_peaks, rows * blocks, logits, peaks, best, *sizes, BLOCK=block, num_warps=8)
    counts = masses = totals = winners = None
    if settings is not None:
        settings = settings.contiguous()
        counts = peaks.new_empty(rows, rounds, blocks, _THRESHOLDS.value) if has_top_k else None
        for done in range(rounds if has_top_k else 0):
            launch(search_cutoff, rows * blocks, logits, settings, peaks, best, counts, None, *sizes, done, **tiles)
        masses = peaks.new_empty(rows, rounds, blocks, _THRESHOLDS.value) if has_top_p else None
        for done in range(rounds if has_top_p else 0):
            launch(search_cutoff, rows * blocks, logits, settings, peaks, best, counts, masses, *sizes, done, **tiles)
        totals, winners = torch.empty_like(peaks), None if noise is None else torch.empty_like(best)
        noise = None if noise is None else noise.contiguous()
        launch(weigh_blocks, rows * blocks, logits, settings, noise, peaks, best, counts, masses, totals, winners,
               *sizes, **tiles)  # fmt: skip
    launch(pick_tokens, rows, logits, settings, peaks, best, counts, masses, totals, winners, tokens, checked, *sizes,
           **tiles)  # fmt: skip
