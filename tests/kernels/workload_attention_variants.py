"""Launches of the variants' kernels, for `tests.support.ahead_of_time`."""

import torch

from fla.ops.softmax.kv import DenseKV, PackedKV, PagedKV
from tests.ops.softmax.variants import draw, in_pages, offsets, results, with_queries

CPU = torch.device("cpu")
ONE_OF_EACH = ["forgetting", "parallax-window", "stick", "wall-all", "path-gate", "deltaformer"]


def train(name, width, dtype=torch.bfloat16):
    given = draw(name, (1, 330), dtype, widths=(width, width))
    results(name, given, CPU, dtype, lambda k, v, _: (PackedKV(k, v, offsets([300, 30])), None), True)


def read_pages(name, width, dtype=torch.bfloat16):
    given, table = in_pages(name, dtype, [330], 1, 16, widths=(width, width))
    results(name, given, CPU, dtype, lambda k, v, _: (PagedKV(k, v, table, offsets([330])[1:]), None), False)


def continue_history(name, width, dtype=torch.bfloat16):
    given = with_queries(draw(name, (1, 330), dtype, widths=(width, width)), (slice(None), slice(-70, None)))
    results(name, given, CPU, dtype, lambda k, v, _: (DenseKV(k, v), None), False)


def run():
    continue_history("deltaformer", 64)
    continue_history("wall-all", 64)
    for name in ONE_OF_EACH:
        train(name, 64)
        read_pages(name, 64)


def run_rest():
    for name in ONE_OF_EACH:
        train(name, 128, torch.float16)
        read_pages(name, 256, torch.float32)
    train("deltaformer", 256)
    continue_history("wall-all", 128, torch.float16)
    read_pages("path-gate", 128)
