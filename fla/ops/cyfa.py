"""Cyclic flow attention: softmax attention over P slots on a ring, which a learned clock turns. For one head:

    clock <- clock + delta;    w = beta phi(-clock);    X <- exp(g) X + k w^T;    Y <- exp(g) Y + w v^T
    o = Y^T A^T softmax(A scale X^T q),    A = readout Phi R(clock)

phi holds the M = P + 1 Fourier features of a place on the ring, Phi those of its P slots, and R turns them. q and k
are [B, T, H, K] and are RMS-normalised first, v is [B, T, H, V], g, delta and beta [B, T, H], and `readout` [H, P, P]
with P odd. The state is (X, Y, clock): [N, H, K, M], [N, H, M, V] and [N, H].
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla._compat.torch_internals import constant_when_compiled
from fla.ops.core.arguments import RecurrenceVariant, check_head_first, parse_qkv, state_parts
from fla.ops.core.custom_op import KernelOp, save_inputs
from fla.ops.core.dispatch import run
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.segments import Sequences
from fla.ops.core.value_dtype import any_value_dtype
from fla.ops.nn.norm import normalize
from fla.utils import hardware
from fla.utils.allocation import allocate_like, allocate_tokens
from fla.utils.checks import check_optional, check_tensor
from fla.utils.hardware import uses_kernels

__all__ = ["CYFA", "chunk_cyfa", "fused_recurrent_cyfa", "naive_recurrent_cyfa"]
State = tuple[Tensor | None, Tensor | None, Tensor | None]
_CHUNK = RecurrenceVariant("chunk_cyfa")
_RECURRENT = RecurrenceVariant("fused_recurrent_cyfa", stepwise=True)
_MOST_SLOTS = 128  # the kernels hold a head's readout matrix in registers


@any_value_dtype
def chunk_cyfa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    delta: Tensor,
    beta: Tensor,
    readout: Tensor,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    q_norm_eps: float,
    k_norm_eps: float,
    scale: float | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    checkpoint_level: int = 0,
    *,
    head_first: bool = False,
) -> tuple[Tensor, State | None]:
    """Computes cyclic flow attention, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        g: Log decays [B, T, H].
        delta: Steps [B, T, H] of the clock.
        beta: Write strengths [B, T, H].
        readout: [H, P, P], for an odd number P of slots.
        q_norm_weight: The weight [K] of the RMS norm of q, or None if q is normalised already.
        k_norm_weight: The same for k, of the same shape.
        q_norm_eps: The epsilon of the RMS norm of q.
        k_norm_eps: The same for k.
        initial_state: `(X, Y, clock)`: [N, H, K, P + 1], [N, H, P + 1, V] and [N, H].

    Returns:
        `(o, final_state)`: o is [B, T, H, V], and the state `(X, Y, clock)`, or None unless `output_final_state`.
    """
    check_head_first(head_first)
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


@any_value_dtype
def fused_recurrent_cyfa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    delta: Tensor,
    beta: Tensor,
    readout: Tensor,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    q_norm_eps: float,
    k_norm_eps: float,
    scale: float | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, State | None]:
    """Computes cyclic flow attention, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        g: Log decays [B, T, H].
        delta: Steps [B, T, H] of the clock.
        beta: Write strengths [B, T, H].
        readout: [H, P, P], for an odd number P of slots.
        q_norm_weight: The weight [K] of the RMS norm of q, or None if q is normalised already.
        k_norm_weight: The same for k, of the same shape.
        q_norm_eps: The epsilon of the RMS norm of q.
        k_norm_eps: The same for k.
        initial_state: `(X, Y, clock)`: [N, H, K, P + 1], [N, H, P + 1, V] and [N, H].

    Returns:
        `(o, final_state)`: o is [B, T, H, V], and the state `(X, Y, clock)`, or None unless `output_final_state`.
    """
    check_head_first(head_first)
    q, k = _normalize("q", q, q_norm_weight, q_norm_eps), _normalize("k", k, k_norm_weight, k_norm_eps)
    return _attend(
        _RECURRENT, q, k, v, g, delta, beta, readout, initial_state, output_final_state, cu_seqlens, scale=scale
    )


def _normalize(name: str, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    check_tensor(name, x, ("B", "T", "H", "K"))
    if weight is None:
        return x
    check_tensor(f"{name}_norm_weight", weight, x.shape[3:], x.device)
    return normalize(x, weight, eps)


def _attend(
    variant: RecurrenceVariant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    delta: Tensor,
    beta: Tensor,
    readout: Tensor,
    state: State | None,
    keep: bool,
    cu_seqlens: Tensor | None,
    **keywords: Any,
) -> tuple[Tensor, State | None]:
    x, scale = parse_qkv(variant.name, q, k, v, cu_seqlens, **keywords)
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
    writes, clock, last = advance_clock(delta, beta, start, cu_seqlens, period, x.v.dtype)
    ones = start.new_ones(1, period, 1)  # a clock that runs back from 1 writes each row of Phi in turn
    reader = readout.to(dtype) @ advance_clock(-ones, ones, ones[:, 0], None, period, dtype)[0][0, :, 0]

    shared: dict[str, Any] = {"output_final_state": keep, "cu_seqlens": cu_seqlens}
    spectrum, keys = run(variant, x.q, x.k, writes, g, scale=scale, initial_state=keys, **shared)
    o, values = run(
        variant, softmax_over_slots(spectrum, clock, reader), writes, x.v, g, scale=1.0, initial_state=values, **shared
    )
    return o, (keys, values, last) if keep else None


def _with_flat_readout(form: Callable[..., Any], *inputs: Tensor, readout: Tensor, **options: Any) -> Any:
    """A layer passes `readout` as [H P, P], since a cache takes an option with three axes for one of each token."""
    return form(*inputs, readout.unflatten(0, (-1, readout.shape[1])), **options)


def advance_clock(
    delta: Tensor, beta: Tensor, start: Tensor, cu_seqlens: Tensor | None, period: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the writes in `dtype`, each token's clock less whole turns, and each sequence's last clock."""
    if uses_kernels(start) and period < _MOST_SLOTS:
        return _CLOCK(delta, beta, start, cu_seqlens, period, dtype)
    ticks, start = delta.to(start.dtype)[..., None], start[..., None]
    sequences = Sequences(ticks, cu_seqlens)
    # A long float32 sum would blur the phase. Coarse ticks add up exactly, and what is left of them stays small.
    coarse = (ticks.detach() * 64).round() / 64
    coarse, fine = sequences.running_sum(torch.cat([coarse, ticks - coarse], -1)).split(1, -1)
    clock = (sequences.spread(start % period) + coarse % period + fine)[..., 0]
    cos, sin = _phases(clock, period)
    amplitudes = (torch.arange(1, period // 2 + 2, device=start.device).clamp(max=2).to(start.dtype) / period).sqrt()
    writes = sequences.used(beta[..., None]) * _interleave(amplitudes * cos, -amplitudes * sin)
    return writes.to(dtype), clock, (start + sequences.last(coarse + fine, torch.zeros_like(start)))[..., 0]


def softmax_over_slots(spectrum: Tensor, clock: Tensor, reader: Tensor) -> Tensor:
    """A^T softmax(A spectrum), with A = reader R(clock)."""
    if (
        uses_kernels(spectrum)
        and spectrum.dtype == torch.bfloat16
        and reader.shape[2] <= _readable_slots(reader.device)
    ):
        return _SOFTMAX(spectrum, clock, reader.float())
    cos, sin = _phases(clock, reader.shape[1])
    weights = torch.einsum("hpm,bthm->bthp", reader, _rotate(spectrum, cos, sin)).softmax(-1)
    return _rotate(torch.einsum("hpm,bthp->bthm", reader, weights), cos, -sin).to(spectrum.dtype)


@constant_when_compiled
def _readable_slots(device: torch.device) -> int:
    """Three copies of a head's reader lie in shared memory."""
    return _MOST_SLOTS if hardware.gpu(device).shared_bytes >= 160 * 1024 else _MOST_SLOTS // 2


def _phases(clock: Tensor, period: int) -> tuple[Tensor, Tensor]:
    """The cosine and sine at each frequency. Whole turns are dropped in integers, so a late clock loses no digits."""
    frequencies, whole = torch.arange(period // 2 + 1, device=clock.device), clock.detach().floor()[..., None]
    angle = (frequencies * whole.long() % period + frequencies * (clock[..., None] - whole)) * (2 * math.pi / period)
    return angle.cos(), angle.sin()


def _interleave(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack([even, odd], -1).flatten(-2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., ::2], x[..., 1::2]
    return _interleave(even * cos - odd * sin, even * sin + odd * cos)


def _allocate_clock(
    delta: Tensor, beta: Tensor, start: Tensor, cu_seqlens: Tensor | None, period: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    clock = allocate_tokens(delta, cu_seqlens, torch.float32)
    writes = allocate_tokens(delta[..., None].expand(-1, -1, -1, period + 1), cu_seqlens, dtype)
    return writes, clock, allocate_like(start)


def _allocate_clock_gradients(
    d_writes: Tensor, d_clock: Tensor, d_last: Tensor, clock: Tensor, beta: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_tokens(clock, cu_seqlens), allocate_tokens(beta, cu_seqlens), allocate_like(d_last)


def _save_clock(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (_, beta, _, cu_seqlens, _, _), (_, clock, _) = inputs, output
    save_inputs(ctx, (clock, beta, cu_seqlens), output)


def _allocate_softmax(spectrum: Tensor, clock: Tensor, reader: Tensor) -> Tensor:
    return allocate_like(spectrum)


def _allocate_softmax_gradients(
    d_out: Tensor, spectrum: Tensor, clock: Tensor, reader: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_like(spectrum), allocate_like(clock), allocate_like(reader)


_CLOCK = KernelOp("cyfa_clock", "families.cyfa:clock_forward", _allocate_clock)
_CLOCK_BACKWARD = KernelOp("cyfa_clock_backward", "families.cyfa:clock_backward", _allocate_clock_gradients)
_CLOCK.register_autograd(lambda ctx, *gradients: _CLOCK_BACKWARD(*gradients, *ctx.saved_tensors), _save_clock)
_SOFTMAX = KernelOp("cyfa_softmax", "families.cyfa:read", _allocate_softmax)
_SOFTMAX_BACKWARD = KernelOp("cyfa_softmax_backward", "families.cyfa:differentiate", _allocate_softmax_gradients)
_SOFTMAX.register_autograd(lambda ctx, d_out: _SOFTMAX_BACKWARD(d_out, *ctx.saved_tensors), save_inputs)

naive_recurrent_cyfa = fused_recurrent_cyfa
CYFA = Recurrence(partial(_with_flat_readout, chunk_cyfa), recurrent=partial(_with_flat_readout, fused_recurrent_cyfa))
