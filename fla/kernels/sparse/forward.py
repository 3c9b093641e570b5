"""Attention to chosen blocks. `log_sums` holds log2 of each query's softmax denominator, in an order of the route's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention.forward import launch_forward
from fla.kernels.attention.indexing import LOWEST, load_rows, store_rows
from fla.kernels.attention.problem import paging
from fla.kernels.common.gates import LOG2_E
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.sparse.buckets import sort_into_buckets, table_of_bits
from fla.kernels.sparse.pages import key_places
from fla.kernels.sparse.problem import SparseProblem
from fla.kernels.sparse.walk import SIZES, count_programs, listed_keys, locate_work

_KEYS_IN_PART = 128  # of a list that is split to fill the GPU
_MOST_PARTS = 16
_MERGED_VALUES = 2048  # by one program


@triton.jit(do_not_specialize=[*SIZES, "table_stride", "pages", "page_size", "columns"])
def sparse_forward(
    q, k, v, indices, order, starts, cu_queries, cu_keys, lengths, page_table, o, log_sums,
    k_entry, k_token, k_head, v_entry, v_token, v_head, table_stride, pages, page_size, columns,
    scale, sequences, slots, query_tokens, key_tokens, key_slots, pairs,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    CHOOSERS: tl.constexpr, TEAM: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Writes one part of `o` [tokens, H, PARTS, V] and of `log_sums` [tokens, H, PARTS]."""
    has_work, row, exists, position, part, entry, column, kv_head, choices, begin, end = locate_work(
        indices, order, starts, cu_queries, cu_keys, lengths, sequences, slots, query_tokens, key_tokens, key_slots,
        pairs, H, GROUP, CHOOSERS, TEAM, COUNT, SIZE, PARTS, ROWS, KEYS,
    )  # fmt: skip
    if not has_work:
        return
    q_tile = load_rows(q + row * K, exists, K, K_TILE)
    k += kv_head * k_head
    v += kv_head * v_head
    peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    sums, lacks_page = tl.zeros([ROWS, V_TILE], tl.float32), tl.zeros([KEYS], tl.int1)
    for start in range(begin, end, KEYS):
        key, is_read, visible = listed_keys(order, choices, start, end, position, SIZE, KEYS)
        holder, place, is_lost = key_places(page_table, entry, column, key, is_read, table_stride, pages, page_size,
                                            columns)  # fmt: skip
        lacks_page |= is_lost
        k_tile = load_rows(k + holder * k_entry + place * k_token, is_read, K, K_TILE)
        logits = tl.where(visible, tl.dot(q_tile, tl.trans(k_tile)) * (scale * LOG2_E), float("-inf"))
        top = tl.maximum(peak, tl.max(logits, 1))
        weights, shrink = tl.exp2(logits - top[:, None]), tl.exp2(peak - top)
        peak, total = top, total * shrink + tl.sum(weights, 1)
        v_tile = load_rows(v + holder * v_entry + place * v_token, is_read, V, V_TILE)
        sums = tl.dot(weights.to(v_tile.dtype), v_tile, sums * shrink[:, None])
    if page_table is not None:
        is_bad = (tl.load(lengths + entry) > key_tokens) | (tl.max(lacks_page.to(tl.int32), 0) > 0)
        total = tl.where(is_bad, float("nan"), total)
    total = tl.where(total == 0, 1.0, total)
    store_rows(o + (row * PARTS + part) * V, sums * (1 / total)[:, None], exists, V)
    tl.store(log_sums + row * PARTS + part, peak + tl.log2(total), exists)


@triton.jit(do_not_specialize=["rows"])
def sparse_merge(
    parts, part_sums, o, log_sums, rows,
    V: tl.constexpr, V_TILE: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Joins the parts of each query and head. A part that nothing wrote has a sum of -inf."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists = row < rows
    peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, V_TILE], tl.float32)
    for part in tl.static_range(PARTS):
        log_sum = tl.load(part_sums + row * PARTS + part, exists, float("-inf"))
        tile = load_rows(parts + (row * PARTS + part) * V, log_sum != float("-inf"), V, V_TILE)
        top = tl.maximum(peak, log_sum)
        weight, shrink = tl.exp2(log_sum - top), tl.exp2(peak - top)
        peak, total = top, total * shrink + weight
        sums = sums * shrink[:, None] + weight[:, None] * tile.to(tl.float32)
    total = tl.where(total == 0, 1.0, total)
    store_rows(o + row * V, sums * (1 / total)[:, None], exists, V)
    tl.store(log_sums + row, peak + tl.log2(total), exists)


def _count_parts(x: SparseProblem) -> int:
    if x.route == "block":
        return x.count
    leaves_sms_idle = x.has_few_queries and x.all_queries * x.heads // x.team < 2 * x.gpu.sms
    return min(ceil_div(x.count * x.size, _KEYS_IN_PART), _MOST_PARTS) if leaves_sms_idle else 1


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    page_table: Tensor | None,
    scale: float,
    size: int,
    o: Tensor,
    log_sums: Tensor,
) -> None:
    x = SparseProblem(q, k, v, indices, cu_queries, cu_keys, lengths, page_table, scale, size)
    if x.route == "bits":
        x.chosen = table_of_bits(x)
        return launch_forward(x, None, o, log_sums)
    buckets = sort_into_buckets(x) if x.route == "block" else (None, None)
    tile, parts, rows = x.query_tile(is_backward=False), _count_parts(x), log_sums.numel()
    is_merged = parts > 1 or x.route == "block"
    outputs = o, log_sums
    if is_merged:
        outputs = o.new_empty(rows, parts, x.value_width), log_sums.new_full((rows, parts), -torch.inf)
    slots, programs = count_programs(x, tile, parts)
    launch(
        sparse_forward, programs,
        x.q, x.k, x.v, x.indices, *buckets, *x.layout, x.page_table, *outputs, *x.strides, *paging(k, x.page_table),
        *x.list_sizes(slots), **x.list_constants, PARTS=parts, ROWS=tile.rows, KEYS=tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if is_merged:
        width = power_of_two(x.value_width)
        launch(
            sparse_merge, ceil_div(rows, _MERGED_VALUES // width), *outputs, o, log_sums, rows,
            V=x.value_width, V_TILE=width, PARTS=parts, ROWS=_MERGED_VALUES // width,
        )  # fmt: skip
