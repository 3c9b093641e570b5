"""DeepSeek Sparse Attention (DeepSeek-AI, 2025): a light indexer chooses the keys of each token."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.core.arguments import check_head_first
from fla.ops.softmax import sparse
from fla.ops.softmax.blockwise import Block, rows_of
from fla.ops.softmax.checks import checked_view
from fla.ops.softmax.topk import best, chosen_keys, filled
from fla.ops.softmax.varlen import checked_heads, resolved_scale, run
from fla.utils.checks import INTEGERS, check_counts, check_optional, check_tensor

__all__ = ["naive_dsa", "naive_dsa_indexer"]


def naive_dsa_indexer(
    q_idx: Tensor,
    k_idx: Tensor,
    w_idx: Tensor | None = None,
    topk: int = 2048,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Chooses the positions s <= t with the largest sum over heads of w_t * activation(scale * q_t . k_s).

    Args:
        q_idx: The indexer's queries [B, T, H, D].
        k_idx: Its keys [B, T, D].
        w_idx: The weights [B, T, H] of its heads, or None.
        topk: How many positions to choose.
        scale: None means D^-1/2.
        cu_seqlens: [N + 1] boundaries of packed sequences.
        activation: None or "relu".

    Returns:
        int64 [B, T, topk]: the best first, and then -1.
    """
    return _choose(q_idx, k_idx, w_idx, topk, scale, cu_seqlens, activation, best_first=True).long()


@torch.no_grad()
def _choose(
    q_idx: Tensor,
    k_idx: Tensor,
    w_idx: Tensor | None,
    topk: int,
    scale: float | None,
    cu_seqlens: Tensor | None,
    activation: str | None,
    best_first: bool,
) -> Tensor:
    """`naive_dsa_indexer`. Without `best_first` the positions may have any order, which saves a sort."""
    check_tensor("q_idx", q_idx, ("B", "T", "H", "D"))
    check_tensor("k_idx", k_idx, (*q_idx.shape[:2], q_idx.shape[3]), q_idx.device)
    check_optional("w_idx", w_idx, q_idx.shape[:3], q_idx.device)
    check_counts(topk=topk)
    if activation not in (None, "relu"):
        raise ValueError(f"`activation` must be None or 'relu', got {activation!r}")
    keys = k_idx[:, :, None]
    if sparse.supports(q_idx, keys):
        view, scale = checked_view(q_idx, keys, keys, cu_seqlens), resolved_scale(scale, q_idx)
        return sparse.choose_by_indexer(q_idx, keys, w_idx, view, 1, topk, scale, bool(activation), best_first)[:, :, 0]

    def formula(block: Block, q: Tensor, w: Tensor | None, k: Tensor) -> Tensor:
        scores = block.scores(q, k).relu_() if activation else block.scores(q, k)
        scores = (scores if w is None else scores.mul_(w[..., None])).sum(1, keepdim=True)
        return filled(best(scores, block.visible(), topk), topk) + 1  # a token outside the sequences gets 0

    return run(rows_of(formula, 2, scale=scale), (q_idx, w_idx), (keys,), cu_seqlens)[:, :, 0] - 1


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
    *,
    head_first: bool = False,
) -> Any:
    """Computes DeepSeek sparse attention: each query attends to the positions that an indexer chooses.

    `parallel_attn` and `naive_dsa_indexer` describe the other arguments. The indexer's activation is a ReLU.

    Args:
        indices: [B, T, topk], a set of positions to use in place of the indexer's.
        return_indices: Whether to return the positions too.

    Returns:
        o [B, T, H, V], or `(o, indices)`.
    """
    check_head_first(head_first)
    q, k, v = checked_heads(q, k, v, history=False)
    is_given = indices is not None
    if indices is None:
        check_tensor("q_idx", q_idx, (*q.shape[:2], "H", "D"), q.device)
        indices = _choose(q_idx, k_idx, w_idx, topk, None, cu_seqlens, "relu", best_first=return_indices)
    check_tensor("indices", indices, (*q.shape[:2], "topk"), q.device, INTEGERS)
    if sparse.supports(q, k, v) and indices.shape[2] > 0:
        choice = (sparse.as_choice(indices, k.shape[1]) if is_given else indices.int())[:, :, None]
        o = sparse.attend_to_blocks(q, checked_view(q, k, v, cu_seqlens), choice, 1, resolved_scale(scale, q))
    else:
        o = run(rows_of(_formula, 2, scale=scale), (q, indices[:, :, None]), (k, v), cu_seqlens)
    return (o, indices if is_given else indices.long()) if return_indices else o
