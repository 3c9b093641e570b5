"""A cache as a safetensors file. Its metadata holds the format version, and the nesting of the tensors as JSON."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fla.state.layer_cache import KEYS, FLALayer
from fla.utils.files import atomic_write

FORMAT, VERSION = "fla-cache", "1"


def write(path: str | os.PathLike, layers: list[FLALayer], start: int, origin: str | None) -> None:
    tensors: dict[str, Tensor] = {}
    fields = [{**layer.state, "seen": layer.seen, "window": layer.window, "lengths": layer.lengths} for layer in layers]
    content = {"model": origin, "start": start, "layers": _encode(fields, "layers", tensors)}
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save the cache: there is no folder {path.parent}")
    with atomic_write(path) as draft:
        save_file(tensors, draft, {"format": FORMAT, "version": VERSION, "content": json.dumps(content)})


def read(path: str | os.PathLike, device: torch.device | str) -> tuple[list[FLALayer], int, str | None]:
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not a saved cache")
            if metadata.get("version") != VERSION:
                raise ValueError(f"{path} has cache format {metadata.get('version')}; this release reads {VERSION}")
            tensors = {name: file.get_tensor(name).to(device, copy=True) for name in names}
        content, layers = json.loads(metadata["content"]), []
        for fields in _decode(content["layers"], tensors):
            layer = FLALayer(int(fields["seen"]))
            layer.state.update({key: fields[key] for key in KEYS})
            layer.window, layer.lengths = fields["window"], fields["lengths"]
            layers.append(layer)
        return layers, int(content["start"]), content["model"]
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error!r}") from error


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
