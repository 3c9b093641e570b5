"""Projections that are split along their inputs, against float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import assert_near
from tests.support.tolerances import MODULE_TOLERANCE


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "dtype", "is_bare"),
    [
        (33, 20, 3076, torch.float32, False),
        pytest.param(64, 1024, 3584, torch.bfloat16, False, marks=pytest.mark.gpu),
        pytest.param(40, 1000, 4500, torch.float16, True, marks=pytest.mark.gpu),
    ],
)
def test_the_splits_add_up(tokens, outputs, inputs, dtype, is_bare, kernel_device):
    from fla.kernels.decoding import projection, split_k, tiles
    from fla.utils import hardware

    shapes = (tokens, inputs), (outputs, inputs), (outputs,), (tokens, outputs)
    x, weight, bias, residual = (torch.randn(shape, device=kernel_device).to(dtype) for shape in shapes)
    weight *= inputs**-0.5
    if is_bare:
        wanted, bias, residual = F.linear(x.double(), weight.double()), None, None
    else:
        wanted = residual.double() + 0.5 * F.linear(x.double(), weight.double(), bias.double())
    split = tiles.split_inputs(hardware.gpu(x.device), tokens, outputs, inputs, dtype.itemsize)
    found = split_k.project_in_splits(projection.Part(x, weight, bias), *split, residual, 0.5)
    assert found.dtype == dtype
    assert_near(found, wanted, MODULE_TOLERANCE[dtype])
