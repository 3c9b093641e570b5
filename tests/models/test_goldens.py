"""Each model type gives the logits of upstream FLA. goldens/README.md explains the tolerances."""

import pytest
import torch

from tests.support.compare import assert_near
from tests.support.goldens import GOLDENS, load_golden


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", GOLDENS)
def test_checkpoint_gives_the_golden_logits(name, where, tmp_path):
    model, ids, golden = load_golden(name, tmp_path)
    with torch.no_grad():
        logits = model.to(where)(ids.to(where)).logits
    assert_near(logits, golden, GOLDENS[name]["tolerance"][where])
