"""Linear attention with one decay for each head, which is also Mamba-2's scan. For one head, with a K x V state:

    S <- exp(g + g_gamma) S + k v^T;    o = scale S^T q

q and k are [B, T, H, K], v and o [B, T, HV, V], and states [N, HV, K, V]. g is [B, T, HV] and `g_gamma` [HV], a
constant that gets no gradient. Either may be None.
"""

from typing import Any

from torch import Tensor

from fla.ops.core.arguments import RecurrenceVariant, check_head_first, parse_qkv
from fla.ops.core.buffers import into_out
from fla.ops.core.dispatch import run, step
from fla.ops.core.recurrence import Recurrence
from fla.utils.checks import check_tensor
from fla.utils.precision import widen

__all__ = [
    "SIMPLE_GLA",
    "chunk_simple_gla",
    "fused_chunk_simple_gla",
    "fused_recurrent_simple_gla",
    "parallel_simple_gla",
]
_CHUNK = RecurrenceVariant("chunk_simple_gla")
_RECURRENT = RecurrenceVariant("fused_recurrent_simple_gla", stepwise=True)


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes linear attention with a decay for each head, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV], or None for no decay.
        g_gamma: Log decays [HV] that are added at every token, or None. They get no gradient.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    return run(
        _CHUNK,
        q,
        k,
        v,
        _decay(v, g, g_gamma, kwargs),
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        **kwargs,
    )


def fused_chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """`chunk_simple_gla` with another order of parameters."""
    return chunk_simple_gla(
        q, k, v, g, g_gamma, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens, **kwargs
    )


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes linear attention with a decay for each head, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV], or None for no decay.
        g_gamma: Log decays [HV] that are added at every token, or None. They get no gradient.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    results = run(
        _RECURRENT,
        q,
        k,
        v,
        _decay(v, g, g_gamma, kwargs),
        scale=scale,
        initial_state=initial_state,
        reverse=reverse,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        **kwargs,
    )
    return into_out(out, results)


def parallel_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    output_attentions: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Computes `chunk_simple_gla` without a state.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV], or None for no decay.
        output_attentions: Whether to build the weights that o gives to the values. Excludes `cu_seqlens`.

    Returns:
        `(o, weights)`: o is [B, T, HV, V], and the weights [B, HV, T, T], or None unless `output_attentions`.
    """
    check_head_first(head_first)
    if output_attentions and cu_seqlens is not None:
        raise ValueError("`output_attentions` cannot be combined with `cu_seqlens`")
    o, _ = chunk_simple_gla(q, k, v, g, scale=scale, cu_seqlens=cu_seqlens, cu_seqlens_cpu=cu_seqlens_cpu)
    if not output_attentions:
        return o, None
    x, scale = parse_qkv("parallel_simple_gla", q, k, v, scale=scale)
    q, k = (widen(t).transpose(1, 2).repeat_interleave(v.shape[2] // t.shape[2], dim=1) for t in (x.q, x.k))
    weights = scale * q @ k.mT
    if g is not None:  # a sum for each pair, as a difference of running sums would lose the digits of a short gap
        weights = weights * widen(g).mT[..., None].expand_as(weights).tril(-1).cumsum(-2).exp()
    return o, weights.tril().to(o.dtype)


def _decay(v: Tensor, g: Tensor | None, g_gamma: Tensor | None, keywords: dict[str, Any]) -> Tensor | None:
    if g_gamma is None:
        return g
    if keywords.get("use_gate_in_kernel"):
        raise ValueError("`use_gate_in_kernel` cannot be combined with a constant decay such as `g_gamma`")
    check_tensor("v", v, ("B", "T", "HV", "V"))
    check_tensor("g_gamma", g_gamma, v.shape[2:3], v.device)
    constant = widen(g_gamma.detach()).expand(v.shape[:3])
    if g is None:
        return constant
    check_tensor("g", g, v.shape[:3], v.device)
    return g + constant


def _step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, g_gamma: Tensor | None = None, **keywords: Any
) -> Tensor:
    return step(_CHUNK, q, k, v, _decay(v, g, g_gamma, keywords), **keywords)


SIMPLE_GLA = Recurrence(chunk_simple_gla, _step, takes_slots=True, context_parallel=chunk_simple_gla)
