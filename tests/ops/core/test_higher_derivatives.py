"""Ops that leave their kernels for what only PyTorch can differentiate. In float64 they never use the kernels."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from fla.ops import chunk_ttt_linear
from fla.ops.core import online_kernels
from tests.ops.families.case import results
from tests.ops.families.support import assert_same_results, chunked, packing, sample_on
from tests.ops.families.table import BY_NAME
from tests.ops.softmax import cases as softmax
from tests.support.compare import assert_near
from tests.support.tolerances import OP_TOLERANCE

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")

ONLINE = ("momentum_delta_rule", "titans", "ttt")
SOFTMAX = ("attn-all", "forgetting", "path", "wall-all", "parallax-window", "stick")


def online_sample(name, device):
    layout = packing(BY_NAME[name], [0, 1, 5])
    return sample_on(name, device, **{"dtype": torch.float32, "length": 5, "H": 1, "K": 20, "V": 12} | layout)


def online(name, device):
    """The sum of squares of all results as a function of a list of all tensors, and that list."""
    sample, inputs = online_sample(name, device), []
    sample.map(inputs.append)

    def loss(tensors):
        remaining = iter(tensors)
        o, state = chunked(BY_NAME[name])(sample.map(lambda _: next(remaining)))
        return sum(x.square().sum() for x in (o, *state))

    return loss, inputs


def attention(name, device, length=5):
    """As `online`, in float16, since float32 does not reach these kernels."""
    case = softmax.BY_NAME[name]
    given = {name: x.to(device, torch.float16) for name, x in case.inputs(1, length).items()}
    indexer = {name: given.pop(name) for name in list(given) if name.endswith("_idx")}  # which has no gradient

    def loss(tensors):
        return sum(x.double().square().sum() for x in case.run(indexer | dict(zip(given, tensors, strict=True))))

    return loss, list(given.values())


def reverse_twice(loss, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    first = torch.autograd.grad(loss(leaves), leaves, create_graph=True)
    return *first, *torch.autograd.grad(sum(dx.sum() for dx in first), leaves)


def dual_tensors(loss, inputs):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(loss([forward_ad.make_dual(x, x.clone()) for x in inputs])).tangent]


def jvp(loss, inputs):
    return func.jvp(loss, (inputs,), (inputs,))


def grad_of_grad(loss, inputs):
    return func.grad(lambda x: sum(dx.sum() for dx in func.grad(loss)(x)))(inputs)


def assert_as_in_float64(derivative, loss, inputs):
    pairs = zip(derivative(loss, inputs), derivative(loss, [x.double() for x in inputs]), strict=True)
    for found, wanted in pairs:
        assert_near(found, wanted, OP_TOLERANCE[inputs[0].dtype])


@pytest.mark.parametrize("derivative", [reverse_twice, dual_tensors, jvp, grad_of_grad])
@pytest.mark.parametrize("name", ONLINE)
def test_an_online_op(kernel_device, name, derivative):
    assert_as_in_float64(derivative, *online(name, kernel_device))


@pytest.mark.parametrize("derivative", [reverse_twice, dual_tensors, jvp])
@pytest.mark.parametrize("name", SOFTMAX)
def test_a_softmax_op(kernel_device, name, derivative):
    assert_as_in_float64(derivative, *attention(name, kernel_device))


@pytest.mark.parametrize("derivative", [reverse_twice, dual_tensors, jvp])
@pytest.mark.parametrize("name", ["attn", "attn-window", "nsa", "moba", "dsa", "deltaformer"])
def test_an_op_that_needs_the_math_backend_of_sdpa(kernel_device, name, derivative):
    with sdpa_kernel(SDPBackend.MATH):
        assert_as_in_float64(derivative, *attention(name, kernel_device, length=17))


def test_a_vectorized_hessian(kernel_device):
    def hessian(loss, inputs):
        return [torch.autograd.functional.hessian(lambda q: loss([q, *inputs[1:]]), inputs[0], vectorize=True)]

    assert_as_in_float64(hessian, *online("ttt", kernel_device))


def test_one_tensor_as_two_inputs_and_an_output_written_in_place(kernel_device):
    sample = online_sample("ttt", kernel_device)
    k, v, w, b = (sample.arguments()[name] for name in "kvwb")

    def loss(tensors):
        k, v, w, b = tensors
        return chunk_ttt_linear(k, k, v + k, w, b, 0.01, eps=0.1)[0].mul_(2).square().sum()

    assert_as_in_float64(reverse_twice, loss, [k, v, w, b])


@pytest.mark.parametrize("name", ["momentum_delta_rule", "ttt"])
def test_a_tensor_as_scale_has_a_gradient(kernel_device, name):
    case, sample = BY_NAME[name], online_sample(name, kernel_device)
    sample.shared["scale"] = torch.tensor(0.7, device=kernel_device)
    found, wanted = results(chunked(case), sample), results(chunked(case), sample, torch.float64)
    assert found["dscale"] != 0
    assert_same_results(case, found, wanted, torch.float32)


@pytest.mark.parametrize("name", ONLINE)
def test_first_derivatives_stay_on_the_kernels(kernel_device, monkeypatch, name):
    calls, backward = [], online_kernels._BACKWARD
    monkeypatch.setattr(online_kernels, "_BACKWARD", lambda *inputs: calls.append(name) or backward(*inputs))
    monkeypatch.setattr(f"fla.ops.{name}.scan", lambda *_: pytest.fail("the PyTorch path ran"))
    results(chunked(BY_NAME[name]), online_sample(name, kernel_device))
    assert calls == [name]
