"""The interface between a layer and the recurrence that it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Recurrence:
    """A function of tokens and of a state whose size does not grow. Axis 0 of each state tensor is the sequence.

    A few tokens without gradients go to the first that exists of `step`, `recurrent` and `chunk`, which must not need
    the host if a CUDA graph is to replay it.

    Attributes:
        chunk: The differentiable form. It takes `initial_state`, `output_final_state` and `cu_seqlens`, and returns
            `(o, final_state)`.
        step: Reads `state`, writes `output_state` (by default `state` itself), and returns `o`.
        recurrent: A form for a few tokens, called as `chunk` is.
        keys: The cache entries that hold the state. With several, the state is a tuple.
        takes_slots: Whether `step` takes `slots` [N]. It then treats `state` as a pool, and updates entry `slots[n]`
            for sequence n. Slots are not range-checked.
        context_parallel: The form for one rank's part of the tokens. It takes `cp_context` in place of `chunk`'s three
            keywords, and returns `(o, None)`. Without it, context parallelism refuses the recurrence.
    """

    chunk: Callable[..., Any]
    step: Callable[..., Any] | None = None
    recurrent: Callable[..., Any] | None = None
    keys: tuple[str, ...] = ("recurrent_state",)
    takes_slots: bool = False
    context_parallel: Callable[..., Any] | None = None

    def read(self, entry: Callable[[str], Any]) -> Any:
        parts = tuple(entry(key) for key in self.keys)
        return parts[0] if len(parts) == 1 or all(part is None for part in parts) else parts

    def entries(self, state: Any) -> dict[str, Any]:
        single = len(self.keys) == 1 or state is None
        return dict.fromkeys(self.keys, state) if single else dict(zip(self.keys, state, strict=True))
