"""The pages of the site that are not files of docs/: the README, CONTRIBUTING.md and the API reference."""

import re
import runpy
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
SECTIONS: dict[str, list[str]] = runpy.run_path(str(ROOT / "docs" / "api_modules.py"))["SECTIONS"]
API_PAGES = {title: f"api/{title.split()[0].lower()}.md" for title in SECTIONS}
# These describe shared arguments, but no `__all__` has them.
INTRODUCTIONS = {
    "Ops": ["ops"],
    "Layers": [
        "layers.base.linear.LinearMixer",
        "layers.base.softmax.SoftmaxMixer",
        "layers.based.PolynomialAttention",
        "layers.delta_net.DeltaMixer",
        "layers.gla.DecayingAttention",
        "layers.mamba.ConvolvingMixer",
        "layers.precond_gated_deltanet.Preconditioned",
    ],
    "Modules": ["modules.norm._Norm"],
    "Models": ["models.base.mamba.BackboneConfig", "models.base.rwkv.RWKVConfig"],
}


def api_page(title: str) -> str:
    shared = [f"::: fla.{name}\n    options: {{members: false}}" for name in INTRODUCTIONS.get(title, ())]
    return "\n\n".join([f"# {title}", *shared, *(f"::: {name}" for name in SECTIONS[title])])


def on_config(config: Any) -> None:
    config.nav.insert(-1, {"API": [{title: path} for title, path in API_PAGES.items()]})


def on_files(files: Files, config: Any) -> None:
    pages = {path: api_page(title) for title, path in API_PAGES.items()}
    for path, source in (("index.md", "README.md"), ("contributing.md", "CONTRIBUTING.md")):
        pages[path] = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Adapts what is written for GitHub: links to the root's pages, and lists that follow a line of text."""
    markdown = re.sub(r"\]\((\.\./)?CONTRIBUTING\.md", "](contributing.md", markdown)
    return re.sub(r"^([^\s|#-].*:)\n- ", r"\1\n\n- ", markdown, flags=re.MULTILINE)
