"""L2 normalisation of strided rows, a zero row among them."""

import pytest
import torch

from fla.modules.l2norm import l2norm
from tests.ops.families import cases_scan
from tests.support.compare import assert_near


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 5e-3)], ids=str)
def test_unit_rows(device, dtype, tolerance):
    wide = torch.randn(2, 9, 3, 50, device=device).to(dtype)
    wide[0, 0] = 0
    x, upstream = wide[..., :20].requires_grad_(), wide[..., 20:40]
    exactly = x.detach().double().requires_grad_()
    y, wanted = l2norm(x), cases_scan.unit(exactly)
    assert_near(y, wanted, tolerance)
    assert_near(torch.autograd.grad(y, x, upstream)[0], torch.autograd.grad(wanted, exactly, upstream)[0], tolerance)
