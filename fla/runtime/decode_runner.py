"""Runs a model's bare forward pass on a pool of states, as a CUDA graph where it can."""

import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from fla.runtime.cuda_graph import GraphCache, StepResult
from fla.state.batch import Batch
from fla.state.pool import StatePool
from fla.state.slots import SlotBatch, SlotStates


class Verified(NamedTuple):
    """The output of a step that has verified drafts, and how many of each sequence's tokens it keeps."""

    output: Tensor
    accepted: Tensor


# Maps token ids, in the layout of the batch, to any one tensor. Its layers keep their past in the provider.
Forward = Callable[[Tensor, Batch, SlotStates], Tensor | Verified]


class SlotCall(NamedTuple):
    """One forward pass over a pool."""

    forward: Forward
    tokens: Tensor
    where: SlotBatch


class DecodeRunner:
    """Runs calls on `pool`. After one has proved impossible to capture, all run eagerly; with `warns`, it says so."""

    def __init__(self, pool: StatePool, device: torch.device, use_graphs: bool = True, warns: bool = True) -> None:
        self.pool, self.graphs, self._warns = pool, GraphCache(device, use_graphs), warns

    def run(self, key: Hashable, inputs: Tensor, make_call: Callable[[Tensor], SlotCall]) -> Tensor:
        """Returns the output of the call that `make_call(inputs)` describes.

        Calls with equal keys replay one graph. So only the values of tensors may differ between them, and `make_call`
        may read no tensors but `inputs` and those that stay at their addresses.
        """

        def step(inputs: Tensor) -> StepResult:
            call = make_call(inputs)
            states = SlotStates(self.pool, call.where)
            result = call.forward(call.tokens, call.where.batch, states)
            output, accepted = result if isinstance(result, Verified) else (result, None)
            states.finish(accepted)
            return StepResult(output, states.host_reason)

        output = self.graphs.run(key, inputs, step)
        if self._warns and self.graphs.refusal is not None:
            self._warns = False
            message = f"decoding without a CUDA graph: the step needs the host in {self.graphs.refusal}"
            warnings.warn(message, stacklevel=2)
        return output
