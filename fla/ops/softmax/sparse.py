"""Sparse attention on the kernels of `fla.kernels.sparse`, as custom ops with their gradients.

A choice is int32 [B, T, choosers, count]. It lists blocks of `size` keys, counted from the start of the query's
sequence. No block occurs twice, and the blocks that the query can see come first; the rest is -1 or in the future.
The query heads are divided evenly among the choosers, of which there are 1, H_kv or H.

All functions take checked arguments that `supports` accepts, and none waits for the host.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.core.custom_op import KernelOp, save_inputs
from fla.ops.softmax.kv import KV, KVView, PackedKV, PagedKV
from fla.ops.softmax.sdpa import is_asked_for_math
from fla.ops.softmax.triton_backend import blank, layout_of
from fla.utils.hardware import uses_kernels

MOST_BLOCKS = 128  # that `choose_blocks` keeps in registers
_WIDEST = 256


def supports(*tensors: Tensor) -> bool:
    """Whether the kernels take these queries, keys and values."""
    first = tensors[0]
    if not uses_kernels(first) or first.dtype not in (torch.bfloat16, torch.float16) or is_asked_for_math(*tensors):
        return False
    return all(x.dtype == first.dtype and x.numel() > 0 and x.shape[-1] <= _WIDEST for x in tensors)


def key_tokens(kv: KV) -> int:
    """No sequence has more keys than this."""
    return kv.keys.shape[1] * (kv.page_table.shape[1] if isinstance(kv, PagedKV) else 1)


def as_choice(indices: Tensor, blocks: int) -> Tensor:
    """Any list of integers as a choice among that many blocks."""
    ascending = indices.long().where(indices >= 0, blocks).clamp_max(blocks).int().sort().values
    is_repeat = F.pad(ascending.diff() == 0, (1, 0))
    ascending = ascending.masked_fill(is_repeat, blocks).sort().values
    return ascending.where(ascending < blocks, -1)


def attend_to_blocks(q: Tensor, view: KVView, choice: Tensor, size: int, scale: float) -> Tensor:
    """Causal attention of q [B, T, H, K] to the chosen blocks. A query that sees no key gives 0."""
    return _FORWARD(q, view.kv.keys, view.kv.values, choice, *layout_of(view.kv, view.cu_seqlens), scale, size)[0]


def block_means(x: Tensor, kv: KV, size: int) -> Tensor:
    """float32 [entries, key_tokens // size + 1, heads, width]: the means of `x`, which is laid out like `kv.keys`."""
    return _MEANS(x, *layout_of(kv, None)[1:], size)


def block_starts(kv: KV, size: int) -> Tensor:
    """[entries or 1, rows]: for each row of `block_means` that is in use, the position of its block's first token."""
    row = torch.arange(key_tokens(kv) // size + 1, device=kv.keys.device)[None]
    if isinstance(kv, PackedKV):
        first_rows = kv.cu_seqlens[:-1].long() // size
        row = row - first_rows[torch.searchsorted(first_rows, row, right=True) - 1]
    elif kv.lengths is not None:
        row = row - (key_tokens(kv) - kv.lengths[:, None]).clamp_min(0) // size
    return size * row.clamp_min(0)


def attend_to_means(q: Tensor, view: KVView, mean_k: Tensor, mean_v: Tensor, size: int, scale: float) -> Tensor:
    """Attention to the `block_means` of the blocks that end at or before each query."""
    layout = layout_of(view.kv, view.cu_seqlens)[:3]
    return _ON_MEANS(q, mean_k.to(q.dtype), mean_v.to(q.dtype), *layout, scale, size, key_tokens(view.kv))[0]


def choose_blocks(q: Tensor, view: KVView, mean_k: Tensor, size: int, count: int, scale: float | None) -> Tensor:
    """The `count` best blocks up to each query's own, best first. Ties go to the older block.

    With a `scale` this is NSA's choice for each KV head: the first block, the last two, and then those whose means get
    the most attention from its query heads. Without one it is MoBA's for each query head: its own block, and then
    those with the largest q . mean.
    """
    layout, sizes = layout_of(view.kv, view.cu_seqlens)[:3], (size, key_tokens(view.kv), count)
    return _CHOOSE_BLOCKS(q.detach(), mean_k.detach(), *layout, scale or 0.0, *sizes, scale is not None)


def choose_by_indexer(
    q: Tensor,
    k: Tensor,
    w: Tensor | None,
    view: KVView,
    size: int,
    count: int,
    scale: float,
    relu: bool = True,
    best_first: bool = False,
    adds_incomplete: bool = False,
) -> Tensor:
    """One choice for all heads: the complete blocks with the largest sum over heads of w * relu(scale * q . k).

    Args:
        q: The indexer's queries, [B, T, heads, D].
        k: One key [..., 1, D] for each block, laid out as `block_means` are. Their spare last row is optional.
        w: [B, T, heads], or None for ones.
        view: Gives the layout.
        size: Tokens in a block.
        count: The complete blocks to choose. Ties go to the older.
        scale: Multiplies q . k.
        relu: If false, there is no activation.
        best_first: Sorts the blocks by score, and not by position.
        adds_incomplete: Lists the block after each query's complete ones too.
    """
    layout, sizes = layout_of(view.kv, view.cu_seqlens)[:3], (size, key_tokens(view.kv), count)
    w = None if w is None else w.detach()
    return _CHOOSE_BY_INDEXER(q.detach(), k.detach(), w, *layout, scale, *sizes, relu, best_first, adds_incomplete)


def _allocate_outputs(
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
) -> tuple[Tensor, Tensor]:
    return blank(q, (*q.shape[:3], v.shape[3]), cu_queries), q.new_empty(q.shape[:3], dtype=torch.float32)


def _allocate_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    o: Tensor,
    log_sums: Tensor,
    do: Tensor,
    scale: float,
    size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    bounds = lengths if cu_keys is None else cu_keys
    return blank(q, q.shape, cu_queries), blank(k, k.shape, bounds), blank(v, v.shape, bounds)


def _allocate_means(
    x: Tensor, cu_keys: Tensor | None, lengths: Tensor | None, page_table: Tensor | None, size: int
) -> Tensor:
    entries, columns = (x.shape[0], 1) if page_table is None else page_table.shape
    return x.new_zeros(entries, columns * x.shape[1] // size + 1, *x.shape[2:], dtype=torch.float32)


def _allocate_spread(d_means: Tensor, x: Tensor, cu_keys: Tensor | None, lengths: Tensor | None, size: int) -> Tensor:
    return x.new_zeros(x.shape)


def _allocate_outputs_on_means(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    size: int,
    key_tokens: int,
) -> tuple[Tensor, Tensor]:
    return blank(q, (*q.shape[:3], v.shape[3]), cu_queries), q.new_empty(q.shape[:3], dtype=torch.float32)


def _allocate_gradients_on_means(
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
) -> tuple[Tensor, Tensor, Tensor]:
    return blank(q, q.shape, cu_queries), k.new_zeros(k.shape), v.new_zeros(v.shape)


def _allocate_block_choice(
    q: Tensor,
    means: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    size: int,
    key_tokens: int,
    count: int,
    by_attention: bool,
) -> Tensor:
    shape = *q.shape[:2], (means if by_attention else q).shape[2], count
    # The kernel does not write the tokens after the last packed sequence.
    return q.new_empty(shape, dtype=torch.int32) if cu_queries is None else q.new_full(shape, -1, dtype=torch.int32)


def _allocate_indexer_choice(
    q: Tensor,
    k: Tensor,
    w: Tensor | None,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    size: int,
    key_tokens: int,
    count: int,
    relu: bool,
    best_first: bool,
    adds_incomplete: bool,
) -> Tensor:
    return q.new_full((*q.shape[:2], 1, count + adds_incomplete), -1, dtype=torch.int32)


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors = sum(x is None or isinstance(x, Tensor) for x in inputs)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:tensors], *output)
    ctx.settings = inputs[tensors:]


def _differentiate(ctx: Any, do: Tensor | None, _: Tensor | None) -> tuple[Tensor, ...]:
    *inputs, page_table, o, log_sums = ctx.saved_tensors
    if page_table is not None:
        raise NotImplementedError("sparse attention has no gradient for keys that lie in pages")
    return () if do is None else _BACKWARD(*inputs, o, log_sums, do, *ctx.settings)


def _differentiate_on_means(ctx: Any, do: Tensor | None, _: Tensor | None) -> tuple[Tensor, ...]:
    return () if do is None else _ON_MEANS_BACKWARD(*ctx.saved_tensors, do, *ctx.settings)


def _differentiate_means(ctx: Any, d_means: Tensor) -> tuple[Tensor]:
    *inputs, page_table = ctx.saved_tensors
    if page_table is not None:
        raise NotImplementedError("block means have no gradient for keys that lie in pages")
    return (_SPREAD(d_means, *inputs, *ctx.settings),)


# The dense kernels' launches depend on more than a signature. Their route zeroes a table, which rules out a replay.
_FORWARD = KernelOp("sparse_attention_forward", "sparse.forward:forward", _allocate_outputs, replay=True)
_BACKWARD = KernelOp("sparse_attention_backward", "sparse.backward:backward", _allocate_gradients)
_MEANS = KernelOp("block_means", "sparse.means:average", _allocate_means)
_SPREAD = KernelOp("block_means_backward", "sparse.means:spread", _allocate_spread)
_ON_MEANS = KernelOp("attention_to_means", "sparse.means:attend", _allocate_outputs_on_means)
_ON_MEANS_BACKWARD = KernelOp(
    "attention_to_means_backward", "sparse.means:attend_backward", _allocate_gradients_on_means
)
_CHOOSE_BLOCKS = KernelOp("choose_blocks", "sparse.block_choice:choose", _allocate_block_choice, replay=True)
_CHOOSE_BY_INDEXER = KernelOp("choose_by_indexer", "sparse.indexer:choose", _allocate_indexer_choice)
_FORWARD.register_autograd(_differentiate, _save_attention)
_ON_MEANS.register_autograd(_differentiate_on_means, _save_attention)
_MEANS.register_autograd(_differentiate_means, save_inputs)
