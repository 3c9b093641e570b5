"""Converts a model back into the class of transformers that it came from."""

import copy
import threading
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, PreTrainedModel

from fla.interop.convert.configs import ADJUSTABLE_FIELDS, config_from_dict, translate
from fla.interop.convert.loader import assign_tensors
from fla.interop.convert.placement import check_shape, place_all
from fla.interop.convert.sources import check_plain_tensors
from fla.models.base.causal_lm import CausalLM
from fla.models.base.kept_tensors import add_kept_tensors

__all__ = ["to_transformers"]

# Fields that change how we compute or train, but not the function.
_OUR_OWN_FIELDS = (
    "attn_mode",
    "fuse_norm",
    "fuse_swiglu",
    "fuse_cross_entropy",
    "fuse_linear_cross_entropy",
    "use_l2warp",
    "source_config",
    "kept_tensors",
)


def to_transformers(model: CausalLM, share_weights: bool = False) -> PreTrainedModel:
    """Returns the causal LM of transformers that `model` was converted from, with the present weights.

    Args:
        model: A result of `from_transformers`. It may have been trained, resized, saved and loaded since.
        share_weights: Tensors that keep their layout are not copied, so a change to one model shows in both.

    Raises:
        ValueError: If the model has gained a setting or a tensor that transformers' class has no place for.
    """
    if not isinstance(model, CausalLM):
        raise TypeError(f"`model` must be a `fla` language model, got {type(model).__name__}. Merge adapters first")
    if model.config.source_config is None:
        raise ValueError("`model` has no `source_config`: only a result of `from_transformers` can go back")
    config = config_from_dict(copy.deepcopy(model.config.source_config))
    for name in ADJUSTABLE_FIELDS:
        if hasattr(config, name) and hasattr(model.config, name):
            setattr(config, name, getattr(model.config, name))
    conversion, expected = translate(config)  # some options follow from those, such as Qwen4's hashes
    _check_unchanged(model.config, expected)
    config.tie_word_embeddings = model.lm_head.weight is model.get_input_embeddings().weight
    with _parameters_on_meta():
        restored = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    with torch.device("meta"):
        add_kept_tensors(restored, model.config.kept_tensors)

    ours, wanted = model.state_dict(), restored.state_dict()
    tensors = {key: torch.tensor(values) for key, values in conversion.constants.items()}
    check_plain_tensors(ours)
    for key, placement in place_all(conversion, wanted, ours).items():
        check_shape(key, wanted[key].shape, placement, ours)
        x = ours[placement.parts[0].key] if share_weights and placement.is_whole else placement.read(ours)
        tensors[key] = x.reshape(wanted[key].shape)
    assign_tensors(restored, tensors)
    restored.to(model.device)
    restored.generation_config = copy.deepcopy(model.generation_config)
    return restored.train(model.training)


def _check_unchanged(config: Any, expected: Any) -> None:
    for name in expected.field_names():
        now, then = (_without_loss_scale(getattr(each, name)) for each in (config, expected))
        if name not in (*ADJUSTABLE_FIELDS, *_OUR_OWN_FIELDS) and now != then:
            raise ValueError(
                f"`{name}` has changed from {then!r} to {now!r}, which transformers' class would not follow"
            )


def _without_loss_scale(value: Any) -> Any:
    return {key: x for key, x in value.items() if key != "aux_loss_scale"} if isinstance(value, dict) else value


def _parameters_on_meta() -> AbstractContextManager[Any]:
    """Unlike `torch.device("meta")`, this spares buffers such as rotary tables, which no state dict would restore."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        # Vectors are small, and transformers 4 assigns CPU tensors to the `.data` of some.
        if parameter.is_meta or parameter.ndim < 2 or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
