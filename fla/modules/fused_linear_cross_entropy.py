"""A linear head and its cross-entropy, in blocks of rows, so that the full logits never exist."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fla._compat.lazy import lazy_names
from fla.modules.l2warp import L2_PENALTY_FACTOR
from fla.ops.core.custom_op import Op
from fla.ops.nn.chunked_head import allocate_gradients, check_head, scale_gradients, through_head, wanted_gradients
from fla.ops.nn.cross_entropy import SETTINGS_SCHEMA, Objective, Settings, checked_settings, reduce_rows, weigh_targets
from fla.utils.allocation import allocate_like

__all__ = ["FusedLinearCrossEntropyLoss", "fused_linear_cross_entropy_loss", "token_log_probs"]
__getattr__ = lazy_names(__name__, "fla.modules.parallel", "LinearLossParallel")


def fused_linear_cross_entropy_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    logit_softcapping: float | None = None,
    num_chunks: int = 8,
    reduction: str = "mean",
    use_l2warp: bool = False,
    l2_penalty_factor: float | Tensor = L2_PENALTY_FACTOR,
    accumulate_grad_in_fp32: bool = True,
    process_group: Any = None,
    *,
    class_weight: Tensor | None = None,
    lse_square_scale: float = 0.0,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
) -> Any:
    """Computes the cross-entropy of a linear head, without ever holding all the logits.

    Args:
        x: Hidden states [..., D].
        target: Classes [...], not shifted here.
        weight: The head's weight [V, D].
        bias: Its bias [V], or None.
        ignore_index: The target of positions that do not count.
        label_smoothing: The share of the target that is spread over all classes.
        logit_scale: Multiplies the logits.
        logit_softcapping: Then replaces each logit z by cap * tanh(z / cap), unless it is None.
        lse_square_scale: The weight of the z-loss, the square of the log-sum-exp.
        num_chunks: Blocks into which the tokens are cut. More need less memory.
        reduction: "mean", "sum" or "none".
        use_l2warp: Whether to add the gradient of `l2_warp`.
        l2_penalty_factor: The factor of that penalty.
        accumulate_grad_in_fp32: Whether the weight's gradient is summed over the blocks in float32.
        process_group: Splits the classes: rank r holds those from r * V. Every rank has the same `x` and `target`.
        class_weight: The weight [V] of each class, or None.
        return_z_loss: Whether to return the z-loss too.
        return_token_accuracy: Whether to return the share of targets that have the largest logit too.

    Returns:
        The loss, or a tuple of it and then the z-loss and the accuracy, if either is asked for.
    """
    scaling = (label_smoothing, logit_scale, logit_softcapping, lse_square_scale)
    settings = checked_settings(ignore_index, *scaling, process_group, reduction)
    if num_chunks < 1:
        raise ValueError(f"`num_chunks` must be at least 1, got {num_chunks}")
    if use_l2warp and reduction == "none":
        raise ValueError("`use_l2warp` needs the `reduction` 'mean' or 'sum'")
    dtype = check_head(x, weight, bias)
    flat, divisor = weigh_targets(target, x, weight.shape[0], class_weight, ignore_index, process_group)
    warp = None
    if use_l2warp:  # the mean will divide it again
        warp = (divisor if reduction == "mean" else torch.ones_like(divisor)).double() * l2_penalty_factor
        warp = warp / max(flat.shape[0], 1)
    # A sum's gradient is known but for a factor, so it is made at once. Losses for each token must wait for theirs.
    summed = reduction != "none"
    wanted = wanted_gradients(x, weight, bias) if summed else [False] * 3
    options = (wanted, summed, return_token_accuracy, dtype, accumulate_grad_in_fp32, num_chunks, *settings)
    losses, z_losses, hits, *_ = _LOSS(
        x.reshape(-1, x.shape[-1]), weight, bias, flat, class_weight, None, warp, *options
    )
    results = [reduce_rows(losses, reduction, divisor, target.shape)]
    if return_z_loss:
        results.append(reduce_rows(z_losses.detach(), reduction, divisor, target.shape))
    if return_token_accuracy:
        counted = flat != ignore_index
        results.append((hits & counted).sum() / counted.sum().clamp_min(1))
    return tuple(results) if len(results) > 1 else results[0]


def token_log_probs(
    x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None = None, temperature: float = 1.0, **options: Any
) -> Tensor:
    """Returns log softmax(logits / `temperature`) at each target, and 0 where the target is ignored.

    The other arguments and `options` are those of `fused_linear_cross_entropy_loss`. The result has the shape of
    `target`.
    """
    if not temperature > 0:
        raise ValueError(f"`temperature` must be positive, got {temperature}")
    options["logit_scale"] = options.get("logit_scale", 1.0) / temperature
    if options.get("logit_softcapping") is not None:  # the temperature divides the capped logits
        options["logit_softcapping"] /= temperature
    return -fused_linear_cross_entropy_loss(x, target, weight, bias, reduction="none", **options)


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    upstream: Tensor | None,
    warp: Tensor | None,
    wanted: list[bool],
    summed: bool,
    accuracy: bool,
    dtype: torch.dtype,
    wide: bool,
    chunks: int,
    *settings: Any,
) -> Any:
    objective = Objective(target, class_weight, weight.shape[0], x, Settings(*settings))
    upstream = torch.ones_like(objective.hard) if upstream is None else upstream
    statistics, hits = [], torch.zeros_like(target, dtype=torch.bool)

    def visit(logits: Tensor, rows: slice) -> None:
        statistics.append(objective.statistics(logits, rows))
        penalty: tuple[Tensor, ...] = ()
        if accuracy or warp is not None:
            largest, guess = objective.largest(logits)
            hits[rows] = guess == target[rows]
            penalty = () if warp is None else (guess, largest * warp)
        if any(wanted):
            objective.gradient(logits, logits, rows, statistics[-1][0], upstream[rows], *penalty)

    dx, *gradients = through_head(x, weight, bias, dtype, wide, wanted, chunks, visit)
    if dx is not None and objective.group is not None:
        dist.all_reduce(dx, group=objective.group)
    losses, z_losses = objective.losses(*map(torch.cat, zip(*statistics, strict=True)))
    return losses.sum() if summed else losses, z_losses, hits, dx, *gradients


def _fake(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    upstream: Tensor | None,
    warp: Tensor | None,
    wanted: list[bool],
    summed: bool,
    accuracy: bool,
    dtype: torch.dtype,
    wide: bool,
    *_: Any,
) -> Any:
    rows = allocate_like(target, torch.promote_types(dtype, torch.float32))
    losses = rows.new_empty(() if summed else rows.shape)
    return losses, rows, allocate_like(target, torch.bool), *allocate_gradients(x, weight, dtype, wide, wanted)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, target, class_weight, _upstream, _warp, _wanted, ctx.summed, _accuracy, *ctx.options = inputs
    _, z_losses, hits, *gradients = output
    ctx.dtypes = [x.dtype, weight.dtype, None if bias is None else bias.dtype]
    ctx.mark_non_differentiable(z_losses, hits, *(gradient for gradient in gradients if gradient is not None))
    ctx.save_for_backward(*(gradients if ctx.summed else (x, weight, bias, target, class_weight)))


def _differentiate(ctx: Any, upstream: Tensor | None, *unused: Any) -> Any:
    if upstream is None:
        return ()
    if ctx.summed:
        return scale_gradients(ctx, ctx.saved_tensors, upstream)
    # The logits' gradient is rounded to their dtype, so the weights are brought near 1 for it.
    unit = torch.cat([upstream.abs(), upstream.new_full([1], 1e-30)]).max().log2().ceil().exp2()
    needs_x, needs_weight, needs_bias, *_ = ctx.needs_input_grad
    options = ([needs_x, needs_weight, needs_bias], False, False, *ctx.options)
    _, _, _, *gradients = _LOSS(*ctx.saved_tensors, upstream / unit, None, *options)
    return scale_gradients(ctx, gradients, unit)


_SCHEMA = f"""(
    Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, Tensor? upstream, Tensor? warp,
    bool[] wanted, bool summed, bool accuracy, ScalarType dtype, bool wide, SymInt chunks, {SETTINGS_SCHEMA}
) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"""
_LOSS = Op("linear_cross_entropy", " ".join(_SCHEMA.split()), _run, _fake)
_LOSS.register_autograd(_differentiate, _save)


class FusedLinearCrossEntropyLoss(nn.Module):
    """`fused_linear_cross_entropy_loss` with its options kept."""

    class_weight: Tensor | None

    def __init__(
        self,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        logit_softcapping: float | None = None,
        num_chunks: int = 8,
        reduction: str = "mean",
        use_l2warp: bool = False,
        l2_penalty_factor: float = L2_PENALTY_FACTOR,
        accumulate_grad_in_fp32: bool = True,
        process_group: Any = None,
        *,
        class_weight: Tensor | None = None,
        lse_square_scale: float = 0.0,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
    ) -> None:
        super().__init__()
        checked_settings(ignore_index, label_smoothing, logit_scale, logit_softcapping, 0, process_group, reduction)
        self.ignore_index, self.label_smoothing, self.num_chunks = ignore_index, label_smoothing, num_chunks
        self.logit_scale, self.logit_softcapping, self.reduction = logit_scale, logit_softcapping, reduction
        self.use_l2warp, self.l2_penalty_factor, self.lse_square_scale = use_l2warp, l2_penalty_factor, lse_square_scale
        self.accumulate_grad_in_fp32, self.process_group = accumulate_grad_in_fp32, process_group
        self.return_z_loss, self.return_token_accuracy = return_z_loss, return_token_accuracy
        self.register_buffer("class_weight", class_weight, persistent=False)

    def forward(self, x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        """Returns `fused_linear_cross_entropy_loss` of these arguments."""
        return fused_linear_cross_entropy_loss(
            x,
            target,
            weight,
            bias,
            self.ignore_index,
            self.label_smoothing,
            self.logit_scale,
            self.logit_softcapping,
            self.num_chunks,
            self.reduction,
            self.use_l2warp,
            self.l2_penalty_factor,
            self.accumulate_grad_in_fp32,
            self.process_group,
            class_weight=self.class_weight,
            lse_square_scale=self.lse_square_scale,
            return_z_loss=self.return_z_loss,
            return_token_accuracy=self.return_token_accuracy,
        )
