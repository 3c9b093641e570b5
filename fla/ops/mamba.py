"""Mamba's selective scan. Each of E channels has n states:

    s <- exp(delta A) s + delta u B;    y = s . C + D u

u, delta and y are [B, T, E], A is [E, n], B and C are [B, T, n], D is [E], and states are [N, E, n].
"""

from typing import Any

import torch
from torch import Tensor

from fla._compat.torch_internals import is_traced
from fla.ops.core.arguments import check_head_first
from fla.ops.core.custom_op import KernelOp, may_be_differentiated, nonempty_on_kernels, or_zeros
from fla.ops.core.linear_scan import allocate_state, scan
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.segments import Sequences
from fla.ops.core.torch_backend import sequence_spans
from fla.ops.cp.comm import entering_elementwise
from fla.ops.cp.context import FLACPContext
from fla.utils.allocation import allocate_like
from fla.utils.checks import check_cu_seqlens, check_optional, check_tensor
from fla.utils.hardware import is_on_host
from fla.utils.precision import cast, widen, without_autocast

__all__ = ["MAMBA", "mamba_scan"]

_STATES_AT_ONCE = 2**18  # numbers in the states of the tokens that a CPU takes together, so that they stay in its cache


def mamba_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Computes Mamba's selective scan over E channels with n states each.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        u: Inputs [B, T, E].
        delta: Step sizes [B, T, E], after any softplus.
        A: Negative decay rates [E, n].
        B: Input weights [B, T, n].
        C: Output weights [B, T, n].
        D: Weights [E] of the skip connection, or None.
        initial_state: [N, E, n].

    Returns:
        `(y, final_state)`: y is [B, T, E] in the dtype of `u`, and the state None unless `output_final_state`.
    """
    check_head_first(head_first)
    check_tensor("u", u, ("B", "T", "E"))
    check_tensor("delta", delta, u.shape, u.device)
    check_tensor("A", A, (u.shape[2], "n"), u.device)
    check_tensor("B", B, (*u.shape[:2], A.shape[1]), u.device)
    check_tensor("C", C, B.shape, u.device)
    check_optional("D", D, u.shape[2:], u.device)
    check_optional("initial_state", initial_state, (check_cu_seqlens(cu_seqlens, u), *A.shape), u.device)
    compute = _FORWARD if nonempty_on_kernels(u) and A.shape[1] else _in_pytorch
    y, state, *_ = compute(u, delta, A, B, C, D, initial_state, cu_seqlens)
    return y, state if output_final_state else None


def _across_ranks(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, *, cp_context: FLACPContext
) -> tuple[Tensor, Tensor | None]:
    tail_u, tail_delta, tail_B, tail_C = map(cp_context.tail, (u, delta, B, C))
    final: Any = mamba_scan(tail_u, tail_delta, A, tail_B, tail_C, D, output_final_state=True)[1]
    entering = entering_elementwise(final, widen(tail_delta).sum(1)[..., None] * A, cp_context)
    return mamba_scan(u, delta, A, B, C, D, entering, cu_seqlens=cp_context.cu_seqlens)


def _in_pytorch(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if is_on_host(u) and u.numel() and not (is_traced() or may_be_differentiated(u, delta, A, B, C, D, state)):
        return _token_by_token(u, delta, A, B, C, D, state, cu_seqlens)
    sequences, x = Sequences(u, cu_seqlens), widen(u)
    tokens = (x[..., None], delta[..., None], B[:, :, None], C[:, :, None])
    x, delta, B, C = (sequences.used(t).to(x.dtype) for t in tokens)
    states, state = scan(delta * x * B, delta * A.to(x.dtype), state, cu_seqlens)
    y = (states * C).sum(-1)
    return (y if D is None else y + D * x[..., 0]).to(u.dtype), state


def _token_by_token(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """For inference on a CPU, which gains nothing from a parallel scan, and would hold the state of every token."""
    x = widen(u)
    state = allocate_state(x, cu_seqlens, A.shape[1]).zero_() if state is None else cast(state, x.dtype)
    delta, A, B, C = (cast(t, x.dtype) for t in (delta, A, B, C))
    with without_autocast(x):
        if cu_seqlens is None:
            y, state = _advance_rows(x, delta, B, C, A, state)
            return cast(y if D is None else y.addcmul_(x, D), u.dtype), state
        y, state = torch.zeros_like(u), state.clone()
        for n, (start, end) in enumerate(sequence_spans(cu_seqlens, *u.shape[:2])):
            if end > start:
                own_x, own_delta, own_B, own_C = (t[:, start:end] for t in (x, delta, B, C))
                y[:, start:end], state[n] = _token_by_token(own_x, own_delta, A, own_B, own_C, D, state[n, None], None)
    return y, state


def _advance_rows(x: Tensor, delta: Tensor, B: Tensor, C: Tensor, A: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """y without the skip connection, and the last state, where each row is one sequence."""
    count, outputs = max(_STATES_AT_ONCE // max(state.numel(), 1), 1), []
    tokens = (delta.unsqueeze(3), (delta * x).unsqueeze(3), B.unsqueeze(2), C.unsqueeze(3))
    parts = zip(*(t.split(count, 1) for t in tokens), strict=True) if x.shape[1] > count else [tokens]
    for step, value, write, read in parts:
        states, decays = value * write, (step * A).exp_()
        for written, decay in zip(states.unbind(1), decays.unbind(1), strict=True):
            state = written.addcmul_(decay, state)
        outputs.append(states @ read)
    return torch.cat(outputs, 1).squeeze(3), state.clone()  # a view would keep the other tokens' states alive


def _allocate(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    from fla.kernels.families.linear_scan import allocate_entering
    from fla.kernels.families.mamba import CHUNK

    return (
        allocate_like(u),
        allocate_state(u, cu_seqlens, A.shape[1]),
        allocate_entering(u, cu_seqlens, CHUNK, *A.shape),
    )


def _allocate_gradients(
    dy: Tensor,
    d_final: Tensor | None,
    entering: Tensor,
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    dA, dB, dC, dD = (t.new_empty(t.shape, dtype=torch.float32) for t in (A, B, C, A[:, 0]))
    return allocate_like(u), allocate_like(delta), dA, dB, dC, dD, allocate_state(u, cu_seqlens, A.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, _, entering = output
    ctx.mark_non_differentiable(entering)
    ctx.save_for_backward(entering, *inputs)


def _differentiate(ctx: Any, dy: Tensor | None, d_final: Tensor | None, _: None) -> tuple[Tensor, ...]:
    entering, u, *rest = ctx.saved_tensors
    return _BACKWARD(or_zeros(dy, u), d_final, entering, u, *rest)


_FORWARD = KernelOp("mamba_forward", "families.mamba:forward", _allocate)
_BACKWARD = KernelOp("mamba_backward", "families.mamba:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)
MAMBA = Recurrence(chunk=mamba_scan, context_parallel=_across_ranks)
