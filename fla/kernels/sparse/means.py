"""The mean of each complete block of `size` tokens, and attention to such means.

Means are [entries, columns // size + 1, heads, width]. Those of a sequence that starts at column s lie from row
`s // size` on, so sequences never overlap. Pages count as entries that are padded on the left to the table's room.
"""

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention.backward import launch_gradients
from fla.kernels.attention.forward import launch_forward
from fla.kernels.attention.indexing import load_rows, locate_keys, store_rows
from fla.kernels.attention.problem import Problem, paging
from fla.kernels.common.launch import launch, power_of_two
from fla.kernels.common.rowwise import dense
from fla.kernels.common.varlen import count_slots, locate_chunk
from fla.kernels.sparse.pages import key_places

_TILE_VALUES = 4096


@triton.jit
def _locate_block(cu_keys, lengths, sequences, key_tokens, H: tl.constexpr, SIZE: tl.constexpr):
    """The program's head, its sequence's entry and column, its first position, and its mean's row, or -1 for none."""
    head = tl.program_id(0) % H
    sequence, _, before, remaining = locate_chunk(cu_keys, tl.program_id(0) // H, sequences, key_tokens, SIZE)
    entry, column, count = locate_keys(cu_keys, lengths, None, sequence, key_tokens)
    row = (entry * (key_tokens // SIZE + 1) + (column + before) // SIZE) * H + head
    return head, entry, column, before, tl.where((remaining > 0) & (before + SIZE <= count), row, -1)


@triton.jit(do_not_specialize=["table_stride", "pages", "page_size", "columns", "sequences", "key_tokens"])
def average_blocks(
    x, cu_keys, lengths, page_table, means, x_entry, x_token, x_head, table_stride, pages, page_size, columns,
    sequences, key_tokens,
    H: tl.constexpr, D: tl.constexpr, D_TILE: tl.constexpr, SIZE: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    head, entry, column, before, row = _locate_block(cu_keys, lengths, sequences, key_tokens, H, SIZE)
    if row < 0:
        return
    sums = tl.zeros([TOKENS, D_TILE], tl.float32)
    for start in range(0, SIZE, TOKENS):
        token = start + tl.arange(0, TOKENS)
        holder, place, is_lost = key_places(page_table, entry, column, before + token, token < SIZE, table_stride,
                                            pages, page_size, columns)  # fmt: skip
        rows = x + holder * x_entry + place * x_token + head.to(tl.int64) * x_head
        sums += tl.where(is_lost[:, None], float("nan"), load_rows(rows, token < SIZE, D, D_TILE).to(tl.float32))
    channel = tl.arange(0, D_TILE)
    tl.store(means + row * D + channel, tl.sum(sums, 0) / SIZE, channel < D)


@triton.jit(do_not_specialize=["sequences", "key_tokens"])
def spread_over_blocks(
    d_means, cu_keys, lengths, dx, sequences, key_tokens,
    H: tl.constexpr, D: tl.constexpr, D_TILE: tl.constexpr, SIZE: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    head, entry, column, before, row = _locate_block(cu_keys, lengths, sequences, key_tokens, H, SIZE)
    if row < 0:
        return
    channel = tl.arange(0, D_TILE)
    share = tl.broadcast_to(tl.load(d_means + row * D + channel, channel < D, 0.0)[None, :] / SIZE, [TOKENS, D_TILE])
    for start in range(0, SIZE, TOKENS):
        token = start + tl.arange(0, TOKENS)
        store_rows(dx + ((entry * key_tokens + column + before + token) * H + head) * D, share, token < SIZE, D)


def _constants(x: Tensor, size: int) -> dict[str, int]:
    width = power_of_two(x.shape[3])
    tokens = max(min(power_of_two(size), _TILE_VALUES // width), 1)
    return {"H": x.shape[2], "D": x.shape[3], "D_TILE": width, "SIZE": size, "TOKENS": tokens, "num_stages": 1}


def average(
    x: Tensor, cu_keys: Tensor | None, lengths: Tensor | None, page_table: Tensor | None, size: int, means: Tensor
) -> None:
    x, page_table = x if x.stride(3) == 1 else x.contiguous(), dense(page_table)
    key_tokens = x.shape[1] * (1 if page_table is None else page_table.shape[1])
    sequences = len(means) if cu_keys is None else len(cu_keys) - 1
    launch(
        average_blocks, count_slots(len(means), key_tokens, cu_keys, size) * x.shape[2],
        x, dense(cu_keys), dense(lengths), page_table, means, *x.stride()[:3], *paging(x, page_table), sequences,
        key_tokens, **_constants(x, size),
    )  # fmt: skip


def spread(d_means: Tensor, x: Tensor, cu_keys: Tensor | None, lengths: Tensor | None, size: int, dx: Tensor) -> None:
    """The gradient of `average`, into a zeroed `dx`."""
    sequences = len(x) if cu_keys is None else len(cu_keys) - 1
    launch(
        spread_over_blocks, count_slots(len(x), x.shape[1], cu_keys, size) * x.shape[2],
        d_means.contiguous(), dense(cu_keys), dense(lengths), dx, sequences, x.shape[1], **_constants(x, size),
    )  # fmt: skip


def _problem(
    q: Tensor, k: Tensor, v: Tensor, layout: tuple[Tensor | None, ...], scale: float, size: int, key_tokens: int
) -> Problem:
    cu_queries, cu_keys, lengths = layout
    x = Problem(q, k, v, None, cu_queries, cu_keys, lengths, None, scale, None, True)
    x.pool, x.key_tokens = size, key_tokens
    return x


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    size: int,
    key_tokens: int,
    o: Tensor,
    log_sums: Tensor,
) -> None:
    """Attention to the means `k` and `v` of the blocks that end at or before each query."""
    launch_forward(_problem(q, k, v, (cu_queries, cu_keys, lengths), scale, size, key_tokens), None, o, log_sums)


def attend_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    o: Tensor,
    log_sums: Tensor,
    do: Tensor,
    scale: float,
    size: int,
    key_tokens: int,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
) -> None:
    x = _problem(q, k, v, (cu_queries, cu_keys, lengths), scale, size, key_tokens)
    launch_gradients(x, o, log_sums, do, dq, dk, dv, log_sums.new_empty(log_sums.shape), log_sums.new_empty(0))
