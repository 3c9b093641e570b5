"""The base of every token mixer."""

import inspect
import math
from contextlib import nullcontext
from typing import Any, ClassVar

from torch import Tensor, nn

from fla._compat.signatures import reordered
from fla._compat.torch_internals import own_parameters
from fla.layers.base.plan import TensorParallelPlan
from fla.state.batch import Batch
from fla.state.eager import EagerState
from fla.state.foreign_store import ForeignStore
from fla.state.protocol import MixerState, OpenState, StateProvider
from fla.state.store import StateStore
from fla.utils.checks import check_tensor, warn_unknown

__all__ = ["Mixer"]


class Mixer(nn.Module):
    """Base of every token mixer. A subclass writes `mix`; this class handles padding, packing and the cache.

    Args:
        layer_idx: The layer's place in the cache.

    Attributes:
        no_weight_decay: Names of the layer's own parameters that optimisers should not decay.
        extra_inputs: Keywords of a call that `mix` takes after `x` and `state`.
        extra_outputs: Names of the per-token tensors that `mix` returns after its output.
        forward_order: The first parameters of `forward`, if their order differs from this class's.
        replayable: Whether a CUDA graph can replay a one-token step.
        context_parallel: Whether ranks may each take a part of the sequence. That holds if `mix` sees other tokens
            only through `state.conv`, `state.recur`, `state.positions` and the attention methods of `state`.
        longest_sequence: The most tokens that a sequence may have, if there is a limit.
    """

    no_weight_decay: ClassVar[tuple[str, ...]] = ()
    extra_inputs: ClassVar[tuple[str, ...]] = ()
    extra_outputs: ClassVar[tuple[str, ...]] = ()
    forward_order: ClassVar[str] = ""
    replayable: ClassVar[bool] = True
    context_parallel: ClassVar[bool] = False
    longest_sequence: int | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _adopt_undeclared_inputs(cls)
        if "forward_order" in vars(cls):
            cls.forward = reordered(cls.forward, cls.forward_order)  # type: ignore[method-assign]

    def __init__(self, layer_idx: int | None = None) -> None:
        super().__init__()
        self.layer_idx = layer_idx

    def mix(self, x: Tensor, state: MixerState) -> Any:
        """Maps real tokens [B, T, D] to [B, T, D]. Any `extra_inputs` follow `state`, as keywords."""
        raise NotImplementedError(f"{type(self).__name__} must define `mix`")

    def tp_plan(self) -> TensorParallelPlan | None:
        """Returns how tensor parallelism splits this layer, or None if it cannot."""
        return None

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: StateStore | None = None,
        use_cache: bool | None = False,
        output_attentions: bool | None = False,
        *,
        state: MixerState | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs `mix` on the real tokens.

        Args:
            hidden_states: [B, T, D].
            attention_mask: [B, cached + T], with zeros at padding.
            past_key_values: The cache to continue from, or any object with its `update`, `__len__` and `__getitem__`.
            use_cache: Whether the call advances that cache, in place.
            output_attentions: Has no effect: no attention weights are formed.
            state: From a caller that has packed the tokens and opened the cache itself, as a model's block does.
            **kwargs: `cu_seqlens` or `position_ids` for packed sequences, and any `extra_inputs`.

        Returns:
            The output [B, T, D], None for the attention weights, the cache, and any `extra_outputs`.
        """
        cache = past_key_values
        if state is not None:
            output, *extras = self._run(hidden_states, state, kwargs)
            return output, None, cache, *extras
        check_tensor("hidden_states", hidden_states, ["B", "T", getattr(self, "hidden_size", "D")])
        store: StateStore | ForeignStore | None = cache
        if cache is not None and not isinstance(cache, StateStore):
            store = ForeignStore(cache, attention_mask, hidden_states.shape[1])
        seen = 0 if store is None else store.get_seq_length(self.layer_idx)
        batch = Batch.from_call(hidden_states, attention_mask, seen, kwargs)
        per_token = {name: batch.pack(x) for name, x in kwargs.items() if isinstance(x, Tensor) and x.ndim >= 3}
        with nullcontext() if store is None else store.transaction():
            opened = open_state(store, self.layer_idx, batch, bool(use_cache))
            results = self._run(batch.pack(hidden_states), opened, kwargs | per_token)
            opened.commit()
        output, *extras = map(batch.unpack, results)
        return output, None, cache, *extras

    def _run(self, x: Tensor, state: MixerState, keywords: dict[str, Any]) -> tuple[Tensor, ...]:
        if keywords:
            unknown = [name for name, value in keywords.items() if name not in self.extra_inputs and value is not None]
            warn_unknown(type(self).__name__, unknown)
            keywords = {name: value for name, value in keywords.items() if name in self.extra_inputs}
        results = self.mix(x, state, **keywords)
        return results if self.extra_outputs else (results,)

    # Loading and `to_empty` replace the parameter objects, and the mark would go with the old ones.
    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self.mark_undecayed()

    def _apply(self, *args: Any, **kwargs: Any) -> "Mixer":
        super()._apply(*args, **kwargs)
        self.mark_undecayed()
        return self

    def mark_undecayed(self) -> None:
        """Sets `_no_weight_decay` on the parameters that `no_weight_decay` names."""
        for name, parameter in own_parameters(self).items():
            if name in self.no_weight_decay and parameter is not None:
                parameter._no_weight_decay = True  # type: ignore[attr-defined]


def _adopt_undeclared_inputs(cls: type[Mixer]) -> None:
    """Keeps subclasses working that give `mix` further parameters without listing them in `extra_inputs`."""
    nearest = next(base for base in cls.__mro__ if "mix" in vars(base) or "extra_inputs" in vars(base))
    if "extra_inputs" not in vars(nearest):
        parameters = inspect.signature(cls.mix).parameters
        cls.extra_inputs = tuple(parameters)[3:]  # after self, x and state


def open_state(cache: StateProvider | None, layer_idx: int | None, batch: Batch, use_cache: bool) -> OpenState:
    """Starts a layer's call, which the result's `commit` ends. Without a cache the layer has no past."""
    if cache is None:
        return EagerState(batch)
    if layer_idx is None:
        raise ValueError("a layer that uses a cache needs a `layer_idx` of 0 or more, got None")
    return cache.open_layer(layer_idx, batch, use_cache)


def whole_size(name: str, value: float) -> int:
    """Returns `value` as a positive integer, or raises an error that starts with `name`."""
    if value < 1 or not math.isclose(value, round(value)):
        raise ValueError(f"{name} must be a positive whole number, got {value}")
    return round(value)
