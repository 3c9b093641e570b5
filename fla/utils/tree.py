"""Walks over a state, which is a tensor or any nesting of containers and plain objects that hold tensors.

PyTorch's pytree enters only registered classes, and a user's mixer may keep its state in any class.
"""

import copy
import dataclasses
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from fla._compat.torch_internals import copy_all


def map_tensors(function: Callable[[Tensor], Any], state: Any) -> Any:
    """A copy of `state` in which every tensor has gone through `function`."""
    if isinstance(state, Tensor):
        return function(state)
    if state is None or callable(state) or isinstance(state, Enum):
        return state
    if isinstance(state, dict):
        return {key: map_tensors(function, value) for key, value in state.items()}
    if isinstance(state, tuple | list):
        items = [map_tensors(function, item) for item in state]
        return type(state)(*items) if hasattr(state, "_fields") else type(state)(items)
    if dataclasses.is_dataclass(state):
        names = [field.name for field in dataclasses.fields(state)]
    else:
        names = [*getattr(state, "__dict__", ()), *getattr(state, "__slots__", ())]
    mapped = copy.copy(state)
    for name in names:
        object.__setattr__(mapped, name, map_tensors(function, getattr(state, name)))  # frozen dataclasses too
    return mapped


def tensors_in(state: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, state)
    return found


def clone_tensors(state: Any) -> Any:
    """`map_tensors(torch.clone, state)` in few launches, for tensors without gradients."""
    sources = tensors_in(state)
    targets = list(map(torch.empty_like, sources))
    copy_all(targets, sources)
    clones = iter(targets)
    return map_tensors(lambda _: next(clones), state)
