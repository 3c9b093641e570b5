"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024). For one head, with a K x V state:

    S <- exp(g) S;    S <- S + beta k (v - S^T k)^T;    o = scale S^T q

q and k are [B, T, H, K], v and o [B, T, HV, V], g and beta [B, T, HV], and states [N, HV, K, V].
docs/ops.md describes every keyword.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fla.ops.core import torch_backend
from fla.ops.core.arguments import RecurrenceVariant, check_head_first, flatten_heads
from fla.ops.core.dispatch import recurrence, run, run_in_pytorch
from fla.utils.checks import check_tensor

if TYPE_CHECKING:  # added at run time by `fla._compat.upstream_names`
    from fla._compat.upstream.references.gates import naive_gdn_gate  # noqa: F401

__all__ = [
    "GATED_DELTA_RULE",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "fused_gdn_gate",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "naive_chunk_gated_delta_rule",
    "naive_recurrent_gated_delta_rule",
]
_CHUNK = RecurrenceVariant("chunk_gated_delta_rule", erase=True)
_RECURRENT = RecurrenceVariant("fused_recurrent_gated_delta_rule", erase=True, stepwise=True)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    safe_gate: bool = False,
    transpose_state_layout: bool | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes the gated delta rule, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV], or None for no decay.
        beta: Write strengths [B, T, HV]. None means 1.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`. With
        `return_intermediate_states`, the states that enter the chunks follow.
    """
    return run(
        _CHUNK,
        q,
        k,
        v,
        g,
        beta,
        return_intermediate_states=return_intermediate_states,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        cp_context=cp_context,
        lower_bound=lower_bound,
        safe_gate=safe_gate,
        transpose_state_layout=transpose_state_layout,
        **kwargs,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    lower_bound: float | None = None,
    safe_gate: bool = False,
    transpose_state_layout: bool | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes the gated delta rule, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV], or None for no decay.
        gk: Further log decays [B, T, HV, K], one for each key channel.
        gv: Further log decays [B, T, HV, V], one for each value channel.
        beta: Write strengths [B, T, HV], or [B, T, HV, V] with one for each value channel. None means 1.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    return run(
        _RECURRENT,
        q,
        k,
        v,
        g,
        beta,
        gk=gk,
        gv=gv,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        cp_context=cp_context,
        lower_bound=lower_bound,
        safe_gate=safe_gate,
        transpose_state_layout=transpose_state_layout,
        **kwargs,
    )


def fused_gdn_gate(
    g: Tensor, A_log: Tensor, dt_bias: Tensor | None = None, output_dtype: torch.dtype = torch.float32
) -> Tensor:
    """Computes the log decay of `use_gate_in_kernel` alone: -exp(A_log) softplus(g + dt_bias).

    Args:
        g: Raw gates [..., HV].
        A_log: Log decay rates [HV].
        dt_bias: Biases [HV], or None.
        output_dtype: The dtype of the result.

    Returns:
        Log decays [..., HV].
    """
    check_tensor("g", g)
    A_log = flatten_heads(A_log)
    check_tensor("A_log", A_log, g.shape[-1:], g.device)
    if dt_bias is not None:
        check_tensor("dt_bias", dt_bias, g.shape[-1:], g.device)
    wide = g.to(torch.promote_types(g.dtype, torch.float32))
    return torch_backend.log_decay(wide[..., None], A_log, dt_bias, "softplus", 0.0)[..., 0].to(output_dtype)


def naive_chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule` in plain PyTorch, in chunks of `chunk_size` tokens: a reference for any device."""
    check_head_first(head_first)
    return run_in_pytorch(
        _CHUNK,
        q,
        k,
        v,
        g,
        beta,
        chunk_size=chunk_size,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
    )


def naive_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule` in plain PyTorch, token by token. Note that beta comes before g."""
    check_head_first(head_first)
    return naive_chunk_gated_delta_rule(q, k, v, g, beta, 1, scale, initial_state, output_final_state)


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule
GATED_DELTA_RULE = recurrence(chunk_gated_delta_rule, _CHUNK)
