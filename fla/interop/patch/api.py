"""Puts our loss, norms, gated activations and rotary kernel into a model of transformers.

A patched module gets a subclass of its class, with the same name and another `forward`. So its parameters, keys and
attributes stay as they were, and other instances are untouched.
"""

from collections.abc import Callable
from functools import cache, wraps
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from fla.interop.patch import layers
from fla.interop.patch import loss as patch_loss
from fla.models.base.decoder import Pretrained

__all__ = ["patch", "unpatch"]

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, *, loss: bool = True, norms: bool = True, mlps: bool = True, rotary: bool = True) -> Model:
    """Changes `model` in place and returns it. It may be inside PEFT's wrapper. A part set to False is left alone."""
    inner: Any = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"`model` must be a model of transformers, got {type(model).__name__}")
    name = f"{type(inner).__name__} ({inner.config.model_type})"
    if isinstance(inner, Pretrained):
        raise TypeError(f"{name} has these kernels already. For the fused head, call it with `skip_logits=True`")
    head = patch_loss.find_head(inner) if loss else None
    if loss and head is None:
        raise ValueError(f"{name} is not a causal language model with the standard loss. Pass `loss=False`")
    if loss and not _can_change(inner):
        raise ValueError(f"the `forward` of {name} has been replaced: call `patch` before a trainer prepares it")
    unpatch(model)
    finders = (layers.find_norm, layers.find_mlp, layers.find_rotary)
    wanted = [find for find, on in zip(finders, (norms, mlps, rotary), strict=True) if on]
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        recipes = {module: next(filter(None, (find(module) for find in wanted)), None) for module in inner.modules()}
    recipes[inner] = (patch_loss.fused_forward, head) if loss else None
    bases: dict[nn.Module, Any] = {module: type(module) for module in recipes if _can_change(module)}
    classes = {
        module: _subclass(bases[module], *recipe) for module, recipe in recipes.items() if recipe and module in bases
    }
    if not classes:
        raise ValueError(f"{name} has no part that can be patched")
    for module, cls in classes.items():
        _become(module, cls)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, in place."""
    patched: list[Any] = [module for module in model.modules() if hasattr(type(module), "_fla_recipe")]
    for module in patched:
        if "_fla_recipe" not in vars(type(module)):
            raise ValueError(f"{type(module).__name__} has changed its class since `patch`, so that cannot be undone")
    for module in patched:
        _become(module, type(module).__base__)
    return model


def _can_change(module: nn.Module) -> bool:
    """A `forward` on the instance hides that of the class, unless it is the hook of a `device_map`."""
    called = vars(module).get("_old_forward", module.forward)
    return getattr(called, "__func__", None) is type(module).forward


def _become(module: nn.Module, cls: Any) -> None:
    before, module.__class__ = type(module).forward, cls
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is before:
            vars(module)[name] = MethodType(cls.forward, module)


@cache
def _subclass(base: Any, build: Callable[..., Any], *facts: Any) -> type:
    def reduce(self: nn.Module, protocol: int) -> Any:  # pickle would find `base` under this class's name
        return _allocate, (base, build, *facts), self.__getstate__()

    forward = wraps(base.forward)(build(base.forward, *facts))
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (base,), {**names, "forward": forward, "__reduce_ex__": reduce, "_fla_recipe": facts})


def _allocate(*recipe: Any) -> Any:
    return object.__new__(_subclass(*recipe))
