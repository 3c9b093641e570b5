"""The errors for code that imports upstream FLA's kernel stages or its registry of backends. Standard library only."""

from fla._catalog import ALIASES, MODULES, OPS

_MAIN_OPS = ("chunk_gated_delta_rule", "chunk_kda", "chunk_gla", "chunk_simple_gla")


def missing_registry(path: str) -> ModuleNotFoundError:
    """`path` is where upstream FLA has its registry."""
    return ModuleNotFoundError(
        f"fla has no `{path}`. Upstream FLA's registry of backends is left out, with its `register`: each op runs "
        "this library's kernels on a GPU, and PyTorch elsewhere. Call another implementation directly",
        name=path.rpartition(".")[0],  # as in `missing_stage`
    )


def missing_stage(path: str) -> ModuleNotFoundError:
    """`path` is a module or a function below a file of `fla.ops` or `fla.modules`, or is `fla.ops.common`."""
    _, folder, file = path.split(".")[:3]
    home = f"fla.{folder}.{file}"
    if ALIASES.get(home, "").startswith(f"fla.{folder}."):  # some lead to private files
        home = ALIASES[home]
    if folder == "ops" and file not in OPS:
        home, names = "fla.ops", list(_MAIN_OPS)
    else:
        listed = (OPS if folder == "ops" else MODULES).get(home.rpartition(".")[2], ())
        names = [name for name in listed if not name.startswith("naive_")] or list(listed)
    # With `path` as its name, `from a import b` would replace this error with its own.
    return ModuleNotFoundError(
        f"fla has no `{path}`. Upstream FLA's kernel stages are left out, since the kernels here divide the work "
        f"differently. Use the public {'op' if folder == 'ops' else 'module'} from `{home}`"
        + (f": {', '.join(names)}" if names else ""),
        name=path.rpartition(".")[0],
    )
