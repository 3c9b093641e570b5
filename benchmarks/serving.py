"""The engine beside `generate`, on a gated DeltaNet of 24 layers and width 1024: `python -m benchmarks.serving`."""

import gc
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

from benchmarks.meters import describe, gpu_ms
from benchmarks.suites import decoder
from fla.serving import Engine

Requests = list[dict[str, Any]]
SETTINGS = ((256, 2048), (64, 2048), (256, 8192))  # max_running, prefill_chunk


def draw(count: int, seed: int, lengths: tuple[int, int] = (32, 4096), new: tuple[int, int] = (16, 512)) -> Requests:
    """Both lengths are uniform."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    prompts = (torch.randint(3, 32000, (rng.randint(*lengths),), generator=generator).tolist() for _ in range(count))
    return [{"prompt": prompt, "max_new_tokens": rng.randint(*new), "ignore_eos": True} for prompt in prompts]


def seconds(work: Callable[[], Any]) -> float:
    gc.collect()
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def padded(requests: Requests) -> list[tuple[torch.Tensor, int]]:
    """Left-padded batches of 64 in order of arrival, each with its longest output."""
    batches = []
    for group in (requests[start : start + 64] for start in range(0, len(requests), 64)):
        rows = [torch.tensor(request["prompt"]) for request in group]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
        batches.append((ids.cuda(), max(request["max_new_tokens"] for request in group)))
    return batches


def run_padded(model: Any, batches: list[tuple[torch.Tensor, int]]) -> None:
    for ids, new in batches:
        model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=new, eos_token_id=None, pad_token_id=0)


def serve(engine: Engine, requests: Requests) -> float:
    engine.clear_prefix_cache()
    return seconds(partial(engine.generate, requests, progress=False))


def first_token(engine: Engine) -> str:
    prefix, times = draw(1, 2, (32768, 32768))[0]["prompt"], {True: list[float](), False: list[float]()}
    for turn in range(10):
        if cold := turn % 2 == 0:
            engine.clear_prefix_cache()
        prompt = prefix + draw(1, turn, (64, 64))[0]["prompt"]
        times[cold].append(1e3 * seconds(partial(engine.generate, [prompt], max_new_tokens=1, progress=False)))
    cold_ms, warm_ms = median(times[True]), median(times[False])
    return (
        f"first token after a prefix of 32,768: cold {cold_ms:.1f} ms, warm {warm_ms:.1f} ms ({cold_ms / warm_ms:.1f}×)"
    )


def bandwidth(engine: Engine, running: int) -> str:
    """A step must read the weights, and read and write each request's state."""
    results = [engine.submit(**request) for request in draw(running, 3, (32, 32), (512, 512))]
    while not results[-1].token_ids:
        engine.step()
    ms = seconds(lambda: [engine.step() for _ in range(100)]) * 10
    for result in results:
        engine.cancel(result)
    engine.step()
    weights = sum(p.nbytes for name, p in engine.model.named_parameters() if "embeddings" not in name)
    block = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    floor = gpu_ms(block.clone) * (weights + 2 * running * 24 * 8 * 128 * 128 * 4) / (2 * block.nbytes)
    return f"a step of {running} requests: {ms:.2f} ms, {floor / ms:.1%} of the GPU's copy bandwidth"


def scaling(engine: Engine, count: int) -> str:
    """The same requests' lengths ten times over, with other tokens."""
    few = draw(count, 0)
    many = [r | {"prompt": [3 + turn, *r["prompt"][1:]]} for turn in range(10) for r in few]
    short, long = serve(engine, few), serve(engine, many)
    return f"{count} requests: {short:.2f} s; {len(many)}: {long:.2f} s ({long / short:.2f}×)"


def measure(model: Any, requests: Requests, baseline: float, running: int, chunk: int) -> Iterator[str]:
    start = time.perf_counter()
    engine = Engine(model, max_running=running, prefill_chunk=chunk)
    yield f"max_running={running}, prefill_chunk={chunk}: ready in {time.perf_counter() - start:.1f} s"
    took, new = serve(engine, requests), engine.stats.generated_tokens
    yield f"  first run: {took:.2f} s, {new / took:,.0f} new tokens a second ({baseline / took:.2f}×)"
    yield f"  {first_token(engine)}"
    yield f"  {bandwidth(engine, running)}"
    if (running, chunk) == SETTINGS[-1]:
        yield f"  {scaling(engine, 256)}"


def lines(model: Any) -> Iterator[str]:
    requests = draw(512, 0)
    new, batches = sum(request["max_new_tokens"] for request in requests), padded(requests)
    run_padded(model, [(batches[0][0], 4)])
    baseline = seconds(partial(run_padded, model, batches))
    yield f"{sum(len(request['prompt']) for request in requests):,} prompt tokens and {new:,} new ones"
    yield f"generate, padded batches of 64: {baseline:.2f} s, {new / baseline:,.0f} new tokens a second"
    model.release_decode_graphs()
    for setting in SETTINGS:
        gc.collect()
        torch.cuda.empty_cache()
        yield from measure(model, requests, baseline, *setting)


if __name__ == "__main__":
    print(describe("cuda"))
    for line in lines(decoder()[0]):
        print(line, flush=True)
