"""The structure of `fla/`: the order of its folders, no cycles, no private names from afar, one family in a file."""

import ast
import graphlib
import sys
from collections import defaultdict

import pytest
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from fla import _catalog
from tests.support.processes import ROOT

TREES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(file.read_text())
    for file in sorted((ROOT / "fla").rglob("*.py"))
}
NAME_FILES = ["fla", "fla._catalog"]
FOLDERS = "_compat utils kernels ops state modules layers decoding runtime models _compat.upstream training interop"
FOLDERS += " serving distributed evals linearization cli __main__"
ORDER = [*NAME_FILES, *(f"fla.{folder}" for folder in FOLDERS.split())]
UPSTREAM = "fla._compat.upstream"
HOMES = {
    "triton": {"fla.kernels", UPSTREAM},
    "transformers": {"fla.models", "fla.training", "fla.interop", "fla.evals", "fla.linearization", "fla.cli"},
}
INHERITED = {
    *dir(nn.Module()),
    *dir(PreTrainedModel),
    *dir(PretrainedConfig),
    "_asdict",
    "_fields",
    "_make",
    "_replace",
}


def folder_of(module):
    return UPSTREAM if f"{module}.".startswith(f"{UPSTREAM}.") else ".".join(module.split(".")[:2])


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imported_paths(node, at_run_time=False):
    """The dotted path of each name that `node` imports, inside functions too."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from (prefix + alias.name for alias in node.names)
    elif not (at_run_time and isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_paths(child, at_run_time)


def definitions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and is_own(node):  # a subclass shares its base's
            yield node.attr


def is_own(attribute):
    return is_private(attribute.attr) and ast.unparse(attribute.value) in ("self", "cls", "super()")


def test_a_folder_imports_only_from_those_before_it():
    for module, tree in TREES.items():
        at_run_time = set(imported_paths(tree, at_run_time=True))
        for path in imported_paths(tree):
            if folder_of(path) == UPSTREAM and path not in at_run_time:  # shows type checkers the added names
                continue
            if module != "fla" and folder_of(path) in ORDER:  # `fla` names the folders for type checkers
                assert ORDER.index(folder_of(path)) <= ORDER.index(folder_of(module)), f"{module} imports {path}"


def test_heavy_libraries_stay_in_their_folders():
    for module, tree in TREES.items():
        for library in {path.partition(".")[0] for path in imported_paths(tree)}:
            assert folder_of(module) in HOMES.get(library, ORDER), f"{module} imports {library}"
            is_light = library in {"fla", *sys.stdlib_module_names}
            assert is_light or module not in NAME_FILES, f"{module} imports {library}"


def test_no_modules_import_each_other_in_a_cycle():
    graph = {
        module: {path if path in TREES else path.rpartition(".")[0] for path in imported_paths(tree, at_run_time=True)}
        for module, tree in TREES.items()
    }
    try:
        graphlib.TopologicalSorter({module: needs - {module} for module, needs in graph.items()}).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_folder_imports_a_private_name_of_another():
    """The underscores of `fla._catalog` and `fla._compat` only keep users out."""
    found = [
        f"{module} imports {path}"
        for module, tree in TREES.items()
        for path in imported_paths(tree)
        if path.startswith("fla.")
        and folder_of(path) != folder_of(module)
        and any(map(is_private, path.split(".")[2:]))
    ]
    assert not found, "\n".join(found)


def test_no_folder_uses_a_private_attribute_of_another():
    owners = defaultdict(set)
    for module, tree in TREES.items():
        for name in set(filter(is_private, definitions(tree))) - INHERITED:
            owners[name].add(folder_of(module))
    found = [
        f"{module}:{node.lineno} uses {ast.unparse(node)}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in owners and not is_own(node)
        if folder_of(module) not in owners[node.attr]
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("folder", ["ops", "layers", "models"])
def test_every_plain_file_is_a_public_family(folder):
    files = {file.stem for file in (ROOT / "fla" / folder).glob("*.py")}
    assert files - {"__init__", "utils"} <= set(getattr(_catalog, folder.upper()))


def test_no_test_module_imports_another():
    found = [
        f"{file.relative_to(ROOT)} imports {path}"
        for file in sorted((ROOT / "tests").rglob("*.py"))
        for path in imported_paths(ast.parse(file.read_text()))
        if path.startswith("tests.") and ".test_" in path
    ]
    assert not found, "\n".join(found)
