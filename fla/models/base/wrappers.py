"""Recognises what TRL and PEFT have put around a model's methods."""

import inspect
from typing import Any


def is_wrapped_by_trl(model: Any) -> bool:
    """Whether a trainer of TRL has replaced the model's `forward`, perhaps under further wrappers."""

    def is_from_trl(function: Any) -> bool:  # its `__module__` is copied from the function that it wraps
        return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")

    return is_from_trl(inspect.unwrap(model.forward, stop=is_from_trl))


def count_virtual_tokens(model: Any) -> int:
    """Returns how many learned tokens PEFT puts before the prompt in the running call of `generate`."""
    adapted = getattr(model.prepare_inputs_for_generation, "__self__", None)
    config = getattr(adapted, "active_peft_config", None)
    return config.num_virtual_tokens if config is not None and config.is_prompt_learning else 0


def inherits_method(model: Any, base: type, name: str) -> bool:
    """Whether neither a subclass nor an attribute replaces that method of `base`. PEFT's wrappers do not count."""
    inherited, bound = getattr(base, name), getattr(model, name)
    is_from_peft = type(getattr(bound, "__self__", None)).__module__.startswith("peft.")
    return getattr(type(model), name) is inherited and (is_from_peft or getattr(bound, "__func__", None) is inherited)
