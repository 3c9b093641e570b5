"""All of Gated KalmaNet in bfloat16 as one op, so that nothing between its solve and its read is rounded to that."""

from typing import Any

import torch
from torch import Tensor

from fla.kernels.families.support import has_own_kernels
from fla.ops.core.custom_op import KernelOp, or_zeros
from fla.ops.core.linear_scan import allocate_state
from fla.utils.allocation import allocate_like, allocate_tokens


def fits_chunk_kernels(k: Tensor, v: Tensor) -> bool:
    return has_own_kernels(k, k) and v.shape[3] % 8 == 0


def allocate_states(k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    return allocate_state(k, cu_seqlens, k.shape[3]), allocate_state(k, cu_seqlens, v.shape[3])


def _allocate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    gk: Tensor,
    alpha: Tensor,
    first_a: Tensor | None,
    first_u: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    ratio: float,
    steps: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    mixed, x = (allocate_like(q, torch.float16) for _ in range(2))
    mixed_sizes, x_sizes = (allocate_like(g, torch.float32) for _ in range(2))
    return allocate_tokens(v, cu_seqlens), *allocate_states(k, v, cu_seqlens), mixed, mixed_sizes, x, x_sizes


def _allocate_gradients(
    do: Tensor,
    d_last_a: Tensor | None,
    d_last_u: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    gk: Tensor,
    alpha: Tensor,
    first_a: Tensor | None,
    first_u: Tensor | None,
    cu_seqlens: Tensor | None,
    mixed: Tensor,
    mixed_sizes: Tensor,
    x: Tensor,
    x_sizes: Tensor,
    scale: float,
    ratio: float,
    steps: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    dq, dk, dv, dg, dgk, d_alpha = (allocate_tokens(t, cu_seqlens) for t in (q, k, v, g, gk, alpha))
    return dq, dk, dv, dg, dgk, d_alpha, *allocate_states(k, v, cu_seqlens)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (*tensors, ctx.scale, ctx.ratio, ctx.steps), (_, _, _, *workspaces) = inputs, output
    ctx.mark_non_differentiable(*workspaces)
    ctx.save_for_backward(*tensors, *workspaces)


def _differentiate(
    ctx: Any, do: Tensor | None, d_last_a: Tensor | None, d_last_u: Tensor | None, *_: None
) -> tuple[Tensor, ...]:
    q, k, v, *rest = ctx.saved_tensors
    return _BACKWARD(or_zeros(do, v), d_last_a, d_last_u, q, k, v, *rest, ctx.scale, ctx.ratio, ctx.steps)


# Returns o, the final A and U, and workspaces: the mixed query and the solution, each with its rows' sizes.
ridge_chunks = KernelOp("ridge_chunks", "families.ridge_solve:forward", _allocate)
_BACKWARD = KernelOp("ridge_chunks_backward", "families.ridge_gradients:backward", _allocate_gradients)
ridge_chunks.register_autograd(_differentiate, _save)
