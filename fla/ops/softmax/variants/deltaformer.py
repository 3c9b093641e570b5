"""DeltaFormer's corrected values on their kernels. q, k and v have the same heads."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.core.custom_op import KernelOp
from fla.ops.softmax.variants.layout import Layout, blank


def correct(q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None, layout: Layout, has_history: bool) -> Tensor:
    """u for the queries' tokens. With `has_history` there is no gradient."""
    return _FORWARD(q, k, v, beta, *layout, q.shape[3] ** -0.5, has_history)[0]


def _allocate_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    has_history: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    u = blank(q, (*q.shape[:3], v.shape[3]), (cu_queries, cu_keys, lengths))
    return u, torch.empty_like(u), q.new_empty(q.shape[2], *q.shape[:2], dtype=torch.float32)


def _allocate_gradients(
    q: Tensor,
    k: Tensor,
    beta: Tensor | None,
    cu_seqlens: Tensor | None,
    u: Tensor,
    predictions: Tensor,
    log_sums: Tensor,
    du: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    layout = (cu_seqlens, None, None)
    dq, dk, dv = (blank(x, x.shape, layout) for x in (q, k, u))
    return dq, dk, dv, blank(q, q.shape[:3], layout, torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, _, beta, _, cu_keys, _, ctx.scale, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(q, k, beta, cu_keys, *output)


def _differentiate(ctx: Any, du: Tensor | None, *_: Tensor | None) -> tuple[Tensor, ...]:
    return () if du is None else _BACKWARD(*ctx.saved_tensors, du, ctx.scale)


_FORWARD = KernelOp("deltaformer_forward", "attention_variants.deltaformer:forward", _allocate_outputs)
_BACKWARD = KernelOp("deltaformer_backward", "attention_variants.deltaformer:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)
