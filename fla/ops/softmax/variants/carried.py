"""Wall attention and PaTH on the kernels that they share."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fla.ops.core.custom_op import KernelOp, Op, may_be_differentiated
from fla.ops.softmax.triton_backend import sink_gradient
from fla.ops.softmax.variants.layout import Layout, blank, for_query_heads, sum_groups

_PASSES = "attention_variants.carried.passes"


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    scale: float,
    window: int | None = None,
    *,
    channel_gate: Tensor | None = None,
    w: Tensor | None = None,
    beta: Tensor | None = None,
    gate: Tensor | None = None,
    sink: Tensor | None = None,
) -> Tensor:
    """Give either wall attention's `channel_gate`, or PaTH's `w` and `beta`."""
    inputs = (q, k, v, channel_gate, w, beta, gate, sink)
    return _FORWARD(*inputs, *layout, scale, window, may_be_differentiated(*inputs))[0]


def _allocate_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    w: Tensor | None,
    beta: Tensor | None,
    gate: Tensor | None,
    sink: Tensor | None,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    window: int | None,
    is_training: bool,
) -> tuple[Tensor, Tensor]:
    layout = (cu_queries, cu_keys, lengths)
    return blank(q, (*q.shape[:3], v.shape[3]), layout), blank(q, (q.shape[2], *q.shape[:2]), layout, torch.float32)


def _allocate_early(q: Tensor, v: Tensor, gate: Tensor | None, log_sums: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    """dv, each query's dO . O, and the scalar gate's gradient."""
    d_gate = q.new_empty(0) if gate is None else blank(gate, gate.shape, layout)
    return for_query_heads(v, q, layout), blank(log_sums, log_sums.shape, layout), d_gate


def _allocate_late(q: Tensor, k: Tensor, steps: Tensor, beta: Tensor | None, layout: Layout) -> tuple[Tensor, ...]:
    """The gradients of q, k, the gates or directions, and beta."""
    d_beta = q.new_empty(0) if beta is None else for_query_heads(beta, q, layout)
    return blank(q, q.shape, layout), for_query_heads(k, q, layout), for_query_heads(steps, q, layout), d_beta


def _gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Any,
    w: Any,
    beta: Tensor | None,
    gate: Tensor | None,
    *rest: Any,
    is_fake: bool = False,
) -> tuple[Tensor, ...]:
    """No `KernelOp`, which would allocate all gradients while the tree still takes its memory."""
    cu_queries, cu_keys, lengths, _, log_sums, *_ = rest
    layout = (cu_queries, cu_keys, lengths)
    early = _allocate_early(q, v, gate, log_sums, layout)
    late = partial(_allocate_late, q, k, w if g is None else g, beta, layout)
    if is_fake:
        return *early, *late()
    return *early, *import_module(f"fla.kernels.{_PASSES}").backward(q, k, v, g, w, beta, gate, *rest, *early, late)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:11], *output)
    ctx.settings = inputs[11:13]


def _differentiate(ctx: Any, do: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if do is None:
        return ()
    q, k, v, g, w, beta, gate, sink, *layout, o, log_sums = ctx.saved_tensors
    inputs = (q, k, v, g, w, beta, gate, *layout, o, log_sums, do, *ctx.settings)
    dv, deltas, d_gate, dq, dk, d_steps, d_beta = _BACKWARD(*inputs)
    of_steps = (None, sum_groups(d_steps, w), sum_groups(d_beta, beta)) if g is None else (d_steps, None, None)
    d_sink = None if sink is None else sink_gradient(sink, log_sums, deltas)
    return dq, sum_groups(dk, k), sum_groups(dv, v), *of_steps, d_gate, d_sink


_FORWARD = KernelOp("carried_attention_forward", f"{_PASSES}:forward", _allocate_outputs)
_BACKWARD = Op(
    "carried_attention_backward",
    "(Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? w, Tensor? beta, Tensor? gate, Tensor? cu_queries, "
    "Tensor? cu_keys, Tensor? lengths, Tensor o, Tensor log_sums, Tensor do, float scale, SymInt? window) "
    f"-> ({', '.join(['Tensor'] * 7)})",
    _gradients,
    partial(_gradients, is_fake=True),
)
_FORWARD.register_autograd(_differentiate, _save)
