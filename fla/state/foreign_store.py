"""Lets a layer run on another library's cache, which has only `update`, `__len__` and `__getitem__`."""

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from fla.ops.softmax.varlen import Tensors
from fla.state.batch import Batch
from fla.state.eager import EagerState
from fla.state.layer_cache import KEYS, FLALayer
from fla.state.protocol import History

_UNCOUNTED = "this layer needs the number of cached tokens: give the cache a `get_seq_length`, or pass `attention_mask`"


class ForeignStore:
    """The `StateProvider` of one call. It reads the layer's entry, and calls `update` once the layer has succeeded."""

    def __init__(self, cache: Any, attention_mask: Tensor | None, new_tokens: int) -> None:
        if not _has_upstream_interface(cache):
            raise TypeError(
                f"`past_key_values` must be a `fla.models.utils.Cache`, or have its `update`, `__len__` and "
                f"`__getitem__`, got {type(cache).__name__}"
            )
        self.cache = cache
        has_history = isinstance(attention_mask, Tensor) and attention_mask.shape[-1] > new_tokens
        self.masked_tokens = attention_mask.shape[-1] - new_tokens if has_history else None  # type: ignore[union-attr]

    def _entry(self, layer_idx: int | None) -> dict[str, Any]:
        entry = (self.cache[layer_idx] if layer_idx is not None and layer_idx < len(self.cache) else None) or {}
        return {key: entry.get(key) for key in KEYS}

    def get_seq_length(self, layer_idx: int | None) -> int:
        """Tokens seen, as far as the mask, the cache or its KV cache tell."""
        if self.masked_tokens is not None:
            return self.masked_tokens
        if hasattr(self.cache, "get_seq_length"):
            return self.cache.get_seq_length(layer_idx or 0)
        steps = self._entry(layer_idx)["attn_state"]
        return 0 if steps is None else steps[0].shape[1]

    def transaction(self) -> AbstractContextManager[None]:
        return nullcontext()

    def open_layer(self, layer_idx: int, batch: Batch, keep: bool) -> "ForeignState":
        layer = FLALayer(self.get_seq_length(layer_idx))
        layer.state.update(self._entry(layer_idx))
        is_counted = self.masked_tokens is not None or hasattr(self.cache, "get_seq_length") or not layer.is_initialized
        return ForeignState(self.cache, layer_idx, batch, layer, keep, is_counted)


class ForeignState(EagerState):
    """Refuses the calls that need more than such a cache can hold: it has no length for each sequence."""

    def __init__(self, cache: Any, layer_idx: int, batch: Batch, layer: FLALayer, keep: bool, is_counted: bool) -> None:
        super().__init__(batch, layer, keep)
        self.cache, self.layer_idx, self.is_counted = cache, layer_idx, is_counted
        self.appended: dict[str, Any] = {}

    def positions(self, x: Tensor) -> Tensor:
        if not (self.is_counted or self.past.steps):
            raise ValueError(_UNCOUNTED)
        if self.batch.documents and self.past.is_initialized:
            raise ValueError("this layer continues packed documents only from a `fla.models.utils.Cache`")
        return super().positions(x)

    def history(self, entries: Tensors, window: int | None = None) -> History | None:
        if not self.is_counted and window is not None and self.past.steps >= window:
            raise ValueError(_UNCOUNTED)
        if self.batch.documents or (self.batch.cu_seqlens is not None and self.past.steps):
            raise ValueError("packed documents, and pads behind cached tokens, need a `fla.models.utils.Cache`")
        self.appended = {"attn_state": tuple(self.batch.to_padded(x.flatten(2)) for x in entries if x is not None)}
        if window is not None:
            self.appended["cache_kwargs"] = {"window_size": window}
        return super().history(entries, window)

    def commit(self) -> None:
        if self.keep:
            new, old = self.next.state, self.past.state
            replaced = {key: new[key] for key in KEYS if key != "attn_state" and new[key] is not old[key]}
            self.cache.update(**replaced, **self.appended, layer_idx=self.layer_idx, offset=self.batch.length)


def _has_upstream_interface(cache: Any) -> bool:
    """A dict and transformers' caches have methods of these names too, with other meanings."""
    if isinstance(cache, Mapping) or not all(hasattr(cache, name) for name in ("update", "__len__", "__getitem__")):
        return False
    return "key_states" not in inspect.signature(cache.update).parameters
