"""The modules whose `__all__` the API reference shows, by section."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "fla"


def _files(folder: str) -> list[str]:
    files = sorted((PACKAGE / folder).glob("[a-z]*.py"))
    return [f"fla.{folder}.{file.stem}" for file in files if "\n__all__" in file.read_text(encoding="utf-8")]


SECTIONS = {
    "Patching and converting": ["fla.interop.patch.api", "fla.interop.convert.loader", "fla.interop.convert.exporter"],
    "Serving": ["fla.serving", "fla.serving.http"],
    "Training": ["fla.training", "fla.distributed", "fla.linearization"],
    "Ops": [*_files("ops"), "fla.ops.cp"],
    "Layers": ["fla.layers.base.mixer", "fla.layers.base.plan", *_files("layers")],
    "Modules": _files("modules"),
    "Models": ["fla.models.base", *_files("models")],
}
