"""Times one decode step in a CUDA graph, fused and unfused, against the time to move its weights and states once.

    python -m benchmarks.decoding [--timeline] [MODEL:SEQUENCESxTOKENS ...]

A step is the decoder and the head, without sampling. With more than one token it verifies drafts, and accepts all.
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from benchmarks.meters import describe, floor_ms, wall_ms
from fla.runtime.cuda_graph import StepResult, capture
from fla.utils.tree import tensors_in
from tests.decoding.real_sizes import EXPERTS, SIZES, real_model
from tests.support.pooled import PooledDecoder

CONTEXT, LAYERS = 192, 24
CASES = ["qwen:1x1", "qwen:1x5", "qwen:8x1", "qwen:64x1", *(f"{name}:1x1" for name in SIZES if name != "qwen")]


@lru_cache(1)
def model_of(name: str) -> Any:
    return real_model(name, "cuda", layers=LAYERS, vocabulary=248320 if name == "qwen" else 32000)


def captured_step(model: Any, rows: int, length: int) -> tuple[Callable[[], Any], float]:
    """A function that replays the step at a fixed position, and the bytes that it must move."""
    decoder = PooledDecoder(model, rows, 256, length)
    ids = torch.randint(0, model.config.vocab_size, (rows, length), device="cuda")

    def step() -> StepResult:
        decoder.seen.fill_(CONTEXT)
        return StepResult(decoder.step(ids))

    used = min(rows * length * EXPERTS["top_k"] / EXPERTS["num_experts"], 1)
    weights = {key: x.nbytes for key, x in model.named_parameters() if "embeddings" not in key}
    moved = sum(size * (used if ".experts." in key else 1) for key, size in weights.items())
    moved += 2 * rows * sum(x[0].nbytes for x in tensors_in(decoder.pool.states))
    moved += rows * CONTEXT * sum(x[0, 0].nbytes for x in tensors_in(decoder.pool.pages))
    replay = capture(step, model.device).replay
    assert replay is not None
    return lambda: (replay(), step), moved  # `step` keeps the graph's tensors alive


def print_timeline(replay: Callable[[], Any]) -> None:
    """Kernels overlap, so each is charged the time from the previous one's end to its own."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        replay()
        replay()
        torch.cuda.synchronize()
    events = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events = sorted(events, key=lambda event: event.time_range.end)[len(events) // 2 :]
    charged = defaultdict(list)
    for earlier, before, event in zip(events, events[1:], events[2:], strict=False):
        name = " < ".join(each.name.removeprefix("void ")[:24] for each in (event, before, earlier))
        charged[name].append(event.time_range.end - before.time_range.end)
    print(f"  {len(events)} kernels")
    for name, times in charged.items():
        print(f"  {len(times):3} x {sum(times) / len(times):6.1f} us  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--timeline", action="store_true", help="print where the fused step's time goes")
    arguments = parser.parse_args()
    print(describe("cuda"))
    for case in arguments.cases:
        name, shape = case.split(":")
        steps = {}
        for setting in "01":
            os.environ["FLA_FUSED_STEP"] = setting
            steps[setting], moved = captured_step(model_of(name), *map(int, shape.split("x")))
        unfused, fused = (wall_ms(step, repeats=3) for step in steps.values())
        share = floor_ms(int(moved)) / fused
        print(f"{case}: {fused:.3f} ms, {share:.0%} of the limit; unfused {unfused:.3f} ms", flush=True)
        if arguments.timeline:
            print_timeline(steps["1"])


if __name__ == "__main__":
    main()
