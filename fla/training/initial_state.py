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

    Layers with a KV cache or log-linear attention get none. It holds no reference to the model, so it can be
    trained and saved alone.

    Args:
        model: One of this library's models, with a recurrent layer.

    Attributes:
        states: For each layer, by its index as a string, the memory [1, ...] of one sequence.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._blank = [state if state["attn_state"] is None else {} for state in _states_before_any_token(model)]
        self.states = nn.ParameterDict()
        for index, state in enumerate(self._blank):
            if (memory := _memory(state)) is not None:
                self.states[str(index)] = nn.Parameter(widen(memory).clone())
        if not self.states:
            raise ValueError(
                "`model` has no recurrent state to learn: each layer has a KV cache or log-linear attention"
            )

    def forward(self, sequences: int) -> Cache:
        """Returns a new cache for that many rows, or packed documents. Pass it as `past_key_values`."""
        if sequences < 1:
            raise ValueError(f"`sequences` must be positive, got {sequences}")
        learned = {id(_memory(self._blank[int(index)])): parameter for index, parameter in self.states.items()}
        device = next(self.parameters()).device

        def for_all_sequences(x: Tensor) -> Tensor:
            return learned.get(id(x), x).to(device, x.dtype).repeat_interleave(sequences, 0)

        return Cache.from_legacy_cache(map_tensors(for_all_sequences, self._blank))


def _states_before_any_token(model: Any) -> Cache:
    """Runs one row of padding, since such a state need not be zero."""
    pad, cache = torch.zeros(1, 1, dtype=torch.long, device=model.device), Cache()
    with torch.no_grad():
        model(input_ids=pad, attention_mask=pad, past_key_values=cache, use_cache=True)
    return cache


def _memory(state: dict[str, Any]) -> Tensor | None:
    """Picks the part of a state that holds the values: the last of those with the most axes.

    The others are normalisers, key statistics and clocks, for which not every value is valid.
    """
    recurrent = state.get("recurrent_state")
    if isinstance(recurrent, LogLinearAttentionState):  # no level is read before it has had its tokens
        return None
    return max(reversed(tensors_in(recurrent)), key=lambda x: x.squeeze().ndim, default=None)
