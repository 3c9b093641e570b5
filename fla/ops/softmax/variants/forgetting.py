"""Forgetting attention on its kernels."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.core.custom_op import KernelOp
from fla.ops.softmax.variants.layout import Layout, blank, for_query_heads, sum_groups


def attend(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    return _FORWARD(q, k, v, gate, *layout, scale, window)[0]


def _allocate_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    o = blank(q, (*q.shape[:3], v.shape[3]), (cu_queries, cu_keys, lengths))
    return o, q.new_empty(q.shape[2], *q.shape[:2], dtype=torch.float32)


def _allocate_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    o: Tensor,
    log_sums: Tensor,
    do: Tensor,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    layout = (cu_queries, cu_keys, lengths)
    dq, d_gate = blank(q, q.shape, layout), blank(gate, gate.shape, layout)
    return dq, for_query_heads(k, q, layout), for_query_heads(v, q, layout), d_gate


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:7], *output)
    ctx.settings = inputs[7:]


def _differentiate(ctx: Any, do: Tensor | None, _: Tensor | None) -> tuple[Tensor, ...]:
    if do is None:
        return ()
    q, k, v, *rest = ctx.saved_tensors
    dq, dk, dv, d_gate = _BACKWARD(q, k, v, *rest, do, *ctx.settings)
    return dq, sum_groups(dk, k), sum_groups(dv, v), d_gate


_FORWARD = KernelOp("forgetting_forward", "attention_variants.forgetting:forward", _allocate_outputs)
_BACKWARD = KernelOp("forgetting_backward", "attention_variants.forgetting:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)
