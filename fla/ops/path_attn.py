"""PaTH Attention: Position Encoding via Accumulating Householder Transformations (Yang et al., 2025).

Each token applies I - beta w w^T to every earlier key. A run of tokens does that with one triangular solve.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.core.arguments import check_head_first
from fla.ops.core.higher_derivatives import twice_differentiable
from fla.ops.softmax.blockwise import Block, average, grouped_matmul, walk
from fla.ops.softmax.checks import checked_view
from fla.ops.softmax.kv import KVView, PackedKV
from fla.ops.softmax.torch_backend import on_layout
from fla.ops.softmax.variants import carried
from fla.ops.softmax.variants.decoding import decode, decodes
from fla.ops.softmax.variants.layout import block_operands, layout_of
from fla.ops.softmax.varlen import checked_heads, resolved_scale, run
from fla.utils.checks import check_counts, check_optional, check_tensor
from fla.utils.precision import widen

__all__ = ["naive_path_attn", "parallel_path_attention", "parallel_path_attn"]

CHUNK = 64  # tokens in a solve that carries keys


def _removals(k: Tensor, w: Tensor, beta: Tensor) -> list[Tensor]:
    """Returns the share of w_t that token t takes from each key of the run [t, s] and each older channel [t, K]."""
    written = beta[..., None] * w
    wanted = torch.cat([(written @ k.mT).tril(-1), written], -1)
    solved = torch.linalg.solve_triangular(written @ w.mT, wanted, upper=False, unitriangular=True)
    return solved.split([k.shape[-2], k.shape[-1]], -1)


def _carried(k: Tensor, w: Tensor, beta: Tensor) -> Tensor:
    """The keys [N, H, S, K] after the last token. Neighbouring runs merge until one is left."""
    length = k.shape[2]
    runs = 1 << max((length - 1) // CHUNK, 0).bit_length()
    k, w, beta = (
        F.pad(x, (0, 0, 0, runs * CHUNK - length)).unflatten(2, (runs, CHUNK)) for x in (k, w, beta[..., None])
    )
    own, older = _removals(k, w, beta[..., 0])
    k, transition = k - own.mT @ w, torch.eye(k.shape[-1], dtype=k.dtype, device=k.device) - older.mT @ w
    while k.shape[2] > 1:
        k = torch.cat([k[:, :, ::2] @ transition[:, :, 1::2], k[:, :, 1::2]], 3)
        transition = transition[:, :, ::2] @ transition[:, :, 1::2]
    return k[:, :, 0, :length]


def _formula(block: Block, q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor | None) -> Tensor:
    q, past = widen(q) * block.scale, block.past
    old, new = zip(*(x.to(q.dtype).split([past, q.shape[2]], 2) for x in (k, w, beta)), strict=True)
    own, older = _removals(*new)
    along = grouped_matmul(q, new[1].mT).tril()
    scores = grouped_matmul(q, new[0].mT) - grouped_matmul(along, own)
    if past:
        scores = torch.cat([grouped_matmul(q - grouped_matmul(along, older), _carried(*old).mT), scores], -1)
    if g is not None:
        scores = scores + block.gate_sums(widen(g) * block.scale)
    return average(block.masked(scores), v)


def _rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    g: Tensor | None,
    first: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    return walk(_formula, (q,), (k, v, w, beta, g), first, scale)


def path_attention(q: Tensor, view: KVView, scale: float | None = None) -> Tensor:
    """The output of `parallel_path_attn` on keys in any layout. The view's extras are w, beta and g."""
    (w, beta, g), scale = view.extras, resolved_scale(scale, q)
    if decodes(q, view):
        return decode(q, view, scale, w=w, beta=beta, gate=g, gate_scale=scale)[0]
    in_pytorch = partial(on_layout, partial(_rows, scale=scale))
    if operands := block_operands(q, view):
        gate = None if g is None else widen(g) * scale
        o = carried.attend(*operands, layout_of(view), scale, w=w, beta=beta, gate=gate)
        return twice_differentiable(o, in_pytorch, (q,), view)
    return in_pytorch((q,), view)


def _final_keys(k: Tensor, w: Tensor, beta: Tensor, first: None) -> Tensor:
    with torch.autocast(k.device.type, enabled=False):
        return _carried(*(x.to(widen(k).dtype).transpose(1, 2) for x in (k, w, beta))).transpose(1, 2).to(k.dtype)


def parallel_path_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    use_cache: bool = False,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Any]:
    """Computes attention with the logits scale * (q_t^T M_t ... M_{s+1} k_s + g_{s+1} + ... + g_t).

    M is I - beta w w^T. `parallel_attn` describes the other arguments.

    Args:
        w: Shaped like k.
        beta: [B, T, H_kv].
        use_cache: Whether to return the keys carried to the end of their sequence.

    Returns:
        o [B, T, H, V], and those keys or None.
    """
    check_head_first(head_first)
    q, k, v = checked_heads(q, k, v)
    check_tensor("w", w, k.shape, q.device)
    check_tensor("beta", beta, k.shape[:3], q.device)
    check_optional("g", g, (*k.shape[:2], q.shape[2]), q.device)
    view = checked_view(q, k, v, cu_seqlens, (w, beta, g))
    o = path_attention(q, view, scale)
    cu_keys = view.kv.cu_seqlens if isinstance(view.kv, PackedKV) else None
    return o, run(_final_keys, (k,), (w, beta), cu_keys) if use_cache else None


parallel_path_attention = parallel_path_attn


def naive_path_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    g: Tensor | None,
    scale: float | None,
    chunk_size: int = 64,
) -> Tensor:
    """Returns only the output of `parallel_path_attn`, which does not depend on `chunk_size`."""
    check_counts(chunk_size=chunk_size)
    return parallel_path_attn(q, k, v, w, beta, g, scale)[0]
