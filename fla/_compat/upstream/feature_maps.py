"""Feature maps that no layer here uses. Each acts on the last axis."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.modules.activations import fast_gelu_impl, sqrelu
from fla.utils.checks import check_counts, check_tensor
from fla.utils.precision import widen


def _pairs(x: Tensor, y: Tensor, offset: int) -> Tensor:
    check_tensor("x", x)
    check_tensor("y", y, x.shape, x.device)
    i, j = torch.triu_indices(x.shape[-1], x.shape[-1], offset, device=x.device)
    return x[..., i] * y[..., j]


def flatten_diag_outer_product(x: Tensor, y: Tensor) -> Tensor:
    """Returns x_i y_j for i <= j, in row-major order."""
    return _pairs(x, y, 0)


def flatten_diag_outer_product_off1(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Returns x_i y_j for i < j, in row-major order, and x_i y_i."""
    return _pairs(x, y, 1), x * y


class SigmoidFeatureMap(nn.Module):
    """1 / (1 + exp(-x))."""

    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()


class SquaredReLUFeatureMap(nn.Module):
    """max(x, 0)^2."""

    def forward(self, x: Tensor) -> Tensor:
        return sqrelu(x)


class GELUFeatureMap(nn.Module):
    """The tanh approximation of GELU."""

    def forward(self, x: Tensor) -> Tensor:
        return fast_gelu_impl(x)


class LearnableOuterProductFeatureMap(nn.Module):
    """`flatten_diag_outer_product` of two learned maps to `feature_dim` channels."""

    def __init__(self, head_dim: int, feature_dim: int) -> None:
        super().__init__()
        self.layer1, self.layer2 = (nn.Linear(head_dim, feature_dim, bias=False) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return flatten_diag_outer_product(self.layer1(x), self.layer2(x))


class LearnablePolySketchNonNegativeFeatureMap(nn.Module):
    """A layer norm, a learned sketch of a polynomial, and its square (Kacham, Mirrokni and Zhong, 2024).

    Args:
        head_dim: Input channels.
        sketch_size: Channels of the sketch. Defaults to `head_dim`.
        degree: That of the polynomial, a power of two from 2 on.
    """

    def __init__(self, head_dim: int, sketch_size: int | None = None, degree: int = 2) -> None:
        super().__init__()
        check_counts(2, degree=degree)
        if degree & (degree - 1):
            raise ValueError(f"`degree` must be a power of two, got {degree}")
        self.head_dim, self.sketch_size, self.degree = head_dim, sketch_size or head_dim, degree
        self.gamma, self.beta = nn.Parameter(torch.ones(head_dim)), nn.Parameter(torch.zeros(head_dim))
        widths = [head_dim] + [self.sketch_size] * (degree.bit_length() - 3)  # one round up to degree 4
        self.sketches1, self.sketches2 = (
            nn.ModuleList(nn.Linear(width, self.sketch_size, bias=False) for width in widths) for _ in range(2)
        )

    def reset_parameters(self) -> None:
        nn.init.ones_(self.gamma)
        nn.init.zeros_(self.beta)

    def forward(self, x: Tensor) -> Tensor:
        x = (F.layer_norm(widen(x), [self.head_dim]) * self.gamma + self.beta).to(x.dtype)
        for first, second in zip(self.sketches1, self.sketches2, strict=True):
            x = first(x) * second(x) * self.head_dim**-0.5
        return flatten_diag_outer_product(x, x)
