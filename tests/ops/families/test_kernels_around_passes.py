"""The kernels that gsa, the Oja rule, cyfa and rwkv6 run before and after the shared passes."""

from dataclasses import replace

import pytest
import torch

from fla import ops
from fla.ops import cyfa, rwkv6
from fla.ops.core.value_decay import decay_by_column
from tests.ops.families.case import by_op, by_reference, results
from tests.ops.families.support import assert_matches_reference, assert_same_results, chunked, sample_on
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near

FUSED = ["gsa", "gated_oja_rule", "cyfa", "rwkv6"]


@pytest.mark.parametrize("name", ["gsa", "rwkv6", "cyfa"])
def test_one_token_on_the_kernels(kernel_device, name):
    case, sample = BY_NAME[name], sample_on(name, kernel_device, dtype=torch.float32, length=1, batch=2)
    with torch.no_grad():
        o, state = by_op(case, getattr(ops, case.forms[1]))(sample)
    wanted, wanted_state = by_reference(case)(sample.map(torch.Tensor.double))
    for actual, value in zip((o, *state), (wanted, *wanted_state), strict=True):
        assert_near(actual, value, 1e-5)


@pytest.mark.parametrize("name", FUSED)
def test_float32_at_odd_sizes(kernel_device, name):
    sample = sample_on(name, kernel_device, dtype=torch.float32, length=35, batch=2, H=1, K=7, V=11)
    assert_matches_reference(BY_NAME[name], chunked(BY_NAME[name]), replace(sample, state=[]))


@pytest.mark.parametrize("name", FUSED)
def test_nan_outside_the_sequences_reaches_nothing(kernel_device, name):
    case, sample = BY_NAME[name], sample_on(name, kernel_device, length=80, offsets=[0, 1, 1, 70], H=1)
    wanted = results(by_reference(case), sample, torch.float64)
    for key, x in sample.tokens.items():
        if name != "cyfa" or key not in "qk":  # its norms take each row, as a layer's do
            x[:, 70:] = torch.nan
    assert_same_results(case, results(chunked(case), sample), wanted, torch.bfloat16)


@pytest.mark.parametrize("name", ["gsa", "gated_oja_rule"])
def test_a_decay_by_column_of_any_strength(kernel_device, name):
    case, sample = BY_NAME[name], sample_on(name, kernel_device, length=70, H=1, K=64, V=64)
    gate = sample.tokens[case.gates[0]]
    gate *= torch.logspace(0, 3.5, 64, device=kernel_device)
    gate[:, 40, :, ::3] = -torch.inf
    assert_matches_reference(case, chunked(case), sample)
    with torch.no_grad():
        before = chunked(case)(sample)[0]
        gate[:, 20:] = 0
        assert torch.equal(chunked(case)(sample)[0][:, :20], before[:, :20])


def op_calls(device):
    x, g = torch.randn(2, 1, 5, 1, 6, device=device).bfloat16()
    x, g, offsets, clock = x / 3, -g.abs(), torch.tensor([0, 2, 4], device=device), x[..., 0].float()
    return {
        "by_column": (decay_by_column, x[..., 1:], x[..., 1:], x, g, g[..., 0] / -4, None, offsets, None, 0.5),
        "clock_forward": (cyfa._CLOCK, clock, g[..., 0], clock[0, :2], offsets, 5, x.dtype),
        "read": (cyfa._SOFTMAX, x, clock, x[0].transpose(0, 1).float()),
        "shift": (rwkv6._SHIFT, x, offsets, 1),
        "bonus": (rwkv6._BONUS, x, x, g, x, x[0, 0], offsets, 0.5),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", op_calls("cpu"))
def test_opcheck(kernel_device, name):
    op, *arguments = op_calls(kernel_device)[name]
    leaves = [x.clone().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in arguments]
    torch.library.opcheck(op.op, tuple(leaves))


def with_slots(name, count, device, **sizes):
    sample = sample_on(name, device, **sizes)
    first, heads = sample.tokens["k"], sample.tokens["k"].shape[2]
    if name == "cyfa":
        sample.shared["readout"] = (torch.eye(count - 1) + torch.randn(heads, count - 1, count - 1) / count).to(device)
    elif name == "gsa":
        sample.tokens["g"] = -torch.rand(*first.shape[:3], count, device=device) / 8
        sample.tokens["s"] = (1 - sample.tokens["g"].exp()).to(first.dtype)
    return replace(sample, state=[])


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "slots"), [(128, 64), (256, 128)])
@pytest.mark.parametrize("name", [*FUSED, "linear_attn-normalized"])
def test_the_sizes_of_models(name, size, slots):
    sample = with_slots(name, slots, "cuda", length=300, offsets=[0, 100, 300], K=size, V=size)
    assert_matches_reference(BY_NAME[name], chunked(BY_NAME[name]), sample)
