"""CyFA's clock and its softmax over the slots, on the kernels or in PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

from fla._compat.torch_internals import constant_when_compiled
from fla.ops.core.composed_checks import allocate_tokens, save_inputs
from fla.ops.core.custom_op import KernelOp
from fla.ops.core.linear_scan import locate
from fla.utils import hardware
from fla.utils.allocation import allocate_like
from fla.utils.hardware import uses_kernels

_MOST_SLOTS = 128  # the kernels hold a head's reader in registers


def wind(
    delta: Tensor, beta: Tensor, start: Tensor, offsets: Tensor | None, period: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the writes in `dtype`, each token's clock less whole turns, and each sequence's last clock."""
    if uses_kernels(start) and period < _MOST_SLOTS:
        return _WIND(delta, beta, start, offsets, period, dtype)
    ticks, start = delta.to(start.dtype)[..., None], start[..., None]
    sequences = locate(ticks, offsets)
    # A long float32 sum would blur the phase. Coarse ticks add up exactly, and what is left of them stays small.
    coarse = (ticks.detach() * 64).round() / 64
    coarse, fine = sequences.running_sum(torch.cat([coarse, ticks - coarse], -1)).split(1, -1)
    clock = (sequences.spread(start % period) + coarse % period + fine)[..., 0]
    cos, sin = _phases(clock, period)
    amplitudes = (torch.arange(1, period // 2 + 2, device=start.device).clamp(max=2).to(start.dtype) / period).sqrt()
    writes = sequences.used(beta[..., None]) * _interleave(amplitudes * cos, -amplitudes * sin)
    return writes.to(dtype), clock, (start + sequences.last(coarse + fine, torch.zeros_like(start)))[..., 0]


def read(spectrum: Tensor, clock: Tensor, reader: Tensor) -> Tensor:
    """A^T softmax(A spectrum), with A = reader R(clock)."""
    if (
        uses_kernels(spectrum)
        and spectrum.dtype == torch.bfloat16
        and reader.shape[2] <= _readable_slots(reader.device)
    ):
        return _READ(spectrum, clock, reader.float())
    cos, sin = _phases(clock, reader.shape[1])
    weights = torch.einsum("hpm,bthm->bthp", reader, _turn(spectrum, cos, sin)).softmax(-1)
    return _turn(torch.einsum("hpm,bthp->bthm", reader, weights), cos, -sin).to(spectrum.dtype)


@constant_when_compiled
def _readable_slots(device: torch.device) -> int:
    """Three copies of a head's reader lie in shared memory."""
    return _MOST_SLOTS if hardware.card(device).shared_bytes >= 160 * 1024 else _MOST_SLOTS // 2


def _phases(clock: Tensor, period: int) -> tuple[Tensor, Tensor]:
    """The cosine and sine at each frequency. Whole turns are dropped in integers, so a late clock loses no digits."""
    frequencies, whole = torch.arange(period // 2 + 1, device=clock.device), clock.detach().floor()[..., None]
    angle = (frequencies * whole.long() % period + frequencies * (clock[..., None] - whole)) * (2 * math.pi / period)
    return angle.cos(), angle.sin()


def _interleave(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack([even, odd], -1).flatten(-2)


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., ::2], x[..., 1::2]
    return _interleave(even * cos - odd * sin, even * sin + odd * cos)


def _allocate_wound(
    delta: Tensor, beta: Tensor, start: Tensor, offsets: Tensor | None, period: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    clock = allocate_tokens(delta, offsets, torch.float32)
    return allocate_tokens(delta[..., None].expand(-1, -1, -1, period + 1), offsets, dtype), clock, allocate_like(start)


def _allocate_unwound(
    d_writes: Tensor, d_clock: Tensor, d_last: Tensor, clock: Tensor, beta: Tensor, offsets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_tokens(clock, offsets), allocate_tokens(beta, offsets), allocate_like(d_last)


def _save_wound(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    save_inputs(ctx, (output[1], inputs[1], inputs[3]), output)


def _allocate_read(spectrum: Tensor, clock: Tensor, reader: Tensor) -> Tensor:
    return allocate_like(spectrum)


def _allocate_gradients(
    d_out: Tensor, spectrum: Tensor, clock: Tensor, reader: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_like(spectrum), allocate_like(clock), allocate_like(reader)


_WIND = KernelOp("ring_wind", "families.cyfa:wind", _allocate_wound)
_UNWIND = KernelOp("ring_unwind", "families.cyfa:unwind", _allocate_unwound)
_WIND.register_autograd(lambda ctx, *gradients: _UNWIND(*gradients, *ctx.saved_tensors), _save_wound)
_READ = KernelOp("ring_read", "families.cyfa:read", _allocate_read)
_GRADIENTS = KernelOp("ring_differentiate", "families.cyfa:differentiate", _allocate_gradients)
_READ.register_autograd(lambda ctx, d_out: _GRADIENTS(d_out, *ctx.saved_tensors), save_inputs)
