"""The manual's code runs as printed, and its links lead somewhere.

A test anywhere that wants to check a page's results calls `run_page` with its name. Every other page is run here.
"""

import re

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.support.compare import assert_near
from tests.support.manual import FENCED, FILES, PAGES, run_page, samples
from tests.support.processes import ROOT
from tests.support.tiny_models import OLD_CACHE_KEYWORD, in_pieces, left_mask, tokens, uncached
from tests.support.tolerances import EXACT

pytestmark = OLD_CACHE_KEYWORD
CHECKED = [
    name
    for file in ROOT.glob("tests/**/test_*.py")
    for name in re.findall(r'(?:run_page|samples)\("([\w-]+)"', file.read_text(encoding="utf-8"))
]


@pytest.mark.parametrize("name", [name for name in PAGES if samples(name) and name not in CHECKED])
def test_page_runs(name, tmp_path, monkeypatch):
    if name == "patching":
        pytest.importorskip("transformers.models.qwen3_next", reason="this release of transformers lacks the type")
    run_page(name, tmp_path, monkeypatch)


def test_no_python_sample_escapes_the_tests():
    blocks = [(name, *block) for name, text in PAGES.items() for block in re.findall(FENCED, text)]
    assert {language for _, language, _ in blocks} <= {"python", "sh", "bash", "text", "yaml"}
    others = [(name, code) for name, language, code in blocks if language != "python"]
    assert [name for name, code in others if re.search(r"^(from \S+ )?import ", code, re.MULTILINE)] == []


def test_no_page_runs_twice():
    assert sorted(CHECKED) == sorted(set(CHECKED))


def test_ops_page(tmp_path, monkeypatch):
    page = run_page("ops", tmp_path, monkeypatch)
    assert_near(page.last, page.chunk_gla(page.q, page.k, page.v, page.g)[0][:, 99:], 1e-5)


def test_generation_page(tmp_path, monkeypatch):
    page = run_page("generation", tmp_path, monkeypatch)
    history = torch.cat([page.reply[:, :-1], torch.tensor([[11, 40]])], 1)
    logits = page.model(history[:, -1:], past_key_values=page.cache).logits
    assert_near(logits, uncached(page.model, history)[:, -1:], EXACT)


def test_the_readme_links_every_page():
    assert [name for name in PAGES if name != "README" and f"{name}.md)" not in PAGES["README"]] == []


def test_links_lead_to_files_and_headings():
    def anchors(text):
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        return ["", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)]

    broken = []
    for name, text in PAGES.items():
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = FILES[name].parent / (path or FILES[name].name)
            if not target.exists() or anchor not in anchors(PAGES.get(target.stem, "")):
                broken.append((name, path, anchor))
    assert broken == []


def test_a_model_from_outside_the_package_loads_pads_packs_and_caches(tmp_path, monkeypatch):
    page = run_page("new-model", tmp_path, monkeypatch)
    model, ids = page.model, tokens(2, 9)
    assert type(model) is page.FadeForCausalLM and model.model.layers[0].attn.memory._no_weight_decay
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    wanted = uncached(model, ids[1:, 4:])
    assert_near(in_pieces(model, ids, [6, 2, 1], left_mask([9, 5], 9))[1:, 4:], wanted, EXACT)
    assert_near(model(ids[1:], cu_seqlens=torch.tensor([0, 4, 9])).logits[:, 4:], wanted, EXACT)
    classifier = AutoModelForSequenceClassification.from_config(model.config)
    assert type(classifier) is page.FadeForSequenceClassification
    assert_near(classifier(ids, left_mask([9, 5], 9)).logits[1:], classifier(ids[1:, 4:]).logits, EXACT)


def test_experts_page(tmp_path, monkeypatch):
    page = run_page("moe", tmp_path, monkeypatch)
    assert page.loads.sum(1).tolist() == [128] * 3 and page.model.model.layers[1].mlp.router.correction_bias.any()


def test_converting_page(tmp_path, monkeypatch):
    page, ids = run_page("converting", tmp_path, monkeypatch), tokens(1, 5)
    assert_near(uncached(page.model, ids), uncached(page.Qwen2ForCausalLM.from_pretrained("trained"), ids), EXACT)
