"""The options of the Oja rule."""

import pytest
from torch.testing import assert_close

from fla import ops
from tests.ops.families import cases_composed
from tests.ops.families.support import exact
from tests.ops.families.table import BY_NAME


@pytest.mark.parametrize("flag", ["use_q_l2norm", "use_k_l2norm", "use_qk_l2norm_in_kernel"])
@pytest.mark.parametrize("value", [False, True])
def test_oja_with_its_norms_grouped_heads_and_no_gates(flag, value):
    q, k, v, gv, beta = exact(BY_NAME["gated_oja_rule"], length=9).tokens.values()
    given = {"q": 3 * q[:, :, :1], "k": k[:, :, :1]}
    seen = [
        (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() if value and name in flag.split("_")[1] else x)
        for name, x in given.items()
    ]
    wanted = cases_composed.oja([], *(x.expand_as(q) for x in seen), v, 0 * gv, 1 + 0 * beta)[0]
    assert_close(ops.fused_recurrent_gated_oja_rule(**given, v=v, **{flag: value}), (wanted, None))
