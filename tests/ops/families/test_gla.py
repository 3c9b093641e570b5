"""GLA's decays on the keys and on the values."""

import pytest
import torch
from torch.testing import assert_close

from fla import ops
from tests.ops.core.reference import token_loop
from tests.ops.families.support import exact
from tests.ops.families.table import BY_NAME


@pytest.mark.parametrize("names", [("gk", "gv"), ("gv",), ()], ids=str)
def test_gla_with_a_decay_on_either_side(names):
    q, k, v, g = exact(BY_NAME["gla"], length=9).tokens.values()
    decays = {name: {"gk": g, "gv": -torch.rand_like(v)}[name] for name in names}
    assert_close(
        ops.fused_recurrent_gla(q, k, v, **decays, output_final_state=True), token_loop(q, k, v, erase=False, **decays)
    )
