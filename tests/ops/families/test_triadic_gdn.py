"""The kernel for two slices. The table's case has three."""

from dataclasses import replace

import pytest
import torch

from tests.ops.families.case import Sample
from tests.ops.families.cases_cells import cube, triads
from tests.ops.families.support import assert_matches_reference, chunked, on
from tests.ops.families.table import BY_NAME

CASE = replace(BY_NAME["triadic_gdn"], tokens=lambda d: triads(d, 2) | {"g": d.decay(2)}, state=lambda d: cube(d, 2))


@pytest.mark.parametrize(
    "sizes",
    [
        {"K": 24, "V": 72, "H": 1, "length": 90, "offsets": [0, 70, 70, 90]},
        pytest.param({"K": 128, "V": 128, "H": 2, "length": 208, "batch": 2}, marks=pytest.mark.gpu),
    ],
    ids=["packed", "dense"],
)
def test_two_slices(kernel_device, sizes):
    assert_matches_reference(CASE, chunked(CASE), on(kernel_device, Sample.of(CASE, dtype=torch.bfloat16, **sizes)))
