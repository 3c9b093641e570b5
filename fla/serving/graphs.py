"""Calls of the model with integer inputs, replayed as CUDA graphs once their shape has been seen."""

import warnings
from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from fla.runtime.cuda_graph import capture
from fla.serving.sampler import upload

GRAPH_DEVICES = {"cuda"}
_KEPT_GRAPHS = 64


def bucket(size: int, least: int) -> int:
    """The next of least, 2 least, 3 least, 4 least, 6 least, 8 least, 12 least and so on."""
    step = max(least, (1 << (size - 1).bit_length()) // 4)
    return -(-size // step) * step


def to_device(values: array, device: torch.device) -> Tensor:
    return upload(torch.frombuffer(values, dtype=torch.long), device)


class Graphs:
    """After one call has proved impossible to capture, all run eagerly. That warns, unless `quiet`."""

    def __init__(self, device: torch.device, enabled: bool, quiet: bool = False) -> None:
        self.quiet = quiet
        self.device, self.enabled = device, enabled and device.type in GRAPH_DEVICES
        self.kept: OrderedDict[Hashable, tuple[Tensor, Callable[[], Tensor]]] = OrderedDict()

    def run(
        self, key: Hashable, values: array, call: Callable[[Tensor], Tensor], falls_back: Callable[[], bool]
    ) -> Tensor:
        """`call` may depend on nothing that changes but `key` and its argument, which holds `values`."""
        inputs = to_device(values, self.device)
        if not self.enabled:
            return call(inputs)
        if key in self.kept:
            self.kept.move_to_end(key)
            buffer, replay = self.kept[key]
            buffer.copy_(inputs)
            return replay()
        if not self.kept:  # a pool ends with its last graph
            self.pool = torch.cuda.graph_pool_handle() if inputs.is_cuda else None
        with warnings.catch_warnings():
            if self.quiet:
                warnings.filterwarnings("ignore", "decoding without a CUDA graph")
            output, captured = capture(lambda: call(inputs), self.device, falls_back, self.pool)
        self.enabled = captured is not None
        if captured is not None:
            self.kept[key] = inputs, captured
            if len(self.kept) > _KEPT_GRAPHS:
                self.kept.popitem(last=False)
        return output
