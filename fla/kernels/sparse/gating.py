"""NSA's sum of up to three attentions, each times a gate for its token and head, in one pass.

A branch may be None, and so may its gate, which is then 1. The tokens after the last packed sequence may have any gate.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention.indexing import load_rows, store_rows
from fla.kernels.common.launch import ceil_div, launch, power_of_two

_TILE_VALUES = 4096


@triton.jit
def _locate_rows(cu_queries, sequences, rows, H: tl.constexpr, ROWS: tl.constexpr):
    """The program's rows, whether each exists, and whether it lies in a sequence."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_used = row < rows
    if cu_queries is not None:
        is_used &= row // H < tl.load(cu_queries + sequences)
    return row, row < rows, is_used


@triton.jit
def _gated(tile, gate, row, is_used):
    if gate is not None:
        tile *= tl.load(gate + row, is_used, 0.0).to(tl.float32)[:, None]
    return tile


@triton.jit
def _add_branch(total, branch, gate, row, is_used, V: tl.constexpr):
    if branch is not None:
        total += _gated(load_rows(branch + row * V, is_used, V, total.shape[1]).to(tl.float32), gate, row, is_used)
    return total


@triton.jit
def _store_gradients(do_tile, branch, gate, d_branch, d_gate, row, exists, is_used, V: tl.constexpr):
    if branch is not None:
        store_rows(d_branch + row * V, _gated(do_tile, gate, row, is_used), exists, V)
    if gate is not None:
        tile = load_rows(branch + row * V, is_used, V, do_tile.shape[1]).to(tl.float32)
        tl.store(d_gate + row, tl.sum(do_tile * tile, 1).to(d_gate.dtype.element_ty), exists)


@triton.jit(do_not_specialize=["sequences", "rows"])
def gated_sum(
    selected, compressed, windowed, g_slc, g_cmp, g_swa, cu_queries, o, sequences, rows,
    H: tl.constexpr, V: tl.constexpr, V_TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row, exists, is_used = _locate_rows(cu_queries, sequences, rows, H, ROWS)
    total = _add_branch(tl.zeros([ROWS, V_TILE], tl.float32), selected, g_slc, row, is_used, V)
    total = _add_branch(total, compressed, g_cmp, row, is_used, V)
    total = _add_branch(total, windowed, g_swa, row, is_used, V)
    store_rows(o + row * V, total, exists, V)


@triton.jit(do_not_specialize=["sequences", "rows"])
def gated_sum_gradients(
    do, cu_queries, selected, compressed, windowed, g_slc, g_cmp, g_swa,
    d_selected, d_compressed, d_windowed, dg_slc, dg_cmp, dg_swa, sequences, rows,
    H: tl.constexpr, V: tl.constexpr, V_TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row, exists, is_used = _locate_rows(cu_queries, sequences, rows, H, ROWS)
    do_tile = load_rows(do + row * V, is_used, V, V_TILE).to(tl.float32)
    _store_gradients(do_tile, selected, g_slc, d_selected, dg_slc, row, exists, is_used, V)
    _store_gradients(do_tile, compressed, g_cmp, d_compressed, dg_cmp, row, exists, is_used, V)
    _store_gradients(do_tile, windowed, g_swa, d_windowed, dg_swa, row, exists, is_used, V)


def _launch(kernel: Any, branch: Tensor, cu_queries: Tensor | None, *tensors: Tensor | None) -> None:
    rows, width = branch.shape[:3].numel(), power_of_two(branch.shape[3])
    launch(
        kernel, ceil_div(rows, _TILE_VALUES // width), *(None if x is None else x.contiguous() for x in tensors),
        0 if cu_queries is None else len(cu_queries) - 1, rows,
        H=branch.shape[2], V=branch.shape[3], V_TILE=width, ROWS=_TILE_VALUES // width,
    )  # fmt: skip


def forward(*tensors: Any) -> None:
    """Takes the tensors of `gated_sum`, in its order."""
    *_, cu_queries, o = tensors
    _launch(gated_sum, o, cu_queries, *tensors)


def backward(do: Tensor, cu_queries: Tensor | None, *tensors: Tensor | None) -> None:
    """Takes the tensors of `gated_sum_gradients`, in its order."""
    _launch(gated_sum_gradients, do, cu_queries, do, cu_queries, *tensors)
