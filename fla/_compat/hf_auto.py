"""Lazy registration with transformers' Auto classes. Standard library only."""

import json
import sys
import warnings
from collections.abc import Iterator, MutableMapping
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from fla._catalog import MODEL_TYPES


def offer_models(configuration_auto: ModuleType) -> None:
    """Lists our model types with `AutoConfig`, except those that are taken.

    No model is imported here, as transformers itself imports `fla` midway through loading some of its own.
    """
    base = sys.modules["transformers.configuration_utils"].PretrainedConfig
    claim_shared_types(base)
    accept_byte_order_marks(base)
    mapping = configuration_auto.CONFIG_MAPPING
    files = {key: f"fla.models.{file}" for key, (file, _) in MODEL_TYPES.items() if key not in mapping}
    if hasattr(mapping, "_extra_content"):
        mapping._extra_content = LazyConfigs(mapping._extra_content, files)
        return
    for file in files.values():  # that private name has gone, so there is no lazy way
        try:
            import_module(file)
        except ImportError as error:  # transformers is only half loaded
            warnings.warn(f"Import `{file}` to use it through transformers' Auto classes ({error})", stacklevel=2)


def claim_shared_types(base: Any) -> None:
    """Where transformers has a type of the same name, `AutoConfig` reads a file with a `fuse_*` field as ours."""
    plain = base.from_dict.__func__

    @wraps(plain)
    def from_dict(cls: Any, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        shared = cls.__module__.startswith("transformers.") and cls.model_type in MODEL_TYPES
        # Only `AutoConfig` passes `name_or_path`. A caller who names transformers' class gets that class.
        if shared and "name_or_path" in kwargs and any(key.startswith("fuse_") for key in config_dict):
            file, stem = MODEL_TYPES[cls.model_type]
            return getattr(import_module(f"fla.models.{file}"), f"{stem}Config").from_dict(config_dict, **kwargs)
        return plain(cls, config_dict, **kwargs)

    base.from_dict = classmethod(from_dict)


def accept_byte_order_marks(reader: Any) -> None:
    """For configs of our types. transformers reads the file before it knows the type, so no subclass can do this."""
    plain = reader._dict_from_json_file.__func__

    def read(cls: Any, json_file: Any) -> Any:
        try:
            return plain(cls, json_file)
        except ValueError:
            with open(json_file, "rb") as file:
                config = json.load(file)
            if not isinstance(config, dict) or config.get("model_type") not in MODEL_TYPES:
                raise
            return getattr(cls, "_decode_special_floats", dict)(config)

    reader._dict_from_json_file = classmethod(read)


class LazyConfigs(MutableMapping[str, type]):
    """Config classes by model type. Reading one of ours imports its file, whose `register` writes it here."""

    def __init__(self, registered: MutableMapping[str, type], files: dict[str, str]) -> None:
        self.registered, self.files = registered, files

    def __getitem__(self, key: str) -> type:
        if key not in self.registered and key in self.files:
            import_module(self.files[key])
        return self.registered[key]

    def __setitem__(self, key: str, config: type) -> None:
        self.registered[key] = config
        self.files.pop(key, None)

    def __delitem__(self, key: str) -> None:
        if self.files.pop(key, None) is None:
            del self.registered[key]

    def __contains__(self, key: object) -> bool:
        # A file that is midway through its import has nothing to offer yet.
        return key in self.registered or (key in self.files and self.files[key] not in sys.modules)

    def __iter__(self) -> Iterator[str]:
        return iter([key for key in (*self.registered, *self.files) if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)
