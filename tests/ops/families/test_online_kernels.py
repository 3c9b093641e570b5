"""The kernels of momentum_delta_rule, titans and ttt, on what the table's rows leave out."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from fla import ops
from fla.ops.core import online_kernels
from fla.utils import hardware
from tests.conftest import HAS_GPU
from tests.ops.families import cases_online
from tests.ops.families.case import results
from tests.ops.families.support import (
    assert_matches_float64,
    assert_matches_reference,
    assert_same_results,
    chunked,
    packing,
    sample_on,
)
from tests.ops.families.table import BY_NAME
from tests.support.ahead_of_time import GPUS

MOMENTUM, TITANS, TTT = FAMILIES = ("momentum_delta_rule", "titans", "ttt")
lengthy = pytest.mark.gpu if HAS_GPU else pytest.mark.slow


def small(name, device, dtype=torch.float32, **sizes):
    """Odd sizes, and the same ones throughout, so that these tests share their compiled kernels."""
    layout = packing(BY_NAME[name], [0, 1, 1, 21])  # three tokens belong to no sequence
    return sample_on(name, device, **{"dtype": dtype, "length": 24, "H": 1, "K": 20, "V": 12} | layout | sizes)


def assert_matches(name, sample):
    assert_matches_reference(BY_NAME[name], chunked(BY_NAME[name]), sample)


@pytest.mark.parametrize("name", FAMILIES)
def test_float32(kernel_device, name):
    assert_matches(name, small(name, kernel_device))


@lengthy
@pytest.mark.parametrize("name", FAMILIES)
def test_float16_from_no_state(kernel_device, name):
    """A state of zeros has no variance, so the first errors behind a layer norm are in the thousands."""
    sample = replace(small(name, kernel_device, torch.float16, offsets=None), state=[])
    if name == TTT:  # the exact gradient of its learning rate is beyond float16's range
        sample.tokens["eta"] = sample.tokens["eta"].float()
    assert_matches(name, sample)


@lengthy
@pytest.mark.parametrize(("name", "block"), [(TTT, 5), (TITANS, 40)])
def test_a_block_that_fills_no_tile(kernel_device, monkeypatch, name, block):
    monkeypatch.setattr(cases_online, "BLOCK", block)
    sample = small(name, kernel_device, torch.bfloat16, length=50)
    sample.shared |= {"chunk_size": block} if name == TTT else {}
    assert_matches_float64(name, sample)


@lengthy
def test_titans_with_decays_of_zero_and_below(kernel_device):
    sample = small(TITANS, kernel_device)
    sample.tokens["alpha"][:, 2::7], sample.tokens["alpha"][:, 5], sample.tokens["eta"][:, 3::5] = 1.0, 1.5, 0.0
    assert_matches(TITANS, sample)


@lengthy
@pytest.mark.parametrize("flag", ["use_qk_l2norm_in_kernel", "use_p_times_alpha"])
def test_momentum_with_its_defaults_and_a_flag_off(kernel_device, flag):
    case, sample = BY_NAME[MOMENTUM], small(MOMENTUM, kernel_device)
    sample.tokens = {name: x / 2 for name, x in sample.tokens.items() if name not in ("p", "beta", "eta")}
    sample.shared |= {flag: False, "scale": 0.7}
    found, wanted = results(chunked(case), sample), results(chunked(case), sample, torch.float64)
    assert_same_results(case, found, wanted, torch.float32)


@lengthy
@pytest.mark.parametrize("name", [MOMENTUM, TTT])
def test_nan_in_other_rows_reaches_no_sequence(kernel_device, name):
    case, sample = BY_NAME[name], small(name, kernel_device)
    wanted = results(chunked(case), sample, torch.float64)
    for x in sample.tokens.values():
        x[:, 21:] = torch.nan
    found = results(chunked(case), sample)
    for key in sample.tokens:  # the steps before the kernels see those rows too
        found[f"d{key}"][:, 21:] = 0
    assert_same_results(case, found, wanted, torch.float32)


@lengthy
@pytest.mark.parametrize("name", FAMILIES)
def test_the_kernels_compile_into_one_graph(kernel_device, name):
    torch.compiler.reset()
    case, sample = BY_NAME[name], small(name, kernel_device)
    call = partial(case.call, getattr(ops, case.forms[0]))
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    actual = results(lambda sample: compiled(sample.arguments(), sample.state), sample)
    torch.testing.assert_close(actual, results(chunked(case), sample))


@pytest.mark.parametrize(("name", "sizes"), [(MOMENTUM, {"K": 257}), (TITANS, {"K": 129}), (TTT, {"K": 129})])
def test_wider_heads_run_in_pytorch(kernel_device, monkeypatch, name, sizes):
    monkeypatch.setattr(online_kernels, "_FORWARD", lambda *_: pytest.fail("a kernel ran"))
    assert_matches(name, small(name, kernel_device, torch.bfloat16, **sizes))


def test_a_wide_state_in_float32_needs_the_shared_memory(kernel_device, monkeypatch):
    monkeypatch.setattr(hardware, "gpu", lambda _: GPUS["sm_75"])
    monkeypatch.setattr(online_kernels, "_FORWARD", lambda *_: pytest.fail("a kernel ran"))
    assert_matches(TTT, small(TTT, kernel_device, torch.float16, K=72))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "keys", "values", "block"), [(MOMENTUM, 256, 512, 16), (TTT, 128, 128, 32), (TITANS, 128, 128, 64)]
)
def test_the_widest_tiles(monkeypatch, name, keys, values, block):
    """The first has the head sizes of the default `MomentumDeltaNet`."""
    monkeypatch.setattr(cases_online, "BLOCK", block)
    sample = sample_on(name, "cuda", length=300, batch=2, K=keys, V=values)
    sample.shared |= {"chunk_size": block} if name == TTT else {}
    assert_matches_float64(name, sample)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "size"), [(MOMENTUM, 128), (TITANS, 64), (TTT, 128)])
def test_at_the_benchmark_sizes(name, size):
    """Over this length, the state of `titans` decays until some heads amplify rounding: see `feedback_matmul`."""
    sample = sample_on(name, "cuda", length=500, batch=2, H=16, K=size, V=size)
    assert_matches_float64(name, sample)
    assert_matches_float64(name, replace(sample, state=[]))
    torch.testing.assert_close(*(results(chunked(BY_NAME[name]), sample) for _ in range(2)), rtol=0, atol=0)
