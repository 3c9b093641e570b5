"""Gated KalmaNet: each token reads a ridge regression whose penalty follows the size of the keys. For one head:

    A <- exp(gk) A + k k^T;    U <- exp(g) U + k v^T;    x = (A + ridge_ratio |A| I)^-1 q
    o = scale U^T (q + alpha (x - q))

|A| is the Frobenius norm. q and k are [B, T, H, K], v and o [B, T, H, V], g, gk and alpha [B, T, H], and the state is
`(A, U)`, [N, H, K, K] and [N, H, K, V]. x comes from `num_iter` steps of the Chebyshev iteration, and is zero where A
is. The fast forms are differentiated as if those steps had converged.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla.kernels.args import Inputs
from fla.ops.core.arguments import RecurrenceVariant, check_head_first, parse_qkv, state_parts
from fla.ops.core.custom_op import may_be_differentiated, nonempty_on_kernels
from fla.ops.core.dispatch import run, run_in_pytorch
from fla.ops.core.library import on_kernels
from fla.ops.core.linear_scan import allocate_state
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.ridge_chunks import fits_chunk_kernels, ridge_chunks
from fla.ops.core.ridge_solve import chebyshev, ridge_solve, root_of
from fla.ops.core.ridge_steps import ridge_steps
from fla.ops.core.value_dtype import any_value_dtype
from fla.utils.checks import check_counts, check_optional, check_tensor
from fla.utils.precision import widen

__all__ = ["GKA", "chunk_gka", "fused_recurrent_gka", "naive_recurrent_gka", "naive_recurrent_gka_chebyshev"]
_CHUNK = RecurrenceVariant("chunk_gka")
_RECURRENT = RecurrenceVariant("fused_recurrent_gka", stepwise=True)
State = tuple[Tensor | None, Tensor | None]


@any_value_dtype
def chunk_gka(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    alpha: Tensor | None = None,
    scale: float | None = None,
    ridge_ratio: float = 0.02,
    num_iter: int = 30,
    initial_state: State | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, State | None]:
    """Computes Gated KalmaNet's attention, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        g: Log decays [B, T, H] of U, or None for no decay.
        gk: The same for A, of the same shape.
        alpha: The share [B, T, H] of the solution in the query that reads U. None means 1.
        ridge_ratio: The ridge over the norm of A. The system's condition number is at most 1 + 1 / `ridge_ratio`.
        num_iter: Steps of the Chebyshev iteration.
        initial_state: `(A, U)`, of which A must be symmetric and positive semidefinite. None stands for zero.

    Returns:
        `(o, final_state)`: o is [B, T, H, V], and the state `(A, U)`, or None unless `output_final_state`.
    """
    check_head_first(head_first)
    x, scale = parse_qkv(_CHUNK.name, q, k, v, cu_seqlens, scale=scale, cu_seqlens_cpu=cu_seqlens_cpu)
    return _attend(_CHUNK, x, g, gk, alpha, scale, ridge_ratio, num_iter, initial_state, output_final_state)


@any_value_dtype
def fused_recurrent_gka(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    alpha: Tensor | None = None,
    scale: float | None = None,
    ridge_ratio: float = 0.02,
    num_iter: int = 30,
    initial_state: State | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, State | None]:
    """`chunk_gka` token by token: for decoding."""
    check_head_first(head_first)
    x, scale = parse_qkv(_RECURRENT.name, q, k, v, cu_seqlens, scale=scale)
    return _attend(_RECURRENT, x, g, gk, alpha, scale, ridge_ratio, num_iter, initial_state, output_final_state)


def naive_recurrent_gka(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    alpha: Tensor | None = None,
    scale: float | None = None,
    ridge_ratio: float = 0.02,
    initial_state: State | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, State | None]:
    """`chunk_gka` in plain PyTorch, token by token, with an exact solve."""

    def solve(matrix: Tensor, norm: Tensor, target: Tensor) -> Tensor:
        return torch.linalg.solve(matrix + (ridge_ratio * norm).expand_as(target).diag_embed(), target[..., None])[
            ..., 0
        ]

    return _token_loop(solve, q, k, v, g, gk, alpha, scale, ridge_ratio, initial_state, output_final_state)


def naive_recurrent_gka_chebyshev(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    alpha: Tensor | None = None,
    scale: float | None = None,
    ridge_ratio: float = 0.02,
    num_iter: int = 30,
    initial_state: State | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, State | None]:
    """`chunk_gka` in plain PyTorch, token by token. It is differentiated through its iterations."""
    check_counts(0, num_iter=num_iter)

    def solve(matrix: Tensor, norm: Tensor, target: Tensor) -> Tensor:
        return chebyshev(lambda x: (matrix * x[..., None, :]).sum(-1), norm, target, ridge_ratio, num_iter)

    return _token_loop(solve, q, k, v, g, gk, alpha, scale, ridge_ratio, initial_state, output_final_state)


def _attend(
    variant: RecurrenceVariant,
    x: Inputs,
    g: Tensor | None,
    gk: Tensor | None,
    alpha: Tensor | None,
    scale: float,
    ratio: float,
    steps: int,
    state: State | None,
    keep: bool,
) -> tuple[Tensor, State | None]:
    keys, values = _check(x, g, gk, alpha, ratio, state)
    check_counts(0, num_iter=steps)
    q, k, v = x.q, x.k, x.v
    gk = k.new_zeros(k.shape[:3]) if gk is None else gk
    is_decoding = variant.stepwise and not may_be_differentiated(q, k, v, g, gk, alpha, keys, values)
    if is_decoding and nonempty_on_kernels(k) and on_kernels(k):
        o, keys, values = ridge_steps(q, k, v, g, gk, alpha, keys, values, x.cu_seqlens, scale, float(ratio), steps)
        return o, (keys, values) if keep else None
    if not is_decoding and fits_chunk_kernels(k, v):
        g, alpha = torch.zeros_like(gk) if g is None else g, torch.ones_like(gk) if alpha is None else alpha
        o, keys, values, *_ = ridge_chunks(
            q, k, v, g, gk, alpha, keys, values, x.cu_seqlens, scale, float(ratio), steps
        )
        return o, (keys, values) if keep else None
    q, k, v = widen(q), widen(k), widen(v)
    mixed, _, keys = ridge_solve(q, k, gk, alpha, keys, x.cu_seqlens, float(ratio), steps)
    o, values = run(
        variant, mixed, k, v, g, scale=scale, initial_state=values, output_final_state=keep, cu_seqlens=x.cu_seqlens
    )
    return o.to(x.v.dtype), (keys, values) if keep else None


def _token_loop(
    solve: Callable[[Tensor, Tensor, Tensor], Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    gk: Tensor | None,
    alpha: Tensor | None,
    scale: float | None,
    ratio: float,
    state: State | None,
    keep: bool,
) -> tuple[Tensor, State | None]:
    x, scale = parse_qkv("naive_recurrent_gka", q, k, v, scale=scale)
    first, values = _check(x, g, gk, alpha, ratio, state)
    q, k, keys = widen(x.q), widen(x.k), allocate_state(x.k, None, k.shape[3]).zero_()
    keys, solutions = keys if first is None else keys + first, torch.empty_like(q)
    for t in range(q.shape[1]):
        keys = keys if gk is None else keys * widen(gk[:, t, :, None, None]).exp()
        keys = keys + k[:, t, :, :, None] * k[:, t, :, None, :]
        solutions[:, t] = solve(keys, root_of(keys.square().sum((-2, -1)))[..., None], q[:, t])
    mixed = solutions if alpha is None else q + alpha[..., None].to(q.dtype) * (solutions - q)
    o, values = run_in_pytorch(
        _CHUNK, mixed, k, widen(x.v), g, chunk_size=1, scale=scale, initial_state=values, output_final_state=keep
    )
    return o.to(x.v.dtype), (keys, values) if keep else None


def _check(x: Inputs, g: Any, gk: Any, alpha: Any, ratio: float, state: State | None) -> State:
    """Returns the parts of the state."""
    device, (sequences, heads, key_size, value_size) = x.q.device, x.state_shape(v_first=False)
    check_tensor("v", x.v, (*x.q.shape[:3], "V"))
    for name, gate in (("g", g), ("gk", gk), ("alpha", alpha)):
        check_optional(name, gate, x.q.shape[:3], device)
    if not (isinstance(ratio, int | float) and 0 < ratio < math.inf):
        raise ValueError(f"`ridge_ratio` must be a positive number, got {ratio!r}")
    keys, values = state_parts(state, "A", "U")
    check_optional("initial_state[0]", keys, (sequences, heads, key_size, key_size), device)
    check_optional("initial_state[1]", values, (sequences, heads, key_size, value_size), device)
    return keys, values


GKA = Recurrence(chunk_gka, recurrent=fused_recurrent_gka)
