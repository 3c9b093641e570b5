"""Gated KalmaNet with its default ridge and steps, where the iteration converges."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from fla.ops.gka import chunk_gka, naive_recurrent_gka, naive_recurrent_gka_chebyshev
from tests.ops.families.case import by_op, by_reference, results
from tests.ops.families.cases_kalman import gka, iterate
from tests.ops.families.support import assert_matches_float64, assert_matches_reference, exact, sample_on
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near
from tests.support.tolerances import OP_TOLERANCE

CASE = BY_NAME["gka"]
EXACT = replace(CASE, reference=partial(gka, solve=lambda system, q, *_: torch.linalg.solve(system, q)))


def test_the_naive_forms():
    assert_matches_reference(
        EXACT, by_op(CASE, naive_recurrent_gka), replace(exact(CASE, length=9, batch=2), shared={})
    )
    unrolled = replace(CASE, reference=partial(gka, solve=iterate))
    assert_matches_reference(unrolled, by_op(CASE, naive_recurrent_gka_chebyshev), exact(CASE, length=9, batch=2))


@pytest.mark.parametrize("absent", [(), ("g", "gk", "alpha")], ids=str)
def test_enough_steps_give_the_exact_solve_and_its_gradients(absent):
    sample = replace(exact(CASE), shared={"num_iter": 120})
    for name in absent:
        del sample.tokens[name]
    assert_matches_reference(EXACT, by_op(CASE, chunk_gka), sample)


def assert_near_the_exact_solve(sample):
    found, wanted = results(by_op(CASE, chunk_gka), sample), results(by_reference(EXACT), sample, torch.float64)
    for name, value in wanted.items():
        assert_near(found[name], value, OP_TOLERANCE[torch.bfloat16], name)


def test_the_kernels_keep_the_ridge_from_magnifying_their_rounding(kernel_device):
    """With fewer live keys than channels, most of the solution lies along directions that the read must cancel."""
    sample = replace(sample_on("gka", kernel_device, H=1, K=128, V=64, length=90, offsets=[0, 90]), shared={}, state=[])
    sample.tokens["g"].fill_(-0.5)
    sample.tokens["gk"].fill_(-0.5)
    assert_near_the_exact_solve(sample)


@pytest.mark.slow
@pytest.mark.parametrize("absent", [(), ("g", "gk", "alpha")], ids=str)
def test_the_defaults_on_the_kernels(kernel_device, absent):
    sample = replace(
        sample_on("gka", kernel_device, H=1, K=64, V=64, length=130, offsets=[0, 130]), shared={}, state=[]
    )
    for name in absent:
        del sample.tokens[name]
    assert_near_the_exact_solve(sample)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [2.0**-20, 2.0**20])
def test_the_kernels_have_the_range_of_bfloat16(kernel_device, factor):
    sample = replace(sample_on("gka", kernel_device, H=1, K=64, V=64, length=90, offsets=[0, 90]), state=[])
    sample.tokens["q"] /= factor
    sample.tokens["k"] *= factor
    sample.tokens["v"] *= factor
    assert_matches_float64("gka", sample)


def test_values_wider_than_a_tile(kernel_device):
    assert_matches_float64("gka", sample_on("gka", kernel_device, H=1, K=24, V=136, length=90, offsets=[0, 70, 70, 85]))


def test_zero_keys_read_nothing(device):
    sample = sample_on("gka", device, K=64, V=64, length=8, offsets=[0, 8])
    sample.tokens["k"][:, :3] = 0
    found = results(by_op(CASE, chunk_gka), replace(sample, state=[]))
    assert all(value.isfinite().all() for value in found.values())
    assert not found["o"][:, :3].any() and found["o"][:, 3:].all()


@pytest.mark.parametrize("name", ["ridge_ratio", "num_iter"])
def test_bad_settings_are_named(name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        chunk_gka(**exact(CASE, length=2).tokens, **{name: -1})
