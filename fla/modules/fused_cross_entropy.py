"""Cross-entropy in float32 without a float32 copy of the logits."""

from typing import Any

import torch
from torch import Tensor, nn

from fla._compat.torch_internals import in_func_transform, is_traced, owns_memory_alone, release_saved_tensors
from fla.ops.core.custom_op import Op
from fla.ops.nn.cross_entropy import SETTINGS_SCHEMA, Objective, Settings, checked_settings, reduce_rows, weigh_targets
from fla.utils.allocation import allocate_like
from fla.utils.checks import check_tensor

__all__ = ["FusedCrossEntropyLoss", "cross_entropy_loss"]


def cross_entropy_loss(
    logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    logit_softcapping: float | None = None,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Computes the cross-entropy at each position, in float32.

    Args:
        logits: [..., V].
        target: Classes [...], not shifted here.
        ignore_index: The target of positions that do not count.
        label_smoothing: The share of the target that is spread over all classes.
        logit_scale: Multiplies the logits.
        logit_softcapping: Then replaces each logit z by cap * tanh(z / cap), unless it is None.
        lse_square_scale: The weight of the z-loss, the square of the log-sum-exp.
        inplace_backward: Whether the backward pass may overwrite `logits` with their gradient.
        process_group: Splits the classes: rank r holds those from r * V.

    Returns:
        `(loss, z_loss)`, both [...]. The loss includes the z-loss.
    """
    scaling = (label_smoothing, logit_scale, logit_softcapping, lse_square_scale)
    settings = checked_settings(ignore_index, *scaling, process_group, "none")
    return cross_entropy(logits, target, settings, "none", inplace_backward, process_group)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    settings: Settings,
    reduction: str,
    inplace: bool,
    group: Any,
    class_weight: Tensor | None = None,
    returned: bool = False,
) -> tuple[Tensor, Tensor]:
    """`returned` says that the logits are the caller's own, and that its result holds them too.

    If nothing else holds them by the time of the backward pass, their gradient takes their memory.
    """
    check_tensor("logits", logits)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"`logits` needs a last axis of classes, got shape {list(logits.shape)}")
    flat, divisor = weigh_targets(target, logits, logits.shape[-1], class_weight, settings.ignore_index, group)
    compiling = torch.compiler.is_compiling()  # the compiler plans its own buffers
    # A compiled graph is handed a tensor of zeros as the gradient of returned logits. Saving their gradient in their
    # place makes room for it. float16 would lose small ones before the loss's scale arrives.
    early = returned and compiling and logits.requires_grad and logits.dtype != torch.float16
    is_eager = not compiling and not in_func_transform()
    options = (inplace and is_eager, returned and is_eager, early, *settings)
    losses, z_losses, *_ = _FORWARD(logits.reshape(-1, logits.shape[-1]), flat, class_weight, *options)
    loss, z_loss = (reduce_rows(rows, reduction, divisor, target.shape) for rows in (losses, z_losses.detach()))
    return loss, z_loss


def _forward(
    logits: Tensor, target: Tensor, class_weight: Any, inplace: bool, reuse: bool, early: bool, *settings: Any
) -> Any:
    objective = Objective(target, class_weight, logits.shape[1], logits, Settings(*settings))
    lse, linear = objective.statistics(logits, slice(None))
    gradient = _backward(logits, target, class_weight, lse, torch.ones_like(lse), *settings) if early else None
    return *objective.losses(lse, linear), lse, gradient


def _fake_forward(
    logits: Tensor, target: Tensor, class_weight: Any, inplace: bool, reuse: bool, early: bool, *settings: Any
) -> Any:
    rows = (allocate_like(target, torch.promote_types(logits.dtype, torch.float32)) for _ in range(3))
    return *rows, allocate_like(logits) if early else None


def _backward(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    lse: Tensor,
    upstream: Tensor,
    *settings: Any,
    out: Tensor | None = None,
) -> Tensor:
    out = allocate_like(logits) if out is None else out
    objective = Objective(target, class_weight, logits.shape[1], logits, Settings(*settings))
    objective.gradient(logits, out, slice(None), lse, upstream)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, target, class_weight, ctx.inplace, ctx.reuse, ctx.early, *ctx.settings = inputs
    _, _, lse, gradient = output
    if gradient is not None:
        ctx.mark_non_differentiable(gradient)
    ctx.save_for_backward(*((gradient,) if ctx.early else (logits, target, class_weight, lse)))


def _differentiate(ctx: Any, upstream: Tensor | None, *unused: Any) -> tuple[Tensor, ...]:
    if upstream is None:
        return ()
    if ctx.early:
        (gradient,) = ctx.saved_tensors
        return ((gradient * upstream[:, None]).to(gradient.dtype),)
    logits, target, class_weight, lse = ctx.saved_tensors
    if type(logits) is Tensor and logits.is_contiguous() and not torch.is_grad_enabled():
        logits, overwrites = logits.detach(), ctx.inplace
        if ctx.reuse and not overwrites and not is_traced():
            release_saved_tensors(ctx)
            overwrites = owns_memory_alone(logits)
        if overwrites:
            torch.autograd.graph.increment_version(logits)  # whoever else saved the logits now gets an error
            return (_backward(logits, target, class_weight, lse, upstream, *ctx.settings, out=logits),)
    return (_BACKWARD(logits, target, class_weight, lse, upstream, *ctx.settings),)


_ROWS = "Tensor logits, Tensor target, Tensor? class_weight"
_FORWARD = Op(
    "cross_entropy",
    f"({_ROWS}, bool inplace, bool reuse, bool early, {SETTINGS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
_BACKWARD = Op(
    "cross_entropy_backward",
    f"({_ROWS}, Tensor lse, Tensor upstream, {SETTINGS_SCHEMA}) -> Tensor",
    _backward,
    lambda logits, *rest: allocate_like(logits),
)
_FORWARD.register_autograd(_differentiate, _save)


class FusedCrossEntropyLoss(nn.Module):
    """`cross_entropy_loss` of logits [..., V] and targets [...], with its options kept and a reduction.

    Args:
        reduction: "mean", "sum" or "none".
        return_z_loss: Whether the call returns `(loss, z_loss)`.
        class_weight: The weight [V] of each class, or None.
    """

    class_weight: Tensor | None

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        logit_softcapping: float | None = None,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
        *,
        class_weight: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.logit_scale, self.logit_softcapping, self.lse_square_scale = (
            logit_scale,
            logit_softcapping,
            lse_square_scale,
        )
        self.inplace_backward, self.process_group, self.return_z_loss = inplace_backward, process_group, return_z_loss
        self.register_buffer("class_weight", class_weight, persistent=False)
        self._settings()

    def _settings(self) -> Settings:
        scaling = (self.label_smoothing, self.logit_scale, self.logit_softcapping, self.lse_square_scale)
        return checked_settings(self.ignore_index, *scaling, self.process_group, self.reduction)

    def forward(self, input: Tensor, target: Tensor) -> Any:
        """Returns the loss of the logits `input` [..., V] for `target` [...], and any z-loss."""
        options = (self.reduction, self.inplace_backward, self.process_group, self.class_weight)
        loss, z_loss = cross_entropy(input, target, self._settings(), *options)
        return (loss, z_loss) if self.return_z_loss else loss
