"""Runs the code that comes with a checkpoint, if the caller has asked for that."""

import os
import warnings
from typing import Any

from transformers.dynamic_module_utils import get_class_from_dynamic_module


def own_class_and_config(ours: Any, path: Any, keywords: dict[str, Any]) -> tuple[Any, Any] | None:
    """Returns the model class and the config that a checkpoint's `auto_map` names, under `trust_remote_code=True`.

    Newer Auto classes prefer any registered class to the checkpoint's, and so would drop a subclass of ours.
    They do not pass `code_revision` on, so only code in a local folder is run.

    Args:
        ours: The class whose `from_pretrained` was called.
        path: The checkpoint's folder or name.
        keywords: Those of `from_pretrained`.
    """
    config: Any = keywords.get("config")
    reference = (getattr(config, "auto_map", None) or {}).get(ours.auto_name)
    is_from_auto = "adapter_kwargs" in keywords  # the one keyword that they pass in every release
    if reference is None or not is_from_auto or keywords.get("trust_remote_code") is not True:
        return None
    file, _, name = reference.rpartition(".")
    if not os.path.isfile(os.path.join(path, f"{file}.py")):
        if name != ours.__name__:
            warnings.warn(f"`{reference}` is not used: load a local folder that holds its file", stacklevel=4)
        return None
    model_class: Any = get_class_from_dynamic_module(reference, path)
    if model_class is ours or model_class.__module__.startswith("fla."):  # the file may only import our class
        return None
    model_class.register_for_auto_class(ours.auto_name)
    if not isinstance(config, model_class.config_class):
        model_class.config_class.register_for_auto_class()
        config = model_class.config_class.from_dict(config.to_dict())
    return model_class, config
