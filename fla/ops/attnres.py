"""Attention residuals: for each token, a softmax-weighted sum of the outputs of earlier depths."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fla._compat.torch_internals import in_func_transform
from fla.utils.checks import check_tensor
from fla.utils.precision import widen

__all__ = ["fused_attnres", "naive_attnres"]


def naive_attnres(
    query: Tensor,
    residuals: Sequence[Tensor],
    rms_weight: Tensor,
    output_rms_weight: Tensor | None = None,
    rms_eps: float = 1e-6,
    scale: float = 1.0,
    return_weights: bool = False,
) -> Any:
    """`fused_attnres` with `checkpoint_level=0`."""
    return fused_attnres(query, residuals, rms_weight, output_rms_weight, rms_eps, scale, return_weights, 0)


def fused_attnres(
    query: Tensor,
    residuals: Sequence[Tensor],
    rms_weight: Tensor,
    output_rms_weight: Tensor | None = None,
    rms_eps: float = 1e-6,
    scale: float = 1.0,
    return_weights: bool = False,
    checkpoint_level: int = 1,
) -> Any:
    """Computes sum_j p_j z_j for each token, with p = softmax_j(scale * query . RMSNorm(z_j)), in float32.

    Args:
        query: [D], or any shape with D numbers.
        residuals: The tensors z_j, each [..., D].
        rms_weight: The weight [D] of their RMS norm.
        output_rms_weight: The weight [D] of an RMS norm of the result, or None for no such norm.
        rms_eps: The epsilon of both norms.
        scale: Multiplies the scores.
        return_weights: Whether to return p too.
        checkpoint_level: With 1, only the inputs are saved for the backward pass.

    Returns:
        The sum [..., D], or with `return_weights` the sum and p [residuals, ...], which has no gradient.
    """
    if len(residuals) == 0:
        raise ValueError("`residuals` must hold at least one tensor")
    if checkpoint_level not in (0, 1):
        raise ValueError(f"`checkpoint_level` must be 0 or 1, got {checkpoint_level!r}")
    check_tensor("residuals[0]", first := residuals[0])
    for index, z in enumerate(residuals):
        check_tensor(f"residuals[{index}]", z, first.shape, first.device)
    check_tensor("query", query)
    query = query.flatten()
    for name, x in (("query", query), ("rms_weight", rms_weight), ("output_rms_weight", output_rms_weight)):
        if x is not None or name != "output_rms_weight":
            check_tensor(name, x, first.shape[-1:], first.device)
    run: Any = _attend
    if checkpoint_level and torch.is_grad_enabled() and not in_func_transform():  # which refuses checkpoints
        run = partial(checkpoint, _attend, use_reentrant=False, preserve_rng_state=False)
    o, weights = run(scale * widen(query) * rms_weight, output_rms_weight, rms_eps, *residuals)
    return (o, weights.detach()) if return_weights else o


def _attend(direction: Tensor, output_weight: Tensor | None, eps: float, *residuals: Tensor) -> tuple[Tensor, Tensor]:
    stacked = widen(torch.stack(residuals))
    weights = ((stacked * direction).sum(-1, keepdim=True) * _inverse_rms(stacked, eps)).softmax(0)
    o = (weights * stacked).sum(0)
    if output_weight is not None:
        o = o * _inverse_rms(o, eps) * output_weight
    return o.to(residuals[0].dtype), weights.squeeze(-1)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()
