"""Packing, strides and splitting a sequence change no result."""

from itertools import pairwise

import pytest
import torch

from fla.ops.gated_delta_rule import (
    GATED_DELTA_RULE,
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
    naive_chunk_gated_delta_rule,
    naive_recurrent_gated_delta_rule,
)
from tests.ops.core.cases import FORMS, as_a_layer_calls, assert_matches_token_loop, make
from tests.ops.core.reference import expected, results
from tests.support.compare import assert_near
from tests.support.tolerances import OP_TOLERANCE

PER_TOKEN = ("q", "k", "v", "g", "beta")
both_forms = pytest.mark.parametrize("function", FORMS.values(), ids=FORMS)


def tokens(arguments, start, end):
    return {name: arguments[name][:, start:end] for name in PER_TOKEN}


def test_packed_equals_separate(device):
    offsets = [0, 64, 65, 65, 200]
    arguments = make(device, 200, offsets=offsets)
    o, states = chunk_gated_delta_rule(**arguments, output_final_state=True)
    for n, (start, end) in enumerate(pairwise(offsets)):
        first = arguments["initial_state"][n : n + 1]
        alone, state = chunk_gated_delta_rule(
            **tokens(arguments, start, end), initial_state=first, output_final_state=True
        )
        torch.testing.assert_close(o[:, start:end], alone)
        torch.testing.assert_close(states[n : n + 1], state)


def test_more_sequences_than_one_search_step(kernel_device):
    offsets = [0, *torch.randint(0, 40, (130,)).sort().values.tolist(), 110]
    assert_matches_token_loop(chunk_gated_delta_rule, make(kernel_device, 110, heads=1, offsets=offsets))


@both_forms
def test_split_equals_whole(device, function):
    arguments = make(device, 70, dtype=torch.float32)
    whole, last = function(**arguments, output_final_state=True)
    first, state = function(**arguments | tokens(arguments, 0, 33), output_final_state=True)
    second, state = function(**tokens(arguments, 33, 70), initial_state=state, output_final_state=True)
    assert_near(torch.cat([first, second], 1), whole, 1e-5)
    assert_near(state, last, 1e-5)


def test_stepping_gives_the_bits_of_a_packed_recurrent_call(kernel_device):
    arguments = as_a_layer_calls(make(kernel_device, 9, offsets=[0, 4, 9]))
    o, last = fused_recurrent_gated_delta_rule(**arguments, output_final_state=True)
    state = arguments.pop("initial_state")[1:].clone()
    del arguments["cu_seqlens"]
    stepped = [GATED_DELTA_RULE.step(**arguments | tokens(arguments, t, t + 1), state=state) for t in range(4, 9)]
    assert torch.equal(torch.cat(stepped, 1), o[:, 4:])
    assert torch.equal(state, last[1:])


def test_step_into_another_state_leaves_the_first(device):
    arguments = make(device, 3)
    wanted, state = expected(arguments), arguments.pop("initial_state")
    before, after = state.clone(), torch.empty_like(state)
    o = GATED_DELTA_RULE.step(**arguments, state=state, output_state=after)
    assert torch.equal(state, before)
    assert_near(o, wanted["o"], OP_TOLERANCE[torch.bfloat16])
    assert_near(after, wanted["state"], 1e-5)


@both_forms
@pytest.mark.parametrize("shape", [{"length": 0}, {"length": 0, "offsets": [0, 0, 0]}, {"batch": 0}], ids=str)
def test_nothing_to_do(device, function, shape):
    arguments = make(device, **shape)
    found = results(function, arguments)
    assert found["o"].shape == arguments["v"].shape
    assert torch.equal(found["state"], arguments["initial_state"])
    assert found["dinitial_state"].shape == arguments["initial_state"].shape


@both_forms
def test_unused_tail_is_zero(device, function, monkeypatch):
    arguments = as_a_layer_calls(make(device, 200, offsets=[0, 50, 100]))
    for name in PER_TOKEN:
        arguments[name][:, 100:] = torch.nan
    short = results(function, arguments | tokens(arguments, 0, 100))
    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda *args, **kwargs: empty_like(*args, **kwargs).fill_(torch.nan))
    found = results(function, arguments)
    assert torch.equal(found["o"][:, :100], short["o"])
    for name in ("o", *(f"d{name}" for name in PER_TOKEN)):
        assert not found[name][:, 100:].any(), name
    assert all(value.isfinite().all() for value in found.values())


@both_forms
def test_strided_and_misaligned_inputs(device, function):
    arguments = make(device, 20, batch=2)
    views = {name: x.mT.contiguous().mT for name, x in arguments.items()}
    views["k"] = torch.cat([arguments["k"].new_zeros(1), arguments["k"].flatten()])[1:].view_as(arguments["k"])
    strided = results(function, views)
    for name, value in results(function, arguments).items():
        assert_near(strided[name], value, 1e-6, name)


def test_a_gradient_through_one_result_only(device):
    arguments = make(device, 70, dtype=torch.float32)
    for which in (0, 1):
        gradients = []
        for function, dtype in ((chunk_gated_delta_rule, torch.float32), (naive_chunk_gated_delta_rule, torch.float64)):
            leaves = {name: x.to(dtype).detach().requires_grad_() for name, x in arguments.items()}
            function(**leaves, output_final_state=True)[which].sum().backward()  # an expanded gradient
            gradients.append(leaves["k"].grad)
        assert_near(*gradients, 1e-5)


@both_forms
def test_inputs_are_left_alone(device, function):
    arguments = make(device, 10)
    before = {name: x.clone() for name, x in arguments.items()}
    assert function(**arguments)[1] is None
    results(function, arguments)
    assert all(torch.equal(x, before[name]) for name, x in arguments.items())


@both_forms
@pytest.mark.parametrize("offsets", [None, [0, 20, 20, 70]], ids=["dense", "packed"])
def test_intermediate_states(device, function, offsets):
    arguments = make(device, 70, offsets=offsets)
    *_, states = function(**arguments, return_intermediate_states=True, chunk_size=32)
    wanted = []
    for first, (start, end) in zip(arguments["initial_state"], pairwise(offsets or [0, 70]), strict=True):
        for stop in range(start, end, 32):
            part = tokens(arguments, start, stop) | {"initial_state": first[None]}
            wanted.append(expected(part)["state"][0] if stop > start else first.double())
    assert states.dtype == torch.bfloat16
    assert_near(states, torch.stack(wanted)[None], OP_TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("function", [naive_chunk_gated_delta_rule, naive_recurrent_gated_delta_rule])
def test_naive_forms(function):
    assert_matches_token_loop(function, make("cpu", 70, dtype=torch.float32))
