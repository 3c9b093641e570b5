"""The interface between a mixer and whatever holds its past."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from fla.ops.core.recurrence import Recurrence
from fla.ops.softmax.kv import KVView
from fla.ops.softmax.varlen import RowFunction, Tensors
from fla.state.batch import Batch


class History(NamedTuple):
    """The cached and the new tokens of each sequence, right-aligned in one batch entry each."""

    tensors: list[Any]  # each [N, S, heads, width], or None where None was appended
    lengths: Tensor | None  # [N], the real tokens that each sequence has seen; None if all S columns are real


class MixerState(Protocol):
    """Everything that a mixer may ask of its state during one call.

    Per-token tensors are in the layout of `batch`: [B, T, ...], or [1, T, ...] if the sequences are packed.
    """

    @property
    def batch(self) -> Batch:
        """The layout of this call's tokens."""

    @property
    def is_blank(self) -> bool:
        """Whether `conv` has no past to read and none to keep, so that a fused kernel may replace it."""

    @property
    def kv_entries(self) -> int | None:
        """The tensors of the KV cache: 0 while it is empty, and None if this call neither reads nor fills one."""

    def conv(self, convolution: nn.Module, x: Tensor, alone: bool = False) -> Tensor:
        """Continues a `ShortConvolution` over `x` [B, T, D], and returns [B, T, D].

        A layer's n-th call owns entry n of `conv_state`. A call that is `alone` owns all of `conv_state`.
        """

    def recur(self, recurrence: Recurrence, *inputs: Any, initial_state: Any = None, **options: Any) -> Any:
        """Continues `recurrence` over the per-token `inputs`, and returns its output.

        Each new sequence starts from `initial_state` [1, ...], such as a parameter, if that is given.
        Among `options`, tensors with three or more axes are per token too. A parameter with that many axes must be
        bound into the recurrence's functions instead.
        """

    def positions(self, x: Tensor) -> Tensor:
        """Returns [B or 1, T]: each token's index in its sequence, counting cached tokens but no padding."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """Causal softmax attention over the cached and the new keys. All are [B, T, heads, width]."""

    def keys(self, k: Tensor, v: Tensor, window: int | None = None) -> Callable[[Tensor], Tensor]:
        """Appends k and v to the KV cache, and returns a function that attends to it with any number of queries."""

    def attend_with(
        self, function: RowFunction, queries: Tensors, steps: Tensors, window: int | None = None, append: bool = True
    ) -> Tensor:
        """Runs an attention of the layer's own, as `function(*queries, *history, first=first)`.

        Args:
            function: Gets one batch entry for each sequence: see `fla.ops.softmax.varlen`.
            queries: Each [B, T, heads, ...] or None.
            steps: The new entries of the KV cache, each [B, T, heads, width] or None.
            window: The most tokens that `function` looks back over, the current one included.
            append: If false, `steps` are shown but not stored, for a layer that computes them from the history.

        Returns:
            [B, T, heads, width].
        """

    def kv_view(
        self,
        entries: Tensors,
        window: int | None = None,
        append: bool = True,
        gathers_prefill: bool = False,
        follows_longest: bool = False,
    ) -> KVView:
        """Appends `entries` to the KV cache, and returns it where it lies, for kernels that read any layout.

        Args:
            entries: The new keys, the new values, and any extras. Each is [B, T, heads, ...] or None.
            window: The most tokens that a query looks back over, the current one included.
            append: If false, `entries` are only shown, and the layer must append others in their place.
            gathers_prefill: Whether a pool copies the history out of its pages in a prefill, and shows a `DenseKV`.
            follows_longest: Whether the caller's cost follows the width of the page table. A pool then cuts that to
                the longest sequence, and so needs a graph for each range of lengths.
        """

    def history(self, entries: Tensors, window: int | None = None) -> History | None:
        """Appends `entries` as `attend_with` does, and returns the KV cache, or None if it was empty before."""


class OpenState(MixerState, Protocol):
    """A `MixerState`, as the code that opened it sees it."""

    def commit(self) -> None:
        """Ends the layer's call, and makes its new state visible to the next one."""


class StateProvider(Protocol):
    """Holds the past of all layers: a cache, a pool of slots, or the earlier ranks of context parallelism."""

    def open_layer(self, layer_idx: int, batch: Batch, keep: bool) -> OpenState:
        """Starts a call of one layer. Without `keep`, its `commit` changes nothing."""
