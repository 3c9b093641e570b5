"""Chooses a token from each row of logits, without a sort. A program takes one block of a row, whatever the batch.

Top-k and top-p each keep the logits from some cutoff on. A search finds four bits of it in each round: every block sums
its tokens' counts or weights above 16 thresholds, and the next round continues between two of them. A row's cutoff is
four float64 numbers: its rank, the sum that it must reach, the sum from it on, and that from the next threshold on.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch, power_of_two

_BLOCK = 1024  # for one warp, whose sums need no barrier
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
def _lowest_rank(cutoff, is_known):
    return tl.where(is_known, tl.load(cutoff, is_known, 0.0).to(tl.int64), -(2**31))


@triton.jit
def _is_sampled(settings, peak):
    return (tl.load(settings) > 0) & (tl.abs(peak) < float("inf"))


@triton.jit
def _weights(x, peak, settings, by_count, by_weight, row, vocabulary, MIN_P: tl.constexpr, ROUNDS: tl.constexpr):
    """The tokens' weights after the temperature, the cutoffs that are given, and maybe min-p."""
    weights = tl.exp((x - peak) / tl.minimum(tl.maximum(tl.load(settings).to(tl.float32), 1e-30), 1e30))
    if MIN_P:
        weights = tl.where(weights >= tl.load(settings + 3).to(tl.float32), weights, 0.0)
    if by_count is not None:
        lowest = _lowest_rank(by_count + row * 4, tl.load(settings + 1) < vocabulary)
        weights = tl.where(_ranks(x) >= lowest.to(tl.int32), weights, 0.0)
    if by_weight is not None:  # noqa: SIM102 (decided when compiling)
        if tl.load(settings + 2) < 1:
            cutoff, each = by_weight + row * 4, tl.maximum(weights, 1e-30)
            first = tl.load(cutoff).to(tl.int32)
            goal, reached, above = tl.load(cutoff + 1), tl.load(cutoff + 2), tl.load(cutoff + 3)
            ties = tl.maximum(tl.floor((reached - above).to(tl.float32) / each + 0.5), 1.0)
            kept = tl.minimum(tl.maximum(tl.ceil((goal - above).to(tl.float32) / each), 1.0), ties)
            ranks, last = _ranks(x), first + ((1 << (32 - 4 * ROUNDS)) - 1)
            weights *= tl.where(ranks < first, 0.0, tl.where(ranks <= last, kept / ties, 1.0))
    return weights


@triton.jit
def find_peaks(logits, peaks, best, stride, vocabulary, blocks, BLOCK: tl.constexpr):
    """Each block's largest logit and its token. NaN counts as +inf."""
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    token, x = _load_block(logits + row * stride, block, vocabulary, BLOCK)
    peak, first = _largest(tl.where(x == x, x, float("inf")), token)
    tl.store(peaks + tl.program_id(0), peak)
    tl.store(best + tl.program_id(0), first)


@triton.jit(do_not_specialize=["done"])
def sum_above_thresholds(
    logits, settings, peaks, best, by_count, by_weight, sums, stride, vocabulary, blocks, done,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """The round after `done` others: of the search for top-p if `by_weight` is given, and else for top-k."""
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    settings += row * 5
    if by_weight is None:
        is_wanted = tl.load(settings + 1) < vocabulary
        rank = _lowest_rank(by_count + row * 4, is_wanted & (done > 0))
        lowest = rank
    else:
        is_wanted = tl.load(settings + 2) < 1
        rank = _lowest_rank(by_weight + row * 4, is_wanted & (done > 0))
        lowest = rank
        if by_count is not None:
            lowest = tl.maximum(rank, _lowest_rank(by_count + row * 4, tl.load(settings + 1) < vocabulary))
    thresholds, totals = tl.arange(0, _THRESHOLDS), tl.zeros([_THRESHOLDS], tl.float32)
    if is_wanted & (_ranks(tl.load(peaks + tl.program_id(0))) >= lowest):  # soon few blocks reach that high
        token, x = _load_block(logits + row * stride, block, vocabulary, BLOCK)
        if by_weight is None:
            terms = (token < vocabulary).to(tl.float32)
        else:
            peak, _ = _row_peak(peaks, best, row, blocks, BLOCKS)
            terms = _weights(x, peak, settings, by_count, None, row, vocabulary, False, 0)
        ranks, step = _ranks(x), tl.full([], 1, tl.int64) << (28 - 4 * done)
        for index in tl.static_range(_THRESHOLDS):
            total = tl.sum(tl.where(ranks >= (rank + index * step).to(tl.int32), terms, 0.0), 0)
            totals = tl.where(thresholds == index, total, totals)
    tl.store(sums + tl.program_id(0).to(tl.int64) * _THRESHOLDS + thresholds, totals)


@triton.jit(do_not_specialize=["done"])
def narrow_cutoff(sums, settings, cutoffs, blocks, done, IS_SHARE: tl.constexpr, BLOCKS: tl.constexpr):
    """Moves a row's cutoff up to the highest of the round's thresholds from which the sum reaches its goal."""
    row, block, threshold = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)[:, None], tl.arange(0, _THRESHOLDS)
    cutoff = cutoffs + row * 4
    totals = tl.sum(tl.load(sums + (row * blocks + block) * _THRESHOLDS + threshold[None, :], block < blocks, 0.0), 0)
    rank, above = _lowest_rank(cutoff, done > 0), tl.load(cutoff + 3, done > 0, 0.0).to(tl.float32)
    if IS_SHARE:  # the largest weight is 1, and always stays
        goal = tl.maximum(tl.load(settings + row * 5 + 2).to(tl.float32) * tl.max(totals, 0), 1.0)
    else:
        goal = tl.load(settings + row * 5 + 1).to(tl.float32)
    goal = tl.where(done > 0, tl.load(cutoff + 1, done > 0, 0.0).to(tl.float32), goal)
    last = tl.max(tl.where(totals >= goal, threshold, 0), 0)
    reached = tl.sum(tl.where(threshold == last, totals, 0.0), 0)
    above = tl.where(last == _THRESHOLDS - 1, above, tl.sum(tl.where(threshold == last + 1, totals, 0.0), 0))
    tl.debug_barrier()  # all threads have read the old cutoff
    tl.store(cutoff, (rank + (last.to(tl.int64) << (28 - 4 * done))).to(tl.float64))
    tl.store(cutoff + 1, goal.to(tl.float64))
    tl.store(cutoff + 2, reached.to(tl.float64))
    tl.store(cutoff + 3, above.to(tl.float64))


@triton.jit
def weigh_blocks(
    logits, settings, noise, peaks, best, by_count, by_weight, totals, winners, stride, vocabulary, blocks,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    """Each block's sum of weights, or with `noise` its largest weight over noise and the token of that."""
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    settings += row * 5
    peak, _ = _row_peak(peaks, best, row, blocks, BLOCKS)
    if _is_sampled(settings, peak):
        token, x = _load_block(logits + row * stride, block, vocabulary, BLOCK)
        weights = _weights(x, peak, settings, by_count, by_weight, row, vocabulary, True, ROUNDS)
        if noise is None:
            total = tl.sum(weights, 0)
        else:
            waits = tl.load(noise + row * vocabulary + token, token < vocabulary, 1.0)
            total, winner = _largest(weights / waits, token)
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
    logits, settings, peaks, best, by_count, by_weight, totals, winners, tokens, checked, stride, vocabulary, blocks,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    peak, chosen = _row_peak(peaks, best, row, blocks, BLOCKS)
    if settings is not None:
        own = settings + row * 5
        if _is_sampled(own, peak):
            if winners is None:
                places = tl.arange(0, BLOCKS)
                block_weights = tl.load(totals + row * blocks + places, places < blocks, 0.0)
                block, draw = _invert(block_weights, places, tl.load(own + 4))
                token, x = _load_block(logits + row * stride, block, vocabulary, BLOCK)
                weights = _weights(x, peak, own, by_count, by_weight, row, vocabulary, True, ROUNDS)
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
    blocks, rounds = ceil_div(vocabulary, _BLOCK), _ROUNDS[logits.dtype]
    sizes, tiles = (logits.stride(0), vocabulary, blocks), {"BLOCK": _BLOCK, "BLOCKS": max(power_of_two(blocks), 2)}
    peaks = logits.new_empty(rows, blocks, dtype=torch.float32)
    best = torch.empty_like(peaks, dtype=torch.int32)
    launch(find_peaks, rows * blocks, logits, peaks, best, *sizes, BLOCK=_BLOCK, num_warps=1)

    def search(settings: Tensor, by_count: Tensor | None, is_share: bool) -> Tensor:
        cutoffs, sums = settings.new_empty(rows, 4), peaks.new_empty(rows, blocks, _THRESHOLDS.value)
        known = (by_count, cutoffs) if is_share else (cutoffs, None)
        for done in range(rounds):
            launch(sum_above_thresholds, rows * blocks, logits, settings, peaks, best, *known, sums, *sizes, done,
                   **tiles, num_warps=1)  # fmt: skip
            launch(narrow_cutoff, rows, sums, settings, cutoffs, blocks, done, IS_SHARE=is_share,
                   BLOCKS=tiles["BLOCKS"])  # fmt: skip
        return cutoffs

    by_count = by_weight = totals = winners = None
    if settings is not None:
        settings, noise = settings.contiguous(), None if noise is None else noise.contiguous()
        by_count = search(settings, None, is_share=False) if has_top_k else None
        by_weight = search(settings, by_count, is_share=True) if has_top_p else None
        totals, winners = torch.empty_like(peaks), None if noise is None else torch.empty_like(best)
        launch(weigh_blocks, rows * blocks, logits, settings, noise, peaks, best, by_count, by_weight, totals, winners,
               *sizes, **tiles, ROUNDS=rounds, num_warps=2)  # fmt: skip
    launch(pick_tokens, rows, logits, settings, peaks, best, by_count, by_weight, totals, winners, tokens, checked,
           *sizes, **tiles, ROUNDS=rounds)  # fmt: skip
