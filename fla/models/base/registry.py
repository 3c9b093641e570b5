"""Registration with transformers' Auto classes."""

import sys
from typing import Any, TypeVar

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from fla._catalog import MODEL_TYPES
from fla._compat import peft_defaults
from fla.models.base.classifiers import Classifier, SequenceClassifier, TokenClassifier

__all__ = ["register"]
Registered = TypeVar("Registered", bound=type[Any])
_CLASSIFIERS: dict[Any, type[Classifier]] = {
    AutoModelForSequenceClassification: SequenceClassifier,
    AutoModelForTokenClassification: TokenClassifier,
}


def register(cls: Registered) -> Registered:
    """Class decorator: makes a `CausalLM`, its decoder, its config and two classifiers known to the Auto classes.

    A type that transformers has too stays transformers'. `fla._compat.hf_auto` tells the two kinds of file apart.

    Returns:
        `cls`.
    """
    config = cls.config_class
    taken = config.model_type in CONFIG_MAPPING_NAMES
    if not (taken and config.model_type in MODEL_TYPES):
        AutoConfig.register(config.model_type, config, exist_ok=not taken)
    AutoModel.register(config, cls.model_class, exist_ok=True)
    AutoModelForCausalLM.register(config, cls, exist_ok=True)
    for auto, base in _CLASSIFIERS.items():
        auto.register(config, _derive_classifier(cls, base, auto.__name__), exist_ok=True)
    peft_defaults.add_model_type(config.model_type)
    return cls


def _derive_classifier(causal_lm: Any, base: type[Classifier], auto_name: str) -> type:
    """Defines `XForSequenceClassification` or its like beside `XForCausalLM`, where pickle looks for it."""
    name = causal_lm.__name__.removesuffix("ForCausalLM") + auto_name.removeprefix("AutoModel")
    body = {"__module__": causal_lm.__module__, "__doc__": base.__doc__}
    classifier = type(name, (base,), body | {"model_class": causal_lm.model_class, "auto_name": auto_name})
    if (module := sys.modules.get(causal_lm.__module__)) is not None:
        vars(module).setdefault(name, classifier)
    return classifier
