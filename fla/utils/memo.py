"""Remembers a function's last result, for work that every layer of a model repeats on the same mask."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from fla._compat.torch_internals import tensor_version

__all__ = ["tensor_cache"]

P = ParamSpec("P")
R = TypeVar("R")
_CONSTANTS = (type(None), int, float, str, torch.dtype, torch.device)


def tensor_cache(function: Callable[P, R]) -> Callable[P, R]:
    """Returns the last result again if called with the very same tensors, and none has been written to since."""
    last: tuple[Any, ...] = (None, None, None, None)

    @wraps(function)
    def cached(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal last
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        key = _stamp((args, tuple(kwargs.items())))
        last_key, result, result_key, _ = last
        if key is not None and key == last_key and _stamp([result]) == result_key:
            return result
        result = function(*args, **kwargs)
        result_key = _stamp([result])
        if key is not None and result_key is not None:
            last = key, result, result_key, (args, kwargs)  # an id stays unique only while its tensor lives
        return result

    return cached


def _stamp(values: Iterable[Any]) -> list[Any] | None:
    """Something that changes when the values do, or None if there is no telling."""
    stamps: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            # Inference tensors do not count their writes, and a graph can be differentiated only once.
            version = tensor_version(value)
            stamps.append(None if version is None or value.requires_grad else (id(value), version))
        elif isinstance(value, tuple | list):
            stamps.append(_stamp(value))
        else:
            stamps.append((type(value), value) if isinstance(value, _CONSTANTS) else None)
    return None if None in stamps else stamps
