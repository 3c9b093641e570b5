"""Mamba-2's gated norms: over groups of channels, with the gate before or after them."""

from functools import partial

import torch
from torch import Tensor
from torch.types import Device

from fla.modules.norm import GroupNorm
from fla.ops.nn.norm import normalize
from fla.utils.checks import check_tensor

__all__ = ["LayerNormGated", "RMSNormGated", "layernorm_fn", "rmsnorm_fn"]


def layernorm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    """Computes norm(x) * silu(z), or without `norm_before_gate` norm(x * silu(z)).

    Args:
        x: [..., D].
        weight: [D], or None.
        bias: [D], or None.
        z: The gate [..., D], or None.
        eps: Added to the variance.
        group_size: Channels that are normalised together. None means D.
        norm_before_gate: Whether the gate follows the norm.
        is_rms_norm: Whether the mean stays.

    Returns:
        [..., D], in the dtype of `x`.
    """
    check_tensor("x", x)
    if z is not None:
        check_tensor("z", z, x.shape, x.device)
    groups, gating = _count_groups(x.shape[-1], group_size), "silu" if norm_before_gate else "first"
    return normalize(x, weight, eps, bias, centre=not is_rms_norm, groups=groups, gate=z, gating=gating)


rmsnorm_fn = partial(layernorm_fn, is_rms_norm=True)


class _GatedGroupNorm(GroupNorm):
    group_size: int | None
    norm_before_gate: bool

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:  # type: ignore[override]
        options = (self.eps, self.group_size, self.norm_before_gate, self.is_rms_norm)
        return layernorm_fn(x, self.weight, self.bias, z, *options)


def _count_groups(hidden_size: int, group_size: int | None) -> int:
    if group_size is not None and (group_size < 1 or hidden_size % group_size):
        raise ValueError(f"`group_size` must divide the {hidden_size} channels, got {group_size}")
    return 1 if group_size is None else hidden_size // group_size


class RMSNormGated(_GatedGroupNorm):
    """norm(x * silu(z)), or norm(x) * silu(z) with `norm_before_gate`.

    Args:
        hidden_size: D, the last axis of x and z.
        group_size: Channels that are normalised together. None means all.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(_count_groups(hidden_size, group_size), hidden_size, True, False, eps, True, device, dtype)
        self.group_size, self.norm_before_gate = group_size, norm_before_gate


class LayerNormGated(_GatedGroupNorm):
    """`RMSNormGated` with the mean removed and a bias. Here the gate comes after the norm by default."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(_count_groups(hidden_size, group_size), hidden_size, True, True, eps, False, device, dtype)
        self.group_size, self.norm_before_gate = group_size, norm_before_gate
