"""The gated delta rule's forward pass on unit q and k, in a CUDA graph, as a serving engine runs a prompt.

The worker that has `FLASHINFER_SWITCH` in its environment times FlashInfer. Any other times its `fla`.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.meters import graph_ms
from benchmarks.pool import FLASHINFER_SWITCH, Row
from fla import ops

SHAPES = {  # batch, length, key heads, value heads
    "8 × 4096, 16 heads": (8, 4096, 16, 16),
    "8 × 4096, 16 / 32 heads": (8, 4096, 16, 32),
    "32 × 1024, 16 heads": (32, 1024, 16, 16),
}
HEAD_SIZE = 128
CALLS = 10  # in a graph
TOLERANCE = 2e-2  # between two results in bfloat16, as a relative L2 distance
Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
Forward = Callable[[], Tensor]


def draw(shape: tuple[int, int, int, int], device: str) -> Inputs:
    """q, k, v, the log decays and beta."""
    batch, length, heads, value_heads = shape
    torch.manual_seed(0)
    normal = partial(torch.randn, batch, length, device=device)
    q, k = F.normalize(normal(heads, 2, HEAD_SIZE), dim=-1).bfloat16().unbind(3)
    v, g = normal(value_heads, HEAD_SIZE).bfloat16(), F.logsigmoid(normal(value_heads)) / 16
    return q.contiguous(), k.contiguous(), v, g, normal(value_heads).sigmoid()


def with_fla(inputs: Inputs) -> Forward:
    return lambda: ops.chunk_gated_delta_rule(*inputs, output_final_state=True)[0]


def with_flashinfer(inputs: Inputs) -> Forward:
    """It takes packed tokens, and decays in place of their logs. Those are made outside the timed call."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    batch, length, value_heads, _ = inputs[2].shape
    q, k, v, g, beta = (x.flatten(0, 1) for x in inputs)
    bounds = torch.arange(batch + 1, device=q.device) * length
    state = g.new_empty(batch, value_heads, HEAD_SIZE, HEAD_SIZE)
    options = {"output_final_state": True, "cu_seqlens": bounds, "output_state": state}
    call = partial(chunk_gated_delta_rule, q, k, v, g.exp(), beta, **options)
    return lambda: call()[0].view_as(inputs[2])


def check_agreement(theirs: Forward, ours: Forward) -> float:
    """Returns the relative distance between the outputs."""
    found, wanted = theirs().float(), ours().float()
    distance = float((found - wanted).norm() / wanted.norm())
    if not distance <= TOLERANCE:
        raise RuntimeError(f"FlashInfer's output differs from ours by {distance:.1e} of its norm, so it is not timed")
    return distance


@torch.no_grad()
def measure(shape: tuple[int, int, int, int]) -> Row:
    inputs, row = draw(shape, "cuda"), {}
    forward = with_fla(inputs)
    if FLASHINFER_SWITCH in os.environ:
        forward, ours = with_flashinfer(inputs), forward
        row["distance from ours"] = check_agreement(forward, ours)

    def repeat() -> None:
        for _ in range(CALLS):
            forward()

    return {"forward ms": graph_ms(repeat) / CALLS} | row


def prefill() -> Iterator[tuple[str, Callable[[], Row]]]:
    return ((name, partial(measure, shape)) for name, shape in SHAPES.items())
