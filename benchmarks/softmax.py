"""One shape for each softmax op: 2 × 4096 tokens and 16 heads of 64, in bfloat16. It runs on any `fla`.

`cases()[name]()` draws a row's inputs and returns its two passes: the forward alone, and with the backward.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.families import Draw, Passes, measure, op, passes


def parallel(name: str) -> Any:
    return op(name, f"parallel_{name}")


def nsa(d: Draw, window_size: int) -> Passes:
    """One key head, since flash-linear-attention needs groups of 16."""
    k, v = (x[:, :, :1].contiguous() for x in (d.k, d.v))
    gates = [d.fraction() for _ in range(3 if window_size else 2)]
    return passes(parallel("nsa"), d.q, k, v, *gates, block_counts=16, block_size=64, window_size=window_size)


def moba(d: Draw) -> Passes:
    rows, length = d.q.shape[:2]
    bounds = torch.arange(rows + 1, device=d.device, dtype=torch.int32) * length
    packed = (x.flatten(0, 1)[None] for x in d.qkv)
    return passes(parallel("moba"), *packed, cu_seqlens=bounds, max_seqlen=length, chunk_size=256, topk=4)


ROWS: dict[str, Callable[[Draw], Passes]] = {
    "attn": lambda d: passes(parallel("attn"), *d.qkv),
    "attn: window": lambda d: passes(parallel("attn"), *d.qkv, window_size=512),
    "forgetting_attn": lambda d: passes(parallel("forgetting_attn"), *d.qkv, d.g),
    "path_attn": lambda d: passes(parallel("path_attn"), *d.qkv, d.unit.float(), 2 * d.beta.float()),
    "nsa": partial(nsa, window_size=512),
    "nsa: no window": partial(nsa, window_size=0),
    "moba": moba,
    "dsa": lambda d: passes(op("dsa", "naive_dsa"), *d.qkv, q_idx=d.normal(d.K)[:, :, :4], k_idx=d.k[:, :, 0]),
    "deltaformer": lambda d: passes(op("deltaformer", "deltaformer_attn"), *d.qkv, d.beta),
    "wall_attn": lambda d: passes(parallel("wall_attn"), *d.qkv, d.gk / 16),
    "parallax": lambda d: passes(parallel("parallax"), d.q, d.normal(d.K) / d.K, d.k, d.v),
    "stickbreaking_attn": lambda d: passes(parallel("stickbreaking_attn"), *d.qkv),
    # Logits near -8 leave most of each stick, so no key can be skipped.
    "stickbreaking_attn: all keys": lambda d: passes(parallel("stickbreaking_attn"), d.q + 1, d.k - 1, d.v),
}


def cases(device: str = "cuda", **sizes: int) -> dict[str, Callable[[], Passes]]:
    def build(name: str) -> Passes:
        return ROWS[name](Draw(device, **{"B": 2, "K": 64, "V": 64} | sizes))

    return {name: partial(build, name) for name in ROWS}


def softmax() -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    return ((name, partial(measure, build)) for name, build in cases().items())
