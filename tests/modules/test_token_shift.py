"""The previous token minus this one."""

import torch
import torch.nn.functional as F

from fla import modules
from tests.modules.support import random
from tests.support.compare import assert_near


def test_token_shift_as_an_autograd_function():
    x = random(2, 3, 4)
    y, cache = modules.TokenShift.apply(x, None, None, True)
    assert_near(y, F.pad(x, (0, 0, 1, -1)) - x, 1e-6)
    assert torch.equal(cache, x[:, -1])
