"""The engine on the model and the mixed load of `benchmarks.hybrid`, on a GPU: `python -m benchmarks.serving`."""

import gc
import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

from benchmarks.generation import repeating
from benchmarks.hybrid import Requests, mixed, qwen_shaped, seconds
from benchmarks.meters import describe
from fla.serving import Engine, Speculation


def throughput(engine: Engine, requests: Requests) -> float:
    """New tokens a second."""
    new = sum(request["max_new_tokens"] for request in requests)
    return new / seconds(partial(engine.generate, requests, progress=False))


def alone(engine: Engine) -> float:
    """Milliseconds a token for one request, after its first tokens."""
    result = engine.submit(**mixed(1, (128, 128), (200, 200))[0])
    while not result.token_ids:
        engine.step()

    def drain() -> None:
        while engine.busy:
            engine.step()

    return 1e3 * seconds(drain) / 199


def first_token(engine: Engine) -> str:
    prefix, times = mixed(1, (32768, 32768))[0]["prompt"], {True: list[float](), False: list[float]()}
    for turn in range(6):
        if cold := turn % 2 == 0:
            engine.clear_prefix_cache()
        prompt = prefix + mixed(1, (64, 64))[0]["prompt"]
        times[cold].append(1e3 * seconds(partial(engine.generate, [prompt], max_new_tokens=1, progress=False)))
    return (
        f"first token after a prefix of 32,768: cold {median(times[True]):.1f} ms, warm {median(times[False]):.1f} ms"
    )


def measure(model: Any, **options: Any) -> Iterator[str]:
    gc.collect()
    torch.cuda.empty_cache()
    start = time.perf_counter()
    engine = Engine(model, **options)
    sizes = f"max_running={engine.max_running}, prefill_chunk={engine.prefill_chunk}"
    yield f"{options or 'the defaults'} ({sizes}): ready in {time.perf_counter() - start:.1f} s"
    alone(engine)  # compiles what a prompt's first token needs
    yield f"  the mixed load: {throughput(engine, mixed()):,.0f} new tokens a second"
    yield f"  one request: {alone(engine):.3f} ms a token"
    yield f"  {first_token(engine)}"
    if "speculation" in options:
        with repeating(model):
            yield f"  one request whose drafts are all right: {alone(engine):.3f} ms a token"


if __name__ == "__main__":
    print(describe("cuda"))
    model = qwen_shaped()
    for options in ({}, {"deterministic": True}, {"speculation": Speculation()}):
        for line in measure(model, **options):  # type: ignore[arg-type]
            print(line, flush=True)
