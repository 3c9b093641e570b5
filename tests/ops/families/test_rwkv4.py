"""RWKV-4 with large keys."""

import pytest
import torch

from tests.ops.families.case import Sample, by_reference, results
from tests.ops.families.support import chunked, on
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near


@pytest.mark.parametrize("size", [100, 1e30])
def test_rwkv4_does_not_overflow(device, size):
    case = BY_NAME["rwkv4"]
    sample = Sample.of(case, length=20, K=3)
    sample.tokens["k"] *= size / 2
    sample.tokens["k"][:, 7] = -torch.inf
    actual = results(chunked(case), on(device, sample))
    assert all(x.isfinite().all() for x in actual.values())
    if size == 100:
        wanted = by_reference(case)(sample.map(torch.Tensor.double))[0]
    else:  # only the largest key so far counts
        winner = sample.tokens["k"].cummax(1).indices
        p, q, _ = sample.state[0].unbind(1)
        wanted = sample.tokens["v"].gather(1, winner).where(sample.tokens["k"].gather(1, winner) > 0, p / q)
    assert_near(actual["o"], wanted, 1e-5)
