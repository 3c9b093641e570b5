"""TTT-Linear (Sun et al., 2024): a linear map (W, c) takes one gradient step per block of `chunk_size` tokens.

With W and c as they entered the block, u_s the gradient of |norm(y) - (v_s - k_s)|^2 / 2 at y = W^T k_s + c, and sums
over the block:

    y_t = scale W^T q_t + c - eta_t sum_{s <= t} (scale q_t . k_s + 1) u_s;    o_t = y_t + norm(y_t)
    W <- W - eta_last sum_s k_s u_s^T;    c <- c - eta_last sum_s u_s
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.core.arguments import autocast, check_head_first
from fla.ops.core.higher_derivatives import twice_differentiable
from fla.ops.core.online_kernels import blocks_fit, train_online
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.test_time_training import InnerNorm, check_qkv, resume_blocks, scale_or_default, scan, state_or_zeros
from fla.ops.core.value_dtype import any_value_dtype
from fla.utils.checks import check_cu_seqlens, check_tensor

__all__ = ["TTT_LINEAR", "chunk_ttt_linear", "fused_chunk_ttt_linear"]


@any_value_dtype
def chunk_ttt_linear(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    b: Tensor,
    eta: Tensor | float,
    scale: Tensor | float | None = None,
    eps: float = 1e-6,
    chunk_size: int = 16,
    initial_state: Tensor | None = None,
    initial_state_bias: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Computes TTT-Linear.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, K].
        w: The inner layer norm's weight [H, K].
        b: Its bias [H, K].
        eta: Learning rates [B, T, H, 1], or one number.
        scale: Of the queries: a number, or a tensor [] that gets a gradient on the slower PyTorch path.
        eps: The inner layer norm's epsilon.
        chunk_size: Tokens in each gradient step. It is part of the function.
        initial_state: W [N, H, K, K].
        initial_state_bias: c [N, H, 1, K].

    Returns:
        `(o, W, c)`: o is [B, T, H, K]. W and c are None unless `output_final_state`.
    """
    check_head_first(head_first)
    q, k, v = autocast(q, k, v)
    dtype = check_qkv(q, k, v)
    sequences, (heads, size) = check_cu_seqlens(cu_seqlens, q, cu_seqlens_cpu), q.shape[2:]
    eta = _per_token(eta, q, dtype)
    W = state_or_zeros("initial_state", initial_state, (sequences, heads, size, size), q)
    c = state_or_zeros("initial_state_bias", initial_state_bias, (sequences, heads, 1, size), q)
    norm, scale = InnerNorm.checked(w, b, eps, W), scale_or_default(scale, q)
    inputs = (norm, q, k, v, eta, scale, W, c, cu_seqlens, chunk_size)
    if blocks_fit(q, chunk_size) and not isinstance(scale, Tensor):
        results = train_online("ttt", q, k, v, eta.float(), W, c, cu_seqlens, scale, norm=norm, block=chunk_size)
        o, W, c = twice_differentiable(results, _in_pytorch, *inputs)
    else:
        o, W, c = _in_pytorch(*inputs)
    return (o, W.contiguous(), c.contiguous()) if output_final_state else (o, None, None)


def _in_pytorch(
    norm: InnerNorm,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eta: Tensor,
    scale: Tensor | float,
    W: Tensor,
    c: Tensor,
    cu_seqlens: Tensor | None,
    chunk_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The bias is one more row of W, which a further channel of ones in q and k reads and writes."""
    q, k = (F.pad(x, (0, 1), value=1) for x in (q.to(W.dtype) * scale, k))
    o, state = scan(partial(_advance, norm), (q, k, v, eta), torch.cat([W, c], 2), cu_seqlens, chunk_size)
    return o, state[:, :, :-1], state[:, :, -1:]


def _advance(norm: InnerNorm, q: Tensor, k: Tensor, v: Tensor, eta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    u = norm.gradient(k @ state, v - k[..., :-1])
    o = norm.output(q @ state - eta * ((q @ k.mT).tril() @ u))
    is_last = k[..., -1:] - F.pad(k[..., 1:, -1:], (0, 0, 0, 1))  # the ones end with the sequence
    return o, state - (is_last * eta).sum(-2, keepdim=True) * (k.mT @ u)


fused_chunk_ttt_linear = chunk_ttt_linear


def _continue(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eta: Tensor | float,
    *,
    w: Tensor,
    b: Tensor,
    scale: Tensor | float | None = None,
    eps: float = 1e-6,
    chunk_size: int = 16,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Any]:
    if initial_state is None and not output_final_state:
        return chunk_ttt_linear(q, k, v, w, b, eta, scale, eps, chunk_size, cu_seqlens=cu_seqlens)[0], None

    def run(q: Tensor, k: Tensor, v: Tensor, eta: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        W, c = memory.split([q.shape[3], 1], 2)
        o, *final = chunk_ttt_linear(q, k, v, w, b, eta, scale, eps, chunk_size, W, c, output_final_state=True)
        return o, torch.cat(final, 2)  # type: ignore[arg-type]

    q, k, v = autocast(q, k, v)
    dtype = check_qkv(q, k, v)
    heads, size = q.shape[2:]
    empty = q.new_zeros(check_cu_seqlens(cu_seqlens, q), heads, size + 1, size, dtype=dtype)
    o, state = resume_blocks(run, (q, k, v, _per_token(eta, q, dtype)), empty, initial_state, cu_seqlens, chunk_size)
    return o, state if output_final_state else None


def _per_token(eta: Tensor | float, q: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(eta, int | float):
        eta = q.new_full((*q.shape[:3], 1), eta, dtype=dtype)
    check_tensor("eta", eta, (*q.shape[:3], 1), q.device)
    return eta


# state.recur(TTT_LINEAR, q, k, v, eta, w=w, b=b), in a layer with `replayable = False`
TTT_LINEAR = Recurrence(_continue)
