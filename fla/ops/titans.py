"""Titans' linear memory (Behrouz, Zhong and Mirrokni, 2025): gradient steps with momentum and weight decay.

With u the gradient of |norm(y) - (v - k)|^2 / 2 at y = W^T k, for the W that entered the block of `chunk_size` tokens:

    U <- eta U - 2 theta k u^T;    W <- (1 - alpha) W + U;    o = W^T q + norm(W^T q)
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla.ops.core.arguments import autocast
from fla.ops.core.higher_derivatives import twice_differentiable
from fla.ops.core.online_kernels import blocks_fit, momentum_rates, train_online
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.test_time_training import InnerNorm, Momentum, check_qkv, resume_blocks, scan, state_or_zeros
from fla.ops.core.value_dtype import any_value_dtype
from fla.utils.checks import check_cu_seqlens, check_tensor

__all__ = ["TITANS_LINEAR", "chunk_titans_linear"]


@any_value_dtype
def chunk_titans_linear(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    b: Tensor,
    theta: Tensor,
    alpha: Tensor,
    eta: Tensor,
    eps: float,
    chunk_size: int,
    initial_state: Tensor | None,
    output_final_state: bool,
    *,
    head_first: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Computes Titans' linear memory. Unlike in the other ops, heads come before time.

    Args:
        q: Queries [B, H, T, K].
        k: Keys [B, H, T, K].
        v: Values [B, H, T, K].
        w: The inner layer norm's weight [H, K].
        b: Its bias [H, K].
        theta: Learning rates [B, H, T, 1].
        alpha: Weight decays [B, H, T, 1].
        eta: Momentum decays [B, H, T, 1].
        eps: The inner layer norm's epsilon.
        chunk_size: Tokens whose gradients are taken at the same W. It is part of the function.
        initial_state: W [B, H, K, K], or None. U starts at zero in every call.
        output_final_state: Whether to return the last W.
        head_first: If false, time comes before heads, in o too.

    Returns:
        `(o, final_state)`: o is [B, H, T, K].
    """
    q, k, v = autocast(q, k, v)
    check_qkv(q, k, v, "BHTK" if head_first else "BTHK")
    _check_rates(q, theta=theta, alpha=alpha, eta=eta)
    tensors = tuple(x.transpose(1, 2) if head_first else x for x in (q, k, v, theta, alpha, eta, torch.ones_like(eta)))
    batch, _, heads, size = tensors[0].shape
    W = state_or_zeros("initial_state", initial_state, (batch, heads, size, size), q)
    o, state = _run(
        InnerNorm.checked(w, b, eps, W), tensors, torch.stack([W, torch.zeros_like(W)], 1), None, chunk_size
    )
    return o.transpose(1, 2).contiguous() if head_first else o, state[:, 0].contiguous() if output_final_state else None


def _run(
    norm: InnerNorm, tensors: tuple[Tensor, ...], state: Tensor, cu_seqlens: Tensor | None, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """`tensors` are those of `_advance`, with time before heads. The state is [N, 2, H, K, K]: W, then U."""
    q, k, v, *columns = tensors
    inputs = (norm, tensors, state, cu_seqlens, chunk_size)
    if not blocks_fit(q, chunk_size):
        return _in_pytorch(*inputs)
    theta, alpha, eta, ones = (x[..., 0].float() for x in columns)
    rates, (W, U) = momentum_rates(1 - alpha, eta, ones, -2 * theta, ones), state.unbind(1)
    o, *final = train_online("titans", q, k, v, rates, W, U, cu_seqlens, norm=norm, block=chunk_size)
    return twice_differentiable((o, torch.stack(final, 1)), _in_pytorch, *inputs)


def _in_pytorch(
    norm: InnerNorm, tensors: tuple[Tensor, ...], state: Tensor, cu_seqlens: Tensor | None, chunk_size: int
) -> tuple[Tensor, Tensor]:
    return scan(partial(_advance, norm), tensors, state, cu_seqlens, chunk_size)


def _advance(
    norm: InnerNorm,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    theta: Tensor,
    alpha: Tensor,
    eta: Tensor,
    real: Tensor,
    state: Tensor,
) -> tuple[Tensor, Tensor]:
    chunk = Momentum(k, 1 - alpha, eta, -real, state)  # past the last token, U no longer moves W
    written = 2 * theta * norm.gradient(k @ chunk.S, v - k)
    old, new = chunk.read(q)
    return norm.output(old + new @ written), chunk.leave(written)


def _continue(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    theta: Tensor,
    alpha: Tensor,
    eta: Tensor,
    *,
    w: Tensor,
    b: Tensor,
    eps: float = 1e-6,
    chunk_size: int = 16,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """Here time comes before heads, as in every `Recurrence`, and the state keeps the momentum U too."""
    q, k, v = autocast(q, k, v)
    dtype = check_qkv(q, k, v)
    _check_rates(q, theta=theta, alpha=alpha, eta=eta)
    heads, size = q.shape[2:]
    empty = q.new_zeros(check_cu_seqlens(cu_seqlens, q), 2, heads, size, size, dtype=dtype)
    norm = InnerNorm.checked(w, b, eps, empty[:, 0])
    tensors = (q, k, v, theta, alpha, eta, torch.ones_like(eta))
    if initial_state is None and not output_final_state:
        return _run(norm, tensors, empty, cu_seqlens, chunk_size)[0], None

    def run(*arguments: Tensor) -> tuple[Tensor, Tensor]:
        *tokens, memory = arguments
        return _run(norm, tuple(tokens), memory, None, chunk_size)

    o, state = resume_blocks(run, tensors, empty, initial_state, cu_seqlens, chunk_size)
    return o, state if output_final_state else None


def _check_rates(q: Tensor, **rates: Tensor) -> None:
    for name, rate in rates.items():
        check_tensor(name, rate, (*q.shape[:3], 1), q.device)


# state.recur(TITANS_LINEAR, q, k, v, theta, alpha, eta, w=w, b=b), in a layer with `replayable = False`
TITANS_LINEAR = Recurrence(_continue)
