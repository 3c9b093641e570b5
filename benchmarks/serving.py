"""The engine on the model and the mixed load of `benchmarks.hybrid`, on a GPU: `python -m benchmarks.serving`.

It prints JSON lines, which `python -m benchmarks.results` reads.
"""

import gc
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

from benchmarks.generation import repeating
from benchmarks.hybrid import Requests, Result, mixed, print_results, qwen_shaped, seconds
from fla.serving import Engine, Speculation

ALONE = "One request alone, ms a token"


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


def first_token(engine: Engine) -> Iterator[Result]:
    """After a prefix of 32,768 tokens and 64 new ones."""
    prefix, times = mixed(1, (32768, 32768))[0]["prompt"], {True: list[float](), False: list[float]()}
    for turn in range(6):
        if cold := turn % 2 == 0:
            engine.clear_prefix_cache()
        prompt = prefix + mixed(1, (64, 64))[0]["prompt"]
        times[cold].append(1e3 * seconds(partial(engine.generate, [prompt], max_new_tokens=1, progress=False)))
    for case, cold in (("Cold", True), ("Warm", False)):
        yield {"suite": "prefix cache", "case": case, "First token, ms": median(times[cold])}


def started(model: Any, **options: Any) -> Engine:
    gc.collect()  # an earlier engine's memory would count as taken
    torch.cuda.empty_cache()
    engine = Engine(model, **options)
    alone(engine)  # compiles what a prompt's first token needs
    return engine


def loaded(case: str, engine: Engine) -> Result:
    return {"suite": "serving", "case": case, "New tokens a second": throughput(engine, mixed()), ALONE: alone(engine)}


def drafting(model: Any, engine: Engine) -> Iterator[Result]:
    with repeating(model):
        yield {"suite": "serving", "case": "Prompt lookup, four drafts a step, all right", ALONE: alone(engine)}
    yield {"suite": "serving", "case": "The same, all wrong", ALONE: alone(engine)}


def results(model: Any) -> Iterator[Result]:
    yield loaded("The defaults", started(model))
    yield loaded("`deterministic=True`", started(model, deterministic=True))
    yield from drafting(model, started(model, speculation=Speculation(), max_running=1))
    yield from first_token(started(model))


if __name__ == "__main__":
    print_results(results(qwen_shaped()))
