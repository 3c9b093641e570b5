"""Forgetting Transformer: Softmax Attention with a Forget Gate (Lin, Nikishin, He and Courville, 2025)."""

from torch import Tensor

from fla.ops.core.arguments import check_head_first
from fla.ops.core.higher_derivatives import twice_differentiable
from fla.ops.softmax import torch_backend
from fla.ops.softmax.attention import attention
from fla.ops.softmax.checks import checked_view
from fla.ops.softmax.kv import KVView, Mask
from fla.ops.softmax.variants import forgetting as kernels
from fla.ops.softmax.variants.decoding import decode, decodes
from fla.ops.softmax.variants.layout import block_operands, layout_of
from fla.ops.softmax.varlen import checked_heads, resolved_scale
from fla.utils.checks import check_counts, check_tensor

__all__ = ["naive_forgetting_attn", "parallel_forgetting_attn"]


def forgetting_attention(q: Tensor, view: KVView, scale: float | None = None, window: int | None = None) -> Tensor:
    """`parallel_forgetting_attn` on keys in any layout. The view's one extra is g."""
    (g,), scale = view.extras, resolved_scale(scale, q)
    if decodes(q, view):
        return decode(q, view, scale, window, gate=g)[0]
    if operands := block_operands(q, view):
        o = kernels.attend(*operands, g, layout_of(view), scale, window)
        inputs = (q, view.kv, Mask(window=window), scale, g, None, view.cu_seqlens)
        return twice_differentiable(o, torch_backend.attend, *inputs)
    return attention(q, view.kv, Mask(window=window), scale=scale, gate=g, cu_seqlens=view.cu_seqlens)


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
    q, k, v = checked_heads(q, k, v)
    check_tensor("g", g, (*k.shape[:2], q.shape[2]), q.device)
    check_counts(window_size=window_size)
    return forgetting_attention(q, checked_view(q, k, v, cu_seqlens, (g,)), scale, window_size)


def naive_forgetting_attn(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scale: float | None = None, window_size: int | None = None
) -> Tensor:
    """Computes `parallel_forgetting_attn`, under upstream FLA's name for its reference."""
    return parallel_forgetting_attn(q, k, v, g, scale, window_size)
