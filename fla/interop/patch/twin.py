"""A model of ours that computes what a hybrid of transformers does, on that model's own tensors.

It has weights only while it is in use. So it never keeps a moved or replaced tensor alive, and is never out of date.
Its CUDA graphs outlive a use, and are replayed if the tensors are at the same addresses the next time.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fla.interop.convert.configs import translate
from fla.interop.convert.placement import Placement, check_constants, check_shape, place_all
from fla.modules.interleaved_linear import InterleavedLinear


class Twin:
    """Built from a text model's config and the tensors of the model, by their keys.

    Raises:
        ValueError: If there is no such model of ours, or it could not use the tensors without a copy.
    """

    def __init__(self, text_config: Any, tensors: Mapping[str, Tensor]) -> None:
        conversion, config = translate(text_config)
        check_constants(conversion, tensors.items())
        config.tie_word_embeddings = False  # a tied head is the same tensor anyway
        with torch.device("meta"):
            self.model = conversion.target(config).eval()
        self.lock = threading.Lock()
        self._empty: dict[str, Tensor] = self.model.state_dict()
        self._placements = place_all(conversion, tensors, self._empty)
        for key, placement in self._placements.items():
            check_shape(key, tensors[key].shape, placement, self._empty)
            if any(part.where for part in placement.parts):
                raise ValueError(f"{key} would have to be copied into a larger tensor")
            for part in placement.parts if placement.blocks > 1 else ():
                self._interleave(part.key.removesuffix(".weight"))
        self._owners = {key: self.model.get_submodule(key.rpartition(".")[0]) for key in self._empty}
        self._parameters = {key for key, _ in self.model.named_parameters()}

    def _interleave(self, name: str) -> None:
        layer = self.model.get_submodule(name)
        if type(layer) is not nn.Linear or layer.bias is not None:
            raise ValueError(f"{name} would have to be copied out of an interleaved tensor")
        parent, _, child = name.rpartition(".")
        setattr(self.model.get_submodule(parent), child, InterleavedLinear().eval())

    @contextmanager
    def using(self, tensors: Mapping[str, Tensor]) -> Iterator[Any]:
        """Yields the model, with views of `tensors` as its weights. The caller holds `lock`."""
        try:
            for key, placement in self._placements.items():
                for part, view in zip(placement.parts, self._views(tensors[key], placement), strict=True):
                    self._assign(part.key, view)
            yield self.model
        finally:
            for key, empty in self._empty.items():
                self._assign(key, empty)

    def _views(self, x: Tensor, placement: Placement) -> list[Tensor]:
        shapes = [self._empty[part.key].shape for part in placement.parts]
        if placement.is_whole:
            return [x.view(shapes[0])]
        if placement.blocks == 1:
            return list(x.split([shape[0] for shape in shapes]))
        return list(x.unflatten(0, (placement.blocks, -1)).split([shape[0] // placement.blocks for shape in shapes], 1))

    def _assign(self, key: str, x: Tensor) -> None:
        value = nn.Parameter(x, requires_grad=False) if key in self._parameters else x
        setattr(self._owners[key], key.rpartition(".")[2], value)
