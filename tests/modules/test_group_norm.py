"""Layer and group norms, with their gated and linear forms."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fla.modules import norm
from fla.modules.layernorm_gated import layernorm_fn
from fla.modules.norm import group_norm
from tests.modules.support import assert_matches, each_dtype, random, random_inputs
from tests.support.compare import assert_near


def grouped(x, weight, bias, groups, rms=False):
    parts = x.unflatten(-1, (groups, -1))
    return (F.rms_norm if rms else F.layer_norm)(parts, parts.shape[-1:], eps=1e-5).flatten(-2) * weight + bias


@each_dtype
@pytest.mark.parametrize(("groups", "rms"), [(1, False), (3, False), (3, True)])
def test_group_norm(device, dtype, groups, rms):
    inputs = random_inputs(device, dtype, x=(2, 41, 180), residual=(2, 41, 180), weight=(180,), bias=(180,))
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
    assert_matches(ours, formula, random_inputs(device, x=(5, 40), z=(5, 40), weight=(40,), bias=(40,)))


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
