"""The import order between the folders of `fla/`."""

import ast
import sys

from tests.support.processes import ROOT

NAME_FILES = ["__init__", "_catalog"]
ORDER = [
    *NAME_FILES,
    "_compat",
    "utils",
    "kernels",
    "ops",
    "state",
    "modules",
    "layers",
    "runtime",
    "models",
    "interop",
]
ORDER += ["interop", "serving", "distributed"]
HOMES = {"triton": {"kernels"}, "transformers": {"models", "interop"}}


def imports():
    """(file, its folder, the parts of an imported name), imports inside functions included."""
    for file in sorted((ROOT / "fla").rglob("*.py")):
        folder = file.relative_to(ROOT / "fla").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{'.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((file, folder, (prefix + alias.name).split(".")) for alias in node.names)


def test_a_folder_imports_only_from_those_before_it():
    for file, folder, parts in imports():
        assert parts[0], f"{file} has a relative import"
        if parts[0] == "fla" and folder != "__init__":  # which names the folders for type checkers
            imported = parts[1] if len(parts) > 1 and parts[1] in ORDER else "__init__"
            assert ORDER.index(imported) <= ORDER.index(folder), f"{file} imports {'.'.join(parts)}"


def test_heavy_libraries_stay_in_their_folders():
    for file, folder, (library, *_) in imports():
        assert folder in HOMES.get(library, ORDER), f"{file} imports {library}"
        assert folder not in NAME_FILES or library in {"fla", *sys.stdlib_module_names}, f"{file} imports {library}"
