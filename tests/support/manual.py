"""The manual's pages, and a way to run their samples."""

import importlib
import re
import shlex
import sys

from tests.support.processes import ROOT

FILES = {file.stem: file for file in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
PAGES = {name: file.read_text(encoding="utf-8") for name, file in FILES.items()}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def samples(name):
    return re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL)


def commands():
    """The words of each shell command in the manual, without comments and leading variables."""
    blocks = [code for text in PAGES.values() for language, code in FENCED.findall(text) if language in ("sh", "bash")]
    lines = [line for code in blocks for line in re.findall(r"(?:'[^']*'|\\\n|.)+", code)]
    found = (shlex.split(re.sub(r"^\w+=\S+ |\\\n", "", line), comments=True) for line in lines)
    return [words for words in found if words]


def run_page(name, folder, monkeypatch):
    """Returns the page's samples as one module, which has run in `folder`."""
    (folder / f"{name}_page.py").write_text("\n".join(samples(name)), encoding="utf-8")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    sys.modules.pop(f"{name}_page", None)  # a page can run on several sets of weights
    return importlib.import_module(f"{name}_page")
