"""Lets gradient checkpointing run a block again after the cache has moved on."""

import warnings

import torch

from fla.models.base.cache import Cache
from fla.state.batch import Batch
from fla.state.eager import EagerState
from fla.state.layer_cache import FLALayer


class RepeatableStates:
    """The `StateProvider` of one forward pass. A layer's first call uses the cache, and any later one a snapshot.

    Attributes:
        ignores_cache: Whether checkpointing has turned out to be reentrant, and so has left an empty cache unused.
    """

    def __init__(self, cache: Cache) -> None:
        if cache.offloading:
            raise ValueError("a cache with `offloading` cannot be used in training with gradient checkpointing")
        self._cache, self._records = cache, cache.is_recording
        self._before: dict[int, FLALayer] = {}
        self.ignores_cache = False

    def open_layer(self, layer_idx: int, batch: Batch, keep: bool) -> EagerState:
        if layer_idx in self._before:
            return EagerState(batch, self._before[layer_idx].fork(), keep, self._records)
        if not (torch.is_grad_enabled() or self.ignores_cache):  # so no gradient would pass through the states
            if self._cache.batch_size is not None:
                raise ValueError("with a filled cache, gradient checkpointing needs `use_reentrant=False`")
            message = "`use_cache` is ignored in training with gradient checkpointing, unless `use_reentrant=False`"
            warnings.warn(message, stacklevel=1)
            self.ignores_cache = True
        if self.ignores_cache:
            return EagerState(batch)
        state = self._cache.open_layer(layer_idx, batch, keep)
        assert state.layer is not None
        self._before[layer_idx] = state.layer.fork()
        return state
