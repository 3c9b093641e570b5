"""Dropping a layer's newest tokens exactly."""

from dataclasses import replace

import torch

from fla.state.batch import Batch
from fla.state.eager import EagerState
from fla.state.layer_cache import FLALayer
from fla.utils.tree import map_tensors


def roll_back(layer: FLALayer, length: int) -> None:
    """Leaves `layer` as it was after `length` tokens.

    A recurrence cannot run backwards. So the layer returns to the snapshot before the recorded call that crossed
    `length`, and its recurrence, convolutions and windows take that call's accepted inputs again.
    """
    if length >= layer.seen:
        return
    call = next((call for call in reversed(layer.tape) if call.before.seen <= length), None)
    if call is None:
        _slice(layer, length)
        return
    layer.restore(call.before)
    accepted = length - layer.seen
    if accepted == 0 or not call.moves:
        layer.seen = length
        return
    sample = call.moves[0].args[0][:, :accepted]
    batch = Batch(sample.shape[0], accepted) if call.mask is None else Batch.from_mask(sample, call.mask[:, :accepted])
    batch = replace(batch, real_before=None)  # this mask shows no history, and the layer knows its own
    state = EagerState(batch, layer, keep=True)
    with torch.no_grad():
        for move in call.moves:
            args, kwargs = map_tensors(lambda x: batch.pack(x[:, :accepted]), (move.args, move.kwargs))
            move.method(state, *args, **kwargs)
    state.commit()


def _slice(layer: FLALayer, length: int) -> None:
    if not layer.is_croppable:
        raise NotImplementedError(
            f"cannot crop the cache from {layer.seen} to {length} tokens exactly: recurrent, convolution, windowed and "
            "padded states go back only as far as `activate_past_recording()` or the previous `crop`"
        )
    if layer.is_initialized:
        layer.keep(tuple(x[:, :length] for x in layer.state["attn_state"]), layer.window)
    layer.seen = length
