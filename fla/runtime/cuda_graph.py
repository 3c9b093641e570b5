"""Recording a function as a CUDA graph."""

import gc
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fla._compat.torch_internals import CAN_WATCH_OPERATORS, DispatchMode, is_copy_operator
from fla.utils.tree import tensors_in

_one_at_a_time = threading.Lock()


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
        tensors = tensors_in((args, result))
        reads_values = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        if func is torch.ops.aten.index.Tensor:  # tagged for any index, though only a mask needs the host
            reads_values = any(x.dtype == torch.bool for x in tensors_in(args[1]))
        copies = is_copy_operator(func)
        uploads = func is torch.ops.aten.lift_fresh.default and result.is_cuda  # `torch.tensor(..., device="cuda")`
        if reads_values or uploads or (copies and len({x.device for x in tensors}) > 1):
            self.found.append(str(func))
        return result


def capture(
    step: Callable[[], Tensor], device: torch.device, falls_back: Callable[[], bool], pool: Any = None
) -> tuple[Tensor, Callable[[], Tensor] | None]:
    """Runs `step` once. Returns its result, and a function that replays it, or None if it cannot be captured.

    The inside of a registered op cannot be watched, so `falls_back` says after that run whether one used the host.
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
        first.record_stream(main)
        if traffic.found or falls_back():
            cause = traffic.found[0] if traffic.found else "a recurrence that has no kernel for these inputs"
            warnings.warn(f"decoding without a CUDA graph: the step needs the host in {cause}", stacklevel=2)
            return first, None
        graph, output = _record(step, device, pool)

    def replay() -> Tensor:
        graph.replay()
        return output.clone()

    return first, replay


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
