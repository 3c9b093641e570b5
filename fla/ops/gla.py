"""Gated linear attention: a decay for each key channel. For one head, with a K x V state:

    S <- Diag(exp g) S + k v^T;    o = scale S^T q

q and k are [B, T, H, K], v and o [B, T, HV, V], g [B, T, HV, K], and states [N, HV, K, V].
"""

from typing import Any

from torch import Tensor

from fla.ops.core.arguments import RecurrenceVariant
from fla.ops.core.buffers import into_out
from fla.ops.core.dispatch import recurrence, run
from fla.utils.checks import check_optional, check_tensor

__all__ = ["GLA", "chunk_gla", "fused_chunk_gla", "fused_recurrent_gla"]
_CHUNK = RecurrenceVariant("chunk_gla", by_channel=True)
_RECURRENT = RecurrenceVariant("fused_recurrent_gla", by_channel=True, stepwise=True)


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes gated linear attention, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV, K], one for each key channel.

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
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        return_intermediate_states=return_intermediate_states,
        **kwargs,
    )


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes gated linear attention, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        gk: Log decays [B, T, HV, K]: the `g` of `chunk_gla`.
        gv: Further log decays [B, T, HV, V], one for each value channel.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    check_tensor("q", q, ("B", "T", "H", "K"))
    check_tensor("v", v, (*q.shape[:2], "HV", "V"))
    check_optional("gk", gk, (*v.shape[:3], q.shape[3]), q.device)
    results = run(  # as `g`, its gradient comes from the chunked kernels
        _RECURRENT,
        q,
        k,
        v,
        gk,
        gv=gv,
        scale=scale,
        initial_state=initial_state,
        reverse=reverse,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        **kwargs,
    )
    return into_out(out, results)


fused_chunk_gla = chunk_gla
GLA = recurrence(chunk_gla, _CHUNK)
