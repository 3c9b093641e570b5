"""A patched mixer's past: nothing, one layer of transformers' cache, or the tokens of earlier ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from fla.modules.convolution import causal_conv1d
from fla.ops.cp.context import FLACPContext
from fla.state.batch import Batch
from fla.utils.precision import widen


class CacheEntry(Protocol):
    """One layer's convolution state [B, C, W], its last W inputs, and its recurrent state."""

    def read(self) -> tuple[Tensor | None, Tensor | None]: ...

    def write(self, conv: Tensor, recurrent: Tensor | None, tokens: int) -> None: ...


class _LayerEntry:
    """transformers 5.5 on: the cache has an object for each layer. Later releases number the states in it."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.numbered = layer, isinstance(layer.conv_states, dict)

    def read(self) -> tuple[Tensor | None, Tensor | None]:
        layer = self.layer
        if self.numbered:
            return (layer.conv_states[0], layer.recurrent_states[0]) if layer.has_previous_state[0] else (None, None)
        return (layer.conv_states, layer.recurrent_states) if layer.has_previous_state else (None, None)

    def write(self, conv: Tensor, recurrent: Tensor | None, tokens: int) -> None:
        self.layer.update_conv_state(conv)
        if hasattr(self.layer, "cumulative_length_linear"):  # it has counted the W inputs as new tokens
            self.layer.cumulative_length_linear.add_(tokens - conv.shape[2])
        if recurrent is not None:
            self.layer.update_recurrent_state(recurrent)


class _ListEntry:
    """Earlier releases: each model has its own cache class, with states indexed by layer that start as None or 0."""

    def __init__(self, convs: Any, recurrents: Any, index: int) -> None:
        self.convs, self.recurrents, self.index = convs, recurrents, index

    def read(self) -> tuple[Tensor | None, Tensor | None]:
        return self.convs[self.index], None if self.recurrents is None else self.recurrents[self.index]

    def write(self, conv: Tensor, recurrent: Tensor | None, tokens: int) -> None:
        self.convs[self.index] = conv
        if recurrent is not None:
            self.recurrents[self.index] = recurrent


def open_entry(cache: Any, layer_idx: int) -> CacheEntry | None:
    """Returns None for a cache that only transformers' own code can serve: it is unknown, or records for a rollback."""
    if hasattr(cache, "conv_cache"):
        return _ListEntry(cache.conv_cache, None, layer_idx)
    for name in ("recurrent_states", "ssm_states"):
        if hasattr(cache, "conv_states") and hasattr(cache, name):
            return _ListEntry(cache.conv_states, getattr(cache, name), layer_idx)
    layers = getattr(cache, "layers", ())
    layer = layers[layer_idx] if layer_idx < len(layers) else None
    if hasattr(layer, "update_conv_state") and not getattr(layer, "record_past", False):
        return _LayerEntry(layer)
    return None


class Forms(NamedTuple):
    """A recurrence's public ops, for many tokens and for one."""

    chunk: Callable[..., Any]
    recurrent: Callable[..., Any]


class PatchedState:
    """Runs a mixer's convolution and recurrence on tokens in the layout of `batch`. Only `commit` writes the cache."""

    def __init__(self, batch: Batch, entry: CacheEntry | None, cp_context: FLACPContext | None) -> None:
        self.batch, self.entry, self.keep = batch, entry, entry is not None
        self.is_blank = entry is None and cp_context is None  # `conv` has no past to read, and none to keep
        self.sequences = {"cu_seqlens": batch.cu_seqlens} if cp_context is None else {"cp_context": cp_context}
        self.conv_state, self.recurrent_state = (None, None) if entry is None else entry.read()

    def conv(self, convolution: nn.Conv1d, x: Tensor, activation: str | None) -> Tensor:
        """Applies a depthwise causal convolution to `x` [B, T, C]."""
        y, self.conv_state = causal_conv1d(
            x,
            convolution.weight.squeeze(1),
            convolution.bias,
            initial_state=_readable(self.conv_state, x),
            output_final_state=self.keep,
            activation=activation,
            **self.sequences,  # type: ignore[arg-type]
        )
        return y

    def recur(self, forms: Forms, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Runs a recurrence on q and k [B, T, H, K] and v [B, T, HV, V]."""
        old = _readable(self.recurrent_state, v)
        decodes = old is not None and self.batch.length == 1 and not torch.is_grad_enabled()
        o, self.recurrent_state = (forms.recurrent if decodes else forms.chunk)(
            q,
            k,
            v,
            initial_state=None if old is None else widen(old),
            output_final_state=self.keep,
            **self.sequences,
            **options,
        )
        return o

    def commit(self) -> None:
        if self.entry is not None:
            assert self.conv_state is not None
            self.entry.write(self.conv_state, self.recurrent_state, self.batch.length)


def _readable(state: Tensor | None, x: Tensor) -> Tensor | None:
    """The cache overwrites its states, so a backward pass needs a copy."""
    return None if state is None else state.to(x.device, copy=torch.is_grad_enabled())
