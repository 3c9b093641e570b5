"""Decides whether a call takes the fused step. Unlike the rest of the folder, this file needs no Triton."""

import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fla.state.slots import SlotState, SlotStates
from fla.utils import hardware

if TYPE_CHECKING:
    from fla.decoding.sublayers import FusedSublayers

DTYPES = {torch.bfloat16, torch.float16}  # the kernels take float32 too, but their tiles are not made for it
LONGEST_STEP = 16  # tokens of a sequence, over which the kernels are unrolled


def can_fuse(call: Any, x: Tensor) -> bool:
    """Whether the provider `call` is a decode step on a pool, and the kernels suit its hidden states `x`."""
    if not (isinstance(call, SlotStates) and call.is_decode and call.batch.length <= LONGEST_STEP):
        return False
    if not all(indices is None or indices.is_contiguous() for indices in (call.where.seen, call.where.targets)):
        return False
    if x.dtype not in DTYPES or type(x) is not Tensor or not hardware.uses_kernels(x) or not is_enabled():
        return False
    is_cast = torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) != x.dtype
    return hardware.gpu(x.device).arch >= 80 and not (is_cast or torch.is_grad_enabled())


def is_enabled() -> bool:
    """FLA_FUSED_STEP=0 turns the fused step off."""
    return os.environ.get("FLA_FUSED_STEP") != "0"


def fused_sublayers(
    state: Any, x: Tensor, carried: dict[str, Tensor], produced: dict[str, Tensor]
) -> "FusedSublayers | None":
    """For a block whose call `can_fuse`."""
    if not (isinstance(state, SlotState) and can_fuse(state.call, x)):
        return None
    from fla.decoding.sublayers import FusedSublayers

    return FusedSublayers(state, carried, produced)


def apply_final_norm(call: Any, norm: nn.Module, x: Tensor) -> Tensor:
    """`norm(x)`, at the end of the provider's `call`."""
    if not can_fuse(call, x):
        return norm(x)
    from fla.decoding.sublayers import final_norm

    return final_norm(norm, x)
