"""Stick-breaking attention on its kernels."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.core.custom_op import KernelOp
from fla.ops.softmax.variants.layout import Layout, blank, for_query_heads, sum_groups


def attend(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, attend_current: bool
) -> tuple[Tensor, Tensor]:
    return _FORWARD(q, k, v, *layout, scale, attend_current)[:2]


def _allocate_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    attend_current: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    layout, by_head = (cu_queries, cu_keys, lengths), (q.shape[2], *q.shape[:2])
    o, remainders = blank(q, (*q.shape[:3], v.shape[3]), layout), blank(q, q.shape[:3], layout)
    return o, remainders, q.new_empty(by_head, dtype=torch.float64), q.new_empty(by_head, dtype=torch.int32)


def _allocate_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    spent: Tensor,
    reaches: Tensor,
    do: Tensor,
    d_remainders: Tensor | None,
    scale: float,
    attend_current: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    layout = (cu_queries, cu_keys, lengths)
    return blank(q, q.shape, layout), for_query_heads(k, q, layout), for_query_heads(v, q, layout)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[2:])
    ctx.save_for_backward(*inputs[:6], *output[2:])
    ctx.settings = inputs[6:]


def _differentiate(ctx: Any, do: Tensor | None, d_remainders: Tensor | None, *_: Tensor | None) -> tuple[Tensor, ...]:
    if do is None and d_remainders is None:
        return ()
    q, k, v, *rest = ctx.saved_tensors
    if do is None:
        do = q.new_zeros(*q.shape[:3], v.shape[3])
    dq, dk, dv = _BACKWARD(q, k, v, *rest, do, d_remainders, *ctx.settings)
    return dq, sum_groups(dk, k), sum_groups(dv, v)


_FORWARD = KernelOp("stickbreaking_forward", "attention_variants.stickbreaking:forward", _allocate_outputs)
_BACKWARD = KernelOp("stickbreaking_backward", "attention_variants.stickbreaking:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)
