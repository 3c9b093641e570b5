"""A penalty on large logits that shows in the gradient and not in the loss."""

from torch import Tensor

from fla.utils.checks import check_tensor
from fla.utils.precision import widen

__all__ = ["l2_warp"]

L2_PENALTY_FACTOR = 1e-4


def l2_warp(loss: Tensor, logits: Tensor, l2_penalty_factor: float | Tensor = L2_PENALTY_FACTOR) -> Tensor:
    """Adds to `loss` the gradient, but not the value, of factor / 2 times the mean square of the largest logits.

    Args:
        loss: One number.
        logits: [..., V].
        l2_penalty_factor: The factor.

    Returns:
        A tensor equal to `loss`.
    """
    check_tensor("loss", loss)
    check_tensor("logits", logits, device=loss.device)
    if loss.numel() != 1:
        raise ValueError(f"`loss` must be one number, got shape {list(loss.shape)}")
    largest = widen(logits.max(-1).values)
    penalty = l2_penalty_factor / 2 * largest.square().sum() / max(largest.numel(), 1)
    return loss + (penalty - penalty.detach()).to(loss.dtype)
