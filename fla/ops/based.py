"""Based: causal attention in which 1 + c + c^2 / 2 stands for exp(c), with c = scale q^T k.

In bfloat16 one kernel visits every pair of tokens. Other types, and long sequences, run as linear attention on about
K^2 / 2 features, so K should be small. q and k are [B, T, H, K], v [B, T, HV, V].
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.kernels.args import Inputs
from fla.kernels.families.support import blank_like, has_own_kernels
from fla.ops.core.arguments import Kind
from fla.ops.core.composed_checks import checked
from fla.ops.core.custom_op import KernelOp
from fla.ops.core.dispatch import run
from fla.utils.precision import widen

__all__ = ["fused_chunk_based", "parallel_based"]
_KIND = Kind("fused_chunk_based")
_EPS = 1e-6
_MOST_PAIRED = 2**15  # tokens of an average sequence


def fused_chunk_based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    use_norm: bool = True,
    *,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Returns o alone. `use_norm` divides it by the sum of the weights."""
    x, scale = checked(_KIND.name, q, k, v, cu_seqlens, scale=scale)
    if goes_by_pairs(x):
        return sum_by_pairs(x, [1.0, scale, scale * scale / 2], _EPS if use_norm else None)[0]
    q, k = scale * widen(x.q), widen(x.k)
    q2, k2 = squares(q, k)
    q, k = (torch.cat([torch.ones_like(t[..., :1]), t, t2], -1) for t, t2 in ((q, q2 / 2), (k, k2)))
    sums, weights = sum_by_features(q, k, x.v, cu_seqlens)
    return (sums / (weights + _EPS) if use_norm else sums.contiguous()).to(x.v.dtype)


def squares(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Features whose product is (q^T k)^2: each channel times those up to K / 2 places further round the circle."""
    size = q.shape[3]
    gaps = torch.arange(size // 2 + 1, device=q.device)[:, None]
    q, k = (t[..., None, :] * torch.cat([t, t[..., : size // 2]], -1).unfold(-1, size, 1) for t in (q, k))
    return (q * (1 + (2 * gaps % size != 0))).flatten(3), k.flatten(3)  # most gaps also stand for their opposites


def sum_by_features(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """The causal sum of the values under the weights q^T k, and that of the weights [B, T, HV, 1]."""
    # A column of ones sums the weights, and more like it keep rows aligned. Such sums overflow float16.
    values = F.pad(v.float() if v.dtype == torch.float16 else v, (0, 16 - v.shape[3] % 16), value=1.0)
    q, k = (F.pad(t.to(values.dtype), (0, -t.shape[3] % 16)) for t in (q, k))
    sums, _ = run(_KIND, q, k, values, scale=1.0, cu_seqlens=cu_seqlens)
    return sums[..., : v.shape[3]], widen(sums[..., v.shape[3], None])


def goes_by_pairs(x: Inputs) -> bool:
    is_short = x.q.shape[0] * x.q.shape[1] <= _MOST_PAIRED * x.sequences
    return has_own_kernels(x.q, x.v) and (x.q.shape[3] > 16 or is_short)


def sum_by_pairs(x: Inputs, terms: list[float], eps: float | None) -> tuple[Tensor, Tensor]:
    """The weights are the polynomial `terms` of q^T k. Returns o, divided unless `eps` is None, and their sums."""
    group = x.v.shape[2] // x.q.shape[2]
    q, k = (t.repeat_interleave(group, dim=2) if group > 1 else t for t in x[:2])
    return _FORWARD(q, k, x.v, x.offsets, terms, eps)


def _allocate_outputs(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor | None, terms: Sequence[float], eps: float | None
) -> tuple[Tensor, Tensor]:
    return blank_like(v, offsets), blank_like(v[..., 0].movedim(2, 0), offsets, torch.float32)


def _allocate_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None,
    o: Tensor,
    totals: Tensor,
    do: Tensor,
    d_totals: Tensor,
    terms: Sequence[float],
    eps: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return blank_like(q, offsets), blank_like(k, offsets), blank_like(v, offsets)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.settings = inputs[4:]


def _differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor, ...]:
    saved = ctx.saved_tensors
    filled = (torch.zeros_like(t) if d is None else d for t, d in zip(saved[4:], upstream, strict=True))
    return _BACKWARD(*saved, *filled, *ctx.settings)


_FORWARD = KernelOp("polynomial_forward", "families.based:forward", _allocate_outputs)
_BACKWARD = KernelOp("polynomial_backward", "families.based:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)
parallel_based = fused_chunk_based
