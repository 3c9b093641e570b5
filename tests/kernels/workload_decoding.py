"""The fused decode step at the widths of real models."""

from unittest import mock

import torch

from tests.decoding.real_sizes import SIZES, real_model
from tests.support.pooled import PooledDecoder


def step(name, *shapes):
    model = real_model(name, "cpu", vocabulary=16)
    for rows, length in shapes:
        decoder = PooledDecoder(model, rows, 512, length)
        with mock.patch("fla.ops.softmax.attention.check_attention"):  # no kernel runs, so the lengths are not written
            decoder.step(torch.zeros(rows, length, dtype=torch.long))


def run():
    for name in SIZES:
        step(name, (1, 1))
    step("qwen", (1, 3), (64, 1))
