"""The base of every token mixer."""

import inspect
import math
from contextlib import nullcontext
from typing import Any, ClassVar

from torch import Tensor, nn

from fla._compat.signatures import reordered
from fla._compat.torch_internals import own_parameters
from fla.state.batch import Batch
from fla.state.eager import EagerState
from fla.state.protocol import MixerState, OpenState, StateProvider
from fla.state.store import StateStore
from fla.utils.checks import check_tensor, warn_unknown

__all__ = ["Mixer"]


class Mixer(nn.Module):
    """Subclasses write `mix`. Padding, packing and the cache are handled here and in `MixerState`."""

    no_weight_decay: ClassVar[tuple[str, ...]] = ()  # names of parameters that optimisers should not decay
    extra_outputs: ClassVar[tuple[str, ...]] = ()  # names of the per-token tensors that `mix` returns after its output
    forward_order: ClassVar[str] = ""  # the first parameters of `forward`, if their order is another
    replayable: ClassVar[bool] = True  # whether a CUDA graph can replay its one-token step
    _mix_keywords: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._mix_keywords = frozenset(list(inspect.signature(cls.mix).parameters)[3:])
        if "forward_order" in vars(cls):
            cls.forward = reordered(cls.forward, cls.forward_order)  # type: ignore[method-assign]

    def __init__(self, layer_idx: int | None = None) -> None:
        super().__init__()
        self.layer_idx = layer_idx

    def mix(self, x: Tensor, state: MixerState) -> Any:
        """Maps real tokens [B, T, D] to [B, T, D]. Further parameters receive the call's keywords of their name."""
        raise NotImplementedError(f"{type(self).__name__} must define `mix`")

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: StateStore | None = None,
        use_cache: bool | None = False,
        output_attentions: bool | None = False,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Returns the output, None for the attention weights, the cache, updated in place, and any `extra_outputs`."""
        cache, state = past_key_values, kwargs.pop("state", None)
        if state is not None:  # a block has packed the tokens and opened the cache
            output, *extras = self._run(hidden_states, state, kwargs)
            return output, None, cache, *extras
        check_tensor("hidden_states", hidden_states, ["B", "T", getattr(self, "hidden_size", "D")])
        if cache is not None and not isinstance(cache, StateStore):
            raise TypeError(f"`past_key_values` must be a `fla.models.utils.Cache`, got {type(cache).__name__}")
        seen = 0 if cache is None else cache.get_seq_length(self.layer_idx)
        batch = Batch.from_call(hidden_states, attention_mask, seen, kwargs)
        per_token = {name: batch.pack(x) for name, x in kwargs.items() if isinstance(x, Tensor) and x.ndim >= 3}
        with nullcontext() if cache is None else cache.transaction():
            state = open_state(cache, self.layer_idx, batch, bool(use_cache))
            results = self._run(batch.pack(hidden_states), state, kwargs | per_token)
            state.commit()
        output, *extras = map(batch.unpack, results)
        return output, None, cache, *extras

    def _run(self, x: Tensor, state: MixerState, keywords: dict[str, Any]) -> tuple[Tensor, ...]:
        if keywords:
            unknown = [name for name, value in keywords.items() if name not in self._mix_keywords and value is not None]
            warn_unknown(type(self).__name__, unknown)
            keywords = {name: value for name, value in keywords.items() if name in self._mix_keywords}
        results = self.mix(x, state, **keywords)
        return results if self.extra_outputs else (results,)

    # Loading and `to_empty` replace the parameter objects, and the mark would go with the old ones.
    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._mark_undecayed()

    def _apply(self, *args: Any, **kwargs: Any) -> "Mixer":
        super()._apply(*args, **kwargs)
        self._mark_undecayed()
        return self

    def _mark_undecayed(self) -> None:
        for name, parameter in own_parameters(self).items():
            if name in self.no_weight_decay and parameter is not None:
                parameter._no_weight_decay = True  # type: ignore[attr-defined]


def open_state(cache: StateProvider | None, layer_idx: int | None, batch: Batch, use_cache: bool) -> OpenState:
    """Starts a layer's call, which the result's `commit` ends. Without a cache the layer has no past."""
    if cache is None:
        return EagerState(batch)
    if layer_idx is None:
        raise ValueError("a layer that uses a cache needs a `layer_idx` of 0 or more, got None")
    return cache.open_layer(layer_idx, batch, use_cache)


def whole_size(name: str, value: float) -> int:
    if value < 1 or not math.isclose(value, round(value)):
        raise ValueError(f"{name} must be a positive whole number, got {value}")
    return round(value)
