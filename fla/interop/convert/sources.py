"""The places that a model of transformers is read from: memory, a folder or the hub."""

import copy
import json
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import GenerationConfig, PretrainedConfig

from fla._compat.hf_auto import with_special_floats
from fla.interop.convert.configs import check_model_type, config_from_dict

HEAD = "lm_head.weight"
_FILE_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Source(Protocol):
    """A model's config and tensors. Only `tensors` reads anything large."""

    config: PretrainedConfig
    generation_config: GenerationConfig | None
    is_tied: bool  # whether the head is meant to be the embeddings
    training: bool

    @property
    def keys(self) -> list[str]: ...

    def default_device(self) -> torch.device: ...

    def headers(self, keys: Collection[str]) -> dict[str, Header]: ...

    def tensors(self, keys: Collection[str]) -> Iterator[tuple[str, Tensor]]: ...


class LoadedModel:
    """A model in memory."""

    def __init__(self, model: Any) -> None:
        check_model_type(getattr(getattr(model, "config", None), "model_type", type(model).__name__))
        if not (type(model).__module__.startswith("transformers.") and hasattr(model, "lm_head")):
            raise TypeError(f"`model` must be one of transformers' own causal LMs, got {type(model).__name__}")
        _refuse_quantisation(getattr(model.config, "quantization_config", None))
        self.config, self.training = model.config, model.training
        self.generation_config: GenerationConfig | None = copy.deepcopy(model.generation_config)
        self.is_tied = model.lm_head.weight is model.get_input_embeddings().weight
        self.state: dict[str, Tensor] = model.state_dict()
        self.keys = [key for key in self.state if not (self.is_tied and key == HEAD)]
        check_plain_tensors(self.state)

    def default_device(self) -> torch.device:
        devices = {x.device for x in self.state.values()}
        if len(devices) > 1:
            raise ValueError(f"`model` is spread over {sorted(map(str, devices))}: choose one `device` for the result")
        return devices.pop()

    def headers(self, keys: Collection[str]) -> dict[str, Header]:
        return {key: _header(key, self.state[key].shape, self.state[key].dtype) for key in keys}

    def tensors(self, keys: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        return ((key, self.state[key]) for key in keys)


class Checkpoint:
    """Safetensors files in a folder or on the hub. A shard is downloaded only once its keys have been accepted."""

    training = False

    def __init__(self, name: str | os.PathLike, revision: str | None) -> None:
        self.name, self.revision = os.fspath(name), revision
        self.is_local = isinstance(name, os.PathLike) or os.path.exists(name)
        if self.is_local and revision is not None:
            raise ValueError(f"`revision` applies to a name on the hub, but {self.name} is a path")
        settings = with_special_floats(PretrainedConfig, self._json("config.json"))
        if any(key.startswith("fuse_") for key in settings):
            raise ValueError(f"{self.name} holds a model of this library already: load it with `from_pretrained`")
        _refuse_quantisation(settings.get("quantization_config"))
        self.config = config_from_dict(settings)
        self.is_tied = bool(getattr(self.config, "tie_word_embeddings", False))
        generation = self._optional_json("generation_config.json")
        self.generation_config = None if generation is None else GenerationConfig.from_dict(generation)
        self._shards: dict[str, str] | None = None

    @property
    def keys(self) -> list[str]:
        return list(self._shard_of_key())

    def default_device(self) -> torch.device:
        return torch.device("cpu")

    def headers(self, keys: Collection[str]) -> dict[str, Header]:
        headers = {}
        for key, shard in self._in_shards(keys):
            found = shard.get_slice(key)
            headers[key] = _header(key, found.get_shape(), _FILE_DTYPES.get(found.get_dtype(), found.get_dtype()))
        return headers

    def tensors(self, keys: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        return ((key, shard.get_tensor(key)) for key, shard in self._in_shards(keys))

    def _in_shards(self, keys: Collection[str]) -> Iterator[tuple[str, Any]]:
        """Yields each key with its open shard. One shard is open at a time."""
        by_shard: dict[str, list[str]] = {}
        for key in keys:
            by_shard.setdefault(self._shard_of_key()[key], []).append(key)
        for name, own_keys in sorted(by_shard.items()):
            with self._open(name) as shard:
                if missing := set(own_keys) - set(shard.keys()):
                    raise ValueError(f"{name} of {self.name} lacks {min(missing)}, which the index puts there")
                yield from ((key, shard) for key in own_keys)

    def _shard_of_key(self) -> dict[str, str]:
        if self._shards is None:
            index = self._optional_json("model.safetensors.index.json")
            if index is not None:
                self._shards = dict(index["weight_map"])
            else:
                with self._open("model.safetensors") as shard:
                    self._shards = dict.fromkeys(shard.keys(), "model.safetensors")
        return self._shards

    def _open(self, name: str) -> Any:
        try:
            return safe_open(self._file(name), "pt")
        except SafetensorError as error:
            raise ValueError(f"{name} of {self.name} is cut short, or is no safetensors file: {error}") from None

    def _json(self, name: str) -> dict[str, Any]:
        data = Path(self._file(name)).read_bytes()  # as bytes, it may have a byte-order mark
        try:
            fields = json.loads(data)
        except ValueError as error:
            raise ValueError(f"{name} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ValueError(f"{name} of {self.name} must hold a JSON object")
        return fields

    def _optional_json(self, name: str) -> dict[str, Any] | None:
        try:
            return self._json(name)
        except FileNotFoundError:
            return None

    def _file(self, name: str) -> str:
        if self.is_local:
            path = Path(self.name, name)
            if not path.is_file():
                raise FileNotFoundError(f"the folder {self.name} has no {name}")
            return str(path)
        try:
            return hf_hub_download(self.name, name, revision=self.revision)
        except HFValidationError:
            raise FileNotFoundError(f"{self.name} is neither a folder nor a valid name on the hub") from None
        except EntryNotFoundError as error:
            raise FileNotFoundError(f"{self.name} is no folder, and its {name} cannot be had from the hub") from error


class Reassembled:
    """Shows the pieces that `Conversion.cut_in_files` describes as one tensor, and all others as `source` has them."""

    def __init__(self, source: Source, cut_in_files: Mapping[str, tuple[str, ...]]) -> None:
        self.source, present = source, dict.fromkeys(source.keys)
        self.pieces: dict[str, list[str]] = {}
        for whole, names in cut_in_files.items():
            for first in [key for key in present if key.endswith(f".{names[0]}.weight")]:
                key, *pieces = (first.replace(f".{names[0]}.", f".{name}.") for name in (whole, *names))
                if key not in present and all(piece in present for piece in pieces):
                    self.pieces[key] = pieces
        hidden = {piece for pieces in self.pieces.values() for piece in pieces}
        self.keys = [*(key for key in present if key not in hidden), *self.pieces]

    def headers(self, keys: Collection[str]) -> dict[str, Header]:
        stored = {key: self.pieces.get(key, [key]) for key in keys}
        found = self.source.headers([piece for pieces in stored.values() for piece in pieces])
        headers = {key: found[pieces[0]] for key, pieces in stored.items()}
        for key in self.pieces.keys() & headers.keys():
            length = sum(found[piece].shape[0] for piece in self.pieces[key])
            headers[key] = Header((length, *headers[key].shape[1:]), headers[key].dtype)
        return headers

    def tensors(self, keys: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        yield from self.source.tensors([key for key in keys if key not in self.pieces])
        for key in self.pieces.keys() & set(keys):
            found = dict(self.source.tensors(self.pieces[key]))
            yield key, torch.cat([found[piece] for piece in self.pieces[key]])


def check_plain_tensors(state: dict[str, Tensor]) -> None:
    for key, x in state.items():
        if x.is_meta or type(x) is not Tensor:
            raise ValueError(f"cannot convert `model`: {key} is on the meta device, sharded or quantised")


def _refuse_quantisation(settings: Any) -> None:
    if settings:
        raise ValueError(f"cannot convert a model with `quantization_config={settings}`")


def _header(key: str, shape: Any, dtype: Any) -> Header:
    if dtype not in _FILE_DTYPES.values():
        raise ValueError(f"cannot convert quantised weights: {key} has the dtype {dtype}")
    return Header(tuple(shape), dtype)
