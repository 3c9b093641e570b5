"""Which models can be served, and which weights can be copied into one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fla._compat.signatures import original
from fla.models.base.causal_lm import CausalLM


def check_model(model: Any, name: str = "model") -> None:
    if not isinstance(model, CausalLM):
        raise TypeError(
            f"`{name}` must be a `fla` language model, got {type(model).__name__}. `fla.from_transformers` converts "
            "others, and `load_adapter` takes the place of a PEFT wrapper"
        )
    if not all(original(type(part).forward).__module__.startswith("fla.") for part in (model, model.get_decoder())):
        raise TypeError(f"{type(model).__name__} has a `forward` of its own, which the engine would not run")
    if len(devices := {str(parameter.device) for parameter in model.parameters()}) > 1 or "meta" in devices:
        raise ValueError(f"`{name}` must have all its weights on one device, got {sorted(devices)}")
    if model.training:
        raise ValueError(f"`{name}` is in training mode: call `{name}.eval()` first")


def copy_weights(model: CausalLM, weights: Mapping[str, Tensor]) -> None:
    """Checks all of `weights`, and then writes them in place, so that graphs stay valid."""
    own = model.state_dict()
    for name, x in weights.items():
        if name not in own:
            raise ValueError(f"`weights` holds `{name}`, which is not in the model's state dict")
        if type(x) not in (Tensor, torch.nn.Parameter) or x.is_meta:
            raise TypeError(f"`weights[{name!r}]` must be a whole tensor with values, got {type(x).__name__}")
        if x.shape != own[name].shape:
            raise ValueError(f"`weights[{name!r}]` has the shape {list(x.shape)}, not {list(own[name].shape)}")
    with torch.no_grad():
        for name, x in weights.items():
            own[name].copy_(x)
