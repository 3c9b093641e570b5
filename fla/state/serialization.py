"""A cache as a safetensors file. Its metadata holds the format version, and the nesting of the tensors as JSON."""

import json
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fla.state.layer_cache import KEYS, FLALayer
from fla.state.origin import Origin
from fla.state.token_log import TokenLog
from fla.utils.files import atomic_write

FORMAT, VERSION = "fla-cache", "2"
_READABLE = ("1", "2")  # 2 added the checksum, the model's settings, the token ids and `documents_per_row`


class SavedCache(NamedTuple):
    layers: list[FLALayer]
    start: int
    origin: Origin | None
    tokens: TokenLog


def write(path: str | os.PathLike, cache: SavedCache) -> None:
    tensors: dict[str, Tensor] = {}
    log = cache.tokens.map(lambda x: x)
    content = {
        "model": cache.origin and cache.origin.shape,
        "settings": cache.origin and cache.origin.settings,
        "start": cache.start,
        "layers": _encode([_layer_fields(layer) for layer in cache.layers], "layers", tensors),
        "tokens": _encode(log._asdict(), "tokens", tensors),
    }
    text, path = json.dumps(content), Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save the cache: there is no folder {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"cannot save the cache: {path} is a folder, and a cache is one file")
    metadata = {"format": FORMAT, "version": VERSION, "content": text, "checksum": _checksum(text, tensors)}
    with atomic_write(path) as draft:
        save_file(tensors, draft, metadata)


def read(path: str | os.PathLike, device: torch.device | str) -> SavedCache:
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder: give the file that `Cache.save` wrote")
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not a saved cache")
            if (version := metadata.get("version")) not in _READABLE:
                raise ValueError(f"{path} has cache format {version}; this release reads {' and '.join(_READABLE)}")
            tensors = {name: file.get_tensor(name) for name in names}
            if version != "1" and metadata["checksum"] != _checksum(metadata["content"], tensors):
                raise ValueError(f"{path} is truncated or damaged: its checksum does not match")
            tensors = {name: x.to(device, copy=True) for name, x in tensors.items()}
        content = json.loads(metadata["content"])
        layers = [_layer_from(fields) for fields in _decode(content["layers"], tensors)]
        origin = None if content["model"] is None else Origin(content["model"], content.get("settings"))
        tokens = TokenLog() if version == "1" else TokenLog(**_decode(content["tokens"], tensors))
        return SavedCache(layers, int(content["start"]), origin, tokens)
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error!r}") from error


def _layer_fields(layer: FLALayer) -> dict[str, Any]:
    counts = {"seen": layer.seen, "window": layer.window, "lengths": layer.lengths}
    return {**layer.state, **counts, "documents_per_row": layer.documents_per_row}


def _layer_from(fields: dict[str, Any]) -> FLALayer:
    layer = FLALayer(int(fields["seen"]))
    layer.state.update({key: fields[key] for key in KEYS})
    layer.window, layer.lengths = fields["window"], fields["lengths"]
    layer.documents_per_row = fields.get("documents_per_row")
    return layer


def _checksum(content: str, tensors: dict[str, Tensor]) -> str:
    """CRC-32 of the JSON, and of each tensor's name, shape, dtype and bytes."""
    crc = zlib.crc32(content.encode())
    for name, x in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {list(x.shape)} {x.dtype}".encode(), crc)
        if x.numel():
            crc = zlib.crc32(x.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[name] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": name}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, tuple | list):  # a named tuple comes back as a plain one
        kind = "tuple" if isinstance(value, tuple) else "list"
        return {kind: [_encode(item, f"{name}.{i}", tensors) for i, item in enumerate(value)]}
    if type(value) is dict and all(isinstance(key, str) and "." not in key for key in value):
        return {"dict": {key: _encode(item, f"{name}.{key}", tensors) for key, item in value.items()}}
    raise TypeError(f"cannot save {name}, a {type(value).__name__}: only tensors, numbers, tuples, lists and dicts")


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    if "dict" in value:
        return {key: _decode(item, tensors) for key, item in value["dict"].items()}
    if "tuple" in value:
        return tuple(_decode(item, tensors) for item in value["tuple"])
    return [_decode(item, tensors) for item in value["list"]]
