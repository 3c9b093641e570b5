"""The one norm that ops and modules share: RMS or layer norm over groups of channels, with a residual and a gate."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.ops.core.custom_op import KernelOp, infers_on_host, may_be_differentiated
from fla.utils.allocation import allocate_like
from fla.utils.checks import check_tensor
from fla.utils.hardware import is_on_host, uses_kernels
from fla.utils.precision import cast, widen

WIDEST_KERNEL_ROW = 32768  # the kernels hold a row in registers


def check_groups(num_groups: int, channels: int) -> None:
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"`num_groups` must divide the {channels} channels, got {num_groups}")


def normalize(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    centre: bool = False,
    groups: int = 1,
    gate: Tensor | None = None,
    gating: str = "silu",
    plus_one: bool = False,
) -> Any:
    """`gating` is "silu" or "sigmoid" for a gate after the norm, and "first" for a silu gate before it.

    With `plus_one` the factor is 1 + `weight`, formed in float32.
    """
    if bias is None and gate is None and groups == 1 and not centre and _is_float32_on_host(x, weight, residual):
        total = x if residual is None else x + residual
        y = unit_rms_on_host(total, eps).mul_(weight + 1 if plus_one else weight)  # type: ignore[arg-type, operator]
        return (y, total) if prenorm else y
    check_tensor("x", x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"`x` needs a last axis to normalise, got shape {list(x.shape)}")
    check_groups(groups, x.shape[-1])
    if weight is not None:
        check_tensor("weight", weight, x.shape[-1:], x.device)
    if bias is not None:
        check_tensor("bias", bias, x.shape[-1:], x.device)
    if residual is not None:
        check_tensor("residual", residual, x.shape, x.device)
        sum_dtype = residual.dtype
    else:
        sum_dtype = torch.promote_types(x.dtype, torch.float32) if residual_in_fp32 else x.dtype

    if uses_kernels(x) and x.shape[-1] // groups <= WIDEST_KERNEL_ROW:
        options = (eps, gating, centre, groups, plus_one)
        if residual is None and (sum_dtype == x.dtype or not prenorm):
            y = FORWARD(x, None, gate, weight, bias, *options, None)[0]
            return (y, x) if prenorm else y
        # The backward pass reads the sum, so one that is not returned keeps the precision of both terms.
        sum_dtype = sum_dtype if prenorm else torch.promote_types(x.dtype, sum_dtype)
        y, total = FORWARD(x, residual, gate, weight, bias, *options, sum_dtype)
        return (y, total) if prenorm else y

    total = widen(x) if residual is None else widen(x) + residual
    y = total * F.silu(widen(gate)) if gate is not None and gating == "first" else total
    if groups > 1:
        y = y.unflatten(-1, (groups, x.shape[-1] // groups))
    if centre:
        y = y - y.mean(-1, keepdim=True)
    y = _unit_rms(y, eps)
    if groups > 1:
        y = y.flatten(-2)
    if weight is not None:
        y = y * (widen(weight) + 1 if plus_one else weight)
    if bias is not None:
        y = y + bias
    if gate is not None and gating != "first":
        y = y * (widen(gate).sigmoid() if gating == "sigmoid" else F.silu(widen(gate)))
    return (cast(y, x.dtype), cast(total, sum_dtype)) if prenorm else cast(y, x.dtype)


def _is_float32_on_host(x: Tensor, weight: Any, residual: Any) -> bool:
    """Whether a CPU infers on fitting float32 arguments, whose checks and casts would take as long as one row."""
    if not (infers_on_host(x) and type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and x.numel() > 0):
        return False
    if not (x.dtype == weight.dtype == torch.float32 and x.ndim > 0 and weight.shape == x.shape[-1:]):
        return False
    if residual is None:
        return True
    return type(residual) is Tensor and residual.is_cpu and residual.dtype == x.dtype and residual.shape == x.shape


def _unit_rms(x: Tensor, eps: float) -> Tensor:
    if not is_on_host(x) or may_be_differentiated(x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return unit_rms_on_host(x, eps)


def unit_rms_on_host(x: Tensor, eps: float) -> Tensor:
    """Half the time on a CPU, as it stores no squares. But a length has no second derivative at zero."""
    length = torch.linalg.vector_norm(x, 2, -1, True)
    return x * torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()


def _allocate_outputs(
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    gating: str,
    centre: bool,
    groups: int,
    plus_one: bool,
    total_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None]:
    return allocate_like(x), None if total_dtype is None else allocate_like(x, total_dtype)


def _allocate_gradients(
    total: Tensor,
    gate: Tensor | None,
    dy: Tensor,
    dtotal: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    gating: str,
    centre: bool,
    groups: int,
    plus_one: bool,
    residual_dtype: torch.dtype | None,
    again: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """With `again`, the last is the norm's output."""
    return (
        allocate_like(dy),
        None if residual_dtype is None else allocate_like(dy, residual_dtype),
        None if gate is None else allocate_like(gate),
        None if weight is None else allocate_like(weight),
        None if bias is None else allocate_like(bias),
        allocate_like(dy) if again else None,
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, gate, weight, bias, *ctx.options, ctx.total_dtype = inputs
    ctx.save_for_backward(x if residual is None else output[1], gate, weight, bias)
    ctx.dtype = x.dtype
    # Terms of one dtype share one gradient.
    ctx.residual_dtype = None if residual is None or residual.dtype == x.dtype else residual.dtype


def _differentiate(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> tuple[Tensor | None, ...]:
    dtotal = None if ctx.total_dtype is None else dtotal
    if dy is None:
        return dtotal, dtotal
    total, gate, weight, bias = ctx.saved_tensors
    dx, dresidual, *rest, _ = BACKWARD(total, gate, dy, dtotal, weight, bias, *ctx.options, ctx.residual_dtype, False)
    return dx, dx if ctx.residual_dtype is None else dresidual, *rest


FORWARD = KernelOp("norm_forward", "nn.norm:forward", _allocate_outputs, replay=True)
BACKWARD = KernelOp("norm_backward", "nn.norm:backward", _allocate_gradients, replay=True)
FORWARD.register_autograd(_differentiate, _save)
