"""The parallel form of simple GLA, and of retention, which is built on it."""

import pytest
import torch
from torch.testing import assert_close

from fla import ops
from tests.ops.families.support import exact
from tests.ops.families.table import BY_NAME


@pytest.mark.parametrize("name", ["simple_gla", "retention"])
def test_the_parallel_forms_give_their_weights(name):
    tokens, parallel = exact(BY_NAME[name], batch=2).tokens, getattr(ops, f"parallel_{name}")
    o, weights = parallel(**tokens, output_attentions=True)
    assert_close(o, getattr(ops, f"chunk_{name}")(**tokens)[0])
    assert_close(torch.einsum("bhts,bshv->bthv", weights, tokens["v"]), o)
    assert not weights.triu(1).any() and parallel(**tokens)[1] is None
