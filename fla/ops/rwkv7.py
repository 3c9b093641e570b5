"""RWKV-7: the DPLR recurrence under its own names, and by default unscaled. For one head:

    S <- Diag(exp w) S + b (a^T S) + k v^T;    o = scale S^T r

r, w, k, a and b are [B, T, H, K], v and o [B, T, H, V], and states [N, H, K, V].
"""

from typing import Any

from torch import Tensor

from fla.ops.core.arguments import check_head_first
from fla.ops.core.dispatch import step
from fla.ops.core.recurrence import Recurrence
from fla.ops.generalized_delta_rule import low_rank, run_low_rank
from fla.utils.checks import check_tensor

__all__ = ["RWKV7", "chunk_rwkv7", "fused_mul_recurrent_rwkv7", "fused_recurrent_rwkv7"]


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: Any = None,
    lower_bound: float | None = None,
    *,
    head_first: bool = False,
) -> tuple[Any, ...]:
    """Computes RWKV-7's time mixing, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        r: Receptances, the queries, [B, T, H, K].
        w: Log decays [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        a: The low-rank factor [B, T, H, K] that reads the state.
        b: The low-rank factor [B, T, H, K] along which that reading is written.
        scale: Multiplies r. The default is 1.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    check_head_first(head_first)
    return run_low_rank(
        "chunk_rwkv7",
        dict(r=r, k=k, v=v, a=a, b=b, w=w),
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        cp_context=cp_context,
        lower_bound=lower_bound,
    )


def fused_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Any, ...]:
    """Computes RWKV-7's time mixing, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        r: Receptances, the queries, [B, T, H, K].
        w: Log decays [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        a: The low-rank factor [B, T, H, K] that reads the state.
        b: The low-rank factor [B, T, H, K] along which that reading is written.
        scale: Multiplies r. Unlike in the chunked form, the default is K^-1/2.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    check_head_first(head_first)
    return run_low_rank(
        "fused_recurrent_rwkv7",
        dict(r=r, k=k, v=v, a=a, b=b, w=w),
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
    )


def fused_mul_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    kk: Tensor,
    a: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Any, ...]:
    """Computes `fused_recurrent_rwkv7` with the low-rank factors -kk and kk * a.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        r: Receptances, the queries, [B, T, H, K].
        w: Log decays [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        kk: Normalised keys [B, T, H, K].
        a: In-context learning rates [B, T, H, K].

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    check_head_first(head_first)
    check_tensor("kk", kk, ("B", "T", "H", "K"))
    check_tensor("a", a, kk.shape, kk.device)
    return run_low_rank(
        "fused_mul_recurrent_rwkv7",
        dict(r=r, k=k, v=v, kk=-kk, a=kk * a, w=w),
        scale=scale,
        reverse=reverse,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
    )


def _step(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, scale: float = 1.0, **rest: Any) -> Tensor:
    return step(low_rank("chunk_rwkv7"), r, k, v, w, probe=a, direction=b, scale=scale, **rest)


RWKV7 = Recurrence(chunk_rwkv7, _step, takes_slots=True, context_parallel=chunk_rwkv7)
