"""Triadic Gated DeltaNet: a second key and query give the state E slices, each with a decay of its own. For one head:

    S_e <- exp(g_e) S_e;    S_e <- S_e + beta k2_e k (v - sum_f k2_f S_f^T k)^T;    o = scale sum_e q2_e S_e^T q

q and k are [B, T, H, K], v and o [B, T, H, V], k2, q2 and g [B, T, H, E], beta [B, T, H], and states [N, H, E, K, V].
It is stable while beta |k|^2 |k2|^2 <= 2.
"""

from typing import Any

from torch import Tensor

from fla.kernels.families.support import has_own_kernels
from fla.ops.core.arguments import check_head_first
from fla.ops.core.custom_op import KernelOp, may_be_differentiated, nonempty_on_kernels, or_zeros
from fla.ops.core.dispatch import run, run_in_pytorch
from fla.ops.core.linear_scan import allocate_state
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.triadic import Triads, as_kda, parse_triads
from fla.ops.core.value_dtype import any_value_dtype
from fla.utils.allocation import allocate_tokens

__all__ = [
    "TRIADIC_GDN",
    "chunk_triadic_gdn",
    "fused_recurrent_triadic_gdn",
    "naive_chunk_triadic_gdn",
    "naive_recurrent_triadic_gdn",
]
_MOST_ROWS = 2048  # of the state, E K, that the token-by-token kernel holds


@any_value_dtype
def chunk_triadic_gdn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k2: Tensor,
    q2: Tensor,
    g: Tensor,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    disable_recompute: bool = False,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Computes the triadic gated delta rule, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        k2: Second keys [B, T, H, E].
        q2: Second queries [B, T, H, E].
        g: Log decays [B, T, H, E], one for each slice of the state.
        beta: Write strengths [B, T, H]. None means 1.

    Returns:
        `(o, final_state)`: o is [B, T, H, V], and the state [N, H, E, K, V], or None unless `output_final_state`.
    """
    check_head_first(head_first)
    x = parse_triads("chunk_triadic_gdn", q, k, v, k2, q2, g, beta, scale, initial_state, cu_seqlens)
    return _in_chunks(x, output_final_state)


@any_value_dtype
def fused_recurrent_triadic_gdn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k2: Tensor,
    q2: Tensor,
    g: Tensor,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_triadic_gdn` token by token: for decoding. With gradients it runs the chunked algorithm."""
    check_head_first(head_first)
    x = parse_triads("fused_recurrent_triadic_gdn", q, k, v, k2, q2, g, beta, scale, initial_state, cu_seqlens)
    fits = nonempty_on_kernels(x.q) and q.shape[3] * k2.shape[3] <= _MOST_ROWS
    if not fits or may_be_differentiated(q, k, v, k2, q2, g, beta, initial_state):
        return _in_chunks(x, output_final_state)
    o, state = _STEP(*x)
    return o, state if output_final_state else None


def naive_chunk_triadic_gdn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k2: Tensor,
    q2: Tensor,
    g: Tensor,
    beta: Tensor | None,
    chunk_size: int = 64,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_triadic_gdn` in plain PyTorch, in chunks of `chunk_size` tokens: a reference for any device."""
    name = "naive_chunk_triadic_gdn"
    x = parse_triads(name, q, k, v, k2, q2, g, beta, scale, initial_state)
    return as_kda(run_in_pytorch, name, x, output_final_state, chunk_size=chunk_size)


def naive_recurrent_triadic_gdn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k2: Tensor,
    q2: Tensor,
    g: Tensor,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_triadic_gdn` in plain PyTorch, token by token."""
    return naive_chunk_triadic_gdn(q, k, v, k2, q2, g, beta, 1, scale, initial_state, output_final_state)


def _in_chunks(x: Triads, keep: bool) -> tuple[Tensor, Tensor | None]:
    most_slices = 16 if x.q.shape[3] <= 64 else 8  # a program holds 16 columns of each
    if not has_own_kernels(x.q, x.v) or x.k2.shape[3] > most_slices:
        return as_kda(run, "chunk_triadic_gdn", x, keep, cu_seqlens=x.cu_seqlens)
    o, state, _, _ = _FORWARD(*x)
    return o, state if keep else None


def _allocate_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k2: Tensor,
    q2: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    return allocate_tokens(v, cu_seqlens), _allocate_state(q, v, k2, cu_seqlens)


def _allocate_state(q: Tensor, v: Tensor, k2: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    return allocate_state(q[..., 0], cu_seqlens, k2.shape[3], q.shape[3], v.shape[3])


def _allocate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k2: Tensor,
    q2: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from fla.kernels.families.triadic import workspaces

    return allocate_tokens(v, cu_seqlens), _allocate_state(q, v, k2, cu_seqlens), *workspaces(q, k2, cu_seqlens)


def _allocate_gradients(
    do: Tensor,
    d_last: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k2: Tensor,
    q2: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    pairs: Tensor,
    factors: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    dq, dk, dv, dk2, dq2, dg, d_beta = (allocate_tokens(x, cu_seqlens) for x in (q, k, v, k2, q2, g, beta))
    return dq, dk, dv, dk2, dq2, dg, d_beta, _allocate_state(q, v, k2, cu_seqlens)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (*tensors, ctx.scale), (_, _, *workspaces) = inputs, output
    ctx.mark_non_differentiable(*workspaces)
    ctx.save_for_backward(*tensors, *workspaces)


def _differentiate(ctx: Any, do: Tensor | None, d_last: Tensor | None, *_: None) -> tuple[Tensor, ...]:
    q, k, v, *rest = ctx.saved_tensors
    return _BACKWARD(or_zeros(do, v), d_last, q, k, v, *rest, ctx.scale)


_STEP = KernelOp("triadic_step", "families.triadic:step", _allocate_step, replay=True)
_FORWARD = KernelOp("triadic_forward", "families.triadic:forward", _allocate)
_BACKWARD = KernelOp("triadic_backward", "families.triadic_gradients:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)
TRIADIC_GDN = Recurrence(chunk_triadic_gdn, recurrent=fused_recurrent_triadic_gdn)
