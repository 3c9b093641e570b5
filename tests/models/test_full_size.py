"""Every model type on a GPU at real head sizes and a real length, where tiny models reach other kernels."""

import copy
import math
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from fla._catalog import MODEL_TYPES
from fla.utils import hardware
from tests.support.compare import relative_error
from tests.support.default_heads import VOCABULARY, build_model
from tests.support.tolerances import MODEL_BFLOAT16


def as_in_pytorch(model):
    """Larger weights than the models' own, and so much stronger gates."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv1d):
            nn.init.kaiming_normal_(module.weight, a=math.sqrt(5))


INITIALISATIONS = {"own": lambda model: None, "kaiming": as_in_pytorch}


@contextmanager
def poisoned_memory():
    """In deterministic mode, torch fills every uninitialised tensor with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert torch.ones(1, device="cuda").new_empty(8).isnan().all()
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def results_of(model, ids):
    output = model(ids, labels=ids, output_hidden_states=True, use_cache=False)
    output.loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"loss": output.loss.detach(), "last hidden state": output.hidden_states[-1].detach(), **gradients}


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*[dD]eterministic")
@pytest.mark.parametrize("initialisation", INITIALISATIONS)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_bfloat16_is_finite_and_near_float32(model_type, initialisation, monkeypatch, record_property):
    """Some gradients are sums that cancel, so each bound follows from what bfloat16 costs without the kernels."""
    model = build_model(model_type)
    INITIALISATIONS[initialisation](model)
    model, ids = model.to("cuda", torch.bfloat16), torch.randint(3, VOCABULARY, (4, 1024), device="cuda")
    with poisoned_memory():
        found = results_of(copy.deepcopy(model), ids)
    monkeypatch.setattr(hardware, "KERNEL_DEVICES", set())
    rounded, wanted = results_of(copy.deepcopy(model), ids), results_of(model.float(), ids)

    assert found.keys() == wanted.keys()
    assert [name for name, x in found.items() if not x.isfinite().all()] == []
    errors = {name: (relative_error(found[name], x), relative_error(rounded[name], x)) for name, x in wanted.items()}
    record_property("worst", max(errors.items(), key=lambda item: item[1]))
    assert {name: pair for name, pair in errors.items() if not pair[0] <= max(MODEL_BFLOAT16, 3 * pair[1])} == {}
