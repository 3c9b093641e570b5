"""Capturing functions as CUDA graphs, and replaying them."""

import gc
import threading
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla._compat.torch_internals import CAN_WATCH_OPERATORS, DispatchMode, is_copy_operator
from fla.utils.lru import LRUCache
from fla.utils.tree import tensors_in

GRAPH_DEVICES = {"cuda"}
_KEPT_GRAPHS = 256
_one_at_a_time = threading.Lock()

_ATEN = torch.ops.aten
_INDEXED_WRITES = (_ATEN.index_put.default, _ATEN.index_put_.default)
# Inference mode shows these whole, and not the tagged operators that they are made of.
_UNTAGGED_READS = (
    _ATEN.is_nonzero.default,
    _ATEN.nonzero_numpy.default,
    _ATEN.repeat_interleave.self_Tensor,
    _ATEN.where.default,
)


class StepResult(NamedTuple):
    """A step's output. The inside of a registered op cannot be watched, so the step says if one needed the host."""

    output: Tensor
    host_reason: str | None = None


class Capture(NamedTuple):
    """The output of a step's first run, and either a function that replays the step or the reason why none can."""

    output: Tensor
    replay: Callable[[], Tensor] | None
    refusal: str | None = None


class _Graph(NamedTuple):
    inputs: Tensor
    replay: Callable[[], Tensor]


def has_graphs(device: torch.device) -> bool:
    return device.type in GRAPH_DEVICES


def bucket(size: int, least: int) -> int:
    """The next of least, 2 least, 3 least, 4 least, 6 least, 8 least, 12 least and so on."""
    step = max(least, (1 << (size - 1).bit_length()) // 4)
    return -(-size // step) * step


class GraphCache:
    """Graphs by key. They share their working memory, so they must not run at once.

    Attributes:
        enabled: Whether steps are captured. It ends with the first step that cannot be.
        refusal: Why that step could not be captured.
    """

    def __init__(self, device: torch.device, enabled: bool = True) -> None:
        self.device, self.enabled = device, enabled and has_graphs(device)
        self.refusal: str | None = None
        self._graphs: LRUCache[_Graph] = LRUCache(_KEPT_GRAPHS)
        self._memory: Any = None

    def __len__(self) -> int:
        return len(self._graphs)

    def run(self, key: Hashable, inputs: Tensor, step: Callable[[Tensor], StepResult]) -> Tensor:
        """Returns the output of `step(inputs)`. For a key that it has seen, it replays the first call's `step`."""
        if not self.enabled:
            return step(inputs).output
        if (graph := self._graphs.get(key)) is not None:
            graph.inputs.copy_(inputs)
            return graph.replay()
        if not self._graphs and self.device.type == "cuda":  # a memory pool ends with its last graph
            self._memory = torch.cuda.graph_pool_handle()
        buffer = inputs.clone(memory_format=torch.contiguous_format)
        captured = capture(partial(step, buffer), self.device, self._memory)
        if captured.replay is None:
            self.enabled, self.refusal = False, captured.refusal
        else:
            self._graphs.put(key, _Graph(buffer, captured.replay))
        return captured.output


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class HostTraffic(DispatchMode):
    """Notes operations that need the host. Capturing one fails, and can leave PyTorch's CUDA state broken."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = [] if CAN_WATCH_OPERATORS else ["operators that this PyTorch does not let us watch"]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        copies = is_copy_operator(func) and len({x.device for x in tensors_in((args, result))}) > 1
        uploads = func is _ATEN.lift_fresh.default and result.is_cuda  # `torch.tensor(..., device="cuda")`
        if copies or uploads or _reads_values(func, args):
            self.found.append(str(func))
        return result


def _reads_values(func: Any, args: Any) -> bool:
    if func is _ATEN.index.Tensor or func in _INDEXED_WRITES:  # only a mask needs the host, whatever the tags say
        is_fill = func in _INDEXED_WRITES and len(args[1]) == args[2].numel() == 1 and args[2].is_cpu
        return not is_fill and any(x.dtype == torch.bool for x in tensors_in(args[1]))
    is_tagged = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
    return is_tagged or func in _UNTAGGED_READS


def capture(step: Callable[[], StepResult], device: torch.device, pool: Any = None) -> Capture:
    """Runs `step` once, and then records it unless it needs the host.

    Graphs that never run at once may share their working memory, a `pool` from `torch.cuda.graph_pool_handle`.
    """
    main, side = torch.cuda.current_stream(device), _stream(device)
    # Casts that autocast has cached would be freed under the graph.
    casts = torch.autocast("cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled(), cache_enabled=False)
    with _one_at_a_time, torch.cuda.device(device), torch.cuda.stream(side), casts:
        side.wait_stream(main)
        try:
            with HostTraffic() as traffic:
                first = step()  # also compiles the kernels, and gives cuBLAS its workspace for this stream
        finally:
            main.wait_stream(side)
        first.output.record_stream(main)
        if refusal := traffic.found[0] if traffic.found else first.host_reason:
            return Capture(first.output, None, refusal)
        graph, output = _record(lambda: step().output, device, pool)

    def replay() -> Tensor:
        graph.replay()
        return output.clone()

    return Capture(first.output, replay)


def _record(step: Callable[[], Tensor], device: torch.device, pool: Any) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # destroying an old graph would abort this capture
    try:
        _begin(graph, device, pool)
        try:
            return graph, step()
        finally:
            graph.capture_end()
    finally:
        if collecting:
            gc.enable()


def _begin(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    """In some PyTorch releases a capture claims the random state, so no other thread can sample. It gets a copy."""
    generator = torch.cuda.default_generators[device.index]
    shared = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        with torch.inference_mode(False):  # a replay may update that copy outside inference mode
            graph.capture_begin(pool, capture_error_mode="thread_local")
    finally:
        generator.graphsafe_set_state(shared)
