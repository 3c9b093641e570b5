"""Scores several completions of a prompt with one pass over it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.models.base.cache import Cache
from fla.utils.checks import INTEGERS, MASKS, check_tensor
from fla.utils.precision import widen

__all__ = ["completion_log_probs"]


def completion_log_probs(
    model: Any,
    prompt_ids: Tensor,
    completion_ids: Tensor,
    prompt_mask: Tensor | None = None,
    completion_mask: Tensor | None = None,
) -> Tensor:
    """Computes each prompt once and continues its state n times. Values and gradients equal those of n full passes.

    Args:
        model: One of this library's causal LMs, with adapters or without.
        prompt_ids: [B, P].
        completion_ids: [B, n, C].
        prompt_mask: [B, P], 0 at the pads, which may lie on either side.
        completion_mask: [B, n, C], 0 at the pads, which must follow the real tokens.

    Returns:
        [B, n, C]: the log-probability of each completion's tokens, in at least float32, and 0 at the pads.
    """
    check_tensor("prompt_ids", prompt_ids, ["B", "P"], dtypes=INTEGERS)
    check_tensor("completion_ids", completion_ids, [len(prompt_ids), "n", "C"], dtypes=INTEGERS)
    in_prompt = _real_tokens("prompt_mask", prompt_mask, prompt_ids)
    in_completion = _real_tokens("completion_mask", completion_mask, completion_ids)
    if not in_prompt.any(1).all():
        raise ValueError("each prompt needs a real token, which predicts the first of its completions")
    if (in_completion[..., 1:] > in_completion[..., :-1]).any():
        raise ValueError("`completion_mask` must have its pads on the right")

    count, cache = completion_ids.shape[1], Cache()
    continued = {"past_key_values": cache, "use_cache": True}
    first = model(input_ids=prompt_ids, attention_mask=in_prompt, logits_to_keep=1, **continued).logits
    cache.batch_repeat_interleave(count)
    tokens, is_real = completion_ids.masked_fill(~in_completion, 0).flatten(0, 1), in_completion.flatten(0, 1)
    mask = torch.cat([in_prompt.repeat_interleave(count, 0), is_real], 1)
    later = model(input_ids=tokens, attention_mask=mask, past_key_values=cache, use_cache=False).logits
    logits = torch.cat([first.repeat_interleave(count, 0), later[:, :-1]], 1)
    losses = F.cross_entropy(widen(logits).flatten(0, 1), tokens.long().flatten(), reduction="none")
    return -losses.view_as(completion_ids).masked_fill(~in_completion, 0)


def _real_tokens(name: str, mask: Tensor | None, ids: Tensor) -> Tensor:
    if mask is None:
        return torch.ones_like(ids, dtype=torch.bool)
    check_tensor(name, mask, ids.shape, dtypes=MASKS)
    return mask != 0
