"""The interface between a layer and the recurrence that it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Recurrence:
    """A function of tokens and of a state whose size does not grow. Each tensor of the state leads with the sequence.

    `chunk` is differentiable: it takes `initial_state`, `output_final_state` and `cu_seqlens`, and returns
    `(o, final_state)`. A few tokens without gradients go to the first that exists of `step`, `recurrent` and `chunk`,
    which must not need the host if a CUDA graph is to replay it. `recurrent` is called as `chunk` is. `step` reads
    `state`, writes `output_state` (by default `state` itself), and returns `o`. If it `takes_slots`, then given
    `slots` [N] it treats `state` as a pool, and updates entry `slots[n]` for sequence n. Slots are not range-checked.
    """

    chunk: Callable[..., Any]
    step: Callable[..., Any] | None = None
    recurrent: Callable[..., Any] | None = None
    keys: tuple[str, ...] = ("recurrent_state",)  # where the cache shows the state; with several, it is a tuple
    takes_slots: bool = False

    def read(self, entry: Callable[[str], Any]) -> Any:
        parts = tuple(entry(key) for key in self.keys)
        return parts[0] if len(parts) == 1 or all(part is None for part in parts) else parts

    def entries(self, state: Any) -> dict[str, Any]:
        single = len(self.keys) == 1 or state is None
        return dict.fromkeys(self.keys, state) if single else dict(zip(self.keys, state, strict=True))
