"""The elementwise scan h = exp(g) h + x, and the running softmax. Tokens are [B, T, ...] and states [N, ...]."""

from typing import Any

import torch
from torch import Tensor

from fla.kernels.args import Inputs
from fla.ops.core.custom_op import KernelOp
from fla.ops.core.segments import Sequences
from fla.utils.allocation import allocate_like
from fla.utils.hardware import uses_kernels
from fla.utils.precision import widen


def scan(x: Tensor, g: Tensor, state: Tensor | None, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """For x [B, T, H, D] and a g that broadcasts to it. Returns each h in x's dtype, and the last in float32."""
    if on_kernels(x):
        return _SCAN(x, g.expand_as(x), state, offsets)
    sequences, wide = locate(x, offsets), widen(x)
    keep = sequences.used(g).to(wide.dtype).exp()
    if state is None:
        state = allocate_state(wide, offsets).zero_()
    else:
        state = state.to(wide.dtype)
        wide = wide + (keep * sequences.spread(state)).where(sequences.is_first, 0)
    h = sequences.used(sequences.running_sum(wide, keep))
    return h.to(x.dtype), sequences.last(h, state)


def running_softmax(logits: Tensor, start: Tensor | None, offsets: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """`Sequences.running_softmax`, on a kernel where there is one."""
    if not on_kernels(logits):
        return locate(logits, offsets).running_softmax(logits, start)
    weights, decay, z = _SOFTMAX(logits, None if start is None else start[:, 0], offsets)
    return weights, decay, z[:, None]


def on_kernels(x: Tensor) -> bool:
    return uses_kernels(x) and x.numel() > 0


def locate(x: Tensor, offsets: Tensor | None) -> Sequences:
    return Sequences(Inputs(x, x, x, None, None, None, None, None, offsets))


def allocate_state(x: Tensor, offsets: Tensor | None, *more: int) -> Tensor:
    """A row like one token of `x` for each sequence."""
    sequences = x.shape[0] if offsets is None else offsets.shape[0] - 1
    return x.new_empty(sequences, *x.shape[2:], *more, dtype=torch.promote_types(x.dtype, torch.float32))


def or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if gradient is None else gradient


def _allocate_scan(x: Tensor, g: Tensor, state: Tensor | None, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    return allocate_like(x), allocate_state(x, offsets)


def _allocate_scan_gradients(
    dh: Tensor, d_final: Tensor | None, h: Tensor, g: Tensor, state: Tensor | None, offsets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_like(h), allocate_like(g), allocate_state(h, offsets)


def _save_scan(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[0], *inputs[1:])


def _differentiate_scan(ctx: Any, dh: Tensor | None, d_final: Tensor | None) -> tuple[Tensor, ...]:
    h, *rest = ctx.saved_tensors
    return _SCAN_BACKWARD(or_zeros(dh, h), d_final, h, *rest)


def _allocate_softmax(x: Tensor, start: Tensor | None, offsets: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_like(x), allocate_like(x, torch.float32), allocate_state(x, offsets)


def _allocate_softmax_gradients(
    dw: Tensor, dg: Tensor, d_final: Tensor | None, w: Tensor, g: Tensor, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    return allocate_like(w), allocate_state(w, offsets)


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[:2], inputs[2])


def _differentiate_softmax(ctx: Any, dw: Tensor | None, dg: Tensor | None, d_final: Tensor | None) -> Any:
    w, g, offsets = ctx.saved_tensors
    return _SOFTMAX_BACKWARD(or_zeros(dw, w), or_zeros(dg, g), d_final, w, g, offsets)


_SCAN = KernelOp("elementwise_forward", "families.linear_scan:forward", _allocate_scan)
_SCAN_BACKWARD = KernelOp("elementwise_backward", "families.linear_scan:backward", _allocate_scan_gradients)
_SOFTMAX = KernelOp("elementwise_softmax", "families.linear_scan:softmax", _allocate_softmax)
_SOFTMAX_BACKWARD = KernelOp(
    "elementwise_softmax_backward", "families.linear_scan:softmax_backward", _allocate_softmax_gradients
)
_SCAN.register_autograd(_differentiate_scan, _save_scan)
_SOFTMAX.register_autograd(_differentiate_softmax, _save_softmax)
