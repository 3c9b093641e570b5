"""Inputs in each layout of keys."""

from itertools import accumulate

import pytest
import torch

NAN = float("nan")
SLOW_WITHOUT_GPU = [] if torch.cuda.is_available() else [pytest.mark.slow]


def cases(names, slow):
    return [pytest.param(name, marks=SLOW_WITHOUT_GPU if name in slow else []) for name in names]


def draw(*shape, dtype):
    """Float64 numbers that `dtype` holds exactly."""
    return torch.randn(shape).to(dtype).double()


def offsets(counts, device):
    return torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)


def paged(histories, page_size, columns, seen):
    """A pool with the last `seen` tokens of each history, and its table. All else is NaN or no page."""
    order = torch.randperm(len(histories) * columns + 1)[1:].view(-1, columns)
    pool = torch.full((order.numel() + 1, page_size, *histories[0].shape[1:]), NAN).double()
    table = torch.full_like(order, -7, dtype=torch.int32)
    for n, (history, count) in enumerate(zip(histories, seen, strict=True)):
        position = torch.arange(max(len(history) - count, 0), len(history))
        column = position // page_size % columns
        table[n, column] = order[n, column].int()
        pool[order[n, column], position % page_size] = history[position]
    return pool, table
