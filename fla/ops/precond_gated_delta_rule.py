"""The gated delta rule, writing along the preconditioned key m k of `fla.ops.atk`. For one head:

    S <- exp(g) S;    S <- S + beta (m k) (v - S^T k)^T;    o = scale S^T q

Shapes are those of the gated delta rule. `g_atk` and `beta_atk` are [B, T, H], and the preconditioner's state A is
[N, H, K]. Every form returns `(o, S, A)`.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fla.ops.atk import preconditioned_recurrence, run_preconditioned
from fla.ops.core.arguments import RecurrenceVariant, check_head_first, parse_qkv
from fla.ops.core.value_dtype import any_value_dtype
from fla.utils.precision import widen

__all__ = [
    "PRECOND_GATED_DELTA_RULE",
    "chunk_precond_gated_delta_rule",
    "fused_recurrent_precond_gated_delta_rule",
    "naive_recurrent_precond_gated_delta_rule",
]
_CHUNK = RecurrenceVariant("chunk_precond_gated_delta_rule", erase=True)
_RECURRENT = RecurrenceVariant("fused_recurrent_precond_gated_delta_rule", erase=True, stepwise=True)


@any_value_dtype
def chunk_precond_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_atk: Tensor,
    g: Tensor,
    beta_atk: Tensor,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_A_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = True,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    transpose_state_layout: bool = False,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes the preconditioned gated delta rule, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV], or None for no decay.
        beta: Write strengths [B, T, HV]. None means 1.
        g_atk: Log decays [B, T, H] of the preconditioner's state A.
        beta_atk: Write strengths [B, T, H] of A.
        initial_A_state: [N, H, K]. None means zero.
        x: The preconditioner scales a channel by 1/x to x.
        eps: Added to A inside the logarithm.
        log_atk_scale: The value [H] of ln A at which a channel keeps its size. None means -0.2.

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
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        cp_context=cp_context,
        **kwargs,
    )


@any_value_dtype
def fused_recurrent_precond_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    g_atk: Tensor | None = None,
    beta_atk: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_A_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = True,
    cu_seqlens: Tensor | None = None,
    transpose_state_layout: bool = False,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes the preconditioned gated delta rule, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV], or None for no decay.
        gk: Further log decays [B, T, HV, K], one for each key channel.
        gv: Further log decays [B, T, HV, V], one for each value channel.
        beta: Write strengths [B, T, HV], or [B, T, HV, V] with one for each value channel. None means 1.
        g_atk: Log decays [B, T, H] of the preconditioner's state A.
        beta_atk: Write strengths [B, T, H] of A.
        initial_A_state: [N, H, K]. None means zero.
        x: The preconditioner scales a channel by 1/x to x.
        eps: Added to A inside the logarithm.
        log_atk_scale: The value [H] of ln A at which a channel keeps its size. None means -0.2.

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
        gk=gk,
        gv=gv,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        **kwargs,
    )


def naive_recurrent_precond_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_atk: Tensor,
    g: Tensor,
    beta_atk: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_A_state: Tensor | None = None,
    output_final_state: bool = False,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Any, ...]:
    """Computes `fused_recurrent_precond_gated_delta_rule` with q and k always normalised, as x / max(|x|, 1e-12)."""
    check_head_first(head_first)
    parsed, _ = parse_qkv("naive_recurrent_precond_gated_delta_rule", q, k, v)
    q, k, v = parsed.q, parsed.k, parsed.v
    q, k = (F.normalize(widen(t), dim=-1).to(t.dtype) for t in (q, k))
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
        cu_seqlens=cu_seqlens,
    )


PRECOND_GATED_DELTA_RULE = preconditioned_recurrence(
    chunk_precond_gated_delta_rule, fused_recurrent_precond_gated_delta_rule, "q", "k", "v", "g", "beta"
)
