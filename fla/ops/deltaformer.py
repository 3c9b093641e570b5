"""Understanding Transformer from the Perspective of Associative Memory (Zhong, Xu, Ao and Shi, 2025)."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.softmax.blockwise import Block, grouped_matmul, hide, walk
from fla.ops.softmax.sdpa import fused
from fla.ops.softmax.varlen import checked_heads, each, run
from fla.utils.checks import MASKS, check_counts, check_optional, check_tensor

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


def corrected_values(
    q: Tensor, beta: Tensor | None, k: Tensor, v: Tensor, first: Tensor | None = None, size: int | None = None
) -> Tensor:
    """A row function for u. The values before the queries are corrected already, and v has all H heads."""
    return walk(_formula, (q, beta), (k, v), first, size=size)


def _rows(q: Tensor, beta: Tensor | None, k: Tensor, v: Tensor, first: None, size: int) -> Tensor:
    v = v.repeat_interleave(q.shape[2] // v.shape[2], 2)
    return fused(q, k, corrected_values(q, beta, k, v, size=size), causal=True).to(q.dtype)


def deltaformer_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    attention_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    C: int = 512,
) -> Tensor:
    """Attention to u_t = v_t - beta_t * (the attention of q_t to the u before t), solved `C` tokens at a time.

    beta is [B, T, H], or 1. The pads of `attention_mask` [B, T] are left out and give 0; `cu_seqlens` overrides it.
    """
    q, k, v = checked_heads(q, k, v, history=False)
    check_optional("beta", beta, q.shape[:3], q.device)
    check_counts(C=C)
    if attention_mask is None or cu_seqlens is not None:
        return run(partial(_rows, size=C), (q, beta), (k, v), cu_seqlens)
    check_tensor("attention_mask", attention_mask, q.shape[:2], q.device, MASKS)
    real = attention_mask.bool()
    packed = each(lambda x: x[real][None], (q, k, v, beta))
    o = deltaformer_attn(*packed, cu_seqlens=F.pad(real.sum(1).cumsum(0), (1, 0)), C=C)  # type: ignore[misc]
    return o.new_zeros(*real.shape, *o.shape[2:]).index_put((real,), o[0])


def naive_deltaformer_attn(q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None = None) -> Tensor:
    return deltaformer_attn(q, k, v, beta)
