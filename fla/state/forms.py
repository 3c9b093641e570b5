"""The choice of a kernel for a recurrence or an attention, which the eager and the pooled state share."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.core.recurrence import Recurrence
from fla.ops.softmax.varlen import RowFunction, Tensors, each, on_sequences
from fla.state.batch import Batch
from fla.state.protocol import History
from fla.utils.precision import widen
from fla.utils.tree import map_tensors, tensors_in

_STEPWISE_TOKENS = 16  # up to this many tokens a sequence, the token-by-token kernel beats the chunked one


def run_recurrence(
    recurrence: Recurrence, old: Any, batch: Batch, inputs: tuple, options: dict[str, Any], keep: bool, in_place: bool
) -> tuple[Any, Any]:
    """Continues from the state `old`, which may be overwritten if `in_place`. Returns the output and the new state."""
    cu_seqlens = batch.cu_seqlens
    short = old is not None and not torch.is_grad_enabled() and batch.length <= _STEPWISE_TOKENS
    if short and recurrence.step is not None:
        old = map_tensors(lambda x: widen(x).contiguous() if x.is_floating_point() else x, old)
        new = old if in_place else map_tensors(torch.empty_like, old)
        return recurrence.step(*inputs, state=old, output_state=new, cu_seqlens=cu_seqlens, **options), new
    form = (short and recurrence.recurrent) or recurrence.chunk
    return form(*inputs, initial_state=old, output_final_state=keep, cu_seqlens=cu_seqlens, **options)


def for_each_sequence(initial_state: Any, sequences: int) -> Any:
    """Repeats a layer's own first state."""
    shapes = [list(x.shape) for x in tensors_in(initial_state)]
    if any(shape[:1] != [1] for shape in shapes):
        raise ValueError(f"`initial_state` must be the state of one sequence, [1, ...], got {shapes}")
    return map_tensors(lambda x: x.repeat_interleave(sequences, 0), initial_state)


def restart_sequences(
    recurrence: Recurrence, old: Any, is_new: Tensor, inputs: tuple, options: dict[str, Any], initial_state: Any = None
) -> Any:
    """`old`, but with the state before any token where `is_new` [N] is true. That state need not be zero."""
    first = _blank_state(recurrence, inputs, options, is_new.device) if initial_state is None else initial_state
    return choose_states(is_new, map_tensors(lambda x: x[:1], first), old)


def choose_states(takes_first: Tensor, first: Any, second: Any) -> Any:
    """Each sequence's state from `first` where `takes_first` [N] is true, and else from `second`."""
    chosen = iter(tensors_in(first))
    return map_tensors(
        lambda x: torch.where(takes_first.view(-1, *[1] * (x.ndim - 1)), next(chosen).to(x.dtype), x), second
    )


def _blank_state(recurrence: Recurrence, inputs: tuple, options: dict[str, Any], device: torch.device) -> Any:
    per_token = {name: x[:1, :1] for name, x in options.items() if isinstance(x, Tensor) and x.ndim >= 3}
    with torch.no_grad():
        _, states = recurrence.chunk(
            *map_tensors(lambda x: x[:1, :1], inputs),
            initial_state=None,
            output_final_state=True,
            cu_seqlens=torch.tensor([0, 0, 1], device=device),  # an empty sequence, and one token
            **options | per_token,
        )
    return states


def attend_to_history(
    function: RowFunction, queries: Tensors, entries: Tensors, history: History | None, batch: Batch
) -> Tensor:
    """`MixerState.attend_with`, given the history that ends in `entries`, or None if there are only `entries`."""
    if history is None or queries[0].shape[1] == 0:
        return on_sequences(function, queries, entries, None if batch.cu_seqlens is None else batch.host_cu_seqlens)
    first = None if history.lengths is None else (history.tensors[0].shape[1] - history.lengths).clamp_min(0)
    padded = function(*each(batch.to_padded, queries), *history.tensors, first=first)
    return batch.from_padded(padded, queries[0].shape[1])
