"""Retention: `simple_gla` in which head h keeps 1 - 2^(-5 - h) of its state at each token."""

from typing import Any

from torch import Tensor

from fla.ops.core.arguments import check_head_first, head_numbers
from fla.ops.core.recurrence import Recurrence
from fla.ops.simple_gla import SIMPLE_GLA, chunk_simple_gla, fused_recurrent_simple_gla, parallel_simple_gla

__all__ = ["RETENTION", "chunk_retention", "fused_chunk_retention", "fused_recurrent_retention", "parallel_retention"]


def chunk_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes retention, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    return chunk_simple_gla(
        q, k, v, None, _decay(v), scale, initial_state, output_final_state, cu_seqlens=cu_seqlens, **kwargs
    )


def fused_recurrent_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes retention, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    g = _decay(v)
    return fused_recurrent_simple_gla(
        q, k, v, None, g, scale, initial_state, output_final_state, reverse, state_v_first, cu_seqlens, out, **kwargs
    )


def parallel_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    output_attentions: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Computes `chunk_retention` without a state.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        output_attentions: Whether to build the weights that o gives to the values. Excludes `cu_seqlens`.

    Returns:
        `(o, weights)`: o is [B, T, HV, V], and the weights [B, HV, T, T], or None unless `output_attentions`.
    """
    check_head_first(head_first)
    return parallel_simple_gla(q, k, v, _decay(v).expand(v.shape[:3]), scale, output_attentions, cu_seqlens)


def _decay(v: Tensor) -> Tensor:
    return (-5 - head_numbers(v)).exp2().neg().log1p()


def _step(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Tensor:
    assert SIMPLE_GLA.step is not None
    return SIMPLE_GLA.step(q, k, v, None, _decay(v), **keywords)


fused_chunk_retention = chunk_retention
RETENTION = Recurrence(chunk_retention, _step, takes_slots=True, context_parallel=chunk_retention)
