"""The grid that these kernels share: a program takes one head of one block of a sequence's positions.

Positions count from a sequence's first real key, and those from `past` to `count` have queries. Position p is token
`first_key + p` of the keys and `first_query + p` of the queries. A program's `cell` indexes workspaces, in which the
blocks of one sequence and head are neighbours. Nothing is written for padding.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention.indexing import load_rows, locate_keys, locate_queries, store_rows
from fla.kernels.attention.problem import Problem
from fla.kernels.attention.tiles import padded
from fla.kernels.common.launch import launch
from fla.kernels.common.varlen import count_slots, locate_chunk

BLOCK = tl.constexpr(64)
SIZES = ["sequences", "row_slots", "query_tokens", "key_tokens", "all_queries", "all_keys", "window"]
_SECTION = tl.constexpr(32)  # heads that run side by side: enough to balance the SMs, few enough to share the L2 cache
_SPARE_BYTES = 3 * 1024  # of shared memory, for barriers and reductions


class Blocks(Problem):
    """A causal call on contiguous, unpaged keys."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: tuple[Tensor | None, Tensor | None, Tensor | None],
        scale: float,
        window: int | None = None,
    ) -> None:
        super().__init__(q, k.contiguous(), v.contiguous(), None, *layout, None, scale, window, True)
        self.key_tile, self.value_tile = padded(self.key_width), padded(self.value_width)
        self.is_wide = max(self.key_tile, self.value_tile) > 64
        self.row_slots = count_slots(1, k.shape[1], layout[1], BLOCK.value)
        self.cells = self.heads * len(k) * self.row_slots

    def workspace(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.q.new_empty(shape, dtype=dtype)

    def pipelined(self, held_width: int, streamed_width: int = 0, three_to_an_sm: bool = False) -> dict[str, int]:
        """Launch options for a loop over blocks.

        Args:
            held_width: The channels of the tiles that stay in shared memory.
            streamed_width: Those of the tiles that pass through it. By default, of the keys and values.
            three_to_an_sm: Whether Hopper runs narrow heads faster with registers for three programs.
        """
        channels = (self.gpu.shared_bytes - _SPARE_BYTES) // (BLOCK.value * self.q.element_size())
        fitting = (channels - held_width) // (streamed_width or self.key_tile + self.value_tile)
        if self.gpu.arch != 90 or self.is_wide:
            return {"num_stages": max(min(fitting, 2), 1)}
        return {"num_stages": 3, "maxnreg": 168} if three_to_an_sm else {"num_stages": 3}

    def launch(self, kernel: Any, *arguments: Any, **options: Any) -> None:
        """Runs a kernel whose parameters are `arguments`, the layout, the scale, `SIZES` and the widths."""
        launch(
            kernel, self.cells, *arguments, *self.layout, self.scale, self.sequences, self.row_slots, self.q.shape[1],
            self.k.shape[1], self.all_queries, self.all_keys, self.window, H=self.heads, GROUP=self.group,
            K=self.key_width, V=self.value_width, K_TILE=self.key_tile, V_TILE=self.value_tile, **options,
        )  # fmt: skip


@triton.jit
def locate_block(
    program, cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens,
    H: tl.constexpr, LATE_FIRST: tl.constexpr,
):  # fmt: skip
    """Returns head, cell, first_key, first_query, past, count and the block's start, which is past `count` if empty."""
    first_lane, rank = program // (_SECTION * row_slots) * _SECTION, program % (_SECTION * row_slots)
    width = tl.minimum(tl.num_programs(0) // row_slots - first_lane, _SECTION)
    lane, place = first_lane + rank % width, rank // width
    if LATE_FIRST:
        place = row_slots - 1 - place
    sequence, _, start, remaining = locate_chunk(cu_keys, lane // H * row_slots + place, sequences, key_tokens, BLOCK)
    first_query, queries = locate_queries(cu_queries, sequence, query_tokens)
    entry, column, count = locate_keys(cu_keys, lengths, None, sequence, key_tokens)
    cell, past = lane.to(tl.int64) * row_slots + place, count - queries
    start = tl.where(remaining > 0, start, count)
    return lane % H, cell, entry * key_tokens + column, first_query - past, tl.maximum(past, 0), count, start


@triton.jit
def has_queries(start, past, count):
    return tl.maximum(start, past) < tl.minimum(start + BLOCK, count)


@triton.jit
def oldest_block(start, past, count, window):
    """The first block that the queries of the block at `start` see. That is their own if there are none."""
    return tl.where(has_queries(start, past, count), tl.maximum(start - window + 1, 0), start) // BLOCK


@triton.jit
def blocks_of_readers(start, past, count, window):
    """The range of later blocks whose queries see the keys of the block at `start`."""
    return tl.maximum(start + BLOCK, past) // BLOCK, tl.cdiv(tl.minimum(start + BLOCK - 1 + window, count), BLOCK)


@triton.jit
def load_tokens(x, token, head, exists, HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """One head of a [tokens, HEADS, WIDTH] tensor from `token` (int64) on, with a row for each of `exists`."""
    first = x + (token * HEADS + head) * WIDTH
    return load_rows(first + tl.arange(0, exists.shape[0]) * (HEADS * WIDTH), exists, WIDTH, TILE)


@triton.jit
def store_tokens(x, tile, token, head, exists, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    first = x + (token * HEADS + head) * WIDTH
    store_rows(first + tl.arange(0, exists.shape[0]) * (HEADS * WIDTH), tile, exists, WIDTH)


@triton.jit
def matrix_at(workspace, index, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Pointers to entry `index` (int64) of a [·, ROWS, COLUMNS] workspace."""
    return workspace + index * (ROWS * COLUMNS) + (tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS))


@triton.jit
def vector_at(workspace, cell, index, VECTORS: tl.constexpr):
    """Pointers to one vector of a [cells, VECTORS, BLOCK] workspace."""
    return workspace + (cell * VECTORS + index) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def last_dot(a, b, total):
    """total + a b, as the last matmul of a pass through a loop. The casts compile to nothing, but make Triton wait.

    It would otherwise let the matmul run on into the next pass, and ptxas then often serialises all of the kernel's.
    """
    return tl.dot(a.to(b.dtype), b, total).to(tl.int32, bitcast=True).to(tl.float32, bitcast=True)


@triton.jit
def row_dots(a, b):
    return tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)


@triton.jit
def softmax_step(logits, peak, total, offset=None):
    """Returns a tile's weights, the factor of the earlier sums, and the new running maximum and denominator.

    `offset` counts as added to each row of logits.
    """
    top = tl.maximum(peak, tl.max(logits, 1) if offset is None else tl.max(logits, 1) + offset)
    weights, shrink = tl.exp2(logits - (top if offset is None else top - offset)[:, None]), tl.exp2(peak - top)
    return weights, shrink, top, total * shrink + tl.sum(weights, 1)
