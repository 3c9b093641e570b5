"""The next-token loss."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fla.modules.fused_cross_entropy import cross_entropy
from fla.modules.fused_linear_cross_entropy import fused_linear_cross_entropy_loss
from fla.modules.l2warp import L2_PENALTY_FACTOR, l2_warp
from fla.ops.nn.cross_entropy import check_labels, checked_settings
from fla.utils.checks import INTEGERS, check_tensor
from fla.utils.hardware import uses_kernels
from fla.utils.modules import is_plain
from fla.utils.precision import widen

IGNORED = -100
BLOCKS = 8  # of tokens, for a head that has to be called


def next_tokens(hidden: Tensor, labels: Tensor | None, shift_labels: Tensor | None, ignored: int) -> Tensor:
    """Returns the target of each position: `shift_labels` as they are, or else the following label."""
    if shift_labels is not None:
        check_tensor("shift_labels", shift_labels, hidden.shape[:-1], dtypes=INTEGERS)
        return shift_labels.to(hidden.device, torch.long)
    check_tensor("labels", labels, hidden.shape[:-1], dtypes=INTEGERS)
    assert labels is not None
    return F.pad(labels.to(hidden.device, torch.long), (0, 1), value=ignored)[..., 1:].contiguous()


@dataclass
class TokenLoss:
    """The sum of the cross-entropy over `targets`, divided by `items` or else by their number. With none it is 0.

    Both methods return the loss and, if `accuracy` is set, the share of the targets that have the largest logit.
    """

    targets: Tensor
    items: Tensor | int | None = None
    accuracy: bool = False
    l2warp: bool = False
    fused: bool = True  # whether a GPU does without a float32 copy of the logits
    scale: float = 1.0
    cap: float | None = None

    def of_logits(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._finish(*self._sums(logits, self.targets, returned=True))

    def of_hidden(self, head: Any, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits never exist all at once."""
        if is_plain(head):
            results = fused_linear_cross_entropy_loss(
                hidden,
                self.targets,
                head.weight,
                head.bias,
                logit_scale=self.scale,
                logit_softcapping=self.cap,
                reduction="sum",
                use_l2warp=self.l2warp,
                l2_penalty_factor=self._penalty() if self.l2warp else 0,
                return_token_accuracy=self.accuracy,
            )
            total, accuracy = results if self.accuracy else (results, None)
            return self._finish(total, None)[0], accuracy

        def sums(tokens: Tensor, targets: Tensor) -> tuple[Tensor, Any]:
            return self._sums(head(tokens), targets)

        parts = zip(
            hidden.flatten(0, -2).tensor_split(BLOCKS), self.targets.flatten().tensor_split(BLOCKS), strict=True
        )
        totals, hits = zip(*(checkpoint(sums, *part, use_reentrant=False) for part in parts), strict=True)
        return self._finish(sum(totals), sum(hits) if self.accuracy else None)

    def _sums(self, logits: Tensor, targets: Tensor, returned: bool = False) -> tuple[Tensor, Tensor | None]:
        targets = targets.to(logits.device)
        if (self.fused and uses_kernels(logits)) or self.scale != 1 or self.cap is not None:
            settings = checked_settings(IGNORED, 0, self.scale, self.cap, 0, None, "sum")
            total = cross_entropy(logits, targets, settings, "sum", False, None, returned=returned)[0]
        else:
            check_labels("labels", targets, logits.shape[-1], IGNORED)
            total = F.cross_entropy(widen(logits).flatten(0, -2), targets.flatten(), reduction="sum")
        if self.l2warp:
            total = l2_warp(total, logits, self._penalty() * targets.numel() / max(self.targets.numel(), 1))
        return total, (logits.argmax(-1) == targets).sum() if self.accuracy else None

    def _penalty(self) -> Tensor | float:
        """The factor of `l2_warp` on the sum: the penalty is divided once, by `items` or else by all positions."""
        count = (self.targets != IGNORED).sum().clamp_min(1) if self.items is None else self.targets.numel()
        return L2_PENALTY_FACTOR * count

    def _finish(self, total: Any, hits: Any) -> tuple[Tensor, Tensor | None]:
        count = (self.targets != IGNORED).sum()
        value = _per_item(total, count if self.items is None else self.items)
        return value, None if hits is None else _per_item(hits, count)


def custom_loss(criterion: Any, arguments: tuple, items: Tensor | int | None) -> Tensor:
    if items is None:
        return criterion(*arguments)
    summing = copy.copy(criterion)
    summing.reduction = "sum"
    if getattr(criterion, "use_l2warp", False):  # or its penalty would be divided by both positions and `items`
        summing.l2_penalty_factor *= arguments[1].numel()
    return _per_item(summing(*arguments), items)


def l2_penalty_factor(targets: Tensor, items: Tensor | int | None) -> Tensor | float:
    """`l2_warp` divides by the number of positions. This factor makes it divide by `items` instead."""
    return L2_PENALTY_FACTOR if items is None else L2_PENALTY_FACTOR * _per_item(torch.ones_like(targets).sum(), items)


def real_tokens(hidden: Tensor, attention_mask: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """Returns [B * T], false at the pads and after the last packed document."""
    rows, length = hidden.shape[:2]
    if attention_mask is not None:
        return attention_mask[:, attention_mask.shape[1] - length :].to(hidden.device).flatten() != 0
    end = rows * length if cu_seqlens is None else cu_seqlens[-1].to(hidden.device)
    return torch.arange(rows * length, device=hidden.device) < end


def share(targets: Tensor, items: Tensor | int | None) -> Tensor | float:
    """Returns the weight of a mean over this micro-batch in a step that accumulates `items` targets."""
    return 1.0 if items is None else _per_item((targets != IGNORED).sum(), items)


def balancing_loss(router_logits: tuple[Tensor, ...], mask: Tensor, top_k: int, sum_over_ranks: Any = None) -> Tensor:
    """E * sum_e F_e P_e over the real tokens of all layers: F_e chose expert e, and P_e is its mean probability."""
    logits = widen(torch.stack([x.to(mask.device) for x in router_logits]))
    chosen = torch.zeros_like(logits).scatter(-1, logits.topk(top_k).indices, 1)
    sums = torch.stack([(x * mask[:, None]).sum((0, 1)) for x in (chosen, logits.softmax(-1), torch.ones_like(logits))])
    choices, probabilities, count = sums if sum_over_ranks is None else sum_over_ranks(sums)
    return logits.shape[-1] * (choices * probabilities / count.clamp_min(1).square()).sum()


def _per_item(total: Tensor, items: Tensor | int) -> Tensor:
    return total / (items.to(total.device).reshape(()).clamp_min(1) if isinstance(items, Tensor) else max(items, 1))
