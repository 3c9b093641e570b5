"""A model with the shape of Qwen3.5-0.8B and random weights, and a mixed load of requests for it."""

import json
import random
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from benchmarks.meters import describe
from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM

Requests = list[dict[str, Any]]
Result = dict[str, Any]  # a suite, a case and its figures
VOCABULARY = 248320


def qwen_shaped(layers: int = 24) -> Any:
    """On the GPU, in bfloat16. Every fourth layer is softmax attention."""
    attention = {"head_dim": 256, "rotary_dim": 64, "qk_norm": True, "qk_norm_kind": "zero_centered"}
    config = GatedDeltaNetConfig(
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=layers,
        vocab_size=VOCABULARY,
        tie_word_embeddings=True,
        num_heads=16,
        head_dim=128,
        expand_v=1,
        zero_centered_norm=True,
        max_position_embeddings=262144,
        attn={"layers": list(range(3, layers, 4)), "num_heads": 8, "num_kv_heads": 2},
        attn_options=[attention | {"use_output_gate": True}],
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return GatedDeltaNetForCausalLM(config).to(torch.bfloat16).eval()


def mixed(
    count: int = 256,
    lengths: tuple[int, int] = (32, 4096),
    new: tuple[int, int] = (16, 512),
    vocabulary: int = VOCABULARY,
) -> Requests:
    """The lengths of prompts and replies are uniform, and the same in each call. The tokens are new."""
    pick = random.Random(0).randint
    sizes = [(pick(*lengths), pick(*new)) for _ in range(count)]
    return [
        {"prompt": torch.randint(3, vocabulary, (length,)).tolist(), "max_new_tokens": reply, "ignore_eos": True}
        for length, reply in sizes
    ]


def seconds(work: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def print_results(results: Iterable[Result], device: str = "cuda") -> None:
    """As JSON lines for `python -m benchmarks.results`."""
    for result in results:
        rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in result.items()}
        print(json.dumps({"who": "ours", "device": describe(device)} | rounded), flush=True)
