"""What its softmax layers cost a hybrid model, on a GPU, in bfloat16: `python -m benchmarks.softmax_layers`.

Each case is timed beside a baseline that does the same work in the other layers.
"""

import gc
import random
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from benchmarks.hybrid import mixed, qwen_shaped
from benchmarks.meters import describe, wall_ms
from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM
from fla.serving import Engine

Timer = Callable[[], float]  # returns milliseconds; its first call compiles


def draw_ids(model: Any, *shape: int) -> Tensor:
    return torch.randint(3, model.config.vocab_size, shape, device=model.device)


def token_ms(model: Any, context: int, new: int = 128) -> float:
    """The difference of two calls, which leaves out the prompt."""
    prompt = draw_ids(model, 1, context)
    generate = partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), do_sample=False, pad_token_id=0)
    long, short = (wall_ms(partial(generate, max_new_tokens=n, min_new_tokens=n), 1, 3) for n in (8 + new, 8))
    return (long - short) / new


def engine_step_ms(engine: Engine, longest: int) -> float:
    """A step of 64 requests whose prompts are read. All but one of them have 256 tokens."""
    requests = mixed(1, (longest, longest), (128, 128)) + mixed(63, (256, 256), (128, 128))
    results = [engine.submit(**request) for request in requests]
    while min(len(result.token_ids) for result in results) < 4:
        engine.step()
    ms = wall_ms(engine.step, 16, 3)
    for result in results:
        engine.cancel(result)
    while engine.busy:
        engine.step()
    return ms


def training_step(model: Any, *shape: int, **inputs: Tensor) -> Timer:
    ids = draw_ids(model, *shape)

    def step() -> None:
        model(ids, labels=ids, use_cache=False, **inputs).loss.backward()
        model.zero_grad()

    return partial(wall_ms, step, 1, 5)


def half_softmax(window: int | None) -> Any:
    attn = {"layers": list(range(1, 12, 2)), "num_heads": 16, "num_kv_heads": 4, "window_size": window}
    config = GatedDeltaNetConfig(
        hidden_size=1024, num_hidden_layers=12, num_heads=8, head_dim=128, expand_v=1, vocab_size=32000, attn=attn
    )
    with torch.device("cuda"):
        return GatedDeltaNetForCausalLM(config).to(torch.bfloat16)


def long_history() -> tuple[Timer, Timer]:
    model = qwen_shaped()
    return partial(token_ms, model, 33000), partial(token_ms, model, 128)


def one_long_request() -> tuple[Timer, Timer]:
    engine = Engine(qwen_shaped(), max_running=64, memory_bytes=3 * 2**30, prefix_cache_bytes=0)
    return partial(engine_step_ms, engine, 32768), partial(engine_step_ms, engine, 256)


def packed_documents() -> tuple[Timer, Timer]:
    model, cuts = qwen_shaped().train(), [0, *sorted(random.Random(0).sample(range(1, 8192), 31)), 8192]
    positions = torch.cat([torch.arange(end - start) for start, end in pairwise(cuts)])[None].to(model.device)
    return training_step(model, 1, 8192, position_ids=positions), training_step(model, 2, 4096)


def sliding_window() -> tuple[Timer, Timer]:
    return training_step(half_softmax(1024), 2, 8192), training_step(half_softmax(None), 2, 8192)


CASES = {
    "a token after 33,000, and after 128": long_history,
    "an engine step with one request of 32,768, and without": one_long_request,
    "a training step on 32 packed documents, and on 2 x 4,096 tokens": packed_documents,
    "a training step with a window of 1,024, and without": sliding_window,
}


def compare(timers: tuple[Timer, Timer]) -> str:
    for timer in timers:
        timer()
    case, baseline = (timer() for timer in timers)
    return f"{case:.3f} ms, {baseline:.3f} ms: {case / baseline:.2f}×"


if __name__ == "__main__":
    print(describe("cuda"))
    for name, build in CASES.items():
        print(f"{name}: {compare(build())}", flush=True)
        gc.collect()
