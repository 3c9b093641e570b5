"""The options and the state of the two preconditioned rules."""

from dataclasses import replace

import pytest
import torch

import fla.ops
from fla.ops.precond_gated_delta_rule import PRECOND_GATED_DELTA_RULE
from fla.ops.precond_kda import PRECOND_KDA
from tests.ops.families import cases_scan
from tests.ops.families.case import by_op, by_reference
from tests.ops.families.support import exact
from tests.ops.families.table import BY_NAME


def test_precond_kda_can_leave_the_norms_alone():
    case = cases_scan.NAIVE[-1]
    sample = exact(case, length=9)
    plain = replace(sample, shared=sample.shared | {"use_qk_l2norm_in_kernel": False})
    torch.testing.assert_close(by_op(case, fla.ops.chunk_precond_kda)(plain), by_reference(case)(sample))


@pytest.mark.filterwarnings("error")
def test_precond_defaults_and_transposed_state():
    case = BY_NAME["precond_gated_delta_rule"]
    sample = exact(case, length=9)
    q, k, v, g, beta, g_atk, _ = sample.tokens.values()
    matrix, moments = sample.state
    scale = torch.tensor([-0.2], dtype=torch.float64)
    o, state = cases_scan.precond(sample.state, q, k, v, g, beta, 0 * g_atk, 0 * g_atk + 1, log_atk_scale=scale)
    actual = fla.ops.fused_recurrent_precond_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta=beta,
        initial_state=matrix.mT,
        initial_A_state=moments,
        output_final_state=True,
        transpose_state_layout=True,
    )
    torch.testing.assert_close(actual, (o, state[0].mT, state[1]))
    assert fla.ops.chunk_precond_gated_delta_rule(**sample.tokens)[1:] == (None, None)


@pytest.mark.parametrize(
    ("name", "recurrence"), [("precond_gated_delta_rule", PRECOND_GATED_DELTA_RULE), ("precond_kda", PRECOND_KDA)]
)
def test_precond_state_is_a_pair_for_layers(name, recurrence):
    sample = exact(BY_NAME[name], length=2)
    wanted = by_reference(BY_NAME[name])(sample)
    inputs = [sample.tokens.pop(key) for key in ("q", "k", "v", "g", "beta")]
    for form in (recurrence.chunk, recurrence.recurrent):
        actual = form(*inputs, **sample.arguments(), initial_state=tuple(sample.state), output_final_state=True)
        torch.testing.assert_close(actual, wanted)
