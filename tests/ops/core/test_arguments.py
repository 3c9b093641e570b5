"""Bad input is refused by name."""

import pytest
import torch
import torch.nn.functional as F

from fla.ops.gated_delta_rule import (
    GATED_DELTA_RULE,
    chunk_gated_delta_rule,
    fused_gdn_gate,
    fused_recurrent_gated_delta_rule,
)
from tests.ops.core.cases import FORMS, make

both_forms = pytest.mark.parametrize("function", FORMS.values(), ids=FORMS)


def small(**shape):
    return make("cpu", 6, dtype=torch.float32, keys=8, values=4, **shape)


BAD = [
    ({"q": [1.0]}, TypeError, "`q` must be a tensor"),
    ({"q": torch.zeros(6, 2, 8)}, ValueError, "`q` must have shape"),
    ({"q": torch.zeros(1, 6, 2, 8, dtype=torch.long)}, TypeError, "`q` must have dtype"),
    ({"k": torch.zeros(1, 6, 2, 4)}, ValueError, "`k` must have shape"),
    ({"k": torch.zeros(1, 6, 2, 8).half()}, TypeError, "`k` must have dtype"),
    ({"v": torch.zeros(1, 5, 2, 4)}, ValueError, "`v` must have shape"),
    ({"v": torch.zeros(1, 6, 3, 4)}, ValueError, "`v` has 3 heads"),
    ({"v": torch.zeros(1, 6, 2, 0)}, ValueError, "need heads and channels"),
    ({"v": torch.zeros(1, 6, 2, 4, device="meta")}, ValueError, "`v` is on meta"),
    ({"g": torch.zeros(1, 2, 6)}, ValueError, "`g` must have shape"),
    ({"beta": torch.zeros(1, 6, 1)}, ValueError, "`beta` must have shape"),
    ({"initial_state": torch.zeros(1, 2, 4, 8)}, ValueError, "`initial_state` must have shape"),
    ({"state_v_first": True}, ValueError, "`initial_state` must have shape"),
    ({"scale": torch.ones(())}, TypeError, "`scale` must be a number"),
    ({"cu_seqlens": torch.tensor([0, 3, 6])}, ValueError, r"`initial_state` must have shape \[2,"),
    ({"cu_seqlens": torch.tensor([0.0, 6.0])}, TypeError, "`cu_seqlens` must have dtype"),
    ({"cu_seqlens": torch.tensor([0])}, ValueError, "`cu_seqlens` needs at least two"),
    ({"cu_seqlens": torch.tensor([1, 6])}, ValueError, "`cu_seqlens` must start at 0"),
    ({"cu_seqlens": torch.tensor([0, 7])}, ValueError, "`cu_seqlens` ends at 7"),
    ({"cu_seqlens": torch.tensor([0, 4, 2])}, ValueError, "`cu_seqlens` must not decrease"),
    ({"cu_seqlens": torch.tensor([0, 6]), "cu_seqlens_cpu": torch.tensor([0, 9])}, ValueError, "`cu_seqlens_cpu` ends"),
    ({"cu_seqlens_cpu": torch.tensor([0, 6])}, ValueError, "without `cu_seqlens`"),
    ({"allow_neg_eigval": True}, ValueError, "`allow_neg_eigval` needs"),
    ({"use_gate_in_kernel": True}, ValueError, "needs `A_log`"),
    ({"use_gate_in_kernel": True, "g": None, "A_log": torch.zeros(2)}, ValueError, "needs `g`"),
    ({"use_gate_in_kernel": True, "A_log": torch.zeros(3)}, ValueError, "`A_log` must have shape"),
    ({"use_gate_in_kernel": True, "lower_bound": -1, "dt_bias": torch.zeros(1)}, ValueError, "`dt_bias` must have"),
    ({"use_gate_in_kernel": True, "safe_gate": True, "lower_bound": -6}, ValueError, "-5 <= `lower_bound`"),
    ({"state_v_first": True, "transpose_state_layout": True}, ValueError, "`transpose_state_layout`"),
    ({"head_first": True}, DeprecationWarning, "`head_first=True`"),
    ({"cp_context": object()}, TypeError, "`cp_context`"),
    ({"return_intermediate_states": True, "chunk_size": 0}, ValueError, "`chunk_size`"),
    ({"return_intermediate_states": True, "g": torch.zeros(1, 6, 2).requires_grad_()}, ValueError, "no gradient"),
]


@both_forms
@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_input(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**small() | change)


def test_bad_input_of_one_form():
    with pytest.raises(ValueError, match="`cu_seqlens` needs a batch size of 1"):
        chunk_gated_delta_rule(**small(batch=2), cu_seqlens=torch.tensor([0, 6]))
    with pytest.raises(ValueError, match="`beta` must have shape"):
        chunk_gated_delta_rule(**small() | {"beta": torch.zeros(1, 6, 2, 4)})
    with pytest.raises(ValueError, match="`gk` must have shape"):
        fused_recurrent_gated_delta_rule(**small(), gk=torch.zeros(1, 6, 2, 4))


def test_a_refused_step_leaves_the_state():
    arguments = small()
    state = arguments.pop("initial_state")
    before = state.clone()
    with pytest.raises(ValueError, match="no gradient"):
        GATED_DELTA_RULE.step(**arguments | {"q": arguments["q"].clone().requires_grad_()}, state=state)
    with pytest.raises(ValueError, match="contiguous"):
        GATED_DELTA_RULE.step(**arguments, state=state.mT.contiguous().mT)
    assert torch.equal(state, before)


@both_forms
def test_unknown_keyword_warns_by_name(function):
    with pytest.warns(UserWarning, match="state_v_frist"):
        function(**small(), state_v_frist=True)


@both_forms
@pytest.mark.filterwarnings("error")
def test_tuning_keywords_and_unused_gate_arguments_change_nothing(function):
    arguments = small()
    quiet = {"chunk_size": 16, "disable_recompute": True, "A_log": torch.ones(2), "lower_bound": -1, "safe_gate": True}
    assert torch.equal(function(**arguments, **quiet)[0], function(**arguments)[0])


@both_forms
def test_former_name_of_the_state_layout(function):
    arguments = small(state=False) | {"output_final_state": True}
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        _, state = function(**arguments, transpose_state_layout=True)
    assert torch.equal(state, function(**arguments)[1].mT)


def test_autocast_reconciles_the_dtypes_and_keeps_float32_arithmetic():
    arguments = make("cpu", 70)
    with torch.autocast("cpu", torch.bfloat16):
        o, _ = chunk_gated_delta_rule(**arguments | {"k": arguments["k"].float()})
    assert torch.equal(o, chunk_gated_delta_rule(**arguments)[0])


def test_the_gate_alone():
    g, rate, bias = torch.randn(2, 5, 3).bfloat16(), torch.randn(3), torch.randn(3)
    torch.testing.assert_close(fused_gdn_gate(g, rate, bias), -rate.exp() * F.softplus(g.float() + bias))
