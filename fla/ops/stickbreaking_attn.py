"""Scaling Stick-Breaking Attention (Tan, Yang, Courville, Panda and Shen, 2024)."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fla.ops.core.arguments import check_head_first
from fla.ops.core.higher_derivatives import twice_differentiable
from fla.ops.softmax.blockwise import Block, grouped_matmul, hide, rows_of
from fla.ops.softmax.checks import checked_view
from fla.ops.softmax.kv import KVView
from fla.ops.softmax.torch_backend import on_layout
from fla.ops.softmax.variants import stickbreaking as kernels
from fla.ops.softmax.variants.decoding import decode, decodes
from fla.ops.softmax.variants.layout import block_operands, layout_of
from fla.ops.softmax.varlen import checked_heads, resolved_scale

__all__ = ["naive_stickbreaking_attn", "parallel_stickbreaking_attn", "parallel_stickbreaking_attn_decoding"]


def _formula(block: Block, q: Tensor, k: Tensor, v: Tensor, own: bool) -> tuple[Tensor, Tensor]:
    logits = hide(block.scores(q, k.flip(2)), block.visible(own).flip(-1))  # the newest key first
    left = F.logsigmoid(-logits).cumsum(-1)  # the log of what remains of the stick after each key
    return grouped_matmul((logits + left).exp(), v.flip(2)), left[..., -1].exp().to(q.dtype)


def stickbreaking_attention(
    q: Tensor, view: KVView, scale: float | None = None, attend_current: bool = False
) -> tuple[Tensor, Tensor]:
    """`parallel_stickbreaking_attn` on keys in any layout."""
    scale, attend_current = resolved_scale(scale, q), bool(attend_current)
    if decodes(q, view):
        return decode(q, view, scale, sees_own_key=attend_current, breaks_stick=True)
    in_pytorch = partial(on_layout, rows_of(partial(_formula, own=attend_current), 1, scale=scale))
    if operands := block_operands(q, view):
        results = kernels.attend(*operands, layout_of(view), scale, attend_current)
        return twice_differentiable(results, in_pytorch, (q,), view)
    return in_pytorch((q,), view)


def parallel_stickbreaking_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    attend_current: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Computes stick-breaking attention. `parallel_attn` describes the other arguments.

    From the newest to the oldest, each key takes the share sigmoid(scale * q . k) of the weight that is left.

    Args:
        attend_current: Whether a token's own key comes first.

    Returns:
        o [B, T, H, V], and the weight [B, T, H] that no key took.
    """
    check_head_first(head_first)
    q, k, v = checked_heads(q, k, v)
    return stickbreaking_attention(q, checked_view(q, k, v, cu_seqlens), scale, attend_current)


def naive_stickbreaking_attn(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, attend_current: bool = False
) -> tuple[Tensor, Tensor]:
    """Computes `parallel_stickbreaking_attn`, under upstream FLA's name for its reference."""
    return parallel_stickbreaking_attn(q, k, v, scale, attend_current)


def parallel_stickbreaking_attn_decoding(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    attend_current: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `parallel_stickbreaking_attn` for queries that are the last tokens of each sequence of keys.

    Args:
        cu_seqlens_q, cu_seqlens_k: The boundaries [N + 1] of packed queries and keys. Give both or neither.
    """
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise ValueError("give both `cu_seqlens_q` and `cu_seqlens_k`, or neither")
    boundaries: Any = None if cu_seqlens_q is None else (cu_seqlens_q, cu_seqlens_k)
    return parallel_stickbreaking_attn(q, k, v, scale, attend_current, boundaries)
