"""The linear layer of BitNet b1.58 (Ma et al., 2024): ternary weights and 8-bit activations, simulated in floats."""

import torch.nn.functional as F
from torch import Tensor, nn

from fla.modules.norm import RMSNorm
from fla.utils.precision import widen

__all__ = ["BitLinear", "FusedBitLinear"]


class BitLinear(nn.Linear):
    """Normalises x, rounds it and the weight, and multiplies. Gradients pass straight through the rounding.

    Args:
        in_features, out_features, bias: As in `torch.nn.Linear`.
        norm_eps: Of the RMS norm.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = False, norm_eps: float = 1e-8) -> None:
        super().__init__(in_features, out_features, bias=bias)
        self.norm = RMSNorm(in_features, eps=norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        """Returns [..., out_features] for `x` [..., in_features]."""
        u, weight = self.norm(widen(x)), widen(self.weight.detach())
        levels = 127 / u.detach().abs().amax(-1, keepdim=True).clamp_min(1e-5)
        size = weight.abs().mean().clamp_min(1e-5)
        u = _straight_through(u.to(x.dtype), self._round(u.detach() * levels) / levels)
        return F.linear(u, _straight_through(self.weight, (weight / size).round().clamp(-1, 1) * size), self.bias)

    def _round(self, x: Tensor) -> Tensor:
        return x.round()


class FusedBitLinear(BitLinear):
    """Rounds ties of the activations away from zero, where `BitLinear` rounds them to even."""

    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__(in_features, out_features, bias)

    def _round(self, x: Tensor) -> Tensor:
        return x.trunc() + (2 * x.frac()).trunc()


def _straight_through(x: Tensor, value: Tensor) -> Tensor:
    return value.to(x.dtype) + (x - x.detach())
