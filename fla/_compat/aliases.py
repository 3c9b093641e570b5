"""The import hook that serves other libraries' paths and our earlier ones. Standard library only."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from fla._catalog import ALIASES, AUTOGRAD_CLASSES
from fla._compat.hf_auto import SHARED_CONFIG_MODULES, claim_shared_type, offer_models
from fla._compat.lazy import Package
from fla._compat.peft_defaults import PEFT_CONSTANTS, offer_targets

AUTO_CONFIG = "transformers.models.auto.configuration_auto"
ALIAS_PARENTS = {alias.rpartition(".")[0] for alias in ALIASES}
# Modules of transformers and PEFT, and what runs once each has been imported.
IMPORT_HOOKS = {
    **dict.fromkeys(SHARED_CONFIG_MODULES, claim_shared_type),
    AUTO_CONFIG: offer_models,
    PEFT_CONSTANTS: offer_targets,
}


def install() -> None:
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, Finder())
    for name, hook in IMPORT_HOOKS.items():
        if name in sys.modules:
            hook(sys.modules[name])


class Alias(Package):
    """Reads its attributes from the real file, so that nothing runs twice and classes keep their identity."""

    def __getattr__(self, name: str) -> Any:
        if f"{self.__name__}.{name}" in AUTOGRAD_CLASSES:
            file, op = AUTOGRAD_CLASSES[f"{self.__name__}.{name}"]
            return getattr(import_module(file), op).function
        real = vars(import_module(ALIASES[self.__name__]))
        return real[name] if name in real and name != "__file__" else super().__getattr__(name)

    def __dir__(self) -> list[str]:
        return dir(import_module(ALIASES[self.__name__]))


class Finder:
    """Serves the aliases, and runs `IMPORT_HOOKS`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in ALIASES:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if name not in IMPORT_HOOKS and name not in ALIAS_PARENTS:
            return None
        # The finders behind this one may be hooks of other libraries that wait for the same module.
        behind = sys.meta_path[sys.meta_path.index(self) + 1 :] if self in sys.meta_path else [PathFinder]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in behind)), None)
        if spec is not None and (name in IMPORT_HOOKS or spec.submodule_search_locations is None):
            spec.loader = ThenLoader(spec.loader, IMPORT_HOOKS.get(name, adopt_aliases))  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        import_module(ALIASES[module.__name__])


class ThenLoader:
    """Loads a module as `loader` would, then passes it to `then`."""

    def __init__(self, loader: Any, then: Any) -> None:
        self.loader, self.then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        self.then(module)


def adopt_aliases(module: ModuleType) -> None:
    """Python looks for `a.b` only if `a` has a path, so a plain file gets an empty one."""
    module.__path__ = []
    module.__class__ = Package
