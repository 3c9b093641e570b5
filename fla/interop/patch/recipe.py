"""A recipe says how to patch one module. The finders here recognise a module by what it computes on small inputs.

A recipe is a tuple: a function `build(original_forward, *facts)` that returns the new `forward`, then those facts.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[..., Any]
Recipe = tuple[Any, ...] | None


def builder_of(module: nn.Module) -> Forward | None:
    """Returns the `build` function of the recipe that patched `module`, or None if it is not patched."""
    recipe = getattr(type(module), "_fla_recipe", None)
    return None if recipe is None else recipe[0]


def facts_of(module: nn.Module) -> tuple[Any, ...]:
    """Returns the arguments that the recipe which patched `module` gave to its `build` function."""
    _, *facts = getattr(type(module), "_fla_recipe", (None,))
    return tuple(facts)


def is_from_transformers(module: nn.Module) -> bool:
    """Whether its class is transformers' own. A subclass or remote code of the same name may compute anything."""
    return type(module).__module__.startswith("transformers.models.")


def positional_names(forward: Forward) -> tuple[str, ...]:
    """Returns the names of the parameters after `self` that can be passed by position."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


def takes_keywords(forward: Forward) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(forward).parameters.values())


def by_name(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns all arguments of a call as keywords."""
    if len(args) > len(names):
        raise TypeError(f"`forward` takes at most {len(names)} positional arguments, got {len(args)}")
    return dict(**dict(zip(names, args, strict=False)), **kwargs)


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cpu", dtype=torch.float32)


def random_scales(width: int) -> Tensor:
    """Vectors from tiny, where an epsilon shows, to huge, where a clamp does."""
    return random(2, 9, width) * torch.logspace(-5, 3, 9, device="cpu", dtype=torch.float32)[:, None]


def attempt(function: Forward, *inputs: Any) -> Any:
    try:
        return function(*inputs)
    except Exception:  # whatever cannot take these inputs is not what is being looked for
        return None


def same(theirs: Any, ours: Any) -> bool:
    if isinstance(ours, tuple):
        return isinstance(theirs, tuple) and len(theirs) == len(ours) and all(map(same, theirs, ours))
    if not (isinstance(theirs, Tensor) and isinstance(ours, Tensor) and theirs.shape == ours.shape):
        return False
    return bool(((theirs - ours).norm(dim=-1) <= 1e-5 * ours.norm(dim=-1)).all())


def stand_in(module: nn.Module, **parts: Any) -> Forward:
    """The `forward` of a copy that has `parts` in place of its own, in training mode so that dropout shows."""
    other = copy.copy(module)
    vars(other).update(parts, training=True)
    return partial(type(module).forward, other)
