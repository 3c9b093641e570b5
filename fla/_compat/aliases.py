"""The import hook that serves other libraries' paths and our earlier ones. Standard library only."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from fla._catalog import ALIASES, AUTOGRAD_CLASSES
from fla._compat.hf_auto import SHARED_CONFIG_MODULES, claim_shared_type, offer_models
from fla._compat.lazy import Package, make_package
from fla._compat.peft_defaults import PEFT_CONSTANTS, PEFT_TUNERS, offer_experts, offer_targets
from fla._compat.upstream_names import ADDED_NAMES

AUTO_CONFIG = "transformers.models.auto.configuration_auto"
REGISTRIES = ("fla.backends", "fla.ops.backends")  # upstream FLA's, of backends
# Our modules that act as packages: below them lie aliases, added names or kernel stages.
EXTENDED = {*(alias.rpartition(".")[0] for alias in ALIASES), *ADDED_NAMES, "fla.modules.convolution"}
# Modules of transformers and PEFT, and what runs once each has been imported.
IMPORT_HOOKS = {
    **dict.fromkeys(SHARED_CONFIG_MODULES, claim_shared_type),
    AUTO_CONFIG: offer_models,
    PEFT_CONSTANTS: offer_targets,
    PEFT_TUNERS: offer_experts,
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
        real = import_module(ALIASES[self.__name__])
        is_own = name == "__file__" or (f"{self.__name__}.{name}" in ALIASES and name not in dir(real))
        return super().__getattr__(name) if is_own or not hasattr(real, name) else getattr(real, name)

    def __dir__(self) -> list[str]:
        return dir(import_module(ALIASES[self.__name__]))


class Finder:
    """Serves the aliases, explains missing kernel stages and backends, and runs `IMPORT_HOOKS`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in ALIASES:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        is_stage = name == "fla.ops.common" or (path == [] and name.startswith(("fla.ops.", "fla.modules.")))
        if is_stage or name in REGISTRIES:
            if sys._getframe(2).f_globals["__name__"] == "importlib.util":  # its `find_spec` asks, and imports nothing
                return None
            from fla._compat.kernel_stages import missing_registry, missing_stage

            raise missing_stage(name) if is_stage else missing_registry(name)
        if name not in IMPORT_HOOKS and name not in EXTENDED:
            return None
        # The finders behind this one may be hooks of other libraries that wait for the same module.
        behind = sys.meta_path[sys.meta_path.index(self) + 1 :] if self in sys.meta_path else [PathFinder]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in behind)), None)
        if spec is not None and (name in IMPORT_HOOKS or spec.submodule_search_locations is None):
            spec.loader = ThenLoader(spec.loader, IMPORT_HOOKS.get(name, make_package))  # type: ignore[assignment]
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
