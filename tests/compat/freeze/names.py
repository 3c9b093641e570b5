"""The public names of a release, with their parameters.

A name is public if an `__all__` outside `fla/kernels/` lists it, or if the manual names it. Its entry may hold:

    same_as     another path to the same object
    alias_of    for a module, the module whose public names it offers too
    parameters  of a function, a method or a constructor, as in a `def`
    bases       the base classes that the manual tells users to subclass. Their members are listed only once
    members     public methods with their parameters, and other attributes with null
    keys        of a dict
"""

import inspect
import pkgutil
import re
from importlib import import_module
from pkgutil import resolve_name

import fla
from fla import _catalog
from fla.layers import Mixer
from tests.compat.freeze.pages import manual

ABSENT = {"fla.ops.common"}  # the manual names it to say that it does not exist
# A layer's other methods are steps of its own `mix` or constructor, and no page mentions them.
LAYER_INTERFACE = {*dir(Mixer), "reset_parameters", "allocate_inference_cache"}


def parameters_of(function):
    """Such as ["q", "scale=None", "*", "window=8", "**kwargs"], without `self` and annotations."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = parameter.default
        shown = "" if default is parameter.empty else f"={getattr(default, '__name__', None) or repr(default)}"
        words.append(stars + parameter.name + shown)
        if parameter.kind is parameter.POSITIONAL_ONLY:
            words = [*(word for word in words if word != "/"), "/"]
    return words[1:] if words[:1] == ["self"] else words


def describe_release(checkout):
    text = "\n".join(manual(checkout).values())
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))))
    modules = [module for module in _modules() if not module.__name__.startswith("fla.kernels")]
    imported = [
        f"{module}.{name}"
        for module, names in re.findall(r"^from (fla\S*) import (.+)$", text, re.MULTILINE)
        for name in names.split(", ")
    ]
    spelled = [path for path in re.findall(r"\bfla(?:\.\w+)+", text) if "X" not in path and path not in ABSENT]
    exported = [f"{module.__name__}.{name}" for module in modules for name in vars(module).get("__all__", ())]
    bases = {resolve_name(path): path for path in imported if re.search(rf"class \w+\({path.split('.')[-1]}\)", text)}

    table, first_path = {}, {}
    for path in dict.fromkeys([*exported, *imported, *spelled]):
        value = resolve_name(path)
        if inspect.ismodule(value):
            table[path] = {}
        elif first_path.setdefault(id(value), path) != path:
            table[path] = {"same_as": first_path[id(value)]}
        else:
            table[path] = _describe(value, bases, quoted)
    for path, value in _only_mentioned(modules, quoted):
        if id(value) not in first_path:
            members = _members(value, {}, quoted) if inspect.isclass(value) else {}
            table[path] = {"members": {name: x for name, x in members.items() if name in quoted}}
    table |= {alias: {"alias_of": module} for alias, module in _catalog.ALIASES.items()}
    table |= {path: {} for path in _catalog.AUTOGRAD_CLASSES}
    return dict(sorted(table.items()))


def _modules():
    """Files come before the packages that re-export from them."""
    found = [import_module(info.name) for info in pkgutil.walk_packages(fla.__path__, "fla.")]
    return sorted([fla, *found], key=lambda module: module.__file__.endswith("__init__.py"))


def _only_mentioned(modules, quoted):
    """Classes that the manual names in passing, such as that of a mixer's `state`. Users do not construct them."""
    for module in (module for module in modules if "._" not in module.__name__):
        for name, value in vars(module).items():
            if name in quoted and inspect.isclass(value) and value.__module__ == module.__name__:
                yield f"{module.__name__}.{name}", value


def _describe(value, bases, quoted):
    if isinstance(value, dict):
        return {"keys": list(value)}
    if not inspect.isclass(value):
        return {"parameters": parameters_of(value)} if callable(value) else {}
    inherited = {base: path for base, path in bases.items() if base is not value and issubclass(value, base)}
    entry = {} if issubclass(value, Exception) else {"parameters": parameters_of(value)}
    return entry | {"bases": list(inherited.values()), "members": _members(value, inherited, quoted)}


def _members(cls, inherited, quoted):
    """What `fla` defines on `cls`. Constants count only if the manual names them."""
    members = {}
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        if name.startswith("_") or not owner.__module__.startswith("fla."):
            continue
        if any(issubclass(base, owner) for base in inherited):
            continue
        if issubclass(cls, Mixer) and name not in LAYER_INTERFACE:
            continue
        member = getattr(cls, name)
        if inspect.isroutine(member) and hasattr(member, "__name__") and not inspect.isdatadescriptor(member):
            members[name] = parameters_of(member)
        elif isinstance(member, property) or (name in quoted and name not in inspect.signature(cls).parameters):
            members[name] = None
    return members
