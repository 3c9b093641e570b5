"""The clock of cyclic flow attention, late in a long sequence."""

import torch

from fla import ops
from tests.ops.families.case import Sample, by_op, by_reference
from tests.ops.families.support import assert_matches_reference, chunked, sample_on
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near


def test_a_late_clock_keeps_its_digits():
    case = BY_NAME["cyfa"]
    sample = Sample.of(case, length=2000)
    sample.state[2] += 1e6
    assert_near(by_op(case, ops.chunk_cyfa)(sample)[0], by_reference(case)(sample.map(torch.Tensor.double))[0], 1e-5)


def test_a_late_clock_on_the_kernels(kernel_device):
    sample = sample_on("cyfa", kernel_device, length=130, H=1)
    sample.state[2] += 1e6
    assert_matches_reference(BY_NAME["cyfa"], chunked(BY_NAME["cyfa"]), sample)
