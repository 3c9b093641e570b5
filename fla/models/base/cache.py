"""The cache that models return and `generate` carries."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fla.state import serialization
from fla.state.layer_cache import KEYS, FLALayer
from fla.state.serialization import SavedCache
from fla.state.store import StateStore
from fla.state.token_log import TokenLog

# What the installed transformers calls the cache in `generate` and in model outputs.
_BASE_PARAMETERS = inspect.signature(transformers.GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_KEY = "cache" if "cache" in _BASE_PARAMETERS else "past_key_values"


class _ExportedState(dict):
    """A layer's dict that remembers what the four keys cannot say: its token counts and window."""

    layer: FLALayer


class Cache(StateStore, transformers.Cache):  # type: ignore[misc]
    """Recurrent, attention, convolution and ffn state for each layer: `cache[i]` is layer i's dict.

    With `offloading`, states wait in host memory and visit the GPU one layer ahead of their use.
    The constructor of `transformers.Cache` differs between releases and is never run.
    `seen_tokens` is the length that it starts from.
    """

    is_compileable = False  # or `generate` would compile the step and build 4-D masks
    max_cache_len = -1  # unbounded; PEFT reads it
    # Set during `generate`. Maps the model, ids and the mask to the last logits, or to None if `forward` has to run.
    graph_steps: Callable[[nn.Module, Tensor | None, Tensor | None], Tensor | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "graph_steps"}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(layers={len(self)}, tokens={self.get_seq_length()})"

    @property
    def states(self) -> list[dict[str, Any]]:
        return list(self)

    @property
    def seen_tokens(self) -> int:
        return self.get_seq_length()

    @property
    def is_initialized(self) -> bool:
        return len(self) > 0 and all(layer.is_initialized for layer in self.layers)

    @property
    def is_sliding(self) -> list[bool]:
        return [layer.is_sliding for layer in self._layers]

    @property
    def is_linear(self) -> list[bool]:
        return [False] * max(len(self), 1)  # without a False, one release feeds the whole history again

    @property
    def is_croppable(self) -> bool:
        return all(layer.tape or layer.is_croppable for layer in self.layers)

    def get_max_length(self, layer_idx: int | None = 0) -> int:
        return self._peek(layer_idx or 0).get_max_length()

    get_max_cache_shape = get_max_length

    def get_mask_sizes(self, query_length: int | torch.Tensor, layer_idx: int = 0) -> tuple[int, int]:
        return self._peek(layer_idx).get_mask_sizes(query_length)

    def _peek(self, layer_idx: int) -> FLALayer:
        return self.layers[layer_idx] if layer_idx < len(self) else FLALayer(self._start)

    def detach(self) -> "Cache":
        """Cuts the states off from the graph that computed them, in place, for truncated backpropagation.

        It also forgets the token ids that `generate` would compare, so that an endless stream takes constant memory.
        """
        self._map_states(Tensor.detach, is_elementwise=True)
        self._tokens = TokenLog()
        return self

    def to_legacy_cache(self) -> tuple[dict[str, Any], ...]:
        """One dict for each layer. Later calls on this cache do not change them."""
        exported = []
        for layer in self.layers:
            layer.room, layer.tape = None, ()  # a rollback must not write into what is handed out
            exported.append(_ExportedState(layer.state))
            exported[-1].layer = layer.fork()
        return tuple(exported)

    @classmethod
    def from_legacy_cache(cls, past_key_values: Any = None, seen_tokens: int | None = None) -> "Cache":
        """From the result of `to_legacy_cache`, or from plain dicts after `seen_tokens` tokens.

        A cache of ours is returned as it is, and an empty one of any other class is replaced.
        """
        if isinstance(past_key_values, Cache):
            return past_key_values
        cache = cls(seen_tokens or 0)
        if past_key_values is None:
            return cache
        if isinstance(past_key_values, transformers.Cache):
            if past_key_values.get_seq_length() > 0:
                raise TypeError(
                    f"a filled {type(past_key_values).__name__} cannot stand for a `fla.models.utils.Cache`"
                )
            return cache
        if not isinstance(past_key_values, Sequence):
            raise TypeError(f"`past_key_values` must be a `Cache` or a tuple, got {type(past_key_values).__name__}")
        for index, state in enumerate(past_key_values):
            if not isinstance(state, dict | None) or set(state or ()) - set(KEYS):
                raise TypeError(f"entry {index} of `past_key_values` must be None or a dict with keys among {KEYS}")
            layer = cache.layer(index)
            if isinstance(state, _ExportedState):
                layer.restore(state.layer)
            layer.state.update(state or {})
            layer.seen = max(layer.steps, layer.seen if seen_tokens is None else seen_tokens)
        return cache

    def save(self, path: str | os.PathLike) -> None:
        """Writes a safetensors file. If that fails, a file already at `path` stays whole."""
        serialization.write(path, SavedCache(self.layers, self._start, self._origin, self._tokens))

    @classmethod
    def load(cls, path: str | os.PathLike, model: Any = None, *, device: torch.device | str | None = None) -> "Cache":
        """Reads a saved cache onto `device`, by default that of `model`, which is checked at once if given."""
        cache = cls()
        saved = serialization.read(path, device or getattr(model, "device", "cpu"))
        cache._layers, cache._start, cache._origin, cache._tokens = (
            saved.layers,
            saved.start,
            saved.origin,
            saved.tokens,
        )
        if model is not None:
            model.get_decoder().check_cache(cache)
        return cache
