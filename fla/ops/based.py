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
from fla.kernels.families.support import has_own_kernels
from fla.ops.core.arguments import RecurrenceVariant, check_head_first, parse_qkv
from fla.ops.core.custom_op import KernelOp, or_zeros
from fla.ops.core.dispatch import run
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.value_dtype import any_value_dtype
from fla.utils.allocation import allocate_tokens
from fla.utils.precision import widen

__all__ = ["BASED", "fused_chunk_based", "parallel_based"]
_VARIANT = RecurrenceVariant("fused_chunk_based")
_EPS = 1e-6
_LONGEST_QUADRATIC = 2**15  # tokens of an average sequence


@any_value_dtype
def fused_chunk_based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    use_norm: bool = True,
    *,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
) -> Tensor:
    """Computes Based's causal attention. It has no state.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        use_norm: Whether to divide o by the sum of its weights.

    Returns:
        o [B, T, HV, V].
    """
    check_head_first(head_first)
    x, scale = parse_qkv(_VARIANT.name, q, k, v, cu_seqlens, scale=scale)
    if uses_quadratic_kernel(x):
        return quadratic_attention(x, [1.0, scale, scale * scale / 2], _EPS if use_norm else None)[0]
    return _as_linear_attention(x, scale, use_norm, None, False)[0]


def _continue(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    use_norm: bool = True,
    *,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    if initial_state is None and not output_final_state:
        return fused_chunk_based(q, k, v, scale, use_norm, cu_seqlens=cu_seqlens), None
    x, scale = parse_qkv(_VARIANT.name, q, k, v, cu_seqlens, scale=scale)
    return _as_linear_attention(x, scale, use_norm, initial_state, output_final_state)


def _as_linear_attention(
    x: Inputs, scale: float, use_norm: bool, state: Tensor | None, keep_state: bool
) -> tuple[Tensor, Tensor | None]:
    q, k = scale * widen(x.q), widen(x.k)
    q2, k2 = squares(q, k)
    q, k = (torch.cat([torch.ones_like(t[..., :1]), t, t2], -1) for t, t2 in ((q, q2 / 2), (k, k2)))
    sums, weights, state = sum_by_features(q, k, x.v, x.cu_seqlens, state, keep_state)
    return (sums / (weights + _EPS) if use_norm else sums.contiguous()).to(x.v.dtype), state


def squares(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Features whose product is (q^T k)^2: each channel times those up to K / 2 places further round the circle."""
    size = q.shape[3]
    gaps = torch.arange(size // 2 + 1, device=q.device)[:, None]
    q, k = (t[..., None, :] * torch.cat([t, t[..., : size // 2]], -1).unfold(-1, size, 1) for t in (q, k))
    return (q * (1 + (2 * gaps % size != 0))).flatten(3), k.flatten(3)  # most gaps also stand for their opposites


def sum_by_features(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, state: Tensor | None, keep_state: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The causal sum of the values under the weights q^T k, that of the weights [B, T, HV, 1], and the state."""
    # A column of ones sums the weights, and more like it keep rows aligned. Such sums overflow float16.
    values = F.pad(v.float() if v.dtype == torch.float16 else v, (0, 16 - v.shape[3] % 16), value=1.0)
    q, k = (F.pad(t.to(values.dtype), (0, -t.shape[3] % 16)) for t in (q, k))
    sums, state = run(
        _VARIANT, q, k, values, scale=1.0, initial_state=state, output_final_state=keep_state, cu_seqlens=cu_seqlens
    )
    return sums[..., : v.shape[3]], widen(sums[..., v.shape[3], None]), state


def uses_quadratic_kernel(x: Inputs) -> bool:
    is_short = x.q.shape[0] * x.q.shape[1] <= _LONGEST_QUADRATIC * x.sequences
    return has_own_kernels(x.q, x.v) and (x.q.shape[3] > 16 or is_short)


def quadratic_attention(x: Inputs, terms: list[float], eps: float | None) -> tuple[Tensor, Tensor]:
    """The weights are the polynomial `terms` of q^T k. Returns o, divided unless `eps` is None, and their sums."""
    group = x.v.shape[2] // x.q.shape[2]
    q, k = (t.repeat_interleave(group, dim=2) if group > 1 else t for t in (x.q, x.k))
    return _FORWARD(q, k, x.v, x.cu_seqlens, terms, eps)


def _allocate_outputs(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, terms: Sequence[float], eps: float | None
) -> tuple[Tensor, Tensor]:
    return allocate_tokens(v, cu_seqlens), allocate_tokens(v[..., 0].movedim(2, 0), cu_seqlens, torch.float32)


def _allocate_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None,
    o: Tensor,
    totals: Tensor,
    do: Tensor,
    d_totals: Tensor,
    terms: Sequence[float],
    eps: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_tokens(q, cu_seqlens), allocate_tokens(k, cu_seqlens), allocate_tokens(v, cu_seqlens)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, cu_seqlens, ctx.terms, ctx.eps = inputs
    ctx.save_for_backward(q, k, v, cu_seqlens, *output)


def _differentiate(ctx: Any, do: Tensor | None, d_totals: Tensor | None) -> tuple[Tensor, ...]:
    q, k, v, cu_seqlens, o, totals = ctx.saved_tensors
    return _BACKWARD(q, k, v, cu_seqlens, o, totals, or_zeros(do, o), or_zeros(d_totals, totals), ctx.terms, ctx.eps)


_FORWARD = KernelOp("based_forward", "families.based:forward", _allocate_outputs)
_BACKWARD = KernelOp("based_backward", "families.based:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)
parallel_based = fused_chunk_based


BASED = Recurrence(_continue)
