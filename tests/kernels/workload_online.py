"""Launches the kernels of momentum_delta_rule, titans and ttt, for `tests.support.ahead_of_time`."""

import torch

from fla import ops

OFFSETS = torch.tensor([0, 70])


def run():
    """The widest tiles of each kernel."""
    momentum()
    momentum(256)
    ttt()
    titans(block=64)
    momentum(256, torch.float32)
    titans(128, torch.float32)
    run_float16()


def run_float16():
    momentum(256, torch.float16)
    titans(64, torch.float16)
    titans(128, torch.float16)


def tokens(dtype, *channels):
    return torch.zeros(1, 70, 2, *channels, dtype=dtype, requires_grad=True)


def momentum(size=128, dtype=torch.bfloat16):
    x, rate = tokens(dtype, size), tokens(dtype)
    o, _ = ops.chunk_momentum_delta_rule(x, x, x, rate, rate, x, cu_seqlens=OFFSETS, use_qk_l2norm_in_kernel=False)
    o.sum().backward()


def ttt(size=128, dtype=torch.bfloat16, block=16):
    x, w = tokens(dtype, size), torch.zeros(2, size)
    ops.chunk_ttt_linear(x, x, x, w, w, 0.01, chunk_size=block, cu_seqlens=OFFSETS)[0].sum().backward()


def titans(size=128, dtype=torch.bfloat16, block=16):
    x, w, rate = tokens(dtype, size), torch.zeros(2, size), tokens(dtype, 1)
    o, _ = ops.chunk_titans_linear(x, x, x, w, w, rate, rate, rate, 1e-6, block, None, False, head_first=False)
    o.sum().backward()
