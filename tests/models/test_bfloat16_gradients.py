"""In bfloat16 each parameter has the gradient that it has in float32, however few numbers it holds."""

import copy
from dataclasses import replace

import pytest
import torch

from tests.models.case import Case
from tests.models.table import PLAIN, each
from tests.support.tiny_models import gradients
from tests.support.tolerances import GRADIENT_BFLOAT16, GRADIENT_CEILING, GRADIENT_SLACK

BATCHES = 5


def median_errors(found, wanted):
    """The relative error of each gradient. Medians, since in any one batch a small gradient may all but cancel."""
    errors = {}
    for name in (name for name, gradient in wanted[0].items() if gradient is not None):
        gaps = torch.stack([(a[name].cpu() - b[name]).norm() for a, b in zip(found, wanted, strict=True)])
        size = torch.stack([b[name].norm() for b in wanted]).median()
        errors[name] = (gaps.median() / size.clamp_min(1e-30)).item()
    return errors


def wrong_gradients(case, prepare):
    """The parameters whose gradients are off in `prepare(model)`, each with its error and its bound."""
    case = replace(case, length=max(case.length, 70))
    # Rounding must not change a token's route, nor be magnified by the norm of a first token's tiny output.
    model = case.model(norm_eps=1e-3, **case.every_route).bfloat16()
    batches = [case.tokens(2) for _ in range(BATCHES)]

    def run(model):
        return [gradients(model, ids.to(model.device)) for ids in batches]

    wanted = run(copy.deepcopy(model).float())
    found, in_pytorch = median_errors(run(prepare(copy.deepcopy(model))), wanted), median_errors(run(model), wanted)
    bounds = {name: min(max(GRADIENT_BFLOAT16, GRADIENT_SLACK * x), GRADIENT_CEILING) for name, x in in_pytorch.items()}
    return {name: (error, bounds[name]) for name, error in found.items() if not error <= bounds[name]}


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@each(PLAIN)
def test_each_parameter_has_its_gradient(case, where):
    assert wrong_gradients(case, lambda model: model.to(where)) == {}


@pytest.mark.parametrize("factor", [0.0, 1.5, torch.nan])
def test_a_wrong_gradient_of_two_numbers_is_found(factor):
    def spoil(model):
        model.model.layers[0].attn.A_log.register_hook(lambda gradient: factor * gradient)
        return model

    assert list(wrong_gradients(Case("gated_deltanet"), spoil)) == ["model.layers.0.attn.A_log"]
