"""The rates, defaults and reference forms of ttt, titans and momentum_delta_rule."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import fla.ops
from tests.ops.families.case import Sample, by_op
from tests.ops.families.cases_online import momentum_delta_rule
from tests.ops.families.support import assert_matches_reference, chunked, exact
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near

MOMENTUM, TTT, TITANS = (BY_NAME[name] for name in ("momentum_delta_rule", "ttt", "titans"))


@pytest.mark.parametrize(
    ("case", "rates"),
    [
        (MOMENTUM, {"log_alpha": -torch.inf, "log_mu": -torch.inf}),
        (MOMENTUM, {"log_alpha": -95.0, "log_mu": -30.0}),  # the first is subnormal in float32
        (MOMENTUM, {"log_alpha": 0.0, "log_mu": 0.0, "beta": 0.0}),
        (TITANS, {"alpha": 1.0, "eta": 0.0}),
        (TITANS, {"alpha": 0.0, "eta": 1.0}),
    ],
)
def test_extreme_rates_among_ordinary_ones(case, rates):
    sample = Sample.of(case)
    for shift, (name, value) in enumerate(rates.items()):
        sample.tokens[name][:, 20 + shift : 40 : 3] = value
    assert_matches_reference(case, chunked(case), sample)


def test_the_defaults_of_momentum():
    sample = exact(MOMENTUM)
    given, ones = sample.tokens, torch.ones_like(sample.tokens["beta"])
    wanted, _ = momentum_delta_rule([], **given | {"p": given["k"], "beta": ones, "eta": ones})
    o, state = fla.ops.chunk_momentum_delta_rule(**given | dict.fromkeys(["p", "beta", "eta"]), scale=1.0)
    assert state is None
    assert_near(o, wanted * given["q"].shape[3] ** 0.5, 1e-12)


def test_ttt_takes_a_scale_and_a_number_for_eta():
    given = exact(TTT).arguments()
    scaled = {"q": given["q"] * given["q"].shape[3] ** 0.5, "eta": torch.full_like(given["eta"], 0.01)}
    o, *state = fla.ops.chunk_ttt_linear(**given | {"eta": 0.01}, scale=1.0)
    assert state == [None, None]
    assert_near(o, fla.ops.chunk_ttt_linear(**given | scaled)[0], 1e-12)


@pytest.mark.parametrize("name", ["chunk_momentum_delta_rule_ref", "recurrent_momentum_delta_rule_ref"])
def test_the_ref_forms_neither_normalise_nor_rescale(name):
    def with_one_state(initial_state, **arguments):
        return getattr(fla.ops, name)(**arguments, initial_S=initial_state[0], initial_M=initial_state[1])

    case = replace(MOMENTUM, reference=partial(momentum_delta_rule, plain=True))
    assert_matches_reference(case, by_op(case, with_one_state), exact(case, length=20))


@pytest.mark.parametrize("name", ["eps", "chunk_size"])
def test_a_setting_of_zero_is_named(name):
    with pytest.raises(ValueError, match=rf"`{name}` must be (a positive|an integer of at least 1)"):
        fla.ops.chunk_ttt_linear(**Sample.of(TTT).arguments(), **{name: 0})


@pytest.mark.parametrize("case", [MOMENTUM, TTT], ids=lambda case: case.name)
def test_a_string_is_no_scale(case):
    with pytest.raises(TypeError, match="`scale` must be a number, a tensor or None, got str"):
        getattr(fla.ops, case.forms[0])(**Sample.of(case).arguments(), scale="1")
