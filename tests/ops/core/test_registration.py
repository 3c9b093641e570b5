"""The ops under torch.library's checks and torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fla.kernels.args import Inputs, Options
from fla.ops.core import library
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from tests.ops.core.cases import FORMS, as_a_layer_calls, make
from tests.ops.core.reference import results


@pytest.mark.parametrize("op", ["chunk", "recurrent", "step"])
@pytest.mark.parametrize("keep_state", [True, False])
def test_opcheck(device, op, keep_state):
    given = as_a_layer_calls(make(device, 3, heads=1, offsets=[0, 1, 3]))
    names = ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "initial_state")
    x = Inputs(*(given[name].requires_grad_(op != "step") for name in names), given["cu_seqlens"])
    options = Options(True, 0.125, True, "softplus", 0.0, 1.0, True, keep_state or op == "step")
    first = {"chunk": (), "recurrent": (None, None), "step": (torch.zeros_like(x.state), None)}[op]
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    # The last check compares values, and the workspaces have unused slots. The test below compares compiled results.
    checks += [] if op == "chunk" else ["test_aot_dispatch_dynamic"]
    torch.library.opcheck(getattr(library, op).op, (*first, *x, *options), test_utils=checks)


@pytest.mark.parametrize("function", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_one_graph_for_all_lengths(device, function, packed):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for length in (5, 70, 130) if function is chunk_gated_delta_rule else (5, 7):
        offsets = [0, 1, 2, length] if packed else None
        arguments = as_a_layer_calls(make(device, length, heads=1, offsets=offsets))
        found = results(compiled, arguments)
        assert all(torch.equal(found[name], value) for name, value in results(function, arguments).items())
    assert counter.frame_count == 1


def test_second_derivative_is_refused():
    arguments = make("cpu", 5, dtype=torch.float32)
    q = arguments["q"].requires_grad_()
    (dq,) = torch.autograd.grad(chunk_gated_delta_rule(**arguments)[0].square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match=r"recurrence_backward.*no autograd formula"):
        dq.sum().backward()


@pytest.mark.parametrize("function", FORMS.values(), ids=FORMS)
def test_the_results_may_be_written_to(device, function):
    arguments = make(device, 5)
    wanted = results(function, arguments)
    found = results(lambda **given: [x.mul_(2) for x in function(**given)], arguments)
    assert all(torch.equal(found[name], 2 * value) for name, value in wanted.items())
