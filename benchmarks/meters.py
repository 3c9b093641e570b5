"""Time, memory, and which libraries a call ran through."""

import gc
import sys
import time
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from statistics import median
from typing import Any

import torch

Work = Callable[[], Any]
BACK_ENDS: dict[str, Any] = {  # by the start of a module's name; our repeated launches run none of Triton's Python
    "Triton": ("triton", "fla.kernels.common.launch"),
    "Gluon": "fla.kernels.recurrence.hopper.tma",
    "TileLang": "tilelang",
    "FlashQLA": "flash_qla",
}
CYCLES_A_MS = 2_000_000  # no GPU's clock is much faster
WARMING = False  # in a process that only fills the caches: each call is made once, and the figures mean nothing


def summarise(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def describe(device: str) -> str:
    if device == "cpu":
        return f"a CPU with {torch.get_num_threads()} threads, torch {torch.__version__}"
    import triton

    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def wall_ms(work: Work, calls: int = 20, repeats: int = 7, device: str = "cuda") -> float:
    """The median time of calls made back to back, so the slower of host and GPU decides."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    work()
    if WARMING:
        return 1.0
    times = []
    for _ in range(repeats):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        times.append((time.perf_counter() - start) * 1e3 / calls)
    return median(times)


def gpu_ms(work: Work, calls: int = 5, wall: float = 10) -> float:
    """The GPU's share: the calls queue up behind a spinning kernel, which hides a host that needs `wall` ms a call."""
    times, spin = [], min(2 * calls * wall + 2, 100)
    for _ in range(3):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(int(spin * CYCLES_A_MS))
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls)
    return median(times)


def graph_ms(work: Work) -> float:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return gpu_ms(graph.replay, wall=0.1)


def wall_and_gpu_ms(work: Work) -> tuple[float, float]:
    once = wall_ms(work, 1, 1)
    if WARMING:
        return once, once
    calls = max(1, min(20, int(100 / once)))  # a slow pass needs fewer
    wall = wall_ms(work, calls, 5 if calls > 1 else 3)
    return wall, gpu_ms(work, min(calls, 5), wall)


def floor_ms(moved: int) -> float:
    """The time to read or write so many bytes at the GPU's copy bandwidth."""
    return 1.0 if WARMING else moved / copy_bandwidth()


@cache
def copy_bandwidth() -> float:
    """Bytes read and written in a millisecond. Inside a CUDA graph a copy is slower, which would flatter a kernel."""
    source, target = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")
    return 2 * source.nbytes / gpu_ms(lambda: target.copy_(source), wall=1)


def free_leftovers() -> None:
    """Memory that an earlier call frees during a measurement would be subtracted from its peak."""
    # Autograd's GPU thread can hold its last gradients after the caller has moved on, until its next task.
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones(1, device="cuda", requires_grad=True).sum().backward()
    gc.collect()


def peak_mib(work: Work, device: str = "cuda") -> float:
    """The most memory that the tensors of one call hold at a time."""
    if device == "cuda":
        free_leftovers()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - held) / 2**20
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 2**20


def back_end(work: Work) -> str:
    """Watches whose Python code runs, since upstream FLA hands some calls to other libraries."""
    modules: set[str] = set()
    if replay := sys.modules.get("fla.kernels.common.replay"):  # a replay runs none of the kernels' modules
        replay.forget_recordings()
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(lambda frame, event, arg: modules.add(frame.f_globals.get("__name__", "")))
        try:
            work()
        finally:
            sys.setprofile(None)
    ran = [name for name, start in BACK_ENDS.items() if any(module.startswith(start) for module in modules)]
    return " + ".join(ran) or "PyTorch"
