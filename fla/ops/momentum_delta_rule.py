"""The gated delta rule with momentum. For one head, with a K x V state S and its momentum U:

    U <- mu U - eta k (v - S^T p)^T;    S <- alpha S - beta U;    o = scale S^T q

q, k and p are [B, T, H, K], v and o [B, T, H, V], the four rates [B, T, H], and states [2, N, H, K, V]: S, then U.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla.kernels.args import NORM_EPS
from fla.ops.core.arguments import autocast, check_head_first
from fla.ops.core.buffers import check_buffer, into_out
from fla.ops.core.higher_derivatives import twice_differentiable
from fla.ops.core.online_kernels import delta_fits, momentum_rates, train_online
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.test_time_training import Momentum, check_qkv, scale_or_default, scan, state_or_zeros
from fla.ops.core.value_dtype import any_value_dtype
from fla.ops.nn.l2norm import l2_normalize
from fla.utils.checks import check_counts, check_cu_seqlens, check_tensor

__all__ = [
    "MOMENTUM_DELTA_RULE",
    "chunk_momentum_delta_rule",
    "chunk_momentum_delta_rule_ref",
    "fused_recurrent_momentum_delta_rule",
    "recurrent_momentum_delta_rule_ref",
]


def chunk_momentum_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_alpha: Tensor,
    log_mu: Tensor,
    p: Tensor | None = None,
    beta: Tensor | None = None,
    eta: Tensor | None = None,
    scale: Tensor | float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    use_p_times_alpha: bool = True,
    chunk_size: int = 64,
    *,
    head_first: bool = False,
    inplace_final_state: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Computes the gated delta rule with momentum.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        log_alpha: Log decays [B, T, H] of the state S.
        log_mu: Log decays [B, T, H] of the momentum U.
        p: Read keys [B, T, H, K]. None means k.
        beta: Rates [B, T, H] at which U moves S. None means 1.
        eta: Write strengths [B, T, H]. None means 1.
        scale: Of the output: a number, or a tensor [] that gets a gradient on the slower PyTorch path.
        initial_state: [2, N, H, K, V]: S, then U.
        use_qk_l2norm_in_kernel: Whether to scale q, k and p to unit length.
        use_p_times_alpha: Whether p is then multiplied by alpha.
        chunk_size: Tokens in a chunk, where PyTorch computes the op. It changes no result.
        inplace_final_state: Writes the last state over `initial_state`, and returns that. It has no gradient.

    Returns:
        `(o, final_state)`: o is [B, T, H, V], and the state [2, N, H, K, V], or None unless `output_final_state`.
    """
    check_head_first(head_first)
    flags = (use_qk_l2norm_in_kernel, use_p_times_alpha)
    o, state = _run(q, k, v, log_alpha, log_mu, p, beta, eta, scale, initial_state, cu_seqlens, flags, chunk_size)
    if not inplace_final_state:
        return into_out(out, (o, state.contiguous() if output_final_state else None))
    if initial_state is None:
        raise ValueError("`inplace_final_state` needs an `initial_state` to overwrite")
    check_buffer("initial_state", initial_state, state)
    results = into_out(out, (o, initial_state))  # first, so that a bad `out` leaves the state as it was
    initial_state.copy_(state)
    return results


@any_value_dtype
def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_alpha: Tensor,
    log_mu: Tensor,
    p: Tensor | None,
    beta: Tensor | None,
    eta: Tensor | None,
    scale: Tensor | float | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    flags: tuple[bool, bool],
    chunk_size: int,
    is_reference: bool = False,
) -> tuple[Tensor, Tensor]:
    q, k, v = autocast(q, k, v)
    check_qkv(q, k, v, square=False)
    check_counts(chunk_size=chunk_size)
    if p is not None:
        check_tensor("p", p, k.shape, q.device)
    ones = q.new_ones(q.shape[:3])
    beta, eta = (ones if x is None else x for x in (beta, eta))
    rates = {"log_alpha": log_alpha, "log_mu": log_mu, "beta": beta, "eta": eta}
    for name, rate in rates.items():
        check_tensor(name, rate, q.shape[:3], q.device)
    shape = (2, check_cu_seqlens(cu_seqlens, q), *q.shape[2:], v.shape[3])
    state = state_or_zeros("initial_state", initial_state, shape, q)
    scale = scale_or_default(scale, q)
    inputs = ((q, k, v, k if p is None else p), tuple(rates.values()), scale, state, cu_seqlens, flags, chunk_size)
    if is_reference or isinstance(scale, Tensor) or not delta_fits(q):
        return _in_pytorch(*inputs)
    results = _on_kernels(q, k, v, p, log_alpha, log_mu, beta, eta, scale, state, cu_seqlens, *flags)
    return twice_differentiable(results, _in_pytorch, *inputs)


def _in_pytorch(
    vectors: tuple[Tensor, ...],
    rates: tuple[Tensor, ...],
    scale: Tensor | float,
    state: Tensor,
    cu_seqlens: Tensor | None,
    flags: tuple[bool, bool],
    chunk_size: int,
) -> tuple[Tensor, Tensor]:
    tensors = (*vectors, *(rate[..., None] for rate in rates))
    o, state = scan(partial(_advance, scale, *flags), tensors, state.transpose(0, 1), cu_seqlens, chunk_size)
    return o, state.transpose(0, 1)


def _on_kernels(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    log_alpha: Tensor,
    log_mu: Tensor,
    beta: Tensor,
    eta: Tensor,
    scale: float,
    state: Tensor,
    cu_seqlens: Tensor | None,
    normalize: bool,
    decay_p: bool,
) -> tuple[Tensor, Tensor]:
    if p is not None:
        p = l2_normalize(p, dtype=k.dtype) if normalize else p.to(k.dtype)
    if normalize:
        q, k = l2_normalize(q), l2_normalize(k)
    alpha = log_alpha.float().exp()
    rates = momentum_rates(alpha, log_mu.float().exp(), -beta, -eta, alpha if decay_p else torch.ones_like(alpha))
    o, *final = train_online("delta", q, k, v, rates, state[0], state[1], cu_seqlens, scale, p)
    return o, torch.stack(final)


def chunk_momentum_delta_rule_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    log_alpha: Tensor,
    log_mu: Tensor,
    beta: Tensor | None,
    eta: Tensor | None,
    scale: Tensor | float | None = None,
    initial_S: Tensor | None = None,
    initial_M: Tensor | None = None,
    output_final_state: bool = False,
    chunk_size: int = 64,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_momentum_delta_rule` in plain PyTorch, with q, k and p taken as they are.

    Note that p comes before the decays. The initial S and U are passed apart, as `initial_S` and `initial_M`
    [B, H, K, V].
    """
    check_head_first(head_first)
    check_qkv(q, k, v, square=False)
    shape = (q.shape[0], *q.shape[2:], v.shape[3])
    S, U = state_or_zeros("initial_S", initial_S, shape, q), state_or_zeros("initial_M", initial_M, shape, q)
    inputs = (q, k, v, log_alpha, log_mu, p, beta, eta, scale, torch.stack([S, U]))
    o, state = _run(*inputs, None, (False, False), chunk_size, is_reference=True)
    return o, state.contiguous() if output_final_state else None


def recurrent_momentum_delta_rule_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_alpha: Tensor,
    log_mu: Tensor,
    p: Tensor | None,
    beta: Tensor | None = None,
    eta: Tensor | None = None,
    scale: Tensor | float | None = None,
    initial_S: Tensor | None = None,
    initial_M: Tensor | None = None,
    output_final_state: bool = False,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Computes `chunk_momentum_delta_rule_ref` one token at a time. `fla.ops` describes the shared arguments."""
    check_head_first(head_first)
    return chunk_momentum_delta_rule_ref(
        q, k, v, p, log_alpha, log_mu, beta, eta, scale, initial_S, initial_M, output_final_state, chunk_size=1
    )


def _advance(
    scale: Tensor | float,
    normalize: bool,
    decay_p: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor,
    log_alpha: Tensor,
    log_mu: Tensor,
    beta: Tensor,
    eta: Tensor,
    state: Tensor,
) -> tuple[Tensor, Tensor]:
    if normalize:
        q, k, p = (x * (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt() for x in (q, k, p))
    alpha = log_alpha.exp()
    chunk = Momentum(k, alpha, log_mu.exp(), beta, state)
    old, new = chunk.read(alpha * p if decay_p else p, before=True)
    written = torch.linalg.solve_triangular(eta * new, eta * (v - old), upper=False, unitriangular=True)
    old, new = chunk.read(q)
    return scale * (old + new @ written), chunk.leave(written)


def _sequences_first(*inputs: Any, initial_state: Tensor | None, **keywords: Any) -> tuple[Tensor, Tensor | None]:
    """With the state as a cache holds it: [N, 2, H, K, V]."""
    keywords["initial_state"] = None if initial_state is None else initial_state.transpose(0, 1)
    o, state = chunk_momentum_delta_rule(*inputs, **keywords)
    return o, None if state is None else state.transpose(0, 1).contiguous()


fused_recurrent_momentum_delta_rule = chunk_momentum_delta_rule
MOMENTUM_DELTA_RULE = Recurrence(_sequences_first)
