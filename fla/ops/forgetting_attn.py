"""Forgetting Transformer: Softmax Attention with a Forget Gate (Lin, Nikishin, He and Courville, 2025)."""

from torch import Tensor

from fla.ops.attn import parallel_attn
from fla.ops.core.arguments import check_head_first
from fla.utils.checks import check_tensor

__all__ = ["naive_forgetting_attn", "parallel_forgetting_attn"]


def parallel_forgetting_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    window_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> Tensor:
    """`parallel_attn` with the log forget gate g [B, T, H]."""
    check_head_first(head_first)
    check_tensor("g", g)
    return parallel_attn(q, k, v, g, scale, window_size, cu_seqlens)


def naive_forgetting_attn(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scale: float | None = None, window_size: int | None = None
) -> Tensor:
    return parallel_forgetting_attn(q, k, v, g, scale, window_size)
