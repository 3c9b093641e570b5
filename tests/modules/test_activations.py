"""The gated activations, and the MLP that is fused around them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fla import modules
from fla.modules import activations
from tests.modules.support import assert_matches, each_dtype, random, random_inputs
from tests.support.compare import assert_near


@each_dtype
@pytest.mark.parametrize("kind", activations.GATES)
def test_gated_activations(device, dtype, kind):
    act = {"silu": F.silu, "sigmoid": torch.sigmoid, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}[
        kind
    ]
    inputs = random_inputs(device, dtype, x=(2, 9, 48), y=(2, 9, 48), weight=(16, 48), bias=(16,))
    ours = partial(activations.glu_linear, activation=kind)
    assert_matches(lambda **kw: ours(**kw).mul_(2), lambda x, y, **kw: 2 * F.linear(act(x) * y, **kw), inputs)


@pytest.mark.parametrize("hidden_act", ["swish", "powlu"])
def test_the_fused_mlp_stores_two_wide_tensors(device, hidden_act):
    mlp, wide = modules.GatedMLP(8, None, 48, hidden_act).to(device), set()

    def note(x):
        wide.update([x.data_ptr()] * (x.shape == (5, 48)))
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        y = mlp(random(5, 8, device=device))
    assert len(wide) == 2 and y.requires_grad


def test_the_mlp_under_autocast(device):
    mlp, x = modules.GatedMLP(16, None, 48).to(device), random(5, 16, device=device)
    expected = torch.autograd.grad(mlp(x).sum(), list(mlp.parameters()))
    with torch.autocast(device.type, torch.float16):
        y = mlp(x)
    for found, wanted in zip(torch.autograd.grad(y.sum(), list(mlp.parameters())), expected, strict=True):
        assert_near(found, wanted, 2e-3)


def test_elu_p1_keeps_small_values():
    x = torch.tensor([-30.0, 0, 200], requires_grad=True)
    y = activations.elu_p1(x)
    assert y.log().tolist() == pytest.approx([-30, 0, 5.303305])
    assert torch.autograd.grad(y.sum(), x)[0][1:].tolist() == [1, 1]
