"""Registration with transformers' Auto classes."""

from typing import Any, TypeVar

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from fla._catalog import MODEL_TYPES

__all__ = ["register"]
Registered = TypeVar("Registered", bound=type[Any])


def register(cls: Registered) -> Registered:
    """Class decorator: makes a `CausalLM`, its decoder and its config known to the Auto classes.

    A type that transformers has too stays transformers'. `fla._compat.hf_auto` tells the two kinds of file apart.
    """
    config = cls.config_class
    taken = config.model_type in CONFIG_MAPPING_NAMES
    if not (taken and config.model_type in MODEL_TYPES):
        AutoConfig.register(config.model_type, config, exist_ok=not taken)
    AutoModel.register(config, cls.model_class, exist_ok=True)
    AutoModelForCausalLM.register(config, cls, exist_ok=True)
    return cls
