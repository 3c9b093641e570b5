"""The divergence of a student's head from a teacher's, in blocks of rows."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.ops.core.custom_op import Op, needs_gradient
from fla.ops.nn.chunked_head import allocate_gradients, check_head, scale_gradients, through_head, wanted_gradients

__all__ = ["FusedKLDivLoss", "fused_kl_div_loss"]

_CHUNKS = 16  # each block has several float32 temporaries


def fused_kl_div_loss(
    x: Tensor,
    target_x: Tensor,
    weight: Tensor,
    target_weight: Tensor,
    reduction: str = "batchmean",
    accumulate_grad_in_fp32: bool = True,
) -> Tensor:
    """Computes the mean KL(teacher || student) of two linear heads, without ever holding all the logits.

    Args:
        x: The student's hidden states [..., D].
        target_x: The teacher's [..., E]. They must not need a gradient.
        weight: The student's head [V, D].
        target_weight: The teacher's [V, E]. It must not need a gradient.
        reduction: Only "batchmean".
        accumulate_grad_in_fp32: Whether the weight's gradient is summed in float32.

    Returns:
        One number.
    """
    _check_reduction(reduction)
    dtype, teacher_dtype = check_head(x, weight, None), check_head(target_x, target_weight, None, "target_")
    if (target_x.shape[:-1], target_weight.shape[0], target_x.device) != (x.shape[:-1], weight.shape[0], x.device):
        raise ValueError("`target_x` and `target_weight` must give logits of the student's shape, on its device")
    if needs_gradient(target_x, target_weight):
        raise RuntimeError("`target_x` and `target_weight` get no gradient: detach them")
    x, target_x = x.reshape(-1, x.shape[-1]), target_x.reshape(-1, target_x.shape[-1])
    teacher = (target_x.to(teacher_dtype), target_weight.to(teacher_dtype))
    total = _DIVERGENCE(x, weight, *teacher, wanted_gradients(x, weight, None), dtype, accumulate_grad_in_fp32)[0]
    return total / max(x.shape[0], 1)


def _check_reduction(reduction: str) -> None:
    if reduction != "batchmean":
        raise ValueError(f"`reduction` must be 'batchmean', got {reduction!r}")


def _run(
    x: Tensor,
    weight: Tensor,
    target_x: Tensor,
    target_weight: Tensor,
    wanted: list[bool],
    dtype: torch.dtype,
    wide: bool,
) -> Any:
    total = x.new_zeros((), dtype=torch.promote_types(dtype, torch.float32))

    def visit(logits: Tensor, rows: slice) -> None:
        log_q, log_p = (z.log_softmax(1, total.dtype) for z in (logits, target_x[rows] @ target_weight.T))
        p = log_p.exp()
        total.add_(log_p.sub_(log_q).mul_(p).sum())
        if any(wanted):
            torch.sub(log_q.exp_(), p, out=logits)

    dx, dweight, _ = through_head(x, weight, None, dtype, wide, wanted, _CHUNKS, visit)
    return total, dx, dweight


def _fake(
    x: Tensor, weight: Tensor, target_x: Tensor, target_weight: Tensor, wanted: list[bool], dtype: Any, wide: bool
) -> Any:
    dx, dweight, _ = allocate_gradients(x, weight, dtype, wide, wanted)
    return x.new_empty((), dtype=torch.promote_types(dtype, torch.float32)), dx, dweight


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (x, weight, *_), (_, *gradients) = inputs, output
    ctx.dtypes = [x.dtype, weight.dtype]
    ctx.mark_non_differentiable(*(gradient for gradient in gradients if gradient is not None))
    ctx.save_for_backward(*gradients)


def _differentiate(ctx: Any, upstream: Tensor | None, *unused: Any) -> Any:
    return () if upstream is None else scale_gradients(ctx, ctx.saved_tensors, upstream)


_INPUTS = "Tensor x, Tensor weight, Tensor target_x, Tensor target_weight, bool[] wanted, ScalarType dtype, bool wide"
_DIVERGENCE = Op("linear_kl_div", f"({_INPUTS}) -> (Tensor, Tensor, Tensor)", _run, _fake)
_DIVERGENCE.register_autograd(_differentiate, _save)


class FusedKLDivLoss(nn.Module):
    """`fused_kl_div_loss` with its options kept."""

    def __init__(self, reduction: str = "batchmean", accumulate_grad_in_fp32: bool = True) -> None:
        super().__init__()
        _check_reduction(reduction)
        self.reduction, self.accumulate_grad_in_fp32 = reduction, accumulate_grad_in_fp32

    def forward(self, x: Tensor, target_x: Tensor, weight: Tensor, target_weight: Tensor) -> Tensor:
        """Returns `fused_kl_div_loss` of these arguments."""
        return fused_kl_div_loss(x, target_x, weight, target_weight, self.reduction, self.accumulate_grad_in_fp32)
