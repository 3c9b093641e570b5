"""Puts our mixers, loss, norms, gated activations and rotary kernel into a model of transformers.

A patched module gets a subclass of its class, with the same name and another `forward`. So its parameters, keys and
attributes stay as they were, and other instances are untouched.
"""

import warnings
from collections.abc import Callable
from functools import cache, wraps
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from fla.interop.patch.attention import find_attention, needs_mask
from fla.interop.patch.decoder import decoder_forward, find_block, find_decoder, is_mixer, outer_forward
from fla.interop.patch.experts import find_experts
from fla.interop.patch.generation import forget_twin, graph_generate
from fla.interop.patch.indexed import find_ngram_layer, has_known_indexer
from fla.interop.patch.layers import find_mlp, find_norm
from fla.interop.patch.loss import find_head, fused_forward
from fla.interop.patch.mixers import find_mixer
from fla.interop.patch.recipe import Recipe
from fla.interop.patch.rotary import find_rotary
from fla.models.base.pretrained import Pretrained

__all__ = ["patch", "unpatch"]

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model, *, loss: bool = True, norms: bool = True, mlps: bool = True, rotary: bool = True, mixers: bool = True
) -> Model:
    """Puts our kernels into a model of transformers, in place. A part set to False is left alone.

    Args:
        model: A model of transformers, which may be inside PEFT's wrapper.
        loss: Fuse the head with the loss, so that training stores no logits.
        norms: RMS norms, also zero-centred and gated ones.
        mlps: The activations of gated MLPs, and experts.
        rotary: The rotary embedding.
        mixers: A hybrid's gated delta, KDA, Mamba-2 and convolution layers. Packed documents then stay apart.

    Returns:
        `model` itself.
    """
    inner: Any = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"`model` must be a model of transformers, got {type(model).__name__}")
    name = f"{type(inner).__name__} ({inner.config.model_type})"
    if isinstance(inner, Pretrained):
        raise TypeError(f"{name} has these kernels already. For the fused head, call it with `skip_logits=True`")
    head = find_head(inner) if loss else None
    if loss and head is None:
        raise ValueError(f"{name} is not a causal language model with the standard loss. Pass `loss=False`")
    if loss and not _can_change(inner):
        raise ValueError(f"the `forward` of {name} has been replaced: call `patch` before a trainer prepares it")
    unpatch(model)
    switches = {find_norm: norms, find_mlp: mlps, find_experts: mlps, find_rotary: rotary}
    finders = [find for find, wanted in switches.items() if wanted]
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        recipes = {module: next(filter(None, (find(module) for find in finders)), None) for module in inner.modules()}
        hybrid = _hybrid_recipes(inner, rotary) if mixers else {}
    recipes |= hybrid
    if hybrid and inner not in hybrid:
        recipes[inner] = (outer_forward, head)
    elif loss:
        recipes[inner] = (fused_forward, head)
    bases: dict[nn.Module, Any] = {module: type(module) for module in recipes if _can_change(module)}
    classes = {module: _subclass(base, *recipe) for module, base in bases.items() if (recipe := recipes[module])}
    if not classes:
        raise ValueError(f"{name} has no part that can be patched")
    for module, cls in classes.items():
        _become(module, cls)
    return model


def _hybrid_recipes(model: PreTrainedModel, rotary: bool) -> dict[nn.Module, Recipe]:
    """Returns the recipes of a hybrid's decoder, blocks, mixers and softmax layers, and none for another model."""
    decoder = find_decoder(model)
    if decoder is None:
        return {}
    modules = list(decoder.modules())
    found = {module: find_mixer(module) or find_ngram_layer(module) for module in modules if _can_change(module)}
    known = {module: recipe for module, recipe in found.items() if recipe}
    unknown = sorted({type(module).__name__ for module in modules if is_mixer(module) and module not in known})
    if not _can_change(decoder):
        raise ValueError(f"the `forward` of {type(decoder).__name__} has been replaced. Pass `mixers=False`")
    if unknown:
        message = f"`patch` does not recognise {', '.join(unknown)}: it is left alone, and packed input is refused"
        warnings.warn(message, stacklevel=3)
    obstacles = unknown + [type(module).__name__ for module in modules if needs_mask(module)]
    facts = bool(known), obstacles[0] if obstacles else None, any(map(has_known_indexer, modules))
    recipes: dict[nn.Module, Recipe] = {decoder: (decoder_forward, *facts)}
    for module in modules if known else ():
        recipe = known.get(module) or find_attention(module, rotary) or find_block(module, known)
        if recipe:
            recipes[module] = recipe
    return recipes


def unpatch(model: Model) -> Model:
    """Undoes `patch`, in place."""
    patched: list[Any] = [module for module in model.modules() if hasattr(type(module), "_fla_recipe")]
    for module in patched:
        if "_fla_recipe" not in vars(type(module)):
            raise ValueError(f"{type(module).__name__} has changed its class since `patch`, so that cannot be undone")
    for module in patched:
        _become(module, type(module).__base__)
        forget_twin(module)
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
    members = {**names, "forward": forward, "__reduce_ex__": reduce, "_fla_recipe": (build, *facts)}
    if build is outer_forward and base.can_generate():
        members["generate"] = graph_generate(base.generate)
    return type(base.__name__, (base,), members)


def _allocate(*recipe: Any) -> Any:
    return object.__new__(_subclass(*recipe))
