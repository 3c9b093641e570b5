"""RWKV-4: for each channel, an average of v with weights exp(k) that decay. With numerator p and denominator q:

    o = (p + exp(u + k) v) / (q + exp(u + k));    p <- exp(-exp(w)) p + exp(k) v;    q <- exp(-exp(w)) q + exp(k)

w and u are [C], and k, v and o [B, T, C]. The state [N, 3, 1, C] holds p exp(-m), q exp(-m) and the largest exponent
so far, m. No history is (0, 0, a very negative number).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.core.arguments import check_head_first
from fla.ops.core.custom_op import KernelOp, nonempty_on_kernels, or_zeros
from fla.ops.core.linear_scan import allocate_state, scan
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.segments import LOGIT_FLOOR, Sequences
from fla.utils.allocation import allocate_like
from fla.utils.checks import check_cu_seqlens, check_tensor
from fla.utils.precision import widen

__all__ = ["RWKV4", "fused_recurrent_rwkv4"]


def fused_recurrent_rwkv4(
    w: Tensor,
    u: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Computes RWKV-4's time mixing.

    Args:
        w: Logs [C] of the decay rates.
        u: The bonus [C] of the current token.
        k: Keys [B, T, C].
        v: Values [B, T, C].
        state: [N, 3, 1, C]. It is not modified.
        cu_seqlens: [N + 1] boundaries of packed sequences.
        head_first: Must be False.

    Returns:
        `(o, state)`: o is [B, T, C] in the dtype of `v`, and the new state is float32.
    """
    check_head_first(head_first)
    check_tensor("k", k, ("B", "T", "C"))
    check_tensor("v", v, k.shape, k.device)
    check_tensor("w", w, k.shape[2:], k.device)
    check_tensor("u", u, k.shape[2:], k.device)
    check_tensor("state", state, (check_cu_seqlens(cu_seqlens, k), 3, 1, k.shape[2]), k.device)
    o, state, *_ = (_FORWARD if nonempty_on_kernels(v) else _in_pytorch)(w, u, k, v, state, cu_seqlens)
    return o, state


def _in_pytorch(
    w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    sequences, dtype = Sequences(k, cu_seqlens), v.dtype
    v = widen(sequences.used(v[:, :, None]))
    k = sequences.used(k[:, :, None]).to(v.dtype).clamp(min=LOGIT_FLOOR)
    rate, (start, first_m) = w.to(v.dtype).exp(), state[:, :, 0].to(v.dtype).split([2, 1], 1)
    m, reach = torch.maximum(k, sequences.spread(first_m) - rate).where(sequences.is_first, k), 1
    while reach < k.shape[1]:  # the running maximum, by doubling
        together = (sequences.owner[:, reach:] == sequences.owner[:, :-reach])[..., None, None]
        earlier = (m[:, :-reach] - reach * rate).where(together, -torch.inf)
        m, reach = torch.maximum(m, F.pad(earlier, (0, 0, 0, 0, reach, 0), value=-torch.inf)), 2 * reach
    m_before, terms = sequences.previous(m, first_m), torch.cat([v, torch.ones_like(v)], 2)
    g = m_before - rate - m  # positive only by rounding, which for huge keys could overflow
    sums, final = scan((k - m).exp() * terms, g.where(g < 1, 0), start, cu_seqlens)
    top = torch.maximum(m_before, u + k).detach()
    p, q = ((m_before - top).exp() * sequences.previous(sums, start) + (u + k - top).exp() * terms).split(1, 2)
    o = sequences.used(p / q.where(sequences.is_used, 1))
    return o[:, :, 0].to(dtype), torch.cat([final, sequences.last(m, first_m)], 1)[:, :, None]


def _allocate(
    w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    from fla.kernels.families.linear_scan import chunk_states
    from fla.kernels.families.rwkv4 import CHUNK

    return allocate_like(v), allocate_like(state, torch.float32), chunk_states(k, cu_seqlens, CHUNK, 3, k.shape[2])


def _allocate_gradients(
    do: Tensor,
    d_final: Tensor,
    final: Tensor,
    entering: Tensor,
    w: Tensor,
    u: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Each sequence has its own row of the gradients of w and u."""
    dw, du = allocate_state(v, cu_seqlens), allocate_state(v, cu_seqlens)
    return dw, du, allocate_like(k), allocate_like(v), allocate_like(final)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (w, u, k, v, _, cu_seqlens), (_, final, entering) = inputs, output
    ctx.mark_non_differentiable(entering)
    ctx.save_for_backward(final, entering, w, u, k, v, cu_seqlens)


def _differentiate(ctx: Any, do: Tensor | None, d_final: Tensor | None, _: None) -> tuple[Tensor, ...]:
    final, entering, w, u, k, v, cu_seqlens = ctx.saved_tensors
    dw, du, *rest = _BACKWARD(or_zeros(do, v), or_zeros(d_final, final), final, entering, w, u, k, v, cu_seqlens)
    return dw.sum(0), du.sum(0), *rest


_FORWARD = KernelOp("rwkv4_forward", "families.rwkv4:forward", _allocate)
_BACKWARD = KernelOp("rwkv4_backward", "families.rwkv4:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)


def _continue(
    k: Tensor,
    v: Tensor,
    *,
    w: Tensor,
    u: Tensor,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    if initial_state is None:
        check_tensor("k", k, ("B", "T", "C"))
        dtype = torch.promote_types(k.dtype, torch.float32)
        initial_state = k.new_zeros(check_cu_seqlens(cu_seqlens, k), 3, 1, k.shape[2], dtype=dtype)
        initial_state[:, 2] = LOGIT_FLOOR
    o, state = fused_recurrent_rwkv4(w, u, k, v, initial_state, cu_seqlens=cu_seqlens)
    return o, state if output_final_state else None


RWKV4 = Recurrence(_continue)  # state.recur(RWKV4, k, v, w=w, u=u)
