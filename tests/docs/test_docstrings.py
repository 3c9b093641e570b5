"""Every public op, layer, module, config and engine method has a docstring that names its arguments and their shapes.

Shared arguments are described once. So the docstrings of a class's bases count too, as do those that a docstring
points to by name, such as `fla.ops` or `DeltaNet`.
"""

import inspect
import re
import sys
from functools import partial
from importlib import import_module
from pkgutil import resolve_name

import pytest
from torch import Tensor, nn

from docs.api_modules import SECTIONS

MODULES = [import_module(name) for names in SECTIONS.values() for name in names]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
SCALARS = {"loss", "l2_penalty_factor", "num_items_in_batch"}
ANY_SHAPE = {"chunk_indices", "like", "carried"}  # ignored, or passed on unread


def is_ours(thing):
    return (inspect.isclass(thing) or inspect.isroutine(thing)) and thing.__module__.startswith("fla.")


def named(name, thing):
    """What `name` means in the docstring of `thing`, or None."""
    if name.startswith("fla."):
        return resolve_name(name)
    owner = thing if inspect.ismodule(thing) else sys.modules[thing.__module__]
    scopes = [vars(sys.modules[base.__module__]) for base in getattr(thing, "__mro__", ())]
    first, *rest = name.split(".")
    found = next((scope[first] for scope in (vars(owner), *scopes, PUBLIC) if first in scope), None)
    for attribute in rest:
        found = getattr(found, attribute, None)
    found = found.func if isinstance(found, partial) else found
    return found if is_ours(found) else None


def sources(thing, hops=3):
    own = [base for base in getattr(thing, "__mro__", [thing]) if inspect.ismodule(base) or is_ours(base)]
    found = list(own)
    for each in own if hops and not inspect.ismodule(thing) else ():
        for name in re.findall(r"`([\w.]+)`", each.__doc__ or ""):
            if (other := named(name, each)) is not None:
                found += sources(other, hops - 1)
    return found


def described(things):
    """Names that start an entry of a section, or that stand in backquotes."""
    text = "\n".join(thing.__doc__ or "" for thing in things)
    entries = re.findall(r"^\s+([\w*, ]+):\s", text, re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(entries))) | set(re.findall(r"`\**(\w+)[`=]", text))


def has_shape(name, things):
    """Whether the entry for `name`, or a sentence that has it in backquotes, gives a shape."""
    text = "\n".join(thing.__doc__ or "" for thing in things)
    entries = re.findall(rf"^( +)(?:[\w*]+, )*{name}(?:, [\w*]+)*:\s(.*(?:\n\1 +.*)*)", text, re.MULTILINE)
    sentences = re.findall(rf"`{name}`(?:[^.]|\.\.\.)*", text)
    return any(re.search(r"\[|[Ss]hape", part) for part in (*(entry for _, entry in entries), *sentences))


def gaps(thing, *context):
    """What the docstring lacks. `context` are further things whose docstrings may describe its arguments."""
    docstrings = [each.__doc__ for each in (thing, *context) if not inspect.isclass(each) or each is thing]
    if not any(docstrings) or (thing.__doc__ or "").startswith(f"{thing.__name__}("):  # a dataclass generates that
        return ["a docstring"]
    if thing.__module__.startswith("fla._compat") or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return []  # the helpers for upstream FLA's code say which op of ours they call
    things = [source for each in (thing, *context) for source in sources(each)]
    signature, known = inspect.signature(thing), described(things) | {"self", "cls"}
    missing = [
        name
        for name, parameter in signature.parameters.items()
        if name not in known and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    tensors = {name for name, parameter in signature.parameters.items() if "Tensor" in str(parameter.annotation)}
    missing += [f"the shape of {name}" for name in sorted(tensors - SCALARS - ANY_SHAPE) if not has_shape(name, things)]
    if inspect.isroutine(thing) and signature.return_annotation not in (None, "None"):
        texts = [each.__doc__ or "" for each in things if inspect.isroutine(each)]
        missing += [] if re.search(r"\b(return|yield)s\b", " ".join(texts), re.IGNORECASE) else ["what it returns"]
    return missing


def methods(kind):
    """A module's `forward`, and each public method of the engine."""
    if kind.__module__.startswith("fla._compat"):
        return []
    if kind is PUBLIC["Engine"]:
        return [name for name, member in vars(kind).items() if inspect.isfunction(member) and name[0] != "_"]
    return ["forward"] if issubclass(kind, nn.Module) and "forward" in vars(kind) else []


@pytest.mark.parametrize("section", SECTIONS)
def test_docstrings_name_every_argument_its_shape_and_the_result(section):
    found = {}
    for module in map(import_module, SECTIONS[section]):
        for name in module.__all__:
            if not is_ours(thing := getattr(module, name)):
                continue
            found[f"{thing.__module__}:{name}"] = gaps(thing)
            for method in methods(thing) if inspect.isclass(thing) else ():
                inherited = [vars(base)[method] for base in thing.__mro__[1:] if is_ours(base) and method in vars(base)]
                found[f"{thing.__module__}:{name}.{method}"] = gaps(vars(thing)[method], thing, *inherited)
    assert found and {name: missing for name, missing in found.items() if missing} == {}


def test_the_check_finds_gaps():
    def op(x: Tensor, gain, scale, initial_state: Tensor) -> int:
        """Multiplies `x`. See `fla.ops`."""

    op.__module__ = "fla.ops.gla"
    assert gaps(op) == ["gain", "the shape of x", "what it returns"]
