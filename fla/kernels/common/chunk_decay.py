"""Per-chunk cumulative log decays and launch helpers, for Based, MesaNet and log-linear attention."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.gates import DECAY_FLOOR, LOG2_E
from fla.kernels.common.launch import launch, power_of_two
from fla.kernels.common.rowwise import dense
from fla.kernels.common.varlen import count_slots, locate_chunk

CHUNK = tl.constexpr(64)
RUNTIME = ["sequences", "length"]


def all_dense(*tensors: Tensor | None) -> list[Any]:
    return [dense(x) for x in tensors]


def tile_width(size: int) -> int:
    return max(64, power_of_two(size))


def extent(x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor | None, int, int]:
    """The arguments `cu_seqlens, sequences, length` of a kernel."""
    return (
        (None, len(x), x.shape[1]) if cu_seqlens is None else (cu_seqlens.contiguous(), len(cu_seqlens) - 1, x.shape[1])
    )


def running_decays(g: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """[slots, heads, 64]: the log2 decay summed from the start of each chunk. It stays level past a sequence's end."""
    slots, heads = count_slots(len(g), g.shape[1], cu_seqlens, CHUNK.value), g.shape[2]
    totals = g.new_empty(slots, heads, CHUNK.value, dtype=torch.float32)
    launch(sum_decays, slots * heads, g.contiguous(), totals, *extent(g, cu_seqlens), H=heads, num_warps=1)
    return totals


@triton.jit(do_not_specialize=RUNTIME)
def sum_decays(g, totals, cu_seqlens, sequences, length, H: tl.constexpr):
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    steps = tl.load(g + (start + token) * H + cell % H, token < tokens, 0).to(tl.float32)
    steps = tl.where(steps < DECAY_FLOOR, DECAY_FLOOR, steps)
    tl.store(totals + cell.to(tl.int64) * CHUNK + token, tl.cumsum(steps * LOG2_E, 0))


@triton.jit
def load_decays(totals, cell):
    """A row of `running_decays`, and its last number."""
    row = totals + cell.to(tl.int64) * CHUNK
    return tl.load(row + tl.arange(0, CHUNK)), tl.load(row + CHUNK - 1)
