"""float16 inputs keep their accuracy where the states, the pair matrices or their gradients leave its range."""

from functools import partial

import pytest
import torch

from fla.kernels.recurrence import plan
from fla.ops.core.arguments import RecurrenceVariant
from fla.utils import hardware
from tests.ops.core.cases import (
    GRID,
    as_a_layer_calls,
    assert_matches_token_loop,
    count_segments,
    for_kind,
    make,
    run_by_name,
)
from tests.ops.core.reference import expected, results, token_loop
from tests.support.compare import assert_near
from tests.support.tolerances import OP_TOLERANCE, SUMMED

DELTA, ADDITIVE = RecurrenceVariant("delta", erase=True), GRID["additive, head"]
delta, half = partial(run_by_name, DELTA), partial(make, dtype=torch.float16, heads=1)
both_updates = pytest.mark.parametrize("kind", [DELTA, ADDITIVE], ids=["delta", "additive"])


def assert_accurate(kind, arguments, names):
    """Only `names` are compared, as float16 cannot hold the other results."""
    reference = partial(token_loop, erase=kind.erase)
    actual = results(partial(run_by_name, kind), arguments, through_state=False)
    wanted = expected(arguments, through_state=False, reference=reference)
    for name in names:
        assert_near(actual[name], wanted[name], OP_TOLERANCE[torch.float16] * SUMMED.get(name, 1), name)


@both_updates
def test_grouped_and_packed(kernel_device, kind):
    arguments = as_a_layer_calls(half(kernel_device, value_heads=2, keys=128, values=128, offsets=[0, 1, 1, 130]))
    reference = partial(token_loop, erase=kind.erase)
    assert_matches_token_loop(partial(run_by_name, kind), for_kind(kind, arguments), reference=reference)


@both_updates
def test_a_state_above_the_range(kernel_device, kind):
    """The errors are as large, and with this scale P and the states' gradients lie below the range."""
    arguments = for_kind(kind, half(kernel_device, values=128)) | {"scale": 2.0**-24}
    arguments["initial_state"] *= 2.0**24
    arguments["initial_state"][..., 64:] /= 8  # so that the slices of the state have different units
    arguments["v"] *= 2.0**13
    assert_accurate(kind, arguments, ["o", "state", "dq", "dk", "dg", "dinitial_state"])


@both_updates
def test_a_state_below_the_range(kernel_device, kind):
    """With this scale, P and the states' gradients lie above it."""
    arguments = for_kind(kind, half(kernel_device, values=128, state=False)) | {"scale": 2.0**30}
    arguments["k"] *= 2.0**-8
    arguments["v"] *= 2.0**-16
    assert_accurate(kind, arguments, ["o", "state", "dq", "dg"])


def test_keys_of_very_different_lengths(kernel_device):
    arguments = as_a_layer_calls(half(kernel_device))
    for name in "qk":
        arguments[name] *= 10 ** torch.empty_like(arguments[name][..., :1]).uniform_(-2, 4)
    assert_matches_token_loop(delta, arguments)


def test_the_gradient_of_a_strong_decay_keeps_its_digits(kernel_device):
    arguments = half(kernel_device)
    assert_matches_token_loop(delta, arguments | {"g": arguments["g"] - 20})


def test_time_split(kernel_device, monkeypatch):
    gpu = hardware.gpu(kernel_device)._replace(sms=4)
    monkeypatch.setattr(plan, "SEGMENT_CHUNKS", 1)
    monkeypatch.setattr(hardware, "gpu", lambda device: gpu)
    arguments = half(kernel_device, 200)
    arguments["g"] *= 0.1  # so that every segment still remembers the first
    assert count_segments(arguments) >= 3
    assert_matches_token_loop(delta, arguments)
