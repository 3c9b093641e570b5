"""Compares a module's function with a float64 reference, gradients included."""

import pytest
import torch

from tests.support.compare import HALF, assert_near
from tests.support.tolerances import MODULE_TOLERANCE

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["float32", "half"])


def random(*shape, device="cpu", dtype=torch.float32):
    """A view with NaN before and after it in memory, which a stray read would pick up."""
    size = torch.Size(shape).numel()
    memory = torch.full((size + 128,), torch.nan, device=device, dtype=dtype)
    return memory[64 : 64 + size].view(shape).copy_(torch.randn(shape))


def evaluate(function, inputs, output_gradients=None):
    """Returns the outputs, the gradient of each input by name, and the output gradients used."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    outputs = function(**leaves)
    outputs = [y for y in (outputs if isinstance(outputs, tuple) else (outputs,)) if y is not None]
    output_gradients = output_gradients or [random(*y.shape, device=y.device, dtype=y.dtype) for y in outputs]
    weights = [gradient.to(y) for gradient, y in zip(output_gradients, outputs, strict=True)]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), weights, materialize_grads=True)
    return outputs, dict(zip(leaves, gradients, strict=True)), output_gradients


def assert_matches(function, reference, inputs, output_gradients=None):
    """Holds every result to the tolerance of the coarsest input. Returns the outputs and gradients of `function`."""
    outputs, gradients, output_gradients = evaluate(function, inputs, output_gradients)
    exact = {name: x.detach().cpu().double() for name, x in inputs.items()}
    expected_outputs, expected_gradients, _ = evaluate(reference, exact, output_gradients)
    tolerance = max(MODULE_TOLERANCE[x.dtype] for x in inputs.values())
    for index, (actual, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
        assert_near(actual, expected, tolerance, f"output {index}")
    for name, gradient in gradients.items():
        assert_near(gradient, expected_gradients[name], tolerance, f"gradient of {name}")
    return outputs, gradients


def assert_same_bits(first, second):
    """For two results of `evaluate`."""
    for a, b in zip([*first[0], *first[1].values()], [*second[0], *second[1].values()], strict=True):
        assert torch.equal(a, b)


def random_inputs(device, dtype=torch.float32, **shapes):
    return {name: random(*shape, device=device, dtype=dtype) for name, shape in shapes.items()}
