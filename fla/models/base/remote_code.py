"""Runs the code that comes with a checkpoint, if the caller has asked for that."""

import warnings
from typing import Any

from transformers.dynamic_module_utils import get_class_from_dynamic_module

_HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "token", "revision", "local_files_only")


def own_class_and_config(auto_name: str, path: Any, keywords: dict[str, Any]) -> tuple[Any, Any] | None:
    """Returns the model class and the config that a checkpoint's `auto_map` names, under `trust_remote_code=True`.

    Newer Auto classes prefer any registered class to the checkpoint's, and so would drop a subclass of ours.

    Args:
        auto_name: The Auto class's key in `auto_map`.
        path: The checkpoint's folder or name.
        keywords: Those of `from_pretrained`.
    """
    config: Any = keywords.get("config")
    auto_map = getattr(config, "auto_map", None) or {}
    if not (keywords.get("_from_auto") and keywords.get("trust_remote_code") is True and auto_name in auto_map):
        return None
    options = {name: keywords[name] for name in _HUB_OPTIONS if name in keywords}
    try:
        model_class: Any = get_class_from_dynamic_module(auto_map[auto_name], path, **options)
    except OSError as error:  # a model that was saved again may name files that stayed behind
        warnings.warn(f"the code that `auto_map` names is not used: {error}", stacklevel=4)
        return None
    if model_class.__module__.startswith("fla."):  # the file only imports our class
        return None
    model_class.register_for_auto_class(auto_name)
    if not isinstance(config, model_class.config_class):
        model_class.config_class.register_for_auto_class()
        config = model_class.config_class.from_dict(config.to_dict())
    return model_class, config
