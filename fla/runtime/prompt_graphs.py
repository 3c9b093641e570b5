"""Reads short prompts into an empty cache by replaying a CUDA graph, as launching their kernels takes longest.

A graph has a fixed length, so a prompt is padded on the left to the next `bucket`, and that padding is cut off the
states afterwards.
"""

from collections.abc import Callable
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from fla._compat.torch_internals import copy_all
from fla.ops.core.custom_op import inlined_ops
from fla.runtime.cuda_graph import GraphCache, StepResult, bucket
from fla.state.batch import Batch
from fla.state.layer_cache import FLALayer
from fla.state.protocol import StateProvider
from fla.state.store import StateStore
from fla.utils.tree import clone_tensors, tensors_in

_LEAST_TOKENS = 64
_MOST_SEQUENCES = 8  # the graphs keep a copy of their states
_MOST_CHANNELS = 2**21  # tokens times the model's width; beyond that the GPU is busy anyway, and padding costs time
_ALIGNMENT = 16

# Maps token ids, in the layout of the batch, to hidden states.
Decode = Callable[[Tensor, Batch, StateProvider], Tensor]


def padded_length(input_ids: Tensor, width: int) -> int | None:
    """The columns of the graph for `input_ids` [N, T] in a model of that `width`, or None if there is none."""
    rows, length = input_ids.shape
    padded = bucket(length, _LEAST_TOKENS)
    return padded if length and 0 < rows <= _MOST_SEQUENCES and rows * padded * width <= _MOST_CHANNELS else None


class PromptGraphs:
    """One model's graphs, by the number of sequences and their padded length. They must not run at once."""

    def __init__(self, device: torch.device) -> None:
        self.graphs = GraphCache(device)
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)
        self._results: dict[tuple[int, int], list[FLALayer]] = {}  # where each graph leaves its states

    def read(
        self, decode: Decode, input_ids: Tensor, mask: Tensor | None, padded: int
    ) -> tuple[Tensor, list[FLALayer]] | None:
        """Returns the hidden state [N, 1, D] of each sequence's last token, and the layers of a cache after it.

        Returns None if `decode` needs the host.

        Args:
            decode: The same function in each call.
            input_ids: int64 [N, T].
            mask: bool [N, T], or None if there is no padding.
            padded: From `padded_length`.
        """
        if not self.graphs.enabled:
            return None
        key, length = (len(input_ids), padded), input_ids.shape[1]

        def step(inputs: Tensor) -> StepResult:
            ids, is_real = inputs
            batch, store = Batch.from_mask(ids, is_real, keeps_pads=True), StateStore()
            with inlined_ops():  # so that the capture sees whether one reads the lengths on the host
                hidden = batch.unpack(decode(batch.pack(ids), batch, store))
            if key not in self._results:
                self._results[key] = self._allocate_like(store.layers)
            copy_all(_tensors(self._results[key]), _tensors(store.layers))
            last = (torch.arange(padded, device=ids.device) * is_real).amax(1)
            return StepResult(hidden.take_along_dim(last[:, None, None], 1))

        inputs = torch.stack([input_ids, torch.ones_like(input_ids) if mask is None else mask.long()])
        hidden = self.graphs.run(key, F.pad(inputs, (padded - length, 0)), step)
        if not self.graphs.enabled:  # later calls will run without padding, and this one should round as they do
            self._memory, self._results = self._memory.new_empty(0), {}
            return None
        layers = [_unpadded(layer, length, mask is not None) for layer in self._results[key]]
        clones = clone_tensors([(layer.state, layer.lengths) for layer in layers])
        for layer, (state, lengths) in zip(layers, clones, strict=True):
            layer.state, layer.lengths = state, lengths
        return hidden, layers

    def _allocate_like(self, layers: list[FLALayer]) -> list[FLALayer]:
        """Results are copied out at once, so all graphs share this memory, or an earlier and smaller one."""
        *starts, size = accumulate((x.nbytes + -x.nbytes % _ALIGNMENT for x in _tensors(layers)), initial=0)
        if len(self._memory) < size:  # doubling bounds the sum of the earlier ones
            self._memory = self._memory.new_empty(max(size, 2 * len(self._memory)))
        places, copies = iter(starts), [layer.fork() for layer in layers]
        for layer in copies:
            layer.apply(lambda x: self._memory.narrow(0, next(places), x.nbytes).view(x.dtype).view(x.shape))
        return copies


def _tensors(layers: list[FLALayer]) -> list[Tensor]:
    """In the order of `FLALayer.apply`."""
    return tensors_in([(layer.state, layer.lengths) for layer in layers])


def _unpadded(padded: FLALayer, length: int, keeps_lengths: bool) -> FLALayer:
    layer = padded.fork()
    layer.seen, layer.lengths = length, layer.lengths if keeps_lengths else None
    if layer.steps > length:
        layer.keep(tuple(x[:, -length:] for x in layer.state["attn_state"]), layer.window)
    return layer
