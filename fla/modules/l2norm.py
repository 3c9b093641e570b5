"""Scaling to unit length."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fla.kernels.args import NORM_EPS
from fla.ops.nn.l2norm import l2_normalize
from fla.utils.checks import check_tensor

if TYPE_CHECKING:  # added at run time by `fla._compat.upstream_names`
    from fla._compat.upstream.l2norm import l2norm_bwd, l2norm_fwd  # noqa: F401

__all__ = ["L2Norm", "l2_norm", "l2norm"]


def l2norm(x: Tensor, eps: float = NORM_EPS, output_dtype: torch.dtype | None = None) -> Tensor:
    """Computes x / sqrt(sum x^2 + eps) over the last axis.

    Args:
        x: [..., D].
        eps: Added under the root.
        output_dtype: The dtype of the result. None means that of `x`.

    Returns:
        [..., D].
    """
    check_tensor("x", x)
    return l2_normalize(x, eps, output_dtype)


l2_norm = l2norm


class L2Norm(nn.Module):
    """`l2norm` as a module."""

    def __init__(self, eps: float = NORM_EPS, output_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.eps = eps
        self.output_dtype = output_dtype

    def forward(self, x: Tensor) -> Tensor:
        """Returns `x` [..., D] at unit length along its last axis."""
        return l2norm(x, self.eps, self.output_dtype)
