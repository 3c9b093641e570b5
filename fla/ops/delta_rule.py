"""The delta rule, with no decay. For one head, with a K x V state:

    S <- S + beta k (v - S^T k)^T;    o = scale S^T q

q and k are [B, T, H, K], v and o [B, T, HV, V], beta [B, T, HV], and states [N, HV, K, V].
"""

from typing import Any

from torch import Tensor

from fla.ops.core.arguments import RecurrenceVariant
from fla.ops.core.dispatch import run, step
from fla.ops.core.recurrence import Recurrence

__all__ = ["DELTA_RULE", "chunk_delta_rule", "fused_chunk_delta_rule", "fused_recurrent_delta_rule"]
_CHUNK = RecurrenceVariant("chunk_delta_rule", erase=True)
_RECURRENT = RecurrenceVariant("fused_recurrent_delta_rule", erase=True, stepwise=True)


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes the delta rule, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        beta: Write strengths [B, T, HV]. None means 1.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    return run(
        _CHUNK,
        q,
        k,
        v,
        None,
        beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        **kwargs,
    )


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes the delta rule, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        beta: Write strengths [B, T, HV], or [B, T, HV, V] with one for each value channel. None means 1.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    return run(
        _RECURRENT,
        q,
        k,
        v,
        None,
        beta,
        scale=scale,
        initial_state=initial_state,
        cu_seqlens=cu_seqlens,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        **kwargs,
    )


def _step(q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None, **keywords: Any) -> Tensor:
    return step(_CHUNK, q, k, v, None, beta, **keywords)


fused_chunk_delta_rule = chunk_delta_rule
DELTA_RULE = Recurrence(chunk_delta_rule, _step, takes_slots=True, context_parallel=chunk_delta_rule)
