"""`generate`'s loop at batch 1, with and without drafts, on a GPU: `python -m benchmarks.generation`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch

from benchmarks.hybrid import VOCABULARY, qwen_shaped, seconds
from benchmarks.meters import describe

PROMPT, NEW = 288, 256
LOOKUP = {"prompt_lookup_num_tokens": 4}
CASES: dict[str, dict[str, Any]] = {
    "four wrong drafts a step": LOOKUP,
    "top-k 20 and top-p 0.8": {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "a returned cache and a stop token": {"return_dict_in_generate": True, "min_new_tokens": NEW // 2},
    "transformers' loop": {"stopping_criteria": [lambda ids, scores: ids.new_zeros(len(ids), dtype=torch.bool)]},
}


@contextmanager
def repeating(model: Any) -> Iterator[None]:
    """Mutes the layers, so that the tied head repeats the last token and every lookup is right. The work stays."""
    weights = [x.data for name, x in model.named_parameters() if name.endswith(("o_proj.weight", "down_proj.weight"))]
    for x in weights:
        x.mul_(2.0**-20)
    yield
    for x in weights:
        x.mul_(2.0**20)


def milliseconds(model: Any, new: int = NEW, **options: Any) -> tuple[float, float]:
    """A token's time, from the difference of two calls, and that of the whole shorter call."""
    prompt = torch.randint(3, VOCABULARY, (1, PROMPT), device="cuda")

    def generate(count: int) -> None:
        settings = {"do_sample": False, "min_new_tokens": count} | options
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, pad_token_id=0, **settings)

    times = []
    for count in (new // 2, new):
        generate(count)
        times.append(1e3 * median(seconds(partial(generate, count)) for _ in range(3)))
    return (times[1] - times[0]) / (new // 2), times[0]


def lines(model: Any) -> Iterator[str]:
    plain, whole = milliseconds(model)
    yield f"greedy: {plain:.3f} ms a token; {whole:.0f} ms for the prompt and {NEW // 2} tokens"
    with repeating(model):
        token, call = milliseconds(model, **LOOKUP)
    yield f"four right drafts a step: {token:.3f} ms, {plain / token:.2f}× as fast; {whole / call:.2f}× with the prompt"
    for name, options in CASES.items():
        token, call = milliseconds(model, **options)
        yield f"{name}: {token:.3f} ms, {token / plain:.2f}× as long; {call / whole:.2f}× with the prompt"


if __name__ == "__main__":
    print(describe("cuda"))
    for line in lines(qwen_shaped()):
        print(line, flush=True)
