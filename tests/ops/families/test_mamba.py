"""Mamba's selective scan."""

from dataclasses import replace

from tests.ops.families.case import Sample
from tests.ops.families.support import assert_matches_reference, chunked, on
from tests.ops.families.table import BY_NAME


def test_mamba_without_a_skip_and_with_strong_decay(device):
    case = BY_NAME["mamba"]
    sample = Sample.of(case, length=20, K=3)
    sample.tokens["delta"] += 2
    assert_matches_reference(case, chunked(case), on(device, replace(sample, shared={"A": sample.shared["A"] - 2})))
