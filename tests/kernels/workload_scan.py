"""Launches each kernel of the elementwise scans, for `tests.support.ahead_of_time`."""

import torch

from fla.modules.l2norm import l2norm
from tests.ops.families.case import Sample, results
from tests.ops.families.scans import SCANS, SOFTMAX
from tests.ops.families.support import chunked


def run():
    for case in SCANS:
        if case.name != "atk":  # the normalised one is the same kernel with more to do
            results(chunked(case), Sample.of(case, length=600, offsets=[0, 600], dtype=torch.bfloat16, K=128))
    results(chunked(SOFTMAX), Sample.of(SOFTMAX, length=100, H=8, K=128))  # it fetches ahead
    l2norm(torch.zeros(4, 128, requires_grad=True)).sum().backward()
