"""Packages that import their contents when first read. Standard library only."""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from fla._compat.upstream_names import NEEDS_TRITON, added_homes


def make_lazy(package: str, exports: Mapping[str, Sequence[str]]) -> None:
    """Has `package` import its submodules, and the names that `exports` lists by file, when they are first read."""
    module = sys.modules[package]
    homes = {name: f"{package}.{file}" for file, names in exports.items() for name in names}
    vars(module).update(__all__=sorted(homes), _homes=homes)
    make_package(module)


def make_package(module: ModuleType) -> None:
    """Gives `module` the names that upstream FLA has there, and lets it have aliases as submodules."""
    own, added = vars(module), added_homes(module.__name__)
    own["_homes"] = own.get("_homes", {}) | added
    if "__all__" in own:
        own["__all__"] = [*own["__all__"], *(name for name in added if name not in NEEDS_TRITON)]
    own.setdefault("__path__", [])  # Python looks for `a.b` only if `a` has a path
    module.__class__ = Package


def lazy_names(module: str, home: str, *names: str) -> Any:
    """A `__getattr__` with which a plain file offers `names` from `home`, which is slow to import."""

    def read(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(import_module(home), name)

    return read


class Package(ModuleType):
    """A module whose attributes may not have been imported yet."""

    def __getattr__(self, name: str) -> Any:
        homes = vars(self).get("_homes", {})
        if name in homes:
            return vars(self).setdefault(name, getattr(import_module(homes[name]), name))
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{self.__name__}.{name}"):
            return import_module(f"{self.__name__}.{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing `a.b` binds `b` on `a`, which would hide a function of that name.
        is_submodule = isinstance(value, ModuleType) and value.__name__ == f"{self.__name__}.{name}"
        if not (is_submodule and name in dir(self)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *vars(self).get("_homes", ())})
