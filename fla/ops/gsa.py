"""Gated slot attention: softmax attention over M slots, each a decaying sum of keys and of values. For one head:

    X <- X Diag(exp g) + k s^T;    Y <- Diag(exp g) Y + s v^T;    o = Y^T softmax(scale X^T q)

k is [B, T, H, K], v [B, T, H, V], s and g [B, T, H, M]; q and o may have a multiple of H heads. The state is [X, Y],
[N, H, K, M] and [N, H, M, V]. Without g, s holds logits whose softmax over time weighs the writes, and the state
has a third part, the log of that softmax's denominator [N, 1, H, M].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fla.ops.core.arguments import (
    RecurrenceVariant,
    autocast,
    check_head_first,
    parse_qkv,
    state_parts,
    time_reversal,
    warn_others,
)
from fla.ops.core.dispatch import run
from fla.ops.core.library import on_kernels
from fla.ops.core.linear_scan import running_softmax
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.value_decay import decay_by_column
from fla.ops.core.value_dtype import any_value_dtype
from fla.utils.checks import check_optional, check_tensor

__all__ = ["GSA", "chunk_gsa", "fused_recurrent_gsa"]
_CHUNK = RecurrenceVariant("chunk_gsa", by_channel=True)
_RECURRENT = RecurrenceVariant("fused_recurrent_gsa", by_channel=True, stepwise=True)
State = Sequence[Tensor | None]


def chunk_gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    checkpoint_level: int = 2,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    state_v_first: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, State]:
    """Computes gated slot attention, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, HQ, K], where HQ is a multiple of H.
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        s: Write weights [B, T, H, M] of the M slots. Without g, logits of a softmax over time.
        g: Log decays [B, T, H, M], or None.
        initial_state: `[X, Y]`, [N, H, K, M] and [N, H, M, V]. Without g it may have a third part z [N, 1, H, M].
        state_v_first: X and Y are transposed: [N, H, M, K] and [N, H, V, M].

    Returns:
        `(o, final_state)`: o is [B, T, HQ, V]. The state is `[None, None]` unless `output_final_state`.
    """
    warn_others(_CHUNK.name, kwargs)
    if checkpoint_level is True:  # upstream FLA 0.6.2 has `state_v_first` in this place
        raise TypeError("`checkpoint_level` must be an integer, got True: pass `state_v_first` by name")
    state = (initial_state, output_final_state, state_v_first)
    return _attend(_CHUNK, q, k, v, s, g, scale, *state, False, cu_seqlens, cu_seqlens_cpu)


def fused_recurrent_gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
    state_v_first: bool = False,
) -> tuple[Tensor, State]:
    """Computes gated slot attention, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, HQ, K], where HQ is a multiple of H.
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        s: Write weights [B, T, H, M] of the M slots. Without g, logits of a softmax over time.
        g: Log decays [B, T, H, M], or None.
        initial_state: `[X, Y]`, [N, H, K, M] and [N, H, M, V]. Without g it may have a third part z [N, 1, H, M].
        state_v_first: X and Y are transposed: [N, H, M, K] and [N, H, V, M].

    Returns:
        `(o, final_state)`: o is [B, T, HQ, V]. The state is `[None, None]` unless `output_final_state`.
    """
    check_head_first(head_first)
    state = (initial_state, output_final_state, state_v_first)
    return _attend(_RECURRENT, q, k, v, s, g, scale, *state, reverse, cu_seqlens, None)


@any_value_dtype
def _attend(
    variant: RecurrenceVariant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor | None,
    scale: float | None,
    state: State | None,
    keep: bool,
    v_first: bool,
    reverse: bool,
    cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None,
) -> tuple[Tensor, State]:
    q, k, v, s = autocast(q, k, v, s)
    check_tensor("q", q, ("B", "T", "HQ", "K"))
    check_tensor("k", k, (*q.shape[:2], "H", q.shape[3]), q.device, (q.dtype,))
    check_tensor("v", v, (*k.shape[:3], "V"))
    check_tensor("s", s, (*k.shape[:3], "M"), q.device)
    check_optional("g", g, s.shape, q.device)
    x, scale = parse_qkv(variant.name, k, k, v, cu_seqlens, scale=scale, cu_seqlens_cpu=cu_seqlens_cpu)
    heads, slots = s.shape[2:]
    if q.shape[2] % heads:
        raise ValueError(f"`q` has {q.shape[2]} heads, which is no multiple of the {heads} heads of `k` and `v`")
    has_z = g is None and isinstance(state, tuple | list) and len(state) == 3
    keys, values, z = state_parts(state, "X", "Y", "z") if has_z else (*state_parts(state, "X", "Y"), None)
    order = -1 if v_first else 1
    check_optional("initial_state[0]", keys, (x.sequences, heads, *(q.shape[3], slots)[::order]), q.device)
    check_optional("initial_state[1]", values, (x.sequences, heads, *(slots, v.shape[3])[::order]), q.device)
    check_optional("initial_state[2]", z, (x.sequences, 1, heads, slots), q.device)

    if v_first:
        keys, values = (None if t is None else t.mT.contiguous() for t in (keys, values))
    flip = time_reversal(x) if reverse else lambda t: t
    q, k, v, s, g = map(flip, (q, k, v, s, g))
    if g is None:
        s, g, z = running_softmax(s, z, cu_seqlens)
    group = q.shape[2] // heads
    s = s.to(q.dtype)
    if group > 1:
        k, v, s, g = (t.repeat_interleave(group, dim=2) for t in (k, v, s, g))
        keys, values = (None if t is None else t.repeat_interleave(group, dim=1) for t in (keys, values))
    shared: dict[str, Any] = {"output_final_state": keep, "cu_seqlens": cu_seqlens}
    if variant.stepwise and on_kernels(q) and not torch.is_grad_enabled():
        logits, keys = run(variant, q, k, s, gv=g, scale=scale, initial_state=keys, **shared)
    else:
        logits, keys = decay_by_column(q, k, s, g, None, keys, cu_seqlens, None, scale)
    o, values = run(variant, logits.softmax(-1, q.dtype), s, v, g, scale=1.0, initial_state=values, **shared)
    if not keep:
        return flip(o), [None, None]
    if v_first:
        keys, values = keys.mT, values.mT
    return flip(o), [keys[:, ::group].contiguous(), values[:, ::group].contiguous(), *([] if z is None else [z])]


GSA = Recurrence(chunk_gsa, recurrent=fused_recurrent_gsa)
