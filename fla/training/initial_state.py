"""A learned state from which every sequence starts."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.models.base.cache import Cache
from fla.ops.log_linear_attn import LogLinearAttentionState
from fla.utils.precision import widen
from fla.utils.tree import map_tensors, tensors_in

__all__ = ["InitialState"]


class InitialState(nn.Module):
    """The memory of each recurrent layer as a parameter. They start as the model's own, so they change nothing yet.

    It holds no reference to the model, so it can be trained and saved alone. In log-linear attention the memory takes
    the highest level, which halves the longest sequence.

    Args:
        model: One of this library's models, with a recurrent layer.

    Attributes:
        states: For each layer, by its index as a string, the memory [1, ...] of one sequence.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._blank = [_without_tokens(state) for state in _states_before_any_token(model)]
        self.states = nn.ParameterDict()
        for index, state in enumerate(self._blank):
            if (memory := _memory(state)) is not None:
                self.states[str(index)] = nn.Parameter(widen(memory).clone())
        if not self.states:
            raise ValueError("`model` has no recurrent state to learn")

    def forward(self, sequences: int) -> Cache:
        """Returns a new cache for that many `sequences`, or packed documents. Pass it as `past_key_values`."""
        if sequences < 1:
            raise ValueError(f"`sequences` must be positive, got {sequences}")
        device = next(self.parameters()).device
        states = map_tensors(lambda x: x.to(device), self._blank)
        for index, memory in self.states.items():
            states[int(index)] = _with_memory(states[int(index)], memory)
        return Cache.from_legacy_cache(map_tensors(lambda x: x.repeat_interleave(sequences, 0), states))


def _states_before_any_token(model: Any) -> Cache:
    """Runs one row of padding, since such a state need not be zero."""
    pad, cache = torch.zeros(1, 1, dtype=torch.long, device=model.device), Cache()
    with torch.no_grad():
        model(input_ids=pad, attention_mask=pad, past_key_values=cache, use_cache=True)
    return cache


def _without_tokens(state: dict[str, Any]) -> dict[str, Any]:
    """Drops the pad from any KV cache. Beside a recurrent state an empty one stays, as the layer expects one."""
    if state["attn_state"] is None:
        return state
    if state["recurrent_state"] is None:
        return {}
    return state | {"attn_state": tuple(x[:, :0] for x in state["attn_state"])}


def _memory(state: dict[str, Any]) -> Tensor | None:
    """Picks the part of a state that holds the values: the last of those with the most axes.

    The others are normalisers, key statistics and clocks, for which not every value is valid.
    """
    recurrent = state.get("recurrent_state")
    if isinstance(recurrent, LogLinearAttentionState):
        return recurrent.ht[:, 0]
    return max(reversed(tensors_in(recurrent)), key=lambda x: x.squeeze().ndim, default=None)


def _with_memory(state: dict[str, Any], memory: Tensor) -> dict[str, Any]:
    """Returns `state` with `memory` in place of what `_memory` picks."""
    recurrent = state["recurrent_state"]
    if isinstance(recurrent, LogLinearAttentionState):
        return state | {"recurrent_state": _in_second_half(recurrent, memory)}
    blank = _memory(state)
    return map_tensors(lambda x: memory.to(x.dtype) if x is blank else x, state)


def _in_second_half(blank: LogLinearAttentionState, memory: Tensor) -> LogLinearAttentionState:
    """Returns the state after half of the longest sequence, with `memory` as the sum over that half.

    Every later token reads it at the highest level, and reads the other later tokens at the same levels as before.
    """
    chunk, levels = blank.level_scales_prev.shape[1], blank.level_scales_prev.shape[3]
    half = 2 ** (levels - 2)
    slots = list(blank.ht.unbind(1))
    slots[(half // chunk).bit_length() - 1] = memory.to(blank.ht.dtype)
    return blank._replace(ht=torch.stack(slots, 1), offsets=blank.offsets + half)
