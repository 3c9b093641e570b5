"""Launches the kernels of cyfa, rwkv6 and the decay of values, for `tests.support.ahead_of_time`."""

import torch

from fla.ops import cyfa, rwkv6
from fla.ops.core.value_decay import decay_by_column


def run():
    x, offsets, start = torch.ones(1, 70, 2, 128).bfloat16().requires_grad_(), torch.tensor([0, 70]), torch.ones(1, 2)
    for period in (63, 127):
        writes, clock, _ = cyfa.advance_clock(x[..., 0], x[..., 0], start, offsets, period, x.dtype)
        cyfa.softmax_over_slots(writes, clock, torch.ones(2, period, period + 1)).sum().backward()
    rwkv6._BONUS(x, x, x, x, x[0, 0], offsets, 1.0).sum().backward()
    decay_by_column(x, x, x, x, None, None, offsets, None, 1.0)
    decay_by_column(x, x, x, x, x[..., 0], None, offsets, None, 1.0)
