"""The pages that start from pretrained weights run on tiny stand-ins and, in the slow suite, on SmolLM2 itself."""

import pytest
from transformers import AutoModelForCausalLM

from tests.support.compare import assert_near
from tests.support.manual import run_page
from tests.support.stand_ins import QWEN, SMOL, write_stand_ins
from tests.support.tiny_models import tokens

WEIGHTS = pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["tiny", "real"])


@WEIGHTS
def test_readme(real, tmp_path, monkeypatch):
    write_stand_ins(tmp_path, [QWEN] if real else [QWEN, SMOL])
    page = run_page("README", tmp_path, monkeypatch)
    assert type(page.model).__name__ == "TransformerForCausalLM" and page.y.shape == (2, 100, 256)
    assert not real or "Paris" in page.tokenizer.decode(page.output[0])


@WEIGHTS
def test_running_a_pretrained_model(real, tmp_path, monkeypatch):
    write_stand_ins(tmp_path, [] if real else [SMOL])
    page = run_page("tutorial-run", tmp_path, monkeypatch)
    assert page.answer.text == page.reply and page.second.cached_tokens >= page.prompt["input_ids"].shape[1]
    assert not real or (page.reply == "The capital of France is Paris." and "Rome" in page.second.text)


def test_fine_tuning_a_hybrid(tmp_path, monkeypatch):
    write_stand_ins(tmp_path, [QWEN])
    page, ids = run_page("tutorial-finetune", tmp_path, monkeypatch), tokens(1, 9)
    first, *_, last = (entry["loss"] for entry in page.trainer.state.log_history if "loss" in entry)
    assert last < first
    saved = AutoModelForCausalLM.from_pretrained("runs/pirate-merged")
    assert_near(saved(ids).logits, page.merged.eval()(ids).logits, 1e-4)
