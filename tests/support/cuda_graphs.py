"""A stand-in for CUDA graphs on the CPU, and a count of captures and replays on either device."""

import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from fla.runtime import cuda_graph, prompt_graphs
from fla.runtime.cuda_graph import Capture, HostTraffic
from fla.utils.tree import tensors_in

PATCHING = threading.Lock()  # a second thread would take the first one's patch for the original, and leave it in place


class Recording(HostTraffic):
    """Like a graph, it repeats the operators of one run on the same memory, and runs no Python in between."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            return result
        inputs = {x.untyped_storage().data_ptr() for x in tensors_in((args, kwargs))}
        is_new = [x.untyped_storage().data_ptr() not in inputs for x in tensors_in(result)]
        if func._schema.is_mutable or any(is_new):
            self.calls.append((func, args, kwargs or {}, result, is_new))
        return result

    def replay(self):
        with torch.autocast("cpu", enabled=False):  # the casts are among the recorded operators
            for func, args, kwargs, result, is_new in self.calls:
                again = tensors_in(func(*args, **kwargs))
                for buffer, x, copies in zip(tensors_in(result), again, is_new, strict=True):
                    if copies:
                        buffer.copy_(x)


def record_operators(step, device, pool):
    """`capture` for the CPU. Attention takes the routes that it takes for a GPU's tensors, which it cannot read."""
    modules = [m for name, m in sys.modules.items() if name.startswith("fla.") and "is_on_host" in vars(m)]
    with PATCHING, pytest.MonkeyPatch.context() as patch, Recording() as recording:
        for module in modules:
            patch.setattr(module, "is_on_host", lambda x: False)
        output = step().output
    assert not recording.found

    def replay():
        recording.replay()
        return output.clone()

    return Capture(output.clone(), replay)


def rerun_python(step, device, pool):
    """`capture` for steps whose CPU path reads values on the host: a replay runs the first call's function."""
    return Capture(step().output, lambda: step().output)


def watch_graphs(monkeypatch, device="cpu", stand_in=record_operators, prompts=False):
    """Turns graphs on for `device`. The result counts `captures`, `refusals` and `replays`.

    Its `prompts` counts those of `generate`'s prompts apart. A CPU has them only if asked, and runs their Python again.
    """
    counts = SimpleNamespace(captures=0, refusals=0, replays=0, device=device)
    counts.prompts = SimpleNamespace(captures=0, refusals=0, replays=0)
    real_capture = cuda_graph.capture

    def capture(step, *arguments):
        is_prompt = step.func.__module__ == prompt_graphs.__name__
        real = real_capture if device == "cuda" else rerun_python if is_prompt else stand_in
        captured, tally = real(step, *arguments), counts.prompts if is_prompt else counts
        if captured.replay is None:
            tally.refusals += 1
            return captured
        tally.captures += 1

        def replay():
            tally.replays += 1
            return captured.replay()

        return captured._replace(replay=replay)

    monkeypatch.setattr(cuda_graph, "capture", capture)
    monkeypatch.setattr(cuda_graph, "GRAPH_DEVICES", {device})
    if device != "cuda" and not prompts:
        monkeypatch.setattr(prompt_graphs, "_MOST_SEQUENCES", 0)
    return counts
