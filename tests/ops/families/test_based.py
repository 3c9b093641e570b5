"""The polynomial attention of Based and ReBased."""

import pytest
import torch
from torch.testing import assert_close

from fla import ops
from fla.ops import based
from tests.ops.families.support import assert_matches_float64, exact, sample_on
from tests.ops.families.table import BY_NAME


@pytest.mark.parametrize("size", [1, 7, 24])
def test_the_options_of_the_polynomial_ops(size):
    q, k, v = exact(BY_NAME["based"], length=20, K=size).tokens.values()
    c, heads = torch.einsum("bthk,bshk->bhts", q, k), v.transpose(1, 2)
    assert_close(ops.parallel_based(q, k, v, -0.5, False).transpose(1, 2), (1 - c / 2 + c * c / 8).tril() @ heads)
    sums, weights = (c * c).tril() @ heads, (c * c).tril().sum(-1)
    assert_close(ops.parallel_rebased(q, k, v, use_scale=False, return_both=True), (sums, weights))
    assert_close(ops.parallel_rebased(q, k, v, use_normalize=False).transpose(1, 2), sums / size)
    assert_close(ops.parallel_rebased(q, k, v, 0.5, False).transpose(1, 2), sums / (weights[..., None] + 0.5))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["based", "rebased"])
def test_long_sequences_go_by_features(kernel_device, monkeypatch, name):
    monkeypatch.setattr(based, "_LONGEST_QUADRATIC", 64)
    monkeypatch.delattr(based, "_FORWARD")
    assert_matches_float64(name, sample_on(name, kernel_device, H=1, V=48))


def test_polynomial_options_and_grouped_heads(kernel_device):
    def compute(sample):
        q, k, v = sample.tokens.values()
        both = ops.parallel_rebased(q[:, :, :1], k[:, :, :1], v, use_scale=False, return_both=True)
        return ops.parallel_based(q, k, v, -0.5, False), [*both, ops.parallel_rebased(q, k, v, 40.0)]

    assert_matches_float64("based", sample_on("based", kernel_device, batch=2, length=20, K=16, V=16), compute)
