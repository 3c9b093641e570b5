"""The place of each tensor of transformers among ours. Both directions of a conversion use it."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fla.interop.convert.conversion import Conversion

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_TABLE_SHARD = re.compile(r"(.*)\.shard_(\d+)\.weight")


class Part(NamedTuple):
    """One of our tensors, or a slice of it."""

    key: str
    where: tuple[int | slice, ...] = ()


@dataclass(frozen=True)
class Placement:
    """A tensor of transformers is `parts` joined along the first axis, and interleaved in `blocks` blocks."""

    parts: tuple[Part, ...]
    blocks: int = 1

    @property
    def is_whole(self) -> bool:
        """Whether the tensor is one of ours as it stands."""
        return len(self.parts) == 1 and not self.parts[0].where

    def views(self, ours: Mapping[str, Tensor]) -> list[Tensor]:
        """Returns each part as [blocks, its share of a block, ...]."""
        return [ours[part.key][part.where].unflatten(0, (self.blocks, -1)) for part in self.parts]

    def shape(self, ours: Mapping[str, Tensor]) -> tuple[int, ...]:
        views = self.views(ours)
        return self.blocks * sum(view.shape[1] for view in views), *views[0].shape[2:]

    def write(self, x: Tensor, ours: Mapping[str, Tensor]) -> None:
        """Copies transformers' tensor `x` into its parts."""
        views = self.views(ours)
        blocks = x.reshape(self.blocks, -1, *views[0].shape[2:])
        for view, piece in zip(views, blocks.split([view.shape[1] for view in views], 1), strict=True):
            view.copy_(piece)

    def read(self, ours: Mapping[str, Tensor]) -> Tensor:
        """Returns a copy of the parts, joined."""
        return torch.cat(self.views(ours), 1).flatten(0, 1)


def place_all(conversion: Conversion, keys: Iterable[str], ours: Mapping[str, Tensor]) -> dict[str, Placement]:
    """Places each of transformers' `keys`. Raises unless together they fill every tensor of `ours` exactly once."""
    placements = {key: _place(conversion, key, ours) for key in keys if not is_constant(conversion, key)}
    filled: Counter[str] = Counter()
    for key, placement in placements.items():
        for part in placement.parts:
            if part.key not in ours:
                raise ValueError(f"cannot convert the model: it has an extra tensor {key}")
            filled[part.key] += ours[part.key][part.where].numel()
    for key, x in ours.items():
        if filled[key] != x.numel():
            problem = "no tensor, or too few, would fill" if filled[key] < x.numel() else "several tensors would fill"
            raise ValueError(f"cannot convert the model: {problem} {key}")
    return placements


def is_constant(conversion: Conversion, key: str) -> bool:
    """Whether transformers' tensor `key` follows from its config, and so has no place among ours."""
    return _in_text_model(key) in conversion.constants


def check_constants(conversion: Conversion, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Raises if one of `tensors` is a constant, and differs from what the config implies."""
    for key, x in tensors:
        implied = conversion.constants.get(_in_text_model(key))
        if implied is not None and x.tolist() != implied:
            raise ValueError(f"cannot convert the model: {key} holds {x.tolist()}, but its config implies {implied}")


def check_shape(key: str, shape: Sequence[int], placement: Placement, ours: Mapping[str, Tensor]) -> None:
    wanted = placement.shape(ours)
    padded = (1, 1, *wanted, 1) if key.endswith("A_log") else wanted  # as Kimi Linear stores it
    if tuple(shape) not in (wanted, padded):
        raise ValueError(
            f"cannot convert the model: {key} has shape {list(shape)}, but its config implies {list(wanted)}"
        )


def _in_text_model(key: str) -> str:
    return key.replace("model.language_model.", "model.", 1)


def _place(conversion: Conversion, key: str, ours: Mapping[str, Tensor]) -> Placement:
    key = _in_text_model(key)
    if key in ours and key.startswith("mtp."):
        return Placement((Part(key),))
    for pattern, name in conversion.renames.items():
        key = re.sub(rf"\b{pattern}\b", name, key)
    if expert := _ONE_EXPERT.fullmatch(key):
        return Placement((_one_expert(key, expert[1], int(expert[2]), expert[3], ours),))
    if (shard := _TABLE_SHARD.fullmatch(key)) and (table := f"{shard[1]}.weight") in ours:
        rows = math.ceil(len(ours[table]) / conversion.table_shards)
        start = rows * int(shard[2])
        return Placement((Part(table, (slice(start, start + rows),)) if start < len(ours[table]) else Part(key),))
    for module, (names, blocks) in conversion.joined.items():
        if key.endswith(f".{module}.weight"):
            stem = key.removesuffix(f"{module.rpartition('.')[2]}.weight")
            return Placement(tuple(Part(f"{stem}{name}.weight") for name in names), blocks)
    return Placement((Part(key),))


def _one_expert(key: str, stem: str, index: int, projection: str, ours: Mapping[str, Tensor]) -> Part:
    """Checkpoints, and the models of transformers 4, have a module for each expert. Ours are stacked."""
    if index >= len(ours.get(f"{stem}.down_proj", ())):
        return Part(key)
    if projection == "down" or f"{stem}.gate_up_proj" not in ours:
        return Part(f"{stem}.{projection}_proj", (index,))
    width = ours[f"{stem}.down_proj"].shape[2]
    return Part(f"{stem}.gate_up_proj", (index, slice(width) if projection == "gate" else slice(width, None)))
