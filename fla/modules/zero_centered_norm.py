"""The RMS norm of Qwen3.5, whose weight is stored as its difference from 1."""

from torch import nn

from fla.modules.norm import RMSNorm

__all__ = ["ZeroCenteredRMSNorm"]


class ZeroCenteredRMSNorm(RMSNorm):
    """An `RMSNorm` with `zero_centered_weight`: it multiplies by 1 + weight."""

    zero_centered_weight = True
    weight: nn.Parameter

    def __init__(self, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__(hidden_size, eps=eps)
