import pytest
import torch

from fla.modules import GroupLinear


def test_it_is_a_block_diagonal_projection():
    module, x = GroupLinear(8, 6, groups=2).double(), torch.randn(3, 5, 8, dtype=torch.float64)
    module.bias.detach().normal_()
    torch.testing.assert_close(module(x), x @ torch.block_diag(*module.weight.chunk(2)).T + module.bias)


def test_first_values():
    module = GroupLinear(512, 512, groups=2)
    assert module.weight.std().item() == pytest.approx((2 / 5 / 256) ** 0.5, rel=0.02) and not module.bias.any()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="`out_features`"):
        GroupLinear(8, 6, groups=4)
    with pytest.raises(ValueError, match="`x`"):
        GroupLinear(8, 6, groups=2)(torch.ones(3, 6))
