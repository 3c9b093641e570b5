"""The elementwise scan h = exp(g) h + x, and the running softmax. Tokens are [B, T, ...] and states [N, ...]."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.core.custom_op import KernelOp, nonempty_on_kernels, or_zeros
from fla.ops.core.segments import Sequences
from fla.utils.allocation import allocate_like
from fla.utils.precision import widen


def scan(x: Tensor, g: Tensor, state: Tensor | None, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """For x [B, T, H, D] and a g that broadcasts to it. Returns each h in x's dtype, and the last in float32."""
    if nonempty_on_kernels(x):
        return _SCAN(x, g.expand_as(x), state, cu_seqlens)
    sequences, wide = Sequences(x, cu_seqlens), widen(x)
    keep = sequences.used(g).to(wide.dtype).exp()
    if state is None:
        state = allocate_state(wide, cu_seqlens).zero_()
    else:
        state = state.to(wide.dtype)
        wide = wide + (keep * sequences.spread(state)).where(sequences.is_first, 0)
    h = sequences.used(sequences.running_sum(wide, keep))
    return h.to(x.dtype), sequences.last(h, state)


def running_softmax(logits: Tensor, start: Tensor | None, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """`Sequences.running_softmax`, on a kernel where there is one."""
    if not nonempty_on_kernels(logits):
        return Sequences(logits, cu_seqlens).running_softmax(logits, start)
    weights, decay, z = _SOFTMAX(logits, None if start is None else start[:, 0], cu_seqlens)
    return weights, decay, z[:, None]


def allocate_state(x: Tensor, cu_seqlens: Tensor | None, *more: int) -> Tensor:
    """A row like one token of `x` for each sequence."""
    sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return x.new_empty(sequences, *x.shape[2:], *more, dtype=torch.promote_types(x.dtype, torch.float32))


def _allocate_scan(x: Tensor, g: Tensor, state: Tensor | None, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    return allocate_like(x), allocate_state(x, cu_seqlens)


def _allocate_scan_gradients(
    dh: Tensor, d_final: Tensor | None, h: Tensor, g: Tensor, state: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_like(h), allocate_like(g), allocate_state(h, cu_seqlens)


def _save_scan(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    (_, g, state, cu_seqlens), (h, _) = inputs, output
    ctx.save_for_backward(h, g, state, cu_seqlens)


def _differentiate_scan(ctx: Any, dh: Tensor | None, d_final: Tensor | None) -> tuple[Tensor, ...]:
    h, *rest = ctx.saved_tensors
    return _SCAN_BACKWARD(or_zeros(dh, h), d_final, h, *rest)


def _allocate_softmax(x: Tensor, start: Tensor | None, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_like(x), allocate_like(x, torch.float32), allocate_state(x, cu_seqlens)


def _allocate_softmax_gradients(
    dw: Tensor, dg: Tensor, d_final: Tensor | None, w: Tensor, g: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    return allocate_like(w), allocate_state(w, cu_seqlens)


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (_, _, cu_seqlens), (weights, decay, _) = inputs, output
    ctx.save_for_backward(weights, decay, cu_seqlens)


def _differentiate_softmax(ctx: Any, dw: Tensor | None, dg: Tensor | None, d_final: Tensor | None) -> Any:
    w, g, cu_seqlens = ctx.saved_tensors
    return _SOFTMAX_BACKWARD(or_zeros(dw, w), or_zeros(dg, g), d_final, w, g, cu_seqlens)


_SCAN = KernelOp("linear_scan_forward", "families.linear_scan:forward", _allocate_scan)
_SCAN_BACKWARD = KernelOp("linear_scan_backward", "families.linear_scan:backward", _allocate_scan_gradients)
_SOFTMAX = KernelOp("linear_scan_softmax", "families.linear_scan:softmax", _allocate_softmax)
_SOFTMAX_BACKWARD = KernelOp(
    "linear_scan_softmax_backward", "families.linear_scan:softmax_backward", _allocate_softmax_gradients
)
_SCAN.register_autograd(_differentiate_scan, _save_scan)
_SOFTMAX.register_autograd(_differentiate_softmax, _save_softmax)
