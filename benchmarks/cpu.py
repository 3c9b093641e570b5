"""`generate` on a CPU in float32: transformers' own classes beside `fla.from_transformers`, on the same weights.

python -m benchmarks.cpu                   # every type, at both sizes
python -m benchmarks.cpu mamba --size real --batch 4

It counts the CPU time of one thread, and the two models take turns, so other load on the machine matters little.
It prints JSON lines, which `python -m benchmarks.results` reads.
"""

import argparse
import json
import time
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer

import fla


def dense(hidden: int, mlp: int, heads: int, kv_heads: int, head_dim: int) -> dict[str, int]:
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return {"hidden_size": hidden, "intermediate_size": mlp, **attention}


def linear(key_heads: int, value_heads: int, head_dim: int) -> dict[str, int]:
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return {**heads, "linear_key_head_dim": head_dim, "linear_value_head_dim": head_dim}


def experts(count: int, top_k: int, width: int) -> dict[str, int]:
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    return {"num_experts": count, "num_experts_per_tok": top_k, **widths}


# At the small size Python's overhead decides. The real one has the layers of Qwen3-Next-80B (with 16 of its 512
# experts), Qwen3.5-0.8B, Mamba-370M and SmolLM2-360M. A small vocabulary keeps the head from hiding the layers.
SIZES = {
    "qwen3_next": {
        "small": dense(128, 256, 4, 2, 32) | linear(2, 4, 32) | experts(8, 2, 64),
        "real": dense(2048, 5120, 16, 2, 256) | linear(16, 32, 128) | experts(16, 10, 512),
    },
    "qwen3_5_text": {
        "small": dense(128, 256, 4, 2, 32) | linear(2, 4, 32),
        "real": dense(1024, 3584, 8, 2, 256) | linear(16, 16, 128),
    },
    "mamba": {"small": {"hidden_size": 128}, "real": {"hidden_size": 1024}},
    "llama": {"small": dense(128, 256, 4, 2, 32), "real": dense(960, 2560, 15, 5, 64)},
}
LAYERS, VOCABULARY = 4, 1024


class Times(NamedTuple):
    """Milliseconds to the first new token, and the median between the later ones."""

    prefill: float
    token: float


class Stopwatch(BaseStreamer):
    """Notes the CPU time at which `generate` hands over the prompt, and then each new token."""

    def __init__(self) -> None:
        self.ms: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.ms.append(1000 * time.process_time())

    def end(self) -> None:
        pass


def build(kind: str, size: str) -> tuple[Any, Any]:
    """Returns our model and transformers'."""
    torch.manual_seed(0)
    shared = {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "eos_token_id": None, "pad_token_id": None}
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shared, **SIZES[kind][size])).eval()
    return fla.from_transformers(theirs, share_weights=True).eval(), theirs


def generate(model: Any, ids: torch.Tensor, tokens: int) -> tuple[Times, torch.Tensor]:
    watch, start = Stopwatch(), 1000 * time.process_time()
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens + 1, do_sample=False, streamer=watch
    )
    steps = [later - earlier for earlier, later in zip(watch.ms[1:], watch.ms[2:], strict=False)]
    return Times(watch.ms[1] - start, median(steps)), output


def compare(models: tuple[Any, Any], ids: torch.Tensor, tokens: int, repeats: int) -> list[Times]:
    """The geometric mean of each model's runs, from whose ratio a drifting clock cancels. Raises if tokens differ."""
    for model in models:
        generate(model, ids[:, :8], 1)
    runs: list[list[Times]] = [[], []]
    for repeat in range(repeats):
        outputs = []
        for index in (0, 1) if repeat % 2 else (1, 0):
            times, output = generate(models[index], ids, tokens)
            runs[index].append(times)
            outputs.append(output)
        if not torch.equal(*outputs):
            raise RuntimeError("the two models generate different tokens")
    return [Times(*map(geometric_mean, zip(*times, strict=True))) for times in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=list(SIZES), help=f"among {', '.join(SIZES)}")
    parser.add_argument("--size", nargs="+", choices=("small", "real"), default=["small", "real"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=256, help="tokens of the prompt")
    parser.add_argument("--tokens", type=int, default=16, help="new tokens after the first")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if unknown := [kind for kind in args.types if kind not in SIZES]:
        parser.error(f"unknown types {unknown}: choose among {list(SIZES)}")
    if min(args.batch, args.prompt, args.tokens, args.repeats) < 1:
        parser.error("--batch, --prompt, --tokens and --repeats must be positive")
    torch.set_num_threads(1)
    device = f"One CPU thread, float32, torch {torch.__version__.split('+')[0]}"
    for size in args.size:
        for kind in args.types:
            models = build(kind, size)
            ids = torch.randint(VOCABULARY, (args.batch, args.prompt))
            case = f"{kind}, {size}, {args.batch} × {args.prompt}"
            means = compare(models, ids, args.tokens, args.repeats)
            for who, times in zip(("ours", "transformers"), means, strict=True):
                figures = {"prefill ms": round(times.prefill, 1), "ms a token": round(times.token, 2)}
                print(json.dumps({"suite": "cpu", "case": case, "who": who, "device": device} | figures), flush=True)


if __name__ == "__main__":
    main()
