"""The settings of a recurrence, as the ops hand them to a back end."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

NORM_EPS = 1e-6  # inside the root of the L2 norm of q and k
DECAY_FLOOR = -100.0  # its exponential is zero in float32, and unlike -inf it can be subtracted from itself
SMALLEST_NORM = 1e-18  # of a matrix whose square float32 still holds; a smaller one counts as zero


def _count_sequences(q: Tensor, cu_seqlens: Tensor | None) -> int:
    return q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None = None  # per head, or with a fourth axis per key channel
    beta: Tensor | None = None
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    state: Tensor | None = None
    cu_seqlens: Tensor | None = None
    probe: Tensor | None = None  # reads the state for the erase, in k's place
    direction: Tensor | None = None  # the low-rank update: what the probe reads is added along this, and v along k

    @property
    def sequences(self) -> int:
        return _count_sequences(self.q, self.cu_seqlens)

    @property
    def by_channel(self) -> bool:
        return self.g is not None and self.g.dim() == 4

    def map_tokens(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        """Applies `function` to each tensor that has a time axis."""

        def optional(x: Tensor | None) -> Tensor | None:
            return None if x is None else function(x)

        return self._replace(
            q=function(self.q),
            k=function(self.k),
            v=function(self.v),
            g=optional(self.g),
            beta=optional(self.beta),
            probe=optional(self.probe),
            direction=optional(self.direction),
        )

    def state_shape(self, v_first: bool) -> tuple[int, int, int, int]:
        heads, key_size, value_size = self.v.shape[2], self.q.shape[3], self.v.shape[3]
        sequences = _count_sequences(self.q, self.cu_seqlens)  # torch 2.10 cannot compile a named tuple's property
        return (sequences, heads, *((value_size, key_size) if v_first else (key_size, value_size)))


class Options(NamedTuple):
    erase: bool  # the delta rule, as opposed to a purely additive update
    scale: float
    normalize: bool = False  # q and k to unit length
    gate: str = "given"  # how `g` becomes a log decay: "given", "softplus" or "bounded"
    lower_bound: float = 0.0  # of the bounded gate
    beta_range: float = 0.0  # beta is this times the sigmoid of its argument; 0 means that it is used as given
    v_first: bool = False  # states are [V, K]
    keep_state: bool = True  # whether the final state is wanted
    probe_first: bool = False  # the probe reads the state before the token's decay
    keep_work: bool = True  # whether a backward pass may read the workspaces; if not, it makes them again
