"""One row for each op and set of options."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F

from fla import ops
from tests.ops.softmax import reference

H, H_KV, K, V = 4, 2, 8, 6


@dataclass
class Case:
    name: str
    op: Callable
    reference: Callable
    more: str = ""  # the tensors after q, k and v: `argument`, or `argument:kind`
    options: dict = field(default_factory=dict)
    history: bool = True  # it takes fewer queries than keys

    def inputs(self, rows, length):
        def draw(*shape):
            return torch.randn(rows, length, *shape, dtype=torch.float64)

        kinds = {
            "q": lambda: draw(H, K),
            "k": lambda: draw(H_KV, K),
            "v": lambda: draw(H_KV, V),
            "r": lambda: draw(H, K) / 3,
            "g": lambda: F.logsigmoid(draw(H) + 2),
            "channels": lambda: F.logsigmoid(draw(H, K) + 2),
            "w": lambda: F.normalize(draw(H_KV, K), dim=-1),
            "reflection": lambda: 2 * draw(H_KV).sigmoid(),
            "gate": lambda: draw(H).sigmoid(),
            "q_idx": lambda: draw(3, 5),
            "k_idx": lambda: draw(5),
            "w_idx": lambda: draw(3),
            "indices": lambda: torch.randint(-2, 20, (rows, length, 6)),
            "block_indices": lambda: torch.randint(-1, 8, (rows, length, H_KV, 4)),
            "block_counts": lambda: torch.randint(3, 6, (rows, length, H_KV)),
            "leading": lambda: torch.randint(0, 5, (rows, length, H_KV)),
            "sink_bias": lambda: torch.randn(H, dtype=torch.float64),
        }
        return {entry.split(":")[0]: kinds[entry.split(":")[-1]]() for entry in f"q k v {self.more}".split()}

    def run(self, given, **keywords):
        return tensors(self.op(**given, **self.options | keywords))

    def expected(self, given, spans):
        """Each result's tokens, for the sequences (row, start, end) one after the other."""
        parts = [
            tensors(self.reference(**cut(given, (row, slice(start, end))), **self.options))
            for row, start, end in spans
            if end > start
        ]
        return [torch.cat(results) for results in zip(*parts, strict=True)]


def tensors(result):
    return [x for x in (result if isinstance(result, tuple) else (result,)) if x is not None]


def cut(given, index):
    return {name: x if name == "sink_bias" else x[index] for name, x in given.items()}


GATES, BLOCKS = "g_cmp:gate g_slc:gate g_swa:gate", {"block_size": 4, "window_size": 7}
moba = partial(ops.parallel_moba, cu_seqlens=None, max_seqlen=None)
CASES = [
    Case("attn", ops.parallel_attn, reference.attn, "", {"scale": 0.3}),
    Case("attn-window", ops.parallel_attn, reference.attn, "", {"window_size": 5, "scale": 0.3}),
    Case("attn-sink", ops.parallel_attn, reference.attn, "sink_bias"),
    Case("attn-all", ops.parallel_attn, reference.attn, "g sink_bias", {"window_size": 21, "scale": 0.3}),
    Case("forgetting", ops.parallel_forgetting_attn, reference.attn, "g"),
    Case("path", ops.parallel_path_attn, reference.path, "w beta:reflection g", {"scale": 0.3}),
    Case("path-keys", ops.parallel_path_attn, reference.path, "w beta:reflection", {"use_cache": True}, False),
    Case("nsa", ops.parallel_nsa, reference.nsa, GATES, BLOCKS | {"block_counts": 5, "scale": 0.3}),
    Case("nsa-quotas", ops.parallel_nsa, reference.nsa, "g_cmp:gate block_counts", {"block_size": 4}),
    Case("nsa-given", ops.parallel_nsa, reference.nsa, "block_indices", {"block_size": 3, "block_counts": 2}),
    Case("nsa-leading", ops.parallel_nsa, reference.nsa, f"{GATES} block_indices block_counts:leading", BLOCKS),
    Case("moba", moba, reference.moba, "", {"chunk_size": 5, "topk": 3}),
    Case("moba-own", moba, reference.moba, "", {"chunk_size": 5, "topk": 1}),
    Case("dsa", ops.naive_dsa, reference.dsa, "q_idx k_idx w_idx", {"topk": 6, "scale": 0.3}, False),
    Case("dsa-given", ops.naive_dsa, reference.dsa, "q_idx k_idx indices", {}, False),
    Case("deltaformer", ops.deltaformer_attn, reference.deltaformer, "beta:gate", {"C": 16}, False),
    Case("deltaformer-whole", ops.deltaformer_attn, reference.deltaformer, "", {"C": 11}, False),
    Case("wall", ops.parallel_wall_attn, reference.wall, "g:channels"),
    Case(
        "wall-all",
        ops.parallel_wall_attn,
        reference.wall,
        "g:channels g_scalar:g sink_bias",
        {"window_size": 21, "scale": 0.3},
    ),
    Case("parallax", ops.parallel_parallax, reference.parallax, "r"),
    Case("parallax-window", ops.parallel_parallax, reference.parallax, "r", {"window_size": 5, "scale": 0.3}),
    Case("stick", ops.parallel_stickbreaking_attn, reference.stickbreaking),
    Case(
        "stick-own", ops.parallel_stickbreaking_attn, reference.stickbreaking, "", {"attend_current": True, "scale": 1}
    ),
]
BY_NAME = {case.name: case for case in CASES}
