"""KDA's gate and its intermediate states."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fla import ops
from tests.ops.families.case import by_reference
from tests.ops.families.support import exact
from tests.ops.families.table import BY_NAME


def test_the_kda_gate_in_each_form():
    g, A_log, bias = torch.randn(2, 5, 3, 4).bfloat16(), torch.randn(3), torch.randn(12)
    x, rate = g.float() + bias.view(3, 4), A_log.exp()[:, None]
    assert_close(ops.fused_kda_gate(g, A_log, bias), -rate * F.softplus(x))
    assert_close(ops.fused_kda_gate(g.flatten(2), A_log.view(1, 1, 3, 1), 4, g_bias=bias), -rate * F.softplus(x))
    assert_close(ops.fused_kda_gate(g, A_log, bias, lower_bound=-5.0), -5 * (rate * x).sigmoid())
    assert_close(ops.fused_kda_gate(g, None, lower_bound=-2, output_dtype=torch.bfloat16), -2 * g.sigmoid())


def test_kda_reports_the_state_that_enters_each_chunk():
    sample = exact(BY_NAME["kda"])
    _, _, states = ops.chunk_kda(**sample.tokens, initial_state=sample.state[0], return_intermediate_states=True)
    _, (second,) = by_reference(BY_NAME["kda"])(sample.span(0, 64, sample.state))
    assert_close(states, torch.stack([sample.state[0], second], 1))
