"""Cyclic flow attention: softmax attention over P slots on a ring, which a learned clock turns. For one head:

    clock <- clock + delta;    w = beta phi(-clock);    X <- exp(g) X + k w^T;    Y <- exp(g) Y + w v^T
    o = Y^T A^T softmax(A scale X^T q),    A = readout Phi R(clock)

phi holds the M = P + 1 Fourier features of a place on the ring, Phi those of its P slots, and R turns them. q and k
are [B, T, H, K] and are RMS-normalised first, v is [B, T, H, V], g, delta and beta [B, T, H], and `readout` [H, P, P]
with P odd. The state is (X, Y, clock): [N, H, K, M], [N, H, M, V] and [N, H].
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla.ops.core import cyfa_clock
from fla.ops.core.arguments import Kind
from fla.ops.core.composed_checks import check_optional, checked, state_parts
from fla.ops.core.dispatch import run
from fla.ops.core.recurrence import Recurrence
from fla.ops.nn.norm import normalize
from fla.utils.checks import check_tensor

__all__ = ["CYFA", "chunk_cyfa", "fused_recurrent_cyfa", "naive_recurrent_cyfa"]
State = tuple[Tensor | None, Tensor | None, Tensor | None]
_CHUNK = Kind("chunk_cyfa")
_RECURRENT = Kind("fused_recurrent_cyfa", stepwise=True)


def chunk_cyfa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    delta: Tensor,
    beta: Tensor,
    readout: Tensor,
    q_norm_weight: Tensor,
    k_norm_weight: Tensor,
    q_norm_eps: float,
    k_norm_eps: float,
    scale: float | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    checkpoint_level: int = 0,
) -> tuple[Tensor, State | None]:
    """The form for training and prompts. Returns `(o, final_state)`, the second None unless asked for."""
    q, k = _normalize("q", q, q_norm_weight, q_norm_eps), _normalize("k", k, k_norm_weight, k_norm_eps)
    return _attend(
        _CHUNK,
        q,
        k,
        v,
        g,
        delta,
        beta,
        readout,
        initial_state,
        output_final_state,
        cu_seqlens,
        scale=scale,
        cu_seqlens_cpu=cu_seqlens_cpu,
    )


def fused_recurrent_cyfa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    delta: Tensor,
    beta: Tensor,
    readout: Tensor,
    q_norm_weight: Tensor,
    k_norm_weight: Tensor,
    q_norm_eps: float,
    k_norm_eps: float,
    scale: float | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, State | None]:
    """The form for a few tokens."""
    q, k = _normalize("q", q, q_norm_weight, q_norm_eps), _normalize("k", k, k_norm_weight, k_norm_eps)
    return _attend(
        _RECURRENT, q, k, v, g, delta, beta, readout, initial_state, output_final_state, cu_seqlens, scale=scale
    )


def _normalize(name: str, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    check_tensor(name, x, ("B", "T", "H", "K"))
    check_tensor(f"{name}_norm_weight", weight, x.shape[3:], x.device)
    return normalize(x, weight, eps)


def _attend(
    kind: Kind,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    delta: Tensor,
    beta: Tensor,
    readout: Tensor,
    state: State | None,
    keep: bool,
    offsets: Tensor | None,
    **keywords: Any,
) -> tuple[Tensor, State | None]:
    x, scale = checked(kind.name, q, k, v, offsets, **keywords)
    check_tensor("v", v, (*q.shape[:3], "V"))
    for name, gate in (("g", g), ("delta", delta), ("beta", beta)):
        check_tensor(name, gate, q.shape[:3], q.device)
    check_tensor("readout", readout, (q.shape[2], "P", "P"), q.device)
    heads, period = readout.shape[:2]
    if period % 2 == 0 or readout.shape[2] != period:
        raise ValueError(f"`readout` must be [H, P, P] with P odd, got {list(readout.shape)}")
    keys, values, start = state_parts(state, "X", "Y", "clock")
    check_optional("initial_state[0]", keys, (x.sequences, heads, q.shape[3], period + 1), q.device)
    check_optional("initial_state[1]", values, (x.sequences, heads, period + 1, v.shape[3]), q.device)
    check_optional("initial_state[2]", start, (x.sequences, heads), q.device)

    dtype = torch.promote_types(x.v.dtype, torch.float32)
    start = v.new_zeros(x.sequences, heads, dtype=dtype) if start is None else start.to(dtype)
    writes, clock, last = cyfa_clock.wind(delta, beta, start, offsets, period, x.v.dtype)
    ones = start.new_ones(1, period, 1)  # a clock that runs back from 1 writes each row of Phi in turn
    reader = readout.to(dtype) @ cyfa_clock.wind(-ones, ones, ones[:, 0], None, period, dtype)[0][0, :, 0]

    shared: dict[str, Any] = {"output_final_state": keep, "cu_seqlens": offsets}
    spectrum, keys = run(kind, x.q, x.k, writes, g, scale=scale, initial_state=keys, **shared)
    o, values = run(
        kind, cyfa_clock.read(spectrum, clock, reader), writes, x.v, g, scale=1.0, initial_state=values, **shared
    )
    return o, (keys, values, last) if keep else None


def _with_flat_readout(form: Callable[..., Any], *inputs: Tensor, readout: Tensor, **options: Any) -> Any:
    """A layer passes `readout` as [H P, P], since a cache takes an option with three axes for one of each token."""
    return form(*inputs, readout.unflatten(0, (-1, readout.shape[1])), **options)


naive_recurrent_cyfa = fused_recurrent_cyfa
CYFA = Recurrence(partial(_with_flat_readout, chunk_cyfa), recurrent=partial(_with_flat_readout, fused_recurrent_cyfa))
