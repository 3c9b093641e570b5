"""The fused projections of a training step, against calling each module."""

from functools import partial

import pytest
import torch
from torch import nn

from fla.modules import RMSNorm, ShortConvolution
from fla.modules.fused_blocks import linears, norm_and_input
from fla.state.batch import Batch
from fla.state.eager import EagerState
from tests.modules.support import assert_matches, each_dtype, evaluate, random
from tests.support.compare import assert_near
from tests.support.op_recorder import OpRecorder
from tests.support.tiny_models import tiny_model, tokens
from tests.support.tolerances import MODULE_TOLERANCE
from tests.support.transformers_models import gradients


def step(model, ids):
    """The gradients, and the bytes stored for them."""
    stored = {}

    def note(x):
        stored[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = model(ids, labels=ids).loss
    return gradients(model, loss), sum(stored.values())


@pytest.mark.parametrize(
    "mode", ["float32", *(pytest.param(m, marks=pytest.mark.slow) for m in ("frozen", "autocast"))]
)
def test_the_same_gradients_from_less_memory(kernel_device, mode):
    model, ids = tiny_model(num_hidden_layers=1).to(kernel_device).train(), tokens(2, 5, kernel_device)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(mode != "frozen" or any(part in name for part in ("norm", "up_proj", "k_proj")))
    with torch.autocast(kernel_device.type, torch.float16, enabled=mode == "autocast"):
        found, fused = step(model, ids)
        called, layers = set(), {m for m in model.modules() if isinstance(m, torch.nn.Linear)}
        for linear in layers:
            linear.register_forward_hook(lambda module, *_: called.add(module))
        expected, separate = step(model, ids)
    assert called == layers
    assert_near(found, expected, 5e-3 if mode == "autocast" else 2e-6)
    spared, twice = 32 + 64 + 64, 48  # two norms' outputs and the product; the narrow layers, with their padding
    assert mode != "float32" or separate - fused == 10 * 4 * (spared - twice)


@pytest.mark.slow
def test_they_compile_whole(kernel_device):
    model, ids = tiny_model(num_hidden_layers=1).to(kernel_device).train(), tokens(2, 5, kernel_device)
    compiled = torch.compile(model, backend="inductor" if ids.is_cuda else "aot_eager", fullgraph=True, dynamic=True)
    assert_near(*(gradients(model, run(ids, labels=ids).loss) for run in (compiled, model)), 1e-5)


SHAPES = {"q": (24, 16), "k": (40, 16), "v": (5, 16), "q_taps": (24, 1, 4), "k_taps": (40, 1, 3)}


def draw(rows, length, device, dtype=torch.float32):
    shapes = SHAPES | {"x": (rows, length, 16)}
    return {name: random(*shape, device=device, dtype=dtype) / 2 for name, shape in shapes.items()}


def project(x, bounds=None, change=lambda convolution: None, **weights):
    """Three layers, two with convolutions. In float64 the modules are hooked, so that each is called by itself."""
    modules = [nn.Linear(16, SHAPES[name][0], False) for name in "qkv"]
    modules += [ShortConvolution(24, 4), ShortConvolution(40, 3, activation=None)]
    for module, name in zip(modules, SHAPES, strict=True):
        module._parameters["weight"] = weights[name]
        if x.dtype == torch.float64:
            module.register_forward_hook(lambda *_: None)
    change(modules[-1])
    offsets = None if bounds is None else torch.tensor(bounds, device=x.device)
    return tuple(linears(x, modules[:3], modules[3:], EagerState(Batch(*x.shape[:2], offsets))))


@each_dtype
@pytest.mark.parametrize(("rows", "bounds"), [(2, None), (1, [0, 2, 2, 37])], ids=["dense", "packed with a gap"])
def test_joined_layers_and_convolutions_match_float64(kernel_device, dtype, rows, bounds):
    function, inputs = partial(project, bounds=bounds), draw(rows, 41, kernel_device, dtype)
    outputs, found, upstream = evaluate(function, inputs)
    assert len({y.grad_fn for y in outputs}) == 1
    exact, expected, _ = evaluate(function, {name: x.cpu().double() for name, x in inputs.items()}, upstream)
    for name, x, wanted in zip(
        [*"qkv", *found], [*outputs, *found.values()], [*exact, *expected.values()], strict=True
    ):
        assert_near(x, wanted, 2 * MODULE_TOLERANCE[dtype], name)  # two layers deep


@pytest.mark.parametrize(
    "change",
    [
        lambda convolution: convolution.register_forward_hook(lambda module, args, output: (output[0] + 1, None)),
        lambda convolution: setattr(convolution, "bias", nn.Parameter(torch.ones_like(convolution.weight[:, 0, 0]))),
    ],
    ids=["hook", "bias"],
)
def test_a_convolution_that_does_more_is_called(kernel_device, change):
    inputs = draw(1, 5, kernel_device)
    assert_near(project(**inputs, change=change)[1], project(**inputs)[1] + 1, MODULE_TOLERANCE[torch.float32])


def test_joining_passes_opcheck_and_refuses_a_second_derivative(kernel_device):
    inputs = draw(1, 5, kernel_device)
    with OpRecorder() as recorder:
        evaluate(project, inputs)
    op, args = recorder.calls[-1]
    assert "join" in op.name()
    args = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args)
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
    weight = inputs["q"].requires_grad_()
    (gradient,) = torch.autograd.grad(project(**inputs)[0].square().sum(), weight, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()


@pytest.mark.gpu
@pytest.mark.huge
def test_joined_gradients_past_2_31_elements():
    inputs = draw(1, 512, "cuda", torch.bfloat16)
    _, alone, upstream = evaluate(project, inputs)
    rows = 2**31 // (512 * 80) + 2  # the widths are padded to 80

    def behind_zeros(x):
        return torch.cat([x.new_zeros(rows - 1, *x.shape[1:]), x])

    _, found, _ = evaluate(project, inputs | {"x": behind_zeros(inputs["x"])}, [*map(behind_zeros, upstream)])
    for name, gradient in (found | {"x": found["x"][-1:]}).items():
        assert_near(gradient, alone[name], MODULE_TOLERANCE[torch.bfloat16], name)


@each_dtype
def test_a_norm_adds_the_gradient_that_goes_round_it(kernel_device, dtype):
    def fused(x, weight):
        norm = RMSNorm(48, eps=1e-5)
        norm._parameters["weight"] = weight
        y, passed = norm_and_input(norm, x)
        assert passed.grad_fn is y.grad_fn
        return y, passed

    draw = partial(random, device=kernel_device, dtype=dtype)
    inputs = {"x": draw(2, 7, 48), "weight": draw(48)}
    assert_matches(fused, lambda x, weight: (torch.rms_norm(x, [48], weight, 1e-5), x), inputs)


@pytest.mark.parametrize("count", [0, 1, 600])
def test_partial_sums_of_any_count(kernel_device, count):
    from fla.kernels.common.rowwise import sum_rows

    parts, total = random(count, 45, device=kernel_device), random(45, device=kernel_device)
    sum_rows(parts.mul_(100).round_(), total)  # whole numbers, whose sum is exact in any order
    assert torch.equal(total, parts.sum(0))
