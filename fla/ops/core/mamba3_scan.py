"""Mamba-3's scan, on the kernels of `simple_gla`. For one head, with q and k turned by the running sum of `turn`:

    U = sum over ranks of k v^T;    S <- exp(g) (S + earlier U_before) + current U;    o = S^T q

q and k are [B, T, H, R, K], u [B, T, H, V], `turn` [B, T, H, pairs], and g, `earlier` and `current` [B, T, H].
The values v are u times `spread` [H, R * V], and o is [B, T, H, R, V].
The state is the angles [N, H, pairs], S^T [N, H, V, K], the last k [N, R, H, K] and the last u [N, H, V].
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.core.arguments import state_parts
from fla.ops.core.linear_scan import scan
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.segments import Sequences
from fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla
from fla.utils.precision import widen


def _advance(
    attend: Callable[..., Any],
    u: Tensor,
    q: Tensor,
    k: Tensor,
    turn: Tensor,
    g: Tensor,
    earlier: Tensor,
    current: Tensor,
    *,
    spread: Tensor | None,
    initial_state: Any,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Any]:
    """Without `spread` there is one rank, and neighbouring channels form the turned pairs."""
    angle, state, last_k, last_u = state_parts(initial_state, "angles", "state", "last k", "last u")
    sequences, rank = Sequences(u, cu_seqlens), q.shape[3]

    def values(x: Tensor) -> Tensor:
        return widen(x)[..., None, :] if spread is None else widen(x)[..., None, :] * spread.unflatten(1, (rank, -1))

    wide = turn.double()  # float32 would lose the phase of a long sequence
    totals = scan(wide, torch.zeros_like(wide[:, :, :1, :1]), angle, cu_seqlens)
    angles, angle = ((x % math.tau).to(turn.dtype) for x in totals)
    q, k = (_rotate(x, angles, interleaved=spread is None).to(u.dtype) for x in (q, k))
    v, earlier = values(u), sequences.used(earlier[..., None])
    if state is not None:
        state = state + sequences.first(earlier)[..., None] * (values(last_u).mT @ widen(last_k).transpose(1, 2))

    # A token is R steps, and makes the next token's `earlier` write too. Its outputs are then set right.
    write, current = (current[..., None] + sequences.following(earlier))[..., None], current[..., None, None]
    steps = (q, k, (write * v).to(u.dtype), F.pad(g[..., None], (0, rank - 1)))
    o, state = attend(
        *(x.transpose(2, 3).flatten(1, 2) for x in steps),
        scale=1.0,
        initial_state=state,
        state_v_first=True,
        output_final_state=output_final_state,
        cu_seqlens=None if cu_seqlens is None else cu_seqlens * rank,
    )
    o = o.unflatten(1, (u.shape[1], rank)).transpose(2, 3)
    excess = write * u.new_ones(rank, rank).tril() - current
    if rank == 1:
        o = o - excess * (widen(q) * k).sum(-1, keepdim=True) * v
    else:
        o = o - (excess * (widen(q) @ widen(k).mT)) @ v
    if not output_final_state:
        return o.to(u.dtype), None

    def last(x: Tensor, before: Tensor | None) -> Tensor:
        return sequences.last(x, x.new_zeros(len(state), *x.shape[2:]) if before is None else before.to(x.dtype))

    last_k = last(k.flatten(3), None if last_k is None else last_k.transpose(1, 2).flatten(2))
    last_k = last_k.unflatten(2, (rank, -1)).transpose(1, 2).contiguous()
    return o.to(u.dtype), (angle, state, last_k, last(u, last_u))


def _rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    angles = F.pad(angles, (0, x.shape[-1] // 2 - angles.shape[-1]))[..., None, :]
    cos, sin = angles.cos(), angles.sin()
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).flatten(-2)


MAMBA3 = Recurrence(partial(_advance, chunk_simple_gla), recurrent=partial(_advance, fused_recurrent_simple_gla))
