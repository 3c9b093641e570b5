"""Understanding Transformer from the Perspective of Associative Memory (Zhong, Xu, Ao and Shi, 2025)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.core.arguments import check_head_first
from fla.ops.core.custom_op import may_be_differentiated
from fla.ops.softmax.attention import attention
from fla.ops.softmax.blockwise import Block, grouped_matmul, hide, rows_of
from fla.ops.softmax.checks import checked_view
from fla.ops.softmax.kv import DenseKV, KVView, Mask, PackedKV, PagedKV
from fla.ops.softmax.sdpa import is_asked_for_math
from fla.ops.softmax.torch_backend import gather_pages, on_layout
from fla.ops.softmax.variants import deltaformer as kernels
from fla.ops.softmax.variants.decoding import decode, decodes
from fla.ops.softmax.variants.layout import block_operands, layout_of
from fla.ops.softmax.varlen import checked_heads, each
from fla.utils.checks import MASKS, check_counts, check_optional, check_tensor
from fla.utils.precision import widen

__all__ = ["deltaformer_attn", "naive_deltaformer_attn"]


def _formula(block: Block, q: Tensor, beta: Tensor | None, k: Tensor, v: Tensor) -> Tensor:
    visible, past = block.visible(own=False), block.past
    strength = visible.any(-1) if beta is None else beta * visible.any(-1)
    weights = hide(block.scores(q, k), visible).softmax(-1)
    solved = [u for (u,) in block.earlier]
    known = torch.cat([v[:, :, : past - sum(u.shape[2] for u in solved)], *solved], 2)
    wanted = v[:, :, past:] - strength[..., None] * grouped_matmul(weights[..., :past], known)
    system = strength[..., None] * weights[..., past:]
    return torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)


def corrected_values(q: Tensor, beta: Tensor | None, v: Tensor, view: KVView, size: int | None = None) -> Tensor:
    """u for the queries' tokens, whose values are v. Values have H heads, and the view's earlier ones are corrected.

    PyTorch solves `size` tokens at a time.
    """
    if q.shape[1] == 1 and decodes(q, view, beta):
        predictions = widen(decode(q, view, q.shape[3] ** -0.5, sees_own_key=False)[0])
        return (v - (predictions if beta is None else beta[..., None] * predictions)).to(v.dtype)
    kv, _, cu_seqlens = view
    if isinstance(kv, PagedKV) and cu_seqlens is None:  # drafts, each of which needs the one before
        view = KVView(gather_pages(kv, (), q.shape[1], q.shape[1], None)[0])
    is_whole = isinstance(kv, PackedKV) or (isinstance(kv, DenseKV) and kv.lengths is None)
    has_history = not is_whole or cu_seqlens is not None or q.shape[1] != kv.keys.shape[1]
    operands = None if is_asked_for_math(q, beta, kv.keys, v) else block_operands(q, view, widest=256)
    if operands is None or (has_history and may_be_differentiated(*operands, beta)):
        return on_layout(rows_of(_formula, 2, size=size), (q, beta), view).to(v.dtype)
    q, k, values = operands
    return kernels.correct(q, _for_each_head(k, q), values, beta, layout_of(view), has_history).to(v.dtype)


def attend_to_corrected(q: Tensor, view: KVView) -> Tensor:
    """Causal attention to values that have H heads, whatever the keys have."""
    kv = view.kv
    if kv.keys.shape[2] != q.shape[2] and decodes(q, view):
        return decode(q, view, q.shape[3] ** -0.5)[0]
    if not isinstance(kv, PagedKV):
        kv = kv._replace(keys=_for_each_head(kv.keys, q))
    return attention(q, kv, Mask(), cu_seqlens=view.cu_seqlens)


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[2] == q.shape[2] else x.repeat_interleave(q.shape[2] // x.shape[2], 2)


def deltaformer_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    attention_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    C: int = 512,
    *,
    head_first: bool = False,
) -> Tensor:
    """Computes attention to u_t = v_t - beta_t * (the attention of q_t to the u before t).

    `parallel_attn` describes the other arguments. There must be as many queries as keys.

    Args:
        beta: [B, T, H]. None means 1.
        attention_mask: [B, T]. Its pads are left out and give 0. `cu_seqlens` overrides it.
        C: Tokens that the PyTorch path solves at a time. No result depends on it.

    Returns:
        o [B, T, H, V].
    """
    check_head_first(head_first)
    q, k, v = checked_heads(q, k, v, history=False)
    check_optional("beta", beta, q.shape[:3], q.device)
    check_counts(C=C)
    if attention_mask is None or cu_seqlens is not None:
        v = _for_each_head(v, q)
        view = checked_view(q, k, v, cu_seqlens)
        u = corrected_values(q, beta, v, view, C)
        return attend_to_corrected(q, view._replace(kv=view.kv._replace(values=u)))
    check_tensor("attention_mask", attention_mask, q.shape[:2], q.device, MASKS)
    real = attention_mask.bool()
    order = (~real).flatten().argsort(stable=True)  # the pads go after the last sequence, so no size depends on them
    packed = each(lambda x: x.flatten(0, 1)[None, order], (q, k, v, beta))
    o = deltaformer_attn(*packed, cu_seqlens=F.pad(real.sum(1).cumsum(0), (1, 0)), C=C)  # type: ignore[misc]
    return o[0, order.argsort()].unflatten(0, real.shape)


def naive_deltaformer_attn(q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None = None) -> Tensor:
    """Computes `deltaformer_attn`, under upstream FLA's name for its reference."""
    return deltaformer_attn(q, k, v, beta)
