"""Scales rows to unit length."""

from typing import Any

import torch
from torch import Tensor

from fla.kernels.args import NORM_EPS
from fla.ops.core.custom_op import KernelOp, nonempty_on_kernels
from fla.utils.allocation import allocate_like
from fla.utils.precision import widen

MAX_WIDTH = 16384  # a row must fit a program's registers


def l2_normalize(x: Tensor, eps: float = NORM_EPS, dtype: torch.dtype | None = None) -> Tensor:
    """x / sqrt(sum x^2 + eps) over the last axis, by default in the dtype of `x`."""
    return l2_normalize_with_factors(x, eps, dtype)[0]


def l2_normalize_with_factors(x: Tensor, eps: float, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """Also returns the factor of each row."""
    if _fits_kernel(x):
        return _FORWARD(x, float(eps), dtype or x.dtype)
    wide = widen(x)
    factors = torch.rsqrt(wide.square().sum(-1, keepdim=True) + eps)
    return (wide * factors).to(dtype or x.dtype), factors.squeeze(-1)


def l2_normalize_backward(dy: Tensor, y: Tensor, factors: Tensor) -> Tensor:
    """The gradient of x, in the dtype of y."""
    if _fits_kernel(y):
        return _BACKWARD(dy, y.contiguous(), factors.float().contiguous(), y.dtype)
    wide = widen(y)
    return (factors[..., None] * (dy - wide * (dy * wide).sum(-1, keepdim=True))).to(y.dtype)


def _fits_kernel(x: Tensor) -> bool:
    return nonempty_on_kernels(x) and x.dim() > 0 and x.shape[-1] <= MAX_WIDTH


def _allocate(x: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return allocate_like(x, dtype), x.new_empty(x.shape[:-1], dtype=torch.float32)


def _allocate_gradient(dy: Tensor, y: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    return allocate_like(y, dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """Saves the output, which the next op keeps anyway, so that the input can be freed."""
    (x, _, _), (y, factors) = inputs, output
    ctx.mark_non_differentiable(factors)
    ctx.save_for_backward(y, factors)
    ctx.dtype = x.dtype


def _differentiate(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor, ...]:
    return () if dy is None else (_BACKWARD(dy, *ctx.saved_tensors, ctx.dtype),)


_FORWARD = KernelOp("l2norm_forward", "nn.l2norm:forward", _allocate)
_BACKWARD = KernelOp("l2norm_backward", "nn.l2norm:backward", _allocate_gradient)
_FORWARD.register_autograd(_differentiate, _save)
