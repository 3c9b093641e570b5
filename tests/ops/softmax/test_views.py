"""The kernels of every softmax op take views with any strides, and give the bits that they give for copies."""

import pytest
import torch

from tests.ops.softmax.cases import BY_NAME
from tests.ops.softmax.layouts import offsets
from tests.support.compare import HALF

FAST = ["moba", "dsa"]
SLOW = ["attn-all", "forgetting", "path", "nsa", "nsa-leading", "deltaformer", "wall-all", "parallax", "stick"]


def strided(x):
    """The same values in every second element, from an address that is not aligned."""
    return torch.stack([torch.zeros_like(x), x], -1)[..., 1]


@pytest.mark.parametrize("name", [*FAST, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_strided_inputs_offsets_and_gradients(name, kernel_device):
    case = BY_NAME[name]
    given = {key: x.to(kernel_device, HALF if x.is_floating_point() else None) for key, x in case.inputs(1, 22).items()}

    def results(lay_out):
        inputs = {key: lay_out(x).requires_grad_(x.is_floating_point()) for key, x in given.items()}
        o = case.run(inputs, cu_seqlens=lay_out(offsets([18, 4], kernel_device)))[0]
        leaves = [x for x in inputs.values() if x.requires_grad]
        return o, torch.autograd.grad(o, leaves, lay_out(o.detach()), materialize_grads=True)

    torch.testing.assert_close(results(strided), results(torch.clone), rtol=0, atol=0)
