"""The same method with its parameters in another order."""

import inspect
from ast import literal_eval
from collections.abc import Callable
from typing import Any


class _NotALabel(str):
    """Hides a name from `Trainer`, which evaluates no loss unless a batch has each parameter with "label" in it."""

    def __contains__(self, part: object) -> bool:
        return part != "label" and super().__contains__(part)  # type: ignore[operator]


def reordered(method: Callable[..., Any], order: str) -> Callable[..., Any]:
    """Returns `method` with `order` as its first parameters after `self`. A new name goes to `**kwargs`.

    `name=0` changes the default that the signature shows, which must mean the same as the method's own.
    """
    method = original(method)
    own, *parameters, rest = inspect.signature(method).parameters.values()
    known = {parameter.name: parameter for parameter in parameters}
    defaults = {name: default for name, _, default in (word.partition("=") for word in order.split())}
    keyword_only = [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in defaults]
    names = tuple(name for name in defaults | known if known.get(name) not in keyword_only)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(names):
            raise TypeError(f"{method.__name__} takes at most {len(names)} arguments by position, got {len(args)}")
        return method(self, **dict(zip(names, args, strict=False)), **kwargs)

    listed = [
        known.get(name) or inspect.Parameter(_NotALabel(name), own.POSITIONAL_OR_KEYWORD, default=None)
        for name in names
    ]
    listed = [p.replace(kind=own.POSITIONAL_OR_KEYWORD) for p in listed]
    listed = [p.replace(default=literal_eval(defaults[p.name])) if defaults.get(p.name) else p for p in listed]
    call.__name__, call.__doc__ = method.__name__, method.__doc__
    vars(call).update(__signature__=inspect.Signature([own, *listed, *keyword_only, rest]), original=method)
    return call


def original(method: Callable[..., Any]) -> Callable[..., Any]:
    return getattr(method, "original", method)
