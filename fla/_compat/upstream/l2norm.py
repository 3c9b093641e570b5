"""The two passes of `l2norm` apart, for other people's autograd functions."""

import torch
from torch import Tensor

from fla.kernels.args import NORM_EPS
from fla.ops.nn.l2norm import l2_normalize_backward, l2_normalize_with_factors
from fla.utils.checks import check_tensor


@torch.no_grad()
def l2norm_fwd(x: Tensor, eps: float = NORM_EPS, output_dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """Returns `l2norm` of `x` [..., D], and the float32 factors [...] that it multiplied by."""
    check_tensor("x", x)
    return l2_normalize_with_factors(x, eps, output_dtype)


@torch.no_grad()
def l2norm_bwd(y: Tensor, rstd: Tensor, dy: Tensor, eps: float = NORM_EPS) -> Tensor:
    """Returns the gradient of x, from the results of `l2norm_fwd` and that of y. `rstd` already holds `eps`."""
    check_tensor("y", y)
    check_tensor("rstd", rstd, y.shape[:-1], y.device)
    check_tensor("dy", dy, y.shape, y.device)
    return l2_normalize_backward(dy, y, rstd)
