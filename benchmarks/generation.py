"""`generate` on the model of `benchmarks.hybrid`, on a GPU: `python -m benchmarks.generation`.

It prints JSON lines, which `python -m benchmarks.results` reads.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks.hybrid import VOCABULARY, Result, print_results, qwen_shaped, seconds
from benchmarks.meters import floor_ms

PROMPT, NEW = 288, 128
LOOKUP = {"prompt_lookup_num_tokens": 4}
GREEDY, RIGHT_DRAFTS = "Greedy", "Prompt lookup, four drafts a step, all right"
CALLS: dict[str, dict[str, Any]] = {
    GREEDY: {},
    "`top_k=20, top_p=0.8`": {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "A returned cache and a stop token": {"return_dict_in_generate": True, "min_new_tokens": 4},
    "transformers' loop around the graph": {
        "stopping_criteria": [lambda ids, scores: ids.new_zeros(len(ids), dtype=torch.bool)]
    },
    RIGHT_DRAFTS: LOOKUP,
    "The same, all wrong": LOOKUP,
}
BATCHES = {  # sequences, and tokens of each prompt
    "Batch 1": (1, 128),
    "Batch 8": (8, 128),
    "Batch 64": (64, 128),
    "Batch 1, after 33,000 tokens": (1, 33000),
    "Batch 16, after 5,000 tokens": (16, 5000),
}


class Times(NamedTuple):
    """Milliseconds for a token, from the difference of two calls, and for the whole call of `NEW` tokens."""

    token: float
    call: float


@contextmanager
def repeating(model: Any) -> Iterator[None]:
    """Mutes the layers, so that the tied head repeats the last token and every lookup is right. The work stays."""
    weights = [x.data for name, x in model.named_parameters() if name.endswith(("o_proj.weight", "down_proj.weight"))]
    for x in weights:
        x.mul_(2.0**-20)
    yield
    for x in weights:
        x.mul_(2.0**20)


def milliseconds(model: Any, rows: int = 1, length: int = PROMPT, repeats: int = 3, **options: Any) -> Times:
    prompt = torch.randint(3, VOCABULARY, (rows, length), device=model.device)

    def generate(count: int) -> None:
        settings = {"do_sample": False, "min_new_tokens": count} | options
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, pad_token_id=0, **settings)

    times = []
    for count in (8, NEW):
        generate(count)
        times.append(1e3 * median(seconds(partial(generate, count)) for _ in range(repeats)))
    return Times((times[1] - times[0]) / (NEW - 8), times[1])


def bytes_a_step(model: Any, rows: int, history: int) -> int:
    """The weights and the KV cache are read. The float32 states are read and written."""
    config = model.config
    softmax_layers = len(config.attn["layers"])
    states = (config.num_hidden_layers - softmax_layers) * config.num_heads * config.head_dim**2 * 4
    token = softmax_layers * 2 * config.attn["num_kv_heads"] * config.attn_options[0]["head_dim"] * model.dtype.itemsize
    return sum(x.nbytes for x in model.parameters()) + rows * (2 * states + history * token)


def calls(model: Any, repeats: int = 3) -> Iterator[Result]:
    """One sequence, with each kind of loop."""
    times = {}
    for case, options in CALLS.items():
        with repeating(model) if case == RIGHT_DRAFTS else nullcontext():
            times[case] = milliseconds(model, repeats=repeats, **options)
        token, call = times[case]
        figures = {"ms a token": token, "Whole call, ms": call, "Over the first row's": call / times[GREEDY].call}
        yield {"suite": "generation", "case": case} | figures


def batches(model: Any, repeats: int = 3) -> Iterator[Result]:
    """Greedy decoding, beside the time to move its bytes."""
    for case, (rows, length) in BATCHES.items():
        token = milliseconds(model, rows, length, repeats).token
        share = floor_ms(bytes_a_step(model, rows, length + NEW // 2)) / token
        yield {"suite": "qwen3.5 decoding", "case": case, "ms a token": token, "Share of the limit": f"{share:.0%}"}


if __name__ == "__main__":
    model = qwen_shaped()
    print_results(chain(calls(model), batches(model)))
