"""The code of the pages on new models and on experts runs as printed."""

import torch

from tests.docs.test_samples import run_page
from tests.models.test_contract import in_pieces
from tests.support.compare import assert_near
from tests.support.tiny_models import EXACT, OLD_CACHE_KEYWORD, left_mask, tokens, uncached

pytestmark = OLD_CACHE_KEYWORD


def test_a_model_from_outside_the_package_loads_pads_packs_and_caches(tmp_path, monkeypatch):
    page = run_page("new-model", tmp_path, monkeypatch)
    model, ids = page.model, tokens(2, 9)
    assert type(model) is page.FadeForCausalLM and model.model.layers[0].attn.memory._no_weight_decay
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    wanted = uncached(model, ids[1:, 4:])
    assert_near(in_pieces(model, ids, [6, 2, 1], left_mask([9, 5], 9))[1:, 4:], wanted, EXACT)
    assert_near(model(ids[1:], cu_seqlens=torch.tensor([0, 4, 9])).logits[:, 4:], wanted, EXACT)


def test_experts_page(tmp_path, monkeypatch):
    page, ids = run_page("moe", tmp_path, monkeypatch), tokens(1, 5)
    assert page.loads.sum(1).tolist() == [128] * 3 and page.model.model.layers[1].mlp.router.correction_bias.any()
    assert_near(uncached(page.converted, ids), uncached(page.llama, ids), EXACT)
