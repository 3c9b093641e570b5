"""Comba: the gated delta rule, with a probe p that reads the state before it decays. For one head:

    S <- exp(g) S + beta k (v - S^T p)^T;    o = scale S^T q

p has k's shape, and None means k. The other shapes are those of the gated delta rule.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from fla.ops.core.arguments import RecurrenceVariant, autocast, check_head_first
from fla.ops.core.dispatch import run, run_in_pytorch, step
from fla.ops.core.recurrence import Recurrence
from fla.ops.nn.l2norm import l2_normalize
from fla.utils.checks import check_tensor

__all__ = ["COMBA", "chunk_comba", "fused_recurrent_comba", "naive_chunk_comba", "naive_recurrent_comba"]
_CHUNK = RecurrenceVariant("chunk_comba", erase=True, probe_first=True)
_RECURRENT = RecurrenceVariant("fused_recurrent_comba", erase=True, stepwise=True, probe_first=True)


def chunk_comba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Computes Comba, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        p: Read keys [B, T, H, K], which read the state before it decays. None means k.
        g: Log decays [B, T, HV], or None for no decay.
        beta: Write strengths [B, T, HV]. None means 1.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    return _attend(
        run,
        _CHUNK,
        q,
        k,
        v,
        p,
        g,
        beta,
        use_qk_l2norm_in_kernel,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        **kwargs,
    )


def fused_recurrent_comba(
    q: Tensor,
    k: Tensor,
    p: Tensor | None,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Computes Comba, token by token: for decoding. Note that p comes before v.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        p: Read keys [B, T, H, K], which read the state before it decays. None means k.
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV], or None for no decay.
        beta: Write strengths [B, T, HV], or [B, T, HV, V] with one for each value channel. None means 1.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    check_head_first(head_first)
    return _attend(
        run,
        _RECURRENT,
        q,
        k,
        v,
        p,
        g,
        beta,
        use_qk_l2norm_in_kernel,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
    )


def naive_chunk_comba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_comba` in plain PyTorch, in chunks of `chunk_size` tokens: a reference for any device."""
    check_head_first(head_first)
    return _attend(
        run_in_pytorch,
        _CHUNK,
        q,
        k,
        v,
        p,
        g,
        beta,
        chunk_size=chunk_size,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
    )


def naive_recurrent_comba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    beta: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_comba` in plain PyTorch, token by token. Note that beta comes before g."""
    check_head_first(head_first)
    return naive_chunk_comba(q, k, v, p, g, beta, 1, scale, initial_state, output_final_state)


def _attend(
    form: Callable[..., Any],
    variant: RecurrenceVariant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    g: Tensor,
    beta: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **keywords: Any,
) -> Any:
    q, k, v, p = autocast(q, k, v, p)
    check_tensor("q", q, ("B", "T", "H", "K"))
    check_tensor("k", k, q.shape, q.device, (q.dtype,))
    if p is not None:
        check_tensor("p", p, q.shape, q.device, (q.dtype,))
    if use_qk_l2norm_in_kernel:
        q, k, p = l2_normalize(q), l2_normalize(k), None if p is None else l2_normalize(p)
    return form(variant, q, k, v, g, beta, probe=k if p is None else p, **keywords)


COMBA = Recurrence(
    chunk=chunk_comba, step=partial(_attend, step, _CHUNK), takes_slots=True, context_parallel=chunk_comba
)
