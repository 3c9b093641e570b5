"""Long convolutions, with learned or generated taps."""

import pytest
import torch
import torch.nn.functional as F

from fla import modules
from tests.modules.support import random
from tests.support.compare import assert_near


@pytest.mark.parametrize("length", [4, 9])
@pytest.mark.parametrize("name", ["LongConvolution", "ImplicitLongConvolution"])
def test_long_convolutions(name, length):
    conv, x = getattr(modules, name)(3, 6), random(2, length, 3)
    taps = conv.filter if name == "LongConvolution" else conv.mlp(conv.pos_emb.z[0]).T
    assert_near(conv(x), x + F.conv1d(F.pad(x.mT, (5, 0)), taps.flip(1)[:, None], groups=3).mT, 2e-6)
    with pytest.raises(TypeError, match="packing"):
        conv(x, cu_seqlens=torch.tensor([0, 2, 4]))


def test_the_features_of_the_implicit_convolution_are_flash_linear_attentions():
    z = modules.ImplicitLongConvolution(4, 6, 5).state_dict()["pos_emb.z"]
    assert z[0, 1].tolist() == pytest.approx([0.2, 1, 0.5, 0, -0.866], abs=1e-3)
