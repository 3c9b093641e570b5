"""Transitions that are a diagonal (DPLR) or the identity (IPLR) plus a matrix of rank one. For one head:

    S <- Diag(exp gk) S + b (a^T S) + k v^T;    o = scale S^T q

q, k, a and b are [B, T, H, K], v and o [B, T, HV, V], gk [B, T, HV, K], and states [N, HV, K, V].
"""

from typing import Any

from torch import Tensor

from fla.ops.core.arguments import RecurrenceVariant, autocast, check_head_first
from fla.ops.core.dispatch import run
from fla.ops.core.recurrence import Recurrence
from fla.utils.checks import check_tensor

__all__ = [
    "DPLR_DELTA_RULE",
    "IPLR_DELTA_RULE",
    "chunk_dplr_delta_rule",
    "chunk_iplr_delta_rule",
    "fused_recurrent_dplr_delta_rule",
    "fused_recurrent_iplr_delta_rule",
]


def low_rank(name: str) -> RecurrenceVariant:
    return RecurrenceVariant(name, erase=True, by_channel=True, stepwise="recurrent" in name, probe_first=True)


def run_low_rank(
    name: str, tensors: dict[str, Any], /, lower_bound: float | None = None, **keywords: Any
) -> tuple[Any, ...]:
    """`tensors` are q, k, v, a, b and any decay, under the names that the caller knows."""
    if lower_bound is not None and not lower_bound < 0:  # a promise about the decay, which the kernels do not need
        raise ValueError(f"`lower_bound` must be negative, got {lower_bound}")
    (q_name, q), (_, k), (_, v), (a_name, a), (b_name, b), *decays = tensors.items()
    q, k, v, a, b = autocast(q, k, v, a, b)
    check_tensor(q_name, q, ("B", "T", "H", "K"))
    check_tensor("v", v, (*q.shape[:2], "HV", "V"))
    check_tensor(a_name, a, q.shape, q.device, (q.dtype,))
    check_tensor(b_name, b, q.shape, q.device, (q.dtype,))
    decay = None
    for decay_name, decay in decays:
        check_tensor(decay_name, decay, (*v.shape[:3], q.shape[3]), q.device)
    return run(low_rank(name), q, k, v, decay, probe=a, direction=b, **keywords)


def chunk_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: Any = None,
    lower_bound: float | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes the diagonal-plus-low-rank recurrence, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        a: The low-rank factor [B, T, H, K] that reads the state.
        b: The low-rank factor [B, T, H, K] along which that reading is written.
        gk: Log decays [B, T, HV, K].

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    return run_low_rank(
        "chunk_dplr_delta_rule",
        dict(q=q, k=k, v=v, a=a, b=b, gk=gk),
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        cp_context=cp_context,
        lower_bound=lower_bound,
        **kwargs,
    )


def fused_recurrent_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Any, ...]:
    """Computes the diagonal-plus-low-rank recurrence, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        a: The low-rank factor [B, T, H, K] that reads the state.
        b: The low-rank factor [B, T, H, K] along which that reading is written.
        gk: Log decays [B, T, HV, K].

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    check_head_first(head_first)
    return run_low_rank(
        "fused_recurrent_dplr_delta_rule",
        dict(q=q, k=k, v=v, a=a, b=b, gk=gk),
        scale=scale,
        reverse=reverse,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
    )


def chunk_iplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes the identity-plus-low-rank recurrence, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        a: The low-rank factor [B, T, H, K] that reads the state.
        b: The low-rank factor [B, T, H, K] along which that reading is written.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    return run_low_rank(
        "chunk_iplr_delta_rule",
        dict(q=q, k=k, v=v, a=a, b=b),
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        **kwargs,
    )


def fused_recurrent_iplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Any, ...]:
    """Computes the identity-plus-low-rank recurrence, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        a: The low-rank factor [B, T, H, K] that reads the state.
        b: The low-rank factor [B, T, H, K] along which that reading is written.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    check_head_first(head_first)
    return run_low_rank(
        "fused_recurrent_iplr_delta_rule",
        dict(q=q, k=k, v=v, a=a, b=b),
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
    )


DPLR_DELTA_RULE = Recurrence(
    chunk_dplr_delta_rule, recurrent=fused_recurrent_dplr_delta_rule, context_parallel=chunk_dplr_delta_rule
)
IPLR_DELTA_RULE = Recurrence(
    chunk_iplr_delta_rule, recurrent=fused_recurrent_iplr_delta_rule, context_parallel=chunk_iplr_delta_rule
)
