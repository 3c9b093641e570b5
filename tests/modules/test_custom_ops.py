"""The modules under the dispatcher and torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fla.modules.activations import swiglu
from fla.modules.convolution import causal_conv1d, causal_conv1d_update
from fla.modules.norm import rms_norm, rms_norm_gated
from tests.modules.support import evaluate, random
from tests.support.compare import assert_near
from tests.support.op_recorder import OpRecorder
from tests.support.tolerances import MODULE_TOLERANCE


def block(x, taps, weight, state=None, offsets=None):
    y, total = rms_norm(x, weight, residual=x.flip(1), prenorm=True)
    y, final = causal_conv1d(y, taps, None, None, state, state is not None, "silu", cu_seqlens=offsets)
    return swiglu(rms_norm_gated(y, x, weight), total), final


def make_inputs(length, device, packed):
    shapes = {"x": (1, length, 32), "taps": (32, 4), "weight": (32,)} | ({"state": (2, 32, 4)} if packed else {})
    return {name: random(*shape, device=device).clone() for name, shape in shapes.items()}


@pytest.mark.parametrize("packed", [False, True])
def test_every_op_passes_opcheck(kernel_device, packed):
    inputs = make_inputs(5, kernel_device, packed)
    offsets = torch.tensor([0, 2, 5], device=kernel_device) if packed else None
    with OpRecorder() as recorder:
        evaluate(lambda **kw: block(**kw, offsets=offsets), inputs)
        causal_conv1d_update(inputs["x"][0], random(5, 32, 4, device=kernel_device), weight=inputs["taps"])
    assert len({op for op, _ in recorder.calls}) == 7
    for op, args in recorder.calls:
        differentiable = "backward" not in op.name() and "step" not in op.name()
        args = [
            a.detach().clone().requires_grad_(differentiable and a.is_floating_point()) if torch.is_tensor(a) else a
            for a in args
        ]
        if packed == ("convolution" in op.name()) or op.name().endswith("convolution_forward"):
            assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("packed", [False, True])
def test_one_graph_serves_every_length(device, packed):
    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, fullgraph=True, backend=backend)
    for length in (9, 20, 70):
        inputs = make_inputs(length, device, packed)
        offsets = torch.tensor([0, 3, length - 1], device=device) if packed else None

        def call(x, function=compiled, offsets=offsets, **rest):
            torch._dynamo.mark_dynamic(x, 1)
            return function(x, offsets=offsets, **rest)

        outputs, gradients, weights = evaluate(call, inputs)
        expected = evaluate(lambda call=call, **kw: call(function=block, **kw), inputs, weights)
        for actual, wanted in zip([*outputs, *gradients.values()], [*expected[0], *expected[1].values()], strict=True):
            assert_near(actual, wanted, MODULE_TOLERANCE[torch.float32])
    assert backend.frame_count == 1


def test_a_compiled_step_shifts_the_cache_once(device):
    torch.compiler.reset()
    x, cache, taps = (random(*shape, device=device).clone() for shape in [(2, 32), (2, 32, 4), (32, 4)])
    expected = torch.cat([cache[..., 1:], x[..., None]], -1)
    y, _ = torch.compile(causal_conv1d_update, fullgraph=True, backend="aot_eager")(x, cache, weight=taps)
    assert torch.equal(cache, expected)
    assert_near(y, (expected * taps).sum(-1), MODULE_TOLERANCE[torch.float32])


def test_a_second_derivative_of_a_kernel_is_refused(kernel_device):
    x = random(3, 32, device=kernel_device).requires_grad_()
    (gradient,) = torch.autograd.grad(swiglu(x, x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()
