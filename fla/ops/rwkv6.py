"""RWKV-6: gated linear attention that is read before the write, with a bonus for the current token. For one head:

    o = scale r^T (S + Diag(u) k v^T);    S <- Diag(exp w) S + k v^T

r, k and the log decay w are [B, T, H, K], v and o [B, T, H, V], u [H, K], and states [N, H, K, V].
"""

from typing import Any

import torch
from torch import Tensor

from fla.ops.core.arguments import RecurrenceVariant, check_head_first, parse_qkv, time_reversal, warn_others
from fla.ops.core.custom_op import KernelOp, save_inputs
from fla.ops.core.dispatch import run
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.segments import Sequences
from fla.ops.core.value_dtype import any_value_dtype
from fla.utils.allocation import allocate_like, allocate_tokens
from fla.utils.checks import check_tensor
from fla.utils.hardware import uses_kernels
from fla.utils.precision import widen

__all__ = ["RWKV6", "chunk_rwkv6", "fused_recurrent_rwkv6"]
_CHUNK = RecurrenceVariant("chunk_rwkv6", by_channel=True)
_RECURRENT = RecurrenceVariant("fused_recurrent_rwkv6", by_channel=True, stepwise=True)


@any_value_dtype
def chunk_rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    """Computes RWKV-6's time mixing, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        r: Receptances, the queries, [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        w: Log decays [B, T, H, K].
        u: The bonus [H, K] of the current token.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    warn_others(_CHUNK.name, kwargs)
    return _attend(_CHUNK, r, k, v, w, u, scale, initial_state, output_final_state, False, cu_seqlens, cu_seqlens_cpu)


@any_value_dtype
def fused_recurrent_rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Any]:
    """Computes RWKV-6's time mixing, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        r: Receptances, the queries, [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        w: Log decays [B, T, H, K].
        u: The bonus [H, K] of the current token.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    check_head_first(head_first)
    return _attend(_RECURRENT, r, k, v, w, u, scale, initial_state, output_final_state, reverse, cu_seqlens, None)


def _attend(
    variant: RecurrenceVariant,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None,
    state: Tensor | None,
    keep: bool,
    reverse: bool,
    cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None,
) -> tuple[Tensor, Any]:
    check_tensor("r", r, ("B", "T", "H", "K"))
    check_tensor("v", v, (*r.shape[:3], "V"), r.device)
    check_tensor("w", w, r.shape, r.device)
    check_tensor("u", u, r.shape[2:], r.device)
    x, scale = parse_qkv(variant.name, r, k, v, cu_seqlens, scale=scale, cu_seqlens_cpu=cu_seqlens_cpu)
    flip = time_reversal(x) if reverse else lambda t: t
    r, k, v = map(flip, (x.q, x.k, x.v))
    fused = uses_kernels(r)
    sequences: Any = None if fused and state is None else Sequences(x.q, x.cu_seqlens)
    if not fused:
        r, k, v = map(sequences.used, (r, k, v))
    # The state after one token is the one that the next reads.
    early, final = run(
        variant,
        _SHIFT(r, cu_seqlens, 1) if fused else sequences.following(r),
        k,
        v,
        flip(w),
        scale=scale,
        initial_state=state,
        output_final_state=keep,
        cu_seqlens=cu_seqlens,
    )
    if fused:
        o = _BONUS(early, r, k, v, u, cu_seqlens, scale)
    else:
        o = sequences.used(sequences.previous(early) + scale * (widen(r) * u * k).sum(-1, keepdim=True) * v)
    if state is not None:
        opening = scale * (widen(sequences.first(r))[..., None] * state).sum(-2)
        o = (o + sequences.spread(opening.to(o.dtype))).where(sequences.is_first & sequences.is_used, o)
    return flip(o.to(v.dtype)), final


def _allocate_shifted(x: Tensor, cu_seqlens: Tensor | None, step: int) -> Tensor:
    """Each token takes the row that is `step` after its own, or zeros if that is outside its sequence."""
    return allocate_tokens(x, cu_seqlens)


def _allocate_output(
    early: Tensor, r: Tensor, k: Tensor, v: Tensor, u: Tensor, cu_seqlens: Tensor | None, scale: float
) -> Tensor:
    return allocate_tokens(v, cu_seqlens)


def _allocate_gradients(
    do: Tensor, r: Tensor, k: Tensor, v: Tensor, u: Tensor, cu_seqlens: Tensor | None, scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dr, dk, dv = (allocate_tokens(x, cu_seqlens) for x in (r, k, v))
    return dr, dk, dv, allocate_like(u, torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    save_inputs(ctx, inputs[1:], output)  # both ops are linear in the first


def _differentiate(ctx: Any, do: Tensor) -> tuple[Tensor, ...]:
    r, k, v, u, cu_seqlens = ctx.saved_tensors
    return _SHIFT(do, cu_seqlens, 1), *_GRADIENTS(do, r, k, v, u, cu_seqlens, *ctx.settings)


_SHIFT = KernelOp("rwkv6_shift", "families.rwkv6:shift", _allocate_shifted)
_BONUS = KernelOp("rwkv6_forward", "families.rwkv6:forward", _allocate_output)
_GRADIENTS = KernelOp("rwkv6_backward", "families.rwkv6:backward", _allocate_gradients)
_SHIFT.register_autograd(lambda ctx, dy: (_SHIFT(dy, *ctx.saved_tensors, -ctx.settings[0]),), _save)
_BONUS.register_autograd(_differentiate, _save)

RWKV6 = Recurrence(chunk_rwkv6, recurrent=fused_recurrent_rwkv6)
