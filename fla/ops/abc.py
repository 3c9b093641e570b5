"""Attention with bounded-memory control: `gsa` without a gate, so that s [B, T, H, M] holds the slots' logits."""

from typing import Any

from torch import Tensor

from fla.ops.core.arguments import check_head_first
from fla.ops.core.recurrence import Recurrence
from fla.ops.gsa import State, chunk_gsa, fused_recurrent_gsa

__all__ = ["ABC", "chunk_abc"]


def chunk_abc(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    initial_state: State | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
) -> tuple[Tensor, State | None]:
    """Computes attention with bounded-memory control.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        s: Logits [B, T, H, M] of the M slots.
        initial_state: `(X, Y, z)`, as in `chunk_gsa`. `(X, Y)` starts the softmax over time afresh.

    Returns:
        `(o, final_state)`: o is [B, T, H, V], and the state `(X, Y, z)`, or None unless `output_final_state`.
    """
    check_head_first(head_first)
    o, state = chunk_gsa(q, k, v, s, None, None, initial_state, output_final_state, cu_seqlens=cu_seqlens)
    return o, tuple(state) if output_final_state else None


def _recurrent(*inputs: Any, **options: Any) -> tuple[Tensor, State | None]:
    o, state = fused_recurrent_gsa(*inputs, **options)
    return o, None if state[0] is None else tuple(state)


ABC = Recurrence(chunk_abc, recurrent=_recurrent)
