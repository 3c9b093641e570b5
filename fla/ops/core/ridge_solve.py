"""The solve of Gated KalmaNet as an op, in float32 or float64. `fla.ops.gka` has the formulas.

It is differentiated as if the iteration had converged: the backward pass solves the same systems once more.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.kernels.args import DECAY_FLOOR, SMALLEST_NORM
from fla.ops.core import torch_backend
from fla.ops.core.custom_op import Op, fill_present, gradients_inside_op, nonempty_on_kernels, or_zeros, present
from fla.ops.core.library import on_kernels
from fla.ops.core.linear_scan import allocate_state
from fla.ops.core.segments import Sequences
from fla.utils.allocation import allocate_like


class ChunkSystems(NamedTuple):
    """The matrices A of one chunk's tokens, which are never formed."""

    times: Callable[[Tensor], Tensor]  # each token's A x
    norms: Tensor  # their Frobenius norms
    last: Tensor


def chebyshev(times: Callable[[Tensor], Tensor], norms: Tensor, target: Tensor, ratio: float, steps: int) -> Tensor:
    """Approximates (A + ratio |A| I)^-1 target, from `times(x)` = A x. Where A is zero, so is the result."""
    inverse = norms.reciprocal().where(norms > SMALLEST_NORM, 0)
    rate, weight = 2 / (2 * ratio + 1), 2.0
    x, before = rate * target, torch.zeros_like(target)
    for _ in range(steps):
        weight = 1 / (1 - rate * rate * weight / 16)
        x, before = torch.lerp(before, x - rate * (times(x) * inverse + ratio * x - target), weight), x
    return x * inverse


def root_of(squares: Tensor) -> Tensor:
    """A norm whose gradient is finite at zero."""
    return squares.clamp(min=(SMALLEST_NORM / 2) ** 2).sqrt()


def _systems(k: Tensor, gk: Tensor, state: Tensor) -> ChunkSystems:
    """Tensors are [sequences, heads, tokens, channels]."""
    total = gk.clamp(min=DECAY_FLOOR).cumsum(-2)
    is_later = torch.ones(k.shape[2], k.shape[2], dtype=torch.bool, device=k.device).triu(1)
    between, carried = (total - total.mT).masked_fill(is_later, -torch.inf).exp(), total.exp()
    with_state = between @ (k @ state * k).sum(-1, keepdim=True)
    with_keys = (between @ (k @ k.mT).square() * between).sum(-1, keepdim=True)
    squares = carried * (carried * state.square().sum((-2, -1), keepdim=True) + 2 * with_state) + with_keys
    return ChunkSystems(
        times=lambda x: carried * (x @ state.mT) + (x @ k.mT * between) @ k,
        norms=root_of(squares),
        last=carried[..., -1:, :] * state + (k.mT * between[..., -1:, :]) @ k,
    )


def _solve_chunk(ratio: float, steps: int, k: Tensor, gk: Tensor, q: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    times, norms, last = _systems(k, gk, state)
    return chebyshev(times, norms, q, ratio, steps), last


def _multiply_chunk(ratio: float, k: Tensor, gk: Tensor, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    times, norms, last = _systems(k, gk, state)
    return times(x) + ratio * norms * x, last


def _over_chunks(
    advance: Callable[..., Any],
    x: Tensor,
    cu_seqlens: Tensor | None,
    k: Tensor,
    gk: Tensor,
    first: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    state = allocate_state(k, cu_seqlens, k.shape[3]).zero_()
    state, spans = state if first is None else state + first, torch_backend.sequence_spans(cu_seqlens, *k.shape[:2])
    with torch.autocast(k.device.type, enabled=False):
        y, last, _ = torch_backend.scan((k, gk[..., None], x), state, spans, torch_backend.CHUNK, advance, False)
    return y.reshape(x.shape).clone(), last.contiguous()


def _solve(q: Tensor, *inputs: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    k, gk, alpha, first, cu_seqlens, ratio, steps = inputs
    if nonempty_on_kernels(k) and on_kernels(k):
        from fla.kernels.families import ridge_solve as kernels

        return kernels.token_by_token(q, *inputs)
    x, last = _over_chunks(partial(_solve_chunk, ratio, steps), q, cu_seqlens, k, gk, first)
    if alpha is None:
        return x, None, last
    return Sequences(q, cu_seqlens).used(q + alpha[..., None] * (x - q)).to(x.dtype).contiguous(), x, last


def _fake(q: Tensor, *inputs: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    _, _, alpha, _, cu_seqlens, *_ = inputs
    return allocate_like(q), None if alpha is None else allocate_like(q), allocate_state(q, cu_seqlens, q.shape[3])


def _backward(d_mixed: Tensor, d_last: Tensor | None, x: Tensor, *inputs: Any) -> list[Tensor]:
    """Returns the gradient of each floating-point input that is present."""
    q, k, gk, alpha, first, cu_seqlens, ratio, _ = inputs
    dq, y, _ = _solve(d_mixed, *inputs[1:])
    y, d_alpha = dq if y is None else alpha[..., None] * y, None
    if alpha is not None:
        d_alpha = Sequences(q, cu_seqlens).used(d_mixed * (x - q)).sum(-1)
    multiply = partial(_over_chunks, partial(_multiply_chunk, ratio), x.detach().clone(), cu_seqlens)
    dk, dgk, *d_first = gradients_inside_op(multiply, present((k, gk, first)), (-y.to(x.dtype), d_last))
    gradients: list[Any] = [dq, dk, dgk, d_alpha, *d_first]
    return [dx.to(t.dtype) for t, dx in zip(inputs, gradients, strict=False) if t is not None]


def _backward_fake(d_mixed: Tensor, d_last: Tensor | None, x: Tensor, *inputs: Any) -> list[Tensor]:
    return [allocate_like(t) for t in present(inputs[:-2])]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    (q, k, gk, alpha, first, cu_seqlens, ctx.ratio, ctx.steps), (mixed, x, _) = inputs, output
    ctx.mark_non_differentiable(*present([x]))
    ctx.save_for_backward(mixed if alpha is None else x, q, k, gk, alpha, first, cu_seqlens)


def _differentiate(ctx: Any, d_mixed: Tensor | None, _: None, d_last: Tensor | None) -> list[Any]:
    x, *tensors = ctx.saved_tensors
    return fill_present(tensors, _BACKWARD(or_zeros(d_mixed, x), d_last, x, *tensors, ctx.ratio, ctx.steps))


_INPUTS = "Tensor q, Tensor k, Tensor gk, Tensor? alpha, Tensor? first, Tensor? cu_seqlens, float ratio, SymInt steps"
# Returns q + alpha (x - q), x if there is an alpha, and the final A.
ridge_solve = Op("ridge_solve", f"({_INPUTS}) -> (Tensor, Tensor, Tensor)", _solve, _fake)
_BACKWARD = Op(
    "ridge_solve_backward",
    f"(Tensor d_mixed, Tensor? d_last, Tensor x, {_INPUTS}) -> Tensor[]",
    _backward,
    _backward_fake,
)
ridge_solve.register_autograd(_differentiate, _save)
