"""Whether a module is unmodified. Code that bypasses a module's call, to fuse or replay it, asks here first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fla._compat.signatures import original
from fla._compat.torch_internals import has_backward_hooks, has_forward_hooks, is_compiled_in_place, own_parameters


def is_unmodified(module: nn.Module, is_harmless: Callable[[Any], bool] | None = None) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else. Its children are not looked at.

    Hooks count, global ones too, as do a `forward` set on the instance and `module.compile()`. Backward hooks count
    only while gradients are on, and hooks on the output unless `is_harmless` says so.
    """
    if "forward" in module.__dict__ or has_forward_hooks(module, is_harmless) or is_compiled_in_place(module):
        return False
    return not (has_backward_hooks(module) and torch.is_grad_enabled())


def only_asks_for_gradients(hook: Any) -> bool:
    """Gradient checkpointing leaves this hook on the embeddings. It changes no value."""
    is_from_transformers = getattr(hook, "__module__", None) == "transformers.modeling_utils"
    return is_from_transformers and getattr(hook, "__name__", None) == "make_inputs_require_grads"


def is_plain(module: Any, kind: Any = nn.Linear, is_harmless: Callable[[Any], bool] | None = None) -> bool:
    """Whether `module` is an unmodified instance of exactly `kind`, with a weight that is not sharded or quantised."""
    if type(module) is not kind or not is_unmodified(module, is_harmless):
        return False
    weight = own_parameters(module).get("weight")
    return weight is None or type(weight) is nn.Parameter or type(weight) is Tensor


def inherits_forward(module: nn.Module, base: type[nn.Module]) -> bool:
    """Whether the class of `module` computes what `base` does: no subclass has overridden `forward`."""
    return original(type(module).forward) is original(base.forward)
