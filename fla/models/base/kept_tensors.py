"""Tensors that a model saves and loads but does not use in `forward`, such as a converted checkpoint's MTP head."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

MTP_PREFIX = "mtp."


def add_kept_tensors(model: nn.Module, shapes: Mapping[str, Sequence[int]] | None) -> None:
    """Gives `model` a zeroed buffer under each key of `shapes`, inside otherwise empty modules."""
    for key, shape in (shapes or {}).items():
        if not key.startswith(MTP_PREFIX):
            raise ValueError(f"the keys of `kept_tensors` must start with {MTP_PREFIX!r}, got {key!r}")
        *path, name = key.split(".")
        owner: Any = model
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, nn.Module())
            owner = getattr(owner, step)
        owner.register_buffer(name, torch.zeros(tuple(shape)))
        owner.zeroed_buffers = (*getattr(owner, "zeroed_buffers", ()), name)
