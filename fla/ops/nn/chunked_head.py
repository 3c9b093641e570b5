"""A linear head applied to blocks of rows, and differentiated while each block's logits still exist."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fla._compat.torch_internals import in_func_transform
from fla.utils.allocation import allocate_like
from fla.utils.checks import check_tensor
from fla.utils.precision import matmul_dtype


def check_head(x: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = "") -> torch.dtype:
    """Returns the dtype of the logits."""
    check_tensor(f"{prefix}x", x)
    if x.ndim == 0:
        raise ValueError(f"`{prefix}x` needs a last axis")
    check_tensor(f"{prefix}weight", weight, ["V", x.shape[-1]], x.device)
    if weight.numel() == 0:
        raise ValueError(f"`{prefix}weight` must not be empty, got shape {list(weight.shape)}")
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], x.device)
    if matmul_dtype(x) != matmul_dtype(weight):
        raise TypeError(
            f"`{prefix}x` is {x.dtype} and `{prefix}weight` is {weight.dtype}: outside autocast they must agree"
        )
    return matmul_dtype(x)


def wanted_gradients(*inputs: Tensor | None) -> list[bool]:
    """`vmap` hides `requires_grad`, so under a transform every gradient is made."""
    return [torch.is_grad_enabled() and x is not None and (x.requires_grad or in_func_transform()) for x in inputs]


def allocate_gradients(x: Tensor, weight: Tensor, dtype: torch.dtype, wide: bool, wanted: Sequence[bool]) -> Any:
    """The gradients of x, the weight and the bias. With `wide` the weight's is summed in float32."""
    precise = torch.promote_types(dtype, torch.float32)
    return (
        allocate_like(x, dtype) if wanted[0] else None,
        allocate_like(weight, precise if wide else dtype) if wanted[1] else None,
        weight.new_zeros(weight.shape[0], dtype=precise) if wanted[2] else None,
    )


def through_head(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    wide: bool,
    wanted: Sequence[bool],
    chunks: int,
    visit: Callable[[Tensor, slice], None],
) -> tuple[Tensor | None, ...]:
    """Calls `visit(logits, rows)` for each block. If a gradient is wanted, it must leave that of the logits in them."""
    dx, dweight, dbias = allocate_gradients(x, weight, dtype, wide, wanted)
    count, classes = x.shape[0], weight.shape[0]
    size = max(-(-count // chunks), 1)
    if size > 128:
        size = -(-size // 128) * 128  # whole tiles of the matmuls
    x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    buffer = x.new_empty(min(size, count), -(-classes // 16) * 16)[:, :classes]  # aligned rows for any vocabulary
    for start in range(0, max(count, 1), size):
        rows = slice(start, start + size)
        logits = buffer[: count - start]
        if bias is None:
            torch.mm(x[rows], weight.T, out=logits)
        else:
            torch.addmm(bias, x[rows], weight.T, out=logits)
        visit(logits, rows)
        if dx is not None:
            torch.mm(logits, weight, out=dx[rows])
        if dweight is not None:
            beta = min(start, 1)  # the first block writes
            if dweight.dtype != dtype and x.is_cuda:
                torch.addmm(dweight, logits.T, x[rows], dweight.dtype, beta=beta, out=dweight)
            else:
                dweight.addmm_(logits.T.to(dweight.dtype), x[rows].to(dweight.dtype), beta=beta)
        if dbias is not None:
            dbias += logits.sum(0, dtype=dbias.dtype)
    return dx, dweight, dbias


def scale_gradients(ctx: Any, gradients: Sequence[Tensor], factor: Tensor) -> list[Tensor | None]:
    """Applies the upstream number and rounds to `ctx.dtypes`, in one pass and with no float32 temporary."""
    if torch.is_grad_enabled():
        raise RuntimeError("the fused losses have no second derivative, so `create_graph` must be False")
    # With an axis, the factor takes part in type promotion, and is not rounded to 16 bits first.
    return [
        _scale(gradient, factor.view(1), dtype) if needed else None
        for gradient, dtype, needed in zip(gradients, ctx.dtypes, ctx.needs_input_grad, strict=False)
    ]


def _scale(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    if in_func_transform():  # `vmap` takes no `out`
        return (gradient * factor).to(dtype)
    return torch.mul(gradient, factor, out=allocate_like(gradient, dtype))
