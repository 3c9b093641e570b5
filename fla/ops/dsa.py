"""DeepSeek Sparse Attention (DeepSeek-AI, 2025): a light indexer chooses the keys of each token."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.softmax.blockwise import Block, rows_of
from fla.ops.softmax.topk import best, chosen_keys, filled
from fla.ops.softmax.varlen import checked_heads, run
from fla.utils.checks import INTEGERS, check_counts, check_optional, check_tensor

__all__ = ["naive_dsa", "naive_dsa_indexer"]


@torch.no_grad()
def naive_dsa_indexer(
    q_idx: Tensor,
    k_idx: Tensor,
    w_idx: Tensor | None = None,
    topk: int = 2048,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """The `topk` positions s <= t with the largest sum over heads of w_t * activation(scale * q_t . k_s).

    q_idx is [B, T, H, D], k_idx [B, T, D] and w_idx [B, T, H]. The result [B, T, topk] has the best first, then -1.
    """
    check_tensor("q_idx", q_idx, ("B", "T", "H", "D"))
    check_tensor("k_idx", k_idx, (*q_idx.shape[:2], q_idx.shape[3]), q_idx.device)
    check_optional("w_idx", w_idx, q_idx.shape[:3], q_idx.device)
    check_counts(topk=topk)
    if activation not in (None, "relu"):
        raise ValueError(f"`activation` must be None or 'relu', got {activation!r}")

    def formula(block: Block, q: Tensor, w: Tensor | None, k: Tensor) -> Tensor:
        scores = block.scores(q, k).relu_() if activation else block.scores(q, k)
        scores = (scores if w is None else scores.mul_(w[..., None])).sum(1, keepdim=True)
        return filled(best(scores, block.visible(), topk), topk) + 1  # a token outside the sequences gets 0

    return run(rows_of(formula, 2, scale=scale), (q_idx, w_idx), (k_idx[:, :, None],), cu_seqlens)[:, :, 0] - 1


def _formula(block: Block, q: Tensor, indices: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return block.attend(q, k, v, chosen_keys(block, indices))


def naive_dsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_idx: Any,
    k_idx: Any,
    w_idx: Tensor | None = None,
    indices: Tensor | None = None,
    topk: int = 2048,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    return_indices: bool = False,
) -> Any:
    """Attention to the set `indices` [B, T, topk] of positions, by default those of the indexer under a ReLU."""
    q, k, v = checked_heads(q, k, v, history=False)
    if indices is None:
        check_tensor("q_idx", q_idx, (*q.shape[:2], "H", "D"), q.device)
        indices = naive_dsa_indexer(q_idx, k_idx, w_idx, topk, cu_seqlens=cu_seqlens, activation="relu")
    check_tensor("indices", indices, (*q.shape[:2], "topk"), q.device, INTEGERS)
    o = run(rows_of(_formula, 2, scale=scale), (q, indices[:, :, None]), (k, v), cu_seqlens)
    return (o, indices) if return_indices else o
