"""The RMS norm of Qwen3.5, whose weight is stored as its difference from 1."""

from typing import Any

from torch import Tensor, nn

from fla.modules.norm import RMSNorm, rms_norm
from fla.utils.precision import widen

__all__ = ["ZeroCenteredRMSNorm"]


class ZeroCenteredRMSNorm(RMSNorm):
    """An `RMSNorm` that multiplies by 1 + weight. The sum is formed in float32, since 16 bits would round it."""

    weight: nn.Parameter

    def __init__(self, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__(hidden_size, eps=eps)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def gain(self) -> Tensor:
        return widen(self.weight) + 1

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        return rms_norm(x, self.gain(), None, residual, self.eps, prenorm, residual_in_fp32)
