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

# Where transformers defines a config of one of our types, if it has one.
SHARED_CONFIG_MODULES = {f"transformers.models.{name}.configuration_{name}": name for name in MODEL_TYPES}


def offer_models(configuration_auto: ModuleType) -> None:
    """Lists our model types with `AutoConfig`, except those that are taken.

    No model is imported here, as transformers itself imports `fla` midway through loading some of its own.
    """
    base = sys.modules["transformers.configuration_utils"].PretrainedConfig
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


def claim_shared_type(configuration: ModuleType) -> None:
    """Has `AutoConfig` read a file with a `fuse_*` field as ours, though transformers has a type of the same name.

    Only that config class of transformers, which the module `configuration` defines, is changed.
    """
    model_type = SHARED_CONFIG_MODULES[configuration.__name__]
    for theirs in list(vars(configuration).values()):
        if isinstance(theirs, type) and vars(theirs).get("model_type") == model_type:
            theirs.from_dict = _redirected(theirs, *MODEL_TYPES[model_type])  # type: ignore[attr-defined]


def _redirected(theirs: Any, file: str, stem: str) -> Any:
    plain = theirs.from_dict.__func__

    @wraps(plain)
    def from_dict(cls: Any, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # Only `AutoConfig` passes `name_or_path`. A caller who names transformers' class gets that class.
        if cls is theirs and "name_or_path" in kwargs and any(key.startswith("fuse_") for key in config_dict):
            # TRL loads transformers' class if one has the name in `architectures`. It is saved as it was.
            if names := config_dict.get("architectures"):
                qualified = [f"fla.models.{name}" if name.startswith(stem) else name for name in names]
                config_dict = {**config_dict, "architectures": qualified}
            return getattr(import_module(f"fla.models.{file}"), f"{stem}Config").from_dict(config_dict, **kwargs)
        return plain(cls, config_dict, **kwargs)

    return classmethod(from_dict)


def accept_byte_order_marks(reader: Any) -> None:
    """For configs of our types. transformers reads the file before it knows the type, so no subclass can do this."""
    if not hasattr(reader, "_dict_from_json_file"):  # a private name; without it such a file gets transformers' error
        return
    plain = reader._dict_from_json_file.__func__

    def read(cls: Any, json_file: Any) -> Any:
        try:
            return plain(cls, json_file)
        except ValueError:
            with open(json_file, "rb") as file:
                config = json.load(file)
            if not isinstance(config, dict) or config.get("model_type") not in MODEL_TYPES:
                raise
            return with_special_floats(cls, config)

    reader._dict_from_json_file = classmethod(read)


def with_special_floats(reader: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Decodes the infinities and NaNs that transformers 5 writes as objects."""
    return getattr(reader, "_decode_special_floats", dict)(config)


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
