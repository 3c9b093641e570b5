"""The losses of group relative policy optimisation (Shao et al., 2024)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.modules.fused_cross_entropy import cross_entropy_loss
from fla.utils.checks import INTEGERS, MASKS, check_tensor
from fla.utils.precision import widen

__all__ = ["fused_grpo_loss", "grpo_loss_torch", "grpo_loss_with_old_logps"]
_IGNORED = -100


def fused_grpo_loss(
    logits: Tensor,
    ref_logp: Tensor,
    input_ids: Tensor,
    advantages: Tensor,
    beta: float = 0.1,
    completion_mask: Tensor | None = None,
    save_kl: bool = False,
    inplace: bool = False,
) -> Any:
    """Computes each token's loss for one on-policy step, without a float32 copy of the logits.

    Args:
        logits: [B, L + 1, V]. The last position is not used.
        ref_logp: The reference model's log-probabilities [B, L].
        input_ids: [B, at least L], whose last L are the completions.
        advantages: [B].
        beta: The weight of the KL estimate exp(d) - d - 1, where d = ref_logp - logp.
        completion_mask: [B, L], with zeros at the tokens that do not count.
        save_kl: Whether to return that estimate too.
        inplace: Whether the backward pass may overwrite `logits` with their gradient.

    Returns:
        The float32 loss [B, L], which is 0 where masked, or with `save_kl` the pair `(loss, kl)`.
    """
    targets, counted = _targets(logits, ref_logp, input_ids, advantages, completion_mask)
    # The last position is ignored and not cut off, as that would copy the logits.
    targets = F.pad(targets.where(counted, _IGNORED), (0, 1), value=_IGNORED)
    losses, _ = cross_entropy_loss(logits, targets, ignore_index=_IGNORED, inplace_backward=inplace)
    return _loss(-losses[:, :-1], ref_logp, advantages, beta, counted, save_kl)


def grpo_loss_torch(
    logits: Tensor,
    ref_logp: Tensor,
    input_ids: Tensor,
    advantages: Tensor,
    beta: float = 0.1,
    completion_mask: Tensor | None = None,
    save_kl: bool = False,
) -> Any:
    """`fused_grpo_loss` in plain PyTorch."""
    targets, counted = _targets(logits, ref_logp, input_ids, advantages, completion_mask)
    logp = widen(logits[:, :-1]).log_softmax(-1).gather(-1, (targets * counted)[..., None])[..., 0]
    return _loss(logp, ref_logp, advantages, beta, counted, save_kl)


def _targets(
    logits: Tensor, ref_logp: Tensor, input_ids: Tensor, advantages: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Checks the arguments, and returns the completions' ids and whether each counts."""
    check_tensor("logits", logits, ("B", "L + 1", "V"))
    rows, length, device = logits.shape[0], logits.shape[1] - 1, logits.device
    check_tensor("ref_logp", ref_logp, (rows, length), device)
    check_tensor("input_ids", input_ids, (rows, "at least L"), device, INTEGERS)
    check_tensor("advantages", advantages, (rows,), device)
    if input_ids.shape[1] < length:
        raise ValueError(f"`input_ids` has {input_ids.shape[1]} columns, fewer than the {length} of `ref_logp`")
    targets = input_ids[:, input_ids.shape[1] - length :].long()
    if mask is None:
        return targets, torch.ones_like(targets, dtype=torch.bool)
    check_tensor("completion_mask", mask, (rows, length), device, MASKS)
    return targets, mask.bool()


def _loss(logp: Tensor, ref_logp: Tensor, advantages: Tensor, beta: float, counted: Tensor, save_kl: bool) -> Any:
    kl = _kl_estimate(logp, ref_logp, counted)
    loss = (beta * kl - advantages[:, None] * (logp - logp.detach()).exp()).where(counted, 0)
    return (loss, kl) if save_kl else loss


def _kl_estimate(logp: Tensor, ref_logp: Tensor, counted: Tensor) -> Tensor:
    gap = (ref_logp - logp).where(counted, 0)  # before the exponential, which a pad could overflow
    return gap.expm1() - gap


def grpo_loss_with_old_logps(
    logps: Tensor,
    ref_logps: Tensor,
    old_logps: Tensor,
    pad_mask: Tensor,
    logits_to_keep: int,
    rewards: Tensor,
    beta: float = 0.2,
    epsilon: float = 0.2,
) -> Tensor:
    """Computes the clipped loss of one group of completions, as a mean over their tokens.

    Args:
        logps: The policy's log-probabilities [B, L].
        ref_logps: Those of the reference model.
        old_logps: Those of the policy that sampled.
        pad_mask: [B, L], true at the tokens that count.
        logits_to_keep: L.
        rewards: [B], with B of at least 2. Standardised, they are the advantages.
        beta: The weight of the KL estimate.
        epsilon: The ratio of the new to the old probability is clipped to 1 +- epsilon.
    """
    check_tensor("logps", logps, ("B", logits_to_keep))
    check_tensor("ref_logps", ref_logps, logps.shape, logps.device)
    check_tensor("old_logps", old_logps, logps.shape, logps.device)
    check_tensor("pad_mask", pad_mask, logps.shape, logps.device, MASKS)
    check_tensor("rewards", rewards, logps.shape[:1], logps.device)
    if len(rewards) < 2:
        raise ValueError(f"`rewards` needs at least two completions to compare, got {len(rewards)}")
    logps, rewards, counted = widen(logps), widen(rewards), pad_mask.bool()
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-8))[:, None]
    ratio = (logps - old_logps).where(counted, 0).exp()
    gain = torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - epsilon, 1 + epsilon))
    losses = beta * _kl_estimate(logps, ref_logps, counted) - gain
    return losses.where(counted, 0).sum() / counted.sum().clamp_min(1)
