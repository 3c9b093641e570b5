"""Kimi Delta Attention: the gated delta rule with a decay for each key channel. For one head, with a K x V state:

    S <- Diag(exp g) S;    S <- S + beta k (v - S^T k)^T;    o = scale S^T q

q and k are [B, T, H, K], v and o [B, T, HV, V], g [B, T, HV, K], beta [B, T, HV], and states [N, HV, K, V].
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fla.ops.core import torch_backend
from fla.ops.core.arguments import RecurrenceVariant, head_numbers
from fla.ops.core.dispatch import recurrence, run
from fla.utils.checks import check_tensor

if TYPE_CHECKING:  # added at run time by `fla._compat.upstream_names`
    from fla._compat.upstream.references.delta import naive_chunk_kda, naive_recurrent_kda  # noqa: F401
    from fla._compat.upstream.references.gates import naive_kda_gate, naive_kda_lowerbound_gate  # noqa: F401

__all__ = ["KDA", "chunk_kda", "fused_kda_gate", "fused_recurrent_kda"]
_CHUNK = RecurrenceVariant("chunk_kda", erase=True, by_channel=True)
_RECURRENT = RecurrenceVariant("fused_recurrent_kda", erase=True, by_channel=True, stepwise=True)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    transpose_state_layout: bool | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes Kimi Delta Attention, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV, K], one for each key channel.
        beta: Write strengths [B, T, HV]. None means 1.
        A_log: [HV], for `use_gate_in_kernel`. None means 0.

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
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=_or_unit_rates(A_log, v) if use_gate_in_kernel and lower_bound is None else A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        safe_gate=safe_gate,
        allow_neg_eigval=allow_neg_eigval,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        return_intermediate_states=return_intermediate_states,
        state_v_first=state_v_first,
        transpose_state_layout=transpose_state_layout,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        cp_context=cp_context,
        **kwargs,
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    safe_gate: bool = False,
    transpose_state_layout: bool | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes Kimi Delta Attention, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV, K], one for each key channel.
        beta: Write strengths [B, T, HV], or [B, T, HV, V] with one for each value channel. None means 1.
        A_log: [HV], for `use_gate_in_kernel`. None means 0.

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
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=_or_unit_rates(A_log, v) if use_gate_in_kernel and lower_bound is None else A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        safe_gate=safe_gate,
        allow_neg_eigval=allow_neg_eigval,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        state_v_first=state_v_first,
        transpose_state_layout=transpose_state_layout,
        cu_seqlens=cu_seqlens,
        **kwargs,
    )


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | int | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
    *,
    head_dim: int | None = None,
    g_bias: Tensor | None = None,
) -> Tensor:
    """Computes the log decay of `use_gate_in_kernel` alone.

    The older call `(g, A_log, head_dim, g_bias=...)` works too.

    Args:
        g: Raw gates [..., HV, K], or [..., HV * K] with `head_dim`.
        A_log: Log decay rates [HV]. None means 0.
        dt_bias: Biases [HV * K], or None.
        lower_bound: Selects the bounded gate, lower_bound * sigmoid(exp(A_log) (g + dt_bias)), in place of -exp(A_log)
            softplus(g + dt_bias).
        output_dtype: The dtype of the result.
        head_dim: K, for a flat `g`.
        g_bias: The former name of `dt_bias` [HV * K].

    Returns:
        Log decays [..., HV, K].
    """
    check_tensor("g", g)
    if isinstance(dt_bias, int):
        head_dim, dt_bias = dt_bias, None
    if g_bias is not None and dt_bias is not None:
        raise ValueError("`g_bias` is the former name of `dt_bias`: pass only one of them")
    if not isinstance(lower_bound, int | float | None):
        raise TypeError(f"`lower_bound` must be a number, got {type(lower_bound).__name__}: pass `g_bias` by name")
    if head_dim is not None:
        if head_dim < 1 or g.dim() == 0 or g.shape[-1] % head_dim:
            raise ValueError(f"`head_dim` must divide the last axis of `g`, got {head_dim} for {list(g.shape)}")
        g = g.unflatten(-1, (g.shape[-1] // head_dim, head_dim))
    if g.dim() < 2:
        raise ValueError(f"`g` must have shape [..., HV, K], got {list(g.shape)}")
    heads, key_size = g.shape[-2:]
    if A_log is not None:
        A_log = A_log.flatten() if isinstance(A_log, Tensor) else A_log  # older checkpoints hold it as [1, 1, HV, 1]
        check_tensor("A_log", A_log, (heads,), g.device)
    name, bias = ("dt_bias", dt_bias) if g_bias is None else ("g_bias", g_bias)
    if bias is not None:
        check_tensor(name, bias, (heads * key_size,), g.device)
    wide, gate = g.to(torch.promote_types(g.dtype, torch.float32)), "softplus" if lower_bound is None else "bounded"
    return torch_backend.log_decay(wide, A_log, bias, gate, lower_bound or 0.0).to(output_dtype)


def _or_unit_rates(A_log: Tensor | None, v: Tensor) -> Tensor:
    return torch.zeros_like(head_numbers(v)) if A_log is None else A_log


KDA = recurrence(chunk_kda, _CHUNK)
