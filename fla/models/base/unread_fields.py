"""Finds the fields of a user's config that nothing reads, such as `n_heads` for a layer that takes `num_heads`."""

import difflib
import inspect
import sys
import warnings
from collections.abc import Iterator
from types import CodeType

from torch import nn

from fla.layers.base.mixer import Mixer
from fla.models.base.config import DecoderConfig


def check_fields_are_read(config: DecoderConfig, model: nn.Module) -> None:
    """Raises for an unread field that resembles a mixer's unset parameter, and warns of any other unread field.

    A field counts as read if a constructor takes it, or if the files that define the config and the model use it.
    """
    inherited = {name for cls in type(config).__mro__ if _is_ours(cls) for name in inspect.get_annotations(cls)}
    added = [name for name in config.field_names() if name not in inherited]
    if not added:
        return
    classes = {type(part) for part in (config, *model.modules())}
    read = {"attn_mode", *_names_used_by(classes)}
    parameters = {name for cls in classes if issubclass(cls, Mixer) for name in _constructor_parameters(cls)}
    unset = parameters - {*config.field_names(), "self", "layer_idx"}
    for name in (name for name in added if name not in read):
        problem = f"nothing reads the field `{name}` of {type(config).__name__}"
        if meant := difflib.get_close_matches(name, unset, n=1, cutoff=0.7):
            raise ValueError(f"{problem}. Rename it to `{meant[0]}`, or pass it to `config.build`")
        warnings.warn(f"{problem} in the files that define the model", stacklevel=3)


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("fla.")


def _constructor_parameters(cls: type) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(cls.__init__), "__code__", None)  # type: ignore[misc]
    return () if code is None else code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _names_used_by(classes: set[type]) -> Iterator[str]:
    bases = {base for cls in classes for base in cls.__mro__}
    libraries = ("builtins", "fla", "torch", "transformers")
    files = {base.__module__ for base in bases if base.__module__.partition(".")[0] not in libraries}
    neighbours = [value for file in files & sys.modules.keys() for value in vars(sys.modules[file]).values()]
    for value in (*bases, *neighbours):
        if inspect.isclass(value):
            yield from _constructor_parameters(value)
        if (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ in files:
            for member in vars(value).values() if inspect.isclass(value) else (value,):
                function = member.fget if isinstance(member, property) else inspect.unwrap(member)
                if inspect.isfunction(function):
                    yield from _names_in(function.__code__)


def _names_in(code: CodeType) -> Iterator[str]:
    if code.co_flags & inspect.CO_NEWLOCALS:  # not the body of a class, which only declares the field
        yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
