"""The manual's code runs as printed, and its links lead somewhere.

A test anywhere that wants to check a page's results calls `run_page` with its name. Every other page is run here.
"""

import importlib
import re
from pathlib import Path

import pytest
import torch

from tests.support.compare import assert_near
from tests.support.tiny_models import EXACT, OLD_CACHE_KEYWORD, uncached

pytestmark = OLD_CACHE_KEYWORD
ROOT = Path(__file__).parents[2]
FILES = {file.stem: file for file in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
PAGES = {name: file.read_text(encoding="utf-8") for name, file in FILES.items()}
CHECKED = [
    name
    for file in ROOT.glob("tests/**/test_*.py")
    for name in re.findall(r'run_page\("([\w-]+)"', file.read_text(encoding="utf-8"))
]


def samples(name):
    return re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL)


def run_page(name, folder, monkeypatch):
    """Returns the page's samples as one module, which has run in `folder`."""
    (folder / f"{name}_page.py").write_text("\n".join(samples(name)), encoding="utf-8")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module(f"{name}_page")


@pytest.mark.parametrize("name", [name for name in PAGES if samples(name) and name not in CHECKED])
def test_page_runs(name, tmp_path, monkeypatch):
    run_page(name, tmp_path, monkeypatch)


def test_no_page_runs_twice():
    assert sorted(CHECKED) == sorted(set(CHECKED))


def test_readme(tmp_path, monkeypatch):
    assert type(run_page("README", tmp_path, monkeypatch).model).__name__ == "GatedDeltaNetForCausalLM"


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
