"""The hyper-connection ops against sums written out in float64."""

import pytest
import torch

from fla.ops.hc import fused_hc_post, fused_hc_pre, naive_hc_post, naive_hc_pre
from tests.support.compare import assert_near
from tests.support.tolerances import MODULE_TOLERANCE


def pre(x, weights):
    return sum(weights[..., i, None] * x[..., i, :] for i in range(x.shape[-2]))


def post(x, branch, weights, mixing=None):
    streams = [x[..., i, :] if mixing is None else pre(x, mixing[..., i, :]) for i in range(x.shape[-2])]
    return torch.stack([stream + weights[..., i, None] * branch for i, stream in enumerate(streams)], -2)


def draw(kind, device, dtype, streams, width):
    x, branch = (torch.randn(2, 2, *shape, device=device).to(dtype) for shape in ((streams, width), (width,)))
    weights, mixing = torch.randn(2, 2, streams, device=device), torch.randn(2, 2, streams, streams, device=device)
    return {"pre": (x, weights), "post": (x, branch, weights), "mixed": (x, branch, weights, mixing)}[kind]


def with_gradients(function, inputs, dy):
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = function(*leaves)
    return [y, *torch.autograd.grad(y, leaves, dy.to(y))]


@pytest.mark.parametrize("kind", ["pre", "post", "mixed"])
@pytest.mark.parametrize(("dtype", "streams", "width"), [(torch.bfloat16, 4, 1280), (torch.float32, 3, 37)], ids=str)
def test_against_float64(device, kind, dtype, streams, width):
    inputs = draw(kind, device, dtype, streams, width)
    fused, formula = (fused_hc_pre, pre) if kind == "pre" else (fused_hc_post, post)
    dy = torch.randn_like(formula(*inputs)).to(dtype)
    found, wanted = with_gradients(fused, inputs, dy), with_gradients(formula, [x.double() for x in inputs], dy)
    assert [x.dtype for x in found] == [dtype, *(x.dtype for x in inputs)]
    for index, (actual, exact) in enumerate(zip(found, wanted, strict=True)):
        assert_near(actual, exact, MODULE_TOLERANCE[actual.dtype], str(index))


def test_one_graph_and_no_tokens(device):
    def both(x, branch, weights, mixing):
        return fused_hc_pre(fused_hc_post(fused_hc_post(x, branch, weights), branch, weights, mixing), weights)

    inputs, dy = draw("mixed", device, torch.float32, 3, 37), torch.randn(2, 2, 37)
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, inputs, dy), with_gradients(both, inputs, dy))
    assert both(*(x[:, :0] for x in inputs)).shape == (2, 0, 37)


@pytest.mark.parametrize("function", [fused_hc_post, naive_hc_post, fused_hc_pre, naive_hc_pre])
def test_a_bad_tensor_is_named(function):
    is_pre = "pre" in function.__name__
    names, inputs = (
        ("x", "pre") if is_pre else ("x", "branch", "post", "mixing"),
        draw("mixed", "cpu", torch.float32, 3, 5),
    )
    arguments = dict(zip(names, inputs[::2] if is_pre else inputs, strict=True))
    for name, x in arguments.items():
        with pytest.raises(ValueError, match=f"`{name}`"):
            function(**arguments | {name: x.flatten()})
