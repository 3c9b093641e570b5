"""Lets gradient checkpointing run a block again after the cache has moved on."""

import torch

from fla.models.base.cache import Cache
from fla.state.batch import Batch
from fla.state.eager import EagerState
from fla.state.layer_cache import FLALayer


class RepeatableStates:
    """The `StateProvider` of one forward pass. A layer's first call uses the cache, and any later one a snapshot."""

    def __init__(self, cache: Cache) -> None:
        if cache.offloading:
            raise ValueError("a cache with `offloading` cannot be used in training with gradient checkpointing")
        self._cache, self._records = cache, cache.is_recording
        self._before: dict[int, FLALayer] = {}

    def open_layer(self, layer_idx: int, batch: Batch, keep: bool) -> EagerState:
        if layer_idx in self._before:
            return EagerState(batch, self._before[layer_idx].fork(), keep, self._records)
        if not torch.is_grad_enabled():  # so no gradient would pass through the states
            raise ValueError("with a cache, gradient checkpointing needs `use_reentrant=False`")
        state = self._cache.open_layer(layer_idx, batch, keep)
        assert state.layer is not None
        self._before[layer_idx] = state.layer.fork()
        return state
