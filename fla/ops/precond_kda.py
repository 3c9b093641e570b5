"""Kimi Delta Attention, writing along the preconditioned key m k of `fla.ops.atk`. For one head:

    S <- Diag(exp g) S;    S <- S + beta (m k) (v - S^T k)^T;    o = scale S^T q

Shapes are those of `fla.ops.kda`. `g_atk` and `beta_atk` are [B, T, HV], and the preconditioner's state A is
[N, HV, K]. Every form returns `(o, S, A)`.
"""

from typing import Any

from torch import Tensor

from fla.ops.atk import preconditioned_recurrence, run_preconditioned
from fla.ops.core.arguments import RecurrenceVariant, check_head_first
from fla.ops.core.value_dtype import any_value_dtype

__all__ = ["PRECOND_KDA", "chunk_precond_kda", "fused_recurrent_precond_kda", "naive_recurrent_precond_kda"]
_CHUNK = RecurrenceVariant("chunk_precond_kda", erase=True, by_channel=True)
_RECURRENT = RecurrenceVariant("fused_recurrent_precond_kda", erase=True, by_channel=True, stepwise=True)


@any_value_dtype
def chunk_precond_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    g_atk: Tensor,
    beta_atk: Tensor,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_A_state: Tensor | None = None,
    output_final_state: bool = False,
    use_gate_in_kernel: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    transpose_state_layout: bool = False,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | None = None,
    solve_tril_precision: str | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = True,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes preconditioned Kimi Delta Attention, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV, K], one for each key channel.
        beta: Write strengths [B, T, HV]. None means 1.
        g_atk: Log decays [B, T, HV] of the preconditioner's state A.
        beta_atk: Write strengths [B, T, HV] of A.
        initial_A_state: [N, HV, K]. None means zero.
        x: The preconditioner scales a channel by 1/x to x.
        eps: Added to A inside the logarithm.
        log_atk_scale: The value [HV] of ln A at which a channel keeps its size. None means -0.2.

    Returns:
        `(o, S, A)`: o is [B, T, HV, V]. The states are None unless `output_final_state`.
    """
    return run_preconditioned(
        _CHUNK,
        q,
        k,
        v,
        g,
        beta,
        g_atk,
        beta_atk,
        initial_A_state,
        use_qk_l2norm_in_kernel,
        transpose_state_layout,
        x,
        eps,
        log_atk_scale,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_gate_in_kernel=use_gate_in_kernel,
        safe_gate=safe_gate,
        lower_bound=lower_bound,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states,
        **kwargs,
    )


@any_value_dtype
def fused_recurrent_precond_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    g_atk: Tensor,
    beta_atk: Tensor,
    beta: Tensor | None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_A_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = True,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    cu_seqlens: Tensor | None = None,
    transpose_state_layout: bool = False,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes preconditioned Kimi Delta Attention, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV, K], one for each key channel.
        beta: Write strengths [B, T, HV], or [B, T, HV, V] with one for each value channel. None means 1.
        g_atk: Log decays [B, T, HV] of the preconditioner's state A.
        beta_atk: Write strengths [B, T, HV] of A.
        initial_A_state: [N, HV, K]. None means zero.
        x: The preconditioner scales a channel by 1/x to x.
        eps: Added to A inside the logarithm.
        log_atk_scale: The value [HV] of ln A at which a channel keeps its size. None means -0.2.

    Returns:
        `(o, S, A)`: o is [B, T, HV, V]. The states are None unless `output_final_state`.
    """
    return run_preconditioned(
        _RECURRENT,
        q,
        k,
        v,
        g,
        beta,
        g_atk,
        beta_atk,
        initial_A_state,
        use_qk_l2norm_in_kernel,
        transpose_state_layout,
        x,
        eps,
        log_atk_scale,
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_gate_in_kernel=use_gate_in_kernel,
        lower_bound=lower_bound,
        cu_seqlens=cu_seqlens,
        **kwargs,
    )


def naive_recurrent_precond_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    g_atk: Tensor,
    beta_atk: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_A_state: Tensor | None = None,
    output_final_state: bool = False,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Any, ...]:
    """Computes `fused_recurrent_precond_kda` with q and k as they are given."""
    check_head_first(head_first)
    return run_preconditioned(
        _RECURRENT,
        q,
        k,
        v,
        g,
        beta,
        g_atk,
        beta_atk,
        initial_A_state,
        False,
        False,
        x,
        eps,
        log_atk_scale,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
    )


PRECOND_KDA = preconditioned_recurrence(chunk_precond_kda, fused_recurrent_precond_kda, "q", "k", "v", "g", "beta")
