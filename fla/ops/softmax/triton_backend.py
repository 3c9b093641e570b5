"""Softmax attention on the kernels of `fla.kernels.attention`, as custom ops with their gradients.

The ops take the layout as four optional tensors: `cu_queries` for packed queries, and `cu_keys` for packed keys,
`lengths` for padded ones, or `lengths` and `page_table` for paged ones. `totals` [H, N, S] are the gate's running sums.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fla._compat.torch_internals import constant_when_compiled
from fla.ops.core.custom_op import KernelOp, needs_gradient
from fla.ops.softmax.kv import KV, Mask, PackedKV, PagedKV
from fla.utils import hardware
from fla.utils.hardware import uses_kernels

_WIDEST = 256
_WIDEST_LATENT = (576, 512)  # keys and values, without gradients
_LOWEST_GATE = -1e4  # forgets as much as -inf does, and keeps the running sums finite


def supports(q: Tensor, kv: KV, gate: Tensor | None, sink: Tensor | None) -> bool:
    if not uses_kernels(q) or 0 in (*q.shape, *kv.keys.shape) or kv.keys.shape[2] != kv.values.shape[2]:
        return False
    is_training, is_paged = needs_gradient(q, kv.keys, kv.values, gate, sink), isinstance(kv, PagedKV)
    if is_paged and (is_training or gate is not None):
        return False
    if q.dtype == torch.float32 and not is_paged:  # SDPA is faster, but cannot read pages
        return False
    return takes_widths(q, kv.values.shape[3], is_training)


def takes_widths(keys: Tensor, value_width: int, is_training: bool = False) -> bool:
    """Whether the kernels take heads as wide as these, in the dtype of `keys`."""
    if max(keys.shape[3], value_width) <= _WIDEST:
        return True
    is_latent = keys.shape[3] <= _WIDEST_LATENT[0] and value_width <= _WIDEST_LATENT[1]
    return is_latent and not is_training and keys.dtype != torch.float32 and _fits_latents(keys.device)


@constant_when_compiled
def _fits_latents(device: torch.device) -> bool:
    """Before Ampere, Triton keeps a matmul's operands in float32, and shared memory cannot hold a latent's."""
    return not 0 < hardware.gpu(device).arch < 80


def attend(
    q: Tensor, kv: KV, mask: Mask, scale: float, gate: Tensor | None, sink: Tensor | None, cu_seqlens: Tensor | None
) -> Tensor:
    """`attention`, for checked arguments that the kernels support."""
    totals = None
    if gate is not None:
        totals = gate.permute(2, 0, 1).contiguous().double().clamp_min(_LOWEST_GATE).cumsum(2)
    return _FORWARD(q, kv.keys, kv.values, totals, sink, *layout_of(kv, cu_seqlens), scale, mask.window, mask.causal)[0]


def layout_of(kv: KV, cu_seqlens: Tensor | None) -> tuple[Tensor | None, ...]:
    """`cu_queries`, `cu_keys`, `lengths` and `page_table`."""
    if isinstance(kv, PackedKV):
        return kv.cu_seqlens if cu_seqlens is None else cu_seqlens, kv.cu_seqlens, None, None
    return cu_seqlens, None, kv.lengths, kv.page_table if isinstance(kv, PagedKV) else None


def sink_gradient(sink: Tensor, log_sums: Tensor, deltas: Tensor) -> Tensor:
    """From each query's log2 of its softmax denominator and its dO . O, both [H, N, T]."""
    share = (sink.float()[:, None, None] - log_sums * math.log(2)).clamp_max(0).exp()
    return -(share * deltas).sum((1, 2)).to(sink.dtype)


def blank(like: Tensor, shape: tuple[int, ...], cu_seqlens: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    """The kernels do not write the tokens after the last packed sequence."""
    return like.new_empty(shape, dtype=dtype) if cu_seqlens is None else like.new_zeros(shape, dtype=dtype)


def _allocate_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    totals: Tensor | None,
    sink: Tensor | None,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    page_table: Tensor | None,
    scale: float,
    window: int | None,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    log_sums = blank(q, (q.shape[2], *q.shape[:2]), None if sink is None else cu_queries, torch.float32)
    return blank(q, (*q.shape[:3], v.shape[3]), cu_queries), log_sums


def _allocate_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    totals: Tensor | None,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    o: Tensor,
    log_sums: Tensor,
    do: Tensor,
    scale: float,
    window: int | None,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    dq, dk, dv = blank(q, q.shape, cu_queries), blank(k, k.shape, cu_keys), blank(v, v.shape, cu_keys)
    d_totals = log_sums.new_zeros((0,) if totals is None else (2, *totals.shape))
    return dq, dk, dv, blank(log_sums, log_sums.shape, cu_queries), d_totals


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:8], *output)
    ctx.settings = inputs[9:]


def _differentiate(ctx: Any, do: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if do is None:
        return ()
    q, k, v, totals, sink, *layout, o, log_sums = ctx.saved_tensors
    dq, dk, dv, deltas, sums = _BACKWARD(q, k, v, totals, *layout, o, log_sums, do, *ctx.settings)
    d_totals = None if totals is None else sums[0].double() - sums[1]
    d_sink = None if sink is None else sink_gradient(sink, log_sums, deltas)
    return dq, dk, dv, d_totals, d_sink


_FORWARD = KernelOp("attention_forward", "attention.forward:forward", _allocate_outputs)
_BACKWARD = KernelOp("attention_backward", "attention.backward:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)
