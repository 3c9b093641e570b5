"""Gated DeltaNet 2: Kimi Delta Attention with an erase gate b and a write gate w in beta's place. For one head:

    S <- Diag(exp g) S;    S <- S + k (w v - S^T (b k))^T;    o = scale S^T q

b is [B, T, HV, K] and w [B, T, HV, V]; both multiply elementwise. The other shapes are those of `fla.ops.kda`.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fla.ops.core.arguments import RecurrenceVariant, check_head_first, parse_qkv
from fla.ops.core.dispatch import run, run_in_pytorch, step
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.value_dtype import any_value_dtype
from fla.ops.nn.l2norm import l2_normalize
from fla.utils.checks import check_tensor

if TYPE_CHECKING:  # added at run time by `fla._compat.upstream_names`
    from fla._compat.upstream.references.delta import naive_recurrent_gdn2_checkpointed  # noqa: F401

__all__ = ["GDN2", "chunk_gdn2", "fused_recurrent_gdn2", "naive_chunk_gdn2", "naive_recurrent_gdn2"]
_CHUNK = RecurrenceVariant("chunk_gdn2", erase=True, by_channel=True)
_RECURRENT = RecurrenceVariant("fused_recurrent_gdn2", erase=True, by_channel=True, stepwise=True)


@any_value_dtype
def chunk_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cp_context: Any = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes Gated DeltaNet 2, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV, K], one for each key channel.
        b: Erase gates [B, T, HV, K].
        w: Write gates [B, T, HV, V].

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`. With
        `return_intermediate_states`, the states that enter the chunks follow.
    """
    return _attend(
        run,
        _CHUNK,
        q,
        k,
        v,
        g,
        b,
        w,
        use_qk_l2norm_in_kernel,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_gate_in_kernel=use_gate_in_kernel,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        safe_gate=safe_gate,
        lower_bound=lower_bound,
        state_v_first=state_v_first,
        return_intermediate_states=return_intermediate_states,
        cp_context=cp_context,
        **kwargs,
    )


@any_value_dtype
def fused_recurrent_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes Gated DeltaNet 2, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV, K], one for each key channel.
        b: Erase gates [B, T, HV, K].
        w: Write gates [B, T, HV, V].

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    return _attend(
        run,
        _RECURRENT,
        q,
        k,
        v,
        g,
        b,
        w,
        use_qk_l2norm_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_gate_in_kernel=use_gate_in_kernel,
        lower_bound=lower_bound,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        **kwargs,
    )


def naive_chunk_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    chunk_size: int = 64,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gdn2` in plain PyTorch, in chunks of `chunk_size` tokens: a reference for any device."""
    check_head_first(head_first)
    return _attend(
        run_in_pytorch,
        _CHUNK,
        q,
        k,
        v,
        g,
        b,
        w,
        chunk_size=chunk_size,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
    )


def naive_recurrent_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gdn2` in plain PyTorch, token by token."""
    check_head_first(head_first)
    return naive_chunk_gdn2(q, k, v, g, b, w, scale, initial_state, output_final_state, 1)


def _attend(
    form: Callable[..., Any],
    variant: RecurrenceVariant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **keywords: Any,
) -> Any:
    x, _ = parse_qkv(variant.name, q, k, v)
    q, k, v = x.q, x.k, x.v
    check_tensor("b", b, (*v.shape[:3], k.shape[3]), q.device)
    check_tensor("w", w, v.shape, q.device)
    if use_qk_l2norm_in_kernel:
        q, k = l2_normalize(q), l2_normalize(k)
    if v.shape[2] > q.shape[2]:  # each value head has a probe of its own
        q, k = (t.repeat_interleave(v.shape[2] // q.shape[2], dim=2) for t in (q, k))
    return form(variant, q, k, (w * v).to(v.dtype), g, probe=(b * k).to(k.dtype), **keywords)


GDN2 = Recurrence(chunk=chunk_gdn2, step=partial(_attend, step, _CHUNK), takes_slots=True, context_parallel=chunk_gdn2)
