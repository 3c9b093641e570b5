"""Parallax on its kernels."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.core.custom_op import KernelOp, may_be_differentiated
from fla.ops.softmax.variants.layout import Layout, blank, for_query_heads, sum_groups


def attend(q: Tensor, k: Tensor, v: Tensor, r: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    return _FORWARD(q, r.to(q.dtype), k, v, *layout, scale, window, may_be_differentiated(q, r, k, v))[0]


def _allocate_outputs(
    q: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    window: int | None,
    keeps_work: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    o = blank(q, (*q.shape[:3], v.shape[3]), (cu_queries, cu_keys, lengths))
    statistics = q.new_empty((2, q.shape[2], *q.shape[:2]) if keeps_work else 0, dtype=torch.float32)
    return o, o.new_empty(o.shape if keeps_work else 0), statistics


def _allocate_gradients(
    q: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    o: Tensor,
    plain: Tensor,
    statistics: Tensor,
    do: Tensor,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    layout = (cu_queries, cu_keys, lengths)
    dq, dr = blank(q, q.shape, layout), blank(r, r.shape, layout)
    return dq, dr, for_query_heads(k, q, layout), for_query_heads(v, q, layout)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:7], *output)
    ctx.settings = inputs[7:9]


def _differentiate(ctx: Any, do: Tensor | None, *_: Tensor | None) -> tuple[Tensor, ...]:
    if do is None:
        return ()
    q, r, k, v, *rest = ctx.saved_tensors
    dq, dr, dk, dv = _BACKWARD(q, r, k, v, *rest, do, *ctx.settings)
    return dq, dr, sum_groups(dk, k), sum_groups(dv, v)


_FORWARD = KernelOp("parallax_forward", "attention_variants.parallax:forward", _allocate_outputs)
_BACKWARD = KernelOp("parallax_backward", "attention_variants.parallax:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)
