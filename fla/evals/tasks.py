"""The synthetic tasks. Each draws `rows` sequences of a given size, with every position's target or `IGNORED`."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.evals.training import IGNORED, Batch

WRITES_PER_KEY = 4
MQAR_VOCAB_SIZE, MQAR_LENGTH, MQAR_GAP_EXPONENT = 8192, 512, 0.01 - 1
KEYS = 256  # and as many values


def recall(rows: int, size: int, random: torch.Generator, testing: bool = False) -> Batch:
    """Rows of 3 * size tokens. In training each has 1 to `size` pairs. Queries are not followed by their answers."""
    draw: Callable[..., Tensor] = partial(torch.rand, generator=random, device=random.device)
    keys, values = draw(rows, KEYS).argsort()[:, :size], (draw(rows, size) * KEYS).long() + KEYS
    pairs = size if testing else (draw(rows, 1) ** 2 * size).long() + 1
    position = torch.arange(3 * size, device=random.device)
    asks = position >= 2 * pairs
    pair = torch.where(asks, (draw(rows, 3 * size) * pairs).long(), position // 2)
    key, value = keys.gather(1, pair), values.gather(1, pair)
    return torch.where(asks | (position % 2 == 0), key, value), value.where(asks, IGNORED)


def overwrite(rows: int, size: int, random: torch.Generator, testing: bool = False) -> Batch:
    """`size` writes in random order, four to each key, and then `size` queries for a key's latest value."""
    draw: Callable[..., Tensor] = partial(torch.rand, generator=random, device=random.device)
    count = math.ceil(size / WRITES_PER_KEY)
    keys, values = draw(rows, KEYS).argsort()[:, :count], (draw(rows, size) * KEYS).long() + KEYS
    written, asked = draw(rows, size).argsort() % count, (draw(rows, size) * count).long()
    order = torch.arange(size, device=random.device).expand(rows, size)
    latest = torch.zeros_like(keys).scatter_reduce(1, written, order, "amax")
    pairs = torch.stack([keys.gather(1, written), values], 2).flatten(1)
    answers = values.gather(1, latest.gather(1, asked))
    return torch.cat([pairs, keys.gather(1, asked)], 1), F.pad(answers, (2 * size, 0), value=IGNORED)


def mqar(rows: int, size: int, random: torch.Generator, testing: bool = False) -> Batch:
    """Multi-query associative recall as Arora et al. (2023) define it, in 16 tokens a pair and at most 512.

    After `size` pairs of distinct keys and distinct values, each key is asked for once. The queries' distances from the
    last pair follow a power law, and token 0 fills the gaps.
    """

    def distinct(weights: Tensor) -> Tensor:
        return weights.expand(rows, -1).multinomial(size, generator=random)

    half, length = MQAR_VOCAB_SIZE // 2, min(16 * size, MQAR_LENGTH)
    uniform = torch.ones(half, device=random.device)
    keys, values = 1 + distinct(uniform[1:]), half + distinct(uniform)
    gaps = torch.arange(1, length // 2 - size + 1, device=random.device)
    places = 2 * (size + distinct(gaps**MQAR_GAP_EXPONENT))
    tokens = F.pad(torch.stack([keys, values], 2).flatten(1), (0, length - 2 * size))
    return tokens.scatter(1, places, keys), torch.full_like(tokens, IGNORED).scatter(1, places, values)


def parity(rows: int, size: int, random: torch.Generator, testing: bool = False) -> Batch:
    """A test scores the last position only."""
    bits = torch.randint(2, (rows, size), generator=random, device=random.device)
    targets = bits.cumsum(1) % 2
    if testing:
        targets[:, :-1] = IGNORED
    return bits, targets


class Task(NamedTuple):
    draw: Callable[..., Batch]
    vocab_size: int
    unit: str
    first_size: int
    train_size: int
    test_sizes: list[int]
    max_size: float = math.inf
    tied: bool = True  # untied, a model must first learn to copy each value on its own
    examples: int | None = None  # in a training set that is repeated; None draws every batch anew


TASKS = {
    "recall": Task(recall, 2 * KEYS, "pairs", 8, 128, [8, 16, 32, 64, 96, 128, 192, 256], KEYS),
    "mqar": Task(mqar, MQAR_VOCAB_SIZE, "pairs", 64, 64, [32, 64, 128], MQAR_LENGTH // 4, examples=100_000),
    "overwrite": Task(overwrite, 2 * KEYS, "writes", 8, 128, [32, 64, 128, 256, 512], WRITES_PER_KEY * KEYS),
    "parity": Task(parity, 2, "length", 40, 40, [20, 40, 64, 128, 256, 512], tied=False),
}


def batches(task: Task, rows: int, size: int, steps: int, random: torch.Generator) -> Iterator[Batch]:
    """Epochs over the task's training set, or new batches whose size grows in the first half of training."""
    if task.examples is not None:
        epoch = (task.draw(rows, size, random) for _ in range(math.ceil(task.examples / rows)))
        yield from islice(cycle(epoch), steps)
        return
    length = task.draw(1, size, random)[0].shape[1]
    for step in range(steps):
        tokens, targets = task.draw(rows, min(size, max(task.first_size, int(size * (2 * step / steps) ** 3))), random)
        padding = (0, length - tokens.shape[1])  # one shape, for a CUDA graph
        yield F.pad(tokens, padding), F.pad(targets, padding, value=IGNORED)
