"""Lets two recurrent mixers share one layer's entry of the cache."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fla.ops.core.recurrence import Recurrence
from fla.state.protocol import MixerState


class SharedState:
    """One mixer's view of a layer's state: the part of `MixerState` that a linear mixer uses.

    The convolutions of both mixers take their places in `conv_state` in the order of their calls.

    Args:
        state: The layer's.
        key: The entry of the cache that holds this mixer's recurrent state.
    """

    def __init__(self, state: MixerState, key: str) -> None:
        self.state, self.key, self.batch = state, key, state.batch

    @property
    def is_blank(self) -> bool:
        return self.state.is_blank

    def conv(self, convolution: nn.Module, x: Tensor, alone: bool = False) -> Tensor:
        return self.state.conv(convolution, x)

    def recur(self, recurrence: Recurrence, *inputs: Any, **options: Any) -> Any:
        return self.state.recur(replace(recurrence, keys=(self.key,)), *inputs, **options)
