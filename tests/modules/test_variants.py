"""Layer and group norms, the other gated activations, rotations and long convolutions."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fla import modules
from fla.modules import activations, norm
from fla.modules.layernorm_gated import layernorm_fn
from fla.modules.norm import group_norm
from fla.modules.rotary import rotate_complex, rotate_pairs
from tests.modules.support import assert_matches, each_dtype, random
from tests.support.compare import assert_near


def tensors(device, dtype=torch.float32, **shapes):
    return {name: random(*shape, device=device, dtype=dtype) for name, shape in shapes.items()}


def grouped(x, weight, bias, groups, rms=False):
    parts = x.unflatten(-1, (groups, -1))
    return (F.rms_norm if rms else F.layer_norm)(parts, parts.shape[-1:], eps=1e-5).flatten(-2) * weight + bias


@each_dtype
@pytest.mark.parametrize(("groups", "rms"), [(1, False), (3, False), (3, True)])
def test_group_norm(device, dtype, groups, rms):
    inputs = tensors(device, dtype, x=(2, 41, 180), residual=(2, 41, 180), weight=(180,), bias=(180,))
    inputs["x"] += 1
    ours = partial(group_norm, num_groups=groups, is_rms_norm=rms, prenorm=True)
    assert_matches(
        ours, lambda x, residual, **kw: (grouped(x + residual, **kw, groups=groups, rms=rms), x + residual), inputs
    )


@pytest.mark.parametrize(("first", "rms"), [(True, True), (True, False), (False, False)])
def test_a_gate_before_or_after_a_group_norm(device, first, rms):
    def formula(x, z, weight, bias):
        return grouped(x * F.silu(z), weight, bias, 2, rms) if first else grouped(x, weight, bias, 2, rms) * F.silu(z)

    ours = partial(layernorm_fn, eps=1e-5, group_size=20, norm_before_gate=not first, is_rms_norm=rms)
    assert_matches(ours, formula, tensors(device, x=(5, 40), z=(5, 40), weight=(40,), bias=(40,)))


@pytest.mark.parametrize("name", [name for name in norm.__all__ if name.endswith(("Linear", "Gate", "Gated"))])
def test_gated_and_linear_norm_classes(name):
    groups, gated, linear = 1 + ("Group" in name), "Gate" in name, "Linear" in name
    module = getattr(norm, name)(*([2, 8] if groups == 2 else [8]))
    x, g, residual, weight, bias = *random(3, 4, 8), random(5, 8), random(5)
    module.weight.data.normal_()
    expected = grouped(x + residual, module.weight, 0, groups, "RMS" in name) * (F.silu(g) if gated else 1)
    y, total = module(x, *[g] * gated, *[weight, bias] * linear, residual, True)
    assert_near(y, F.linear(expected, weight, bias) if linear else expected, 2e-6)
    assert torch.equal(total, x + residual)


@each_dtype
@pytest.mark.parametrize("kind", activations.GATES)
def test_gated_activations(device, dtype, kind):
    act = {"silu": F.silu, "sigmoid": torch.sigmoid, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}[
        kind
    ]
    inputs = tensors(device, dtype, x=(2, 9, 48), y=(2, 9, 48), weight=(16, 48), bias=(16,))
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


@each_dtype
@pytest.mark.parametrize(
    ("interleaved", "pairs", "table"), [(False, 12, (1, 5, 2)), (False, 5, (2, 5, 1)), (True, 5, (2, 5, 2))]
)
def test_rotation(device, dtype, interleaved, pairs, table):
    cos, sin = random(2, *table, pairs, device=device)
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)

    def formula(x):
        y, c, s = x.clone(), cos.to(x), sin.to(x)
        y[..., first] = x[..., first] * c[:, :, :1] - x[..., second] * s[:, :, :1]
        y[..., second] = x[..., second] * c[:, :, -1:] + x[..., first] * s[:, :, -1:]
        return y

    x, dy = random(2, 2, 3, 5, 24, device=device, dtype=dtype).transpose(2, 3)
    assert_matches(partial(rotate_pairs, cos=cos, sin=sin, interleaved=interleaved), formula, {"x": x}, [dy])


def test_complex_rotation(device):
    turn = torch.randn(1, 3, 64, dtype=torch.complex64)

    def formula(x):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turn[:, :, None]).flatten(-2)

    assert_matches(partial(rotate_complex, freqs_cis=turn.to(device)), formula, tensors(device, x=(2, 3, 20, 128)))


@pytest.mark.parametrize("length", [4, 9])
@pytest.mark.parametrize("name", ["LongConvolution", "ImplicitLongConvolution"])
def test_long_convolutions(name, length):
    conv, x = getattr(modules, name)(3, 6), random(2, length, 3)
    taps = conv.filter if name == "LongConvolution" else conv.mlp(conv.pos_emb.z[0]).T
    assert_near(conv(x), x + F.conv1d(F.pad(x.mT, (5, 0)), taps.flip(1)[:, None], groups=3).mT, 2e-6)
    with pytest.raises(TypeError, match="packing"):
        conv(x, cu_seqlens=torch.tensor([0, 2, 4]))


def test_the_features_of_the_implicit_convolution_are_flash_linear_attentions():
    z = modules.ImplicitLongConvolution(4, 6, 5).state_dict()["pos_emb.z"]
    assert z[0, 1].tolist() == pytest.approx([0.2, 1, 0.5, 0, -0.866], abs=1e-3)


def test_token_shift_as_an_autograd_function():
    x = random(2, 3, 4)
    y, cache = modules.TokenShift.apply(x, None, None, True)
    assert_near(y, F.pad(x, (0, 0, 1, -1)) - x, 1e-6)
    assert torch.equal(cache, x[:, -1])
