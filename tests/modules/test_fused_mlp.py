"""The gated MLP on Hopper's kernels, against float64. Without a GPU they run in the emulator."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fla
from fla.kernels.common import triton_internals
from fla.modules import GatedMLP, RMSNorm, fused_mlp
from fla.modules.activations import GATES
from fla.modules.fused_mlp import gated_mlp
from fla.utils import hardware
from tests.modules.support import evaluate, random
from tests.support import gluon_emulator
from tests.support.compare import assert_near
from tests.support.patched_hybrids import tiny_hybrid
from tests.support.tolerances import MODULE_TOLERANCE

TOLERANCE = 3 * MODULE_TOLERANCE[torch.bfloat16]  # three layers deep
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@pytest.fixture
def launches(kernel_device, monkeypatch):
    """The names of the Hopper kernels that ran. Two SMs make each program take several tiles."""
    kernels, real = pytest.importorskip("fla.kernels.nn.gated_matmul"), hardware.gpu(kernel_device)
    on_gpu = kernel_device.type == "cuda"
    if not triton_internals.has_gluon() or (on_gpu and not real.gluon):
        pytest.skip("needs a Hopper GPU and a checked release of Triton")
    launch, seen = kernels.launch if on_gpu else gluon_emulator.launch, []

    def listed(kernel, *arguments, **constants):
        seen.append(kernel.__name__)
        launch(kernel, *arguments, **constants)

    monkeypatch.setattr(kernels, "launch", listed)
    monkeypatch.setattr(hardware, "gpu", lambda device: real._replace(sms=2, gluon=True))
    return seen


def draw(device, tokens=5, depth=16, width=24, dtype=torch.bfloat16):
    shapes = dict(zip(PROJECTIONS, [(width, depth), (width, depth), (depth, width)], strict=True))
    weights = {name: random(*shape, device=device, dtype=dtype) / shape[1] ** 0.5 for name, shape in shapes.items()}
    return weights | {"x": random(2, tokens, depth, device=device, dtype=dtype)}


def module_of(weights):
    mlp = GatedMLP(weights["up_proj"].shape[1], intermediate_size=weights["up_proj"].shape[0])
    for name in PROJECTIONS:
        getattr(mlp, name)._parameters["weight"] = weights[name]
    return mlp


def plain(x, gate_proj, up_proj, down_proj, activation="silu"):
    return F.linear(GATES[activation](F.linear(x, gate_proj)) * F.linear(x, up_proj), down_proj)


def check(function, reference, inputs):
    outputs, found, upstream = evaluate(function, inputs)
    exact, expected, _ = evaluate(reference, {name: x.cpu().double() for name, x in inputs.items()}, upstream)
    assert_near(outputs[0], exact[0], TOLERANCE)
    assert found.keys() == expected.keys()
    for name in found:
        assert_near(found[name], expected[name], TOLERANCE, name)


@pytest.mark.parametrize(
    ("tokens", "depth", "width"),
    [(150, 136, 200), (600, 8, 72), (1, 400, 8)],
    ids=["ragged tiles", "two bands", "round the ring"],
)
def test_matches_float64(kernel_device, launches, tokens, depth, width):
    check(lambda x, **weights: module_of(weights)(x), plain, draw(kernel_device, tokens, depth, width))
    assert launches == ["gated_matmul_forward", "gated_matmul_backward"]


@pytest.mark.gpu
def test_a_large_model_matches_float64(kernel_device):
    """Every SM takes many tiles. The later calls are replayed, and a race would change their bits."""
    inputs = draw(kernel_device, 4100, 1024, 2816)
    outputs, found, upstream = evaluate(lambda x, **weights: module_of(weights)(x), inputs)
    exact, expected, _ = evaluate(plain, {name: x.double() for name, x in inputs.items()}, upstream)
    assert_near(outputs[0], exact[0], TOLERANCE)
    for name in inputs:
        assert_near(found[name], expected[name], TOLERANCE, name)
    for _ in range(20):
        again = evaluate(lambda x, **weights: module_of(weights)(x), inputs, upstream)
        torch.testing.assert_close(again[:2], (outputs, found), rtol=0, atol=0)


def test_another_activation(kernel_device, launches):
    def fused(x, **weights):
        return gated_mlp(x, *(getattr(module_of(weights), name) for name in PROJECTIONS), "gelu_tanh")

    check(fused, partial(plain, activation="gelu_tanh"), draw(kernel_device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "autocast"])
def test_with_its_norm_and_residual(kernel_device, launches, dtype):
    def fused(x, residual, gain, **weights):
        norm = RMSNorm(16, eps=1e-5)
        norm._parameters["weight"] = gain
        with torch.autocast(x.device.type, torch.bfloat16, enabled=dtype == torch.float32):
            output = module_of(weights).after_norm(norm, x.bfloat16(), residual)
        assert output.dtype == dtype
        return output

    def reference(x, residual, gain, **weights):
        return x + residual + plain(torch.rms_norm(x + residual, [16], gain, 1e-5), **weights)

    more = {"residual": random(2, 5, 16, device=kernel_device, dtype=dtype), "gain": random(16, device=kernel_device)}
    check(fused, reference, draw(kernel_device, dtype=dtype) | more)
    assert len(launches) == 2


@pytest.mark.parametrize("trained", ["x", "up_proj", "down_proj"])
def test_the_rest_may_be_frozen(kernel_device, launches, trained):
    inputs = draw(kernel_device)

    def of_one(function):
        return lambda **one: function(**{name: x.to(one[trained]) for name, x in inputs.items()} | one)

    check(of_one(lambda x, **weights: module_of(weights)(x)), of_one(plain), {trained: inputs[trained]})
    assert len(launches) == 2


def test_views_are_read_and_the_output_may_be_changed(kernel_device, launches):
    def fused(x, **weights):
        weights["up_proj"] = weights["up_proj"].T.contiguous().T
        return module_of(weights)(F.pad(x, (1, 0))[..., 1:]).mul_(2)

    check(fused, lambda **inputs: 2 * plain(**inputs), draw(kernel_device))
    assert len(launches) == 2


@pytest.mark.parametrize("name", [*PROJECTIONS, "swiglu_linear"])
def test_a_hooked_layer_is_called(kernel_device, launches, name):
    inputs, called = draw(kernel_device), []
    mlp = module_of(inputs)
    getattr(mlp, name).register_forward_hook(lambda *_: called.append(name))
    mlp(inputs["x"].requires_grad_())
    assert (called, launches) == ([name], [])


def test_rows_that_tma_cannot_take_go_to_the_other_kernels(kernel_device, launches):
    inputs = draw(kernel_device, width=20)
    assert gated_mlp(inputs["x"], *(getattr(module_of(inputs), name) for name in PROJECTIONS), "silu") is None


def test_a_second_derivative_is_refused(kernel_device, launches):
    inputs = draw(kernel_device)
    x = inputs["x"].requires_grad_()
    (gradient,) = torch.autograd.grad(module_of(inputs)(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()


@pytest.mark.slow
def test_it_compiles_whole(kernel_device, launches):
    inputs = draw(kernel_device)
    mlp, norm = module_of({name: nn.Parameter(x) for name, x in inputs.items()}), RMSNorm(16).to(inputs["x"])
    x, backend = inputs["x"].requires_grad_(), "inductor" if kernel_device.type == "cuda" else "aot_eager"

    def block(x):
        return mlp(mlp.after_norm(norm, x, x.flip(1)))

    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    found, expected = (torch.autograd.grad(f(x).sum(), [x, *mlp.parameters()]) for f in (compiled, block))
    for gradient, wanted in zip(found, expected, strict=True):
        assert_near(gradient, wanted, TOLERANCE)
    assert len(launches) == 8


@pytest.mark.parametrize("hooked", [None, "post_attention_layernorm", "mlp", "mlp.up_proj"])
def test_in_a_patched_block(kernel_device, launches, monkeypatch, hooked):
    """Qwen's norm scales by 1 + w. The mixer is replaced by the identity."""
    exact = tiny_hybrid("qwen3_5_text").bfloat16().double()
    patched = fla.patch(copy.deepcopy(exact).bfloat16()).to(kernel_device)
    x, called, results = random(2, 5, exact.config.hidden_size, dtype=torch.bfloat16), [], []
    if hooked:
        patched.model.layers[0].get_submodule(hooked).register_forward_hook(lambda *_: called.append(hooked))
    for model in (patched, exact):
        block, leaf = model.model.layers[0], x.to(model.device, model.dtype).requires_grad_()
        monkeypatch.setattr(block.linear_attn, "forward", lambda hidden_states, **_: hidden_states)
        output = block(leaf, position_embeddings=None)
        leaves = [leaf, block.post_attention_layernorm.weight, *block.mlp.parameters()]
        results.append([output, *torch.autograd.grad(output, leaves, x.flip(1).to(output))])
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, TOLERANCE)
    assert called == [hooked] * bool(hooked)
    assert (type(results[0][0].grad_fn).__name__ == "_GatedMLPBackward") == (hooked is None)


def test_no_weight_is_cast_for_kernels_that_cannot_run(kernel_device, monkeypatch):
    monkeypatch.setattr(fused_mlp, "WIDEST_INPUT", 8)
    inputs = draw(kernel_device, dtype=torch.float32)
    layers = [getattr(module_of(inputs), name) for name in PROJECTIONS]
    with torch.autocast(kernel_device.type, torch.bfloat16), mock.patch.object(fused_mlp, "matmul_weights") as casts:
        assert gated_mlp(inputs["x"], *layers, "silu") is None
    casts.assert_not_called()
