"""Small functions of whole tensors."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.utils.checks import check_counts, check_tensor
from fla.utils.precision import widen

RCP_LN2 = 1 / math.log(2)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def matmul(a: Tensor, b: Tensor, activation: str = "") -> Tensor:
    """Computes a @ b, and then "relu", "leaky_relu", "sigmoid", "tanh" or nothing."""
    if activation not in _ACTIVATIONS:
        raise ValueError(f"`activation` must be one of {list(_ACTIVATIONS)}, got {activation!r}")
    return _ACTIVATIONS[activation](a @ b)


def addmm(
    x: Tensor, a: Tensor, b: Tensor, alpha: float | Tensor | None = None, beta: float | Tensor | None = None
) -> Tensor:
    """Computes alpha (a @ b) + beta x. A factor of None means 1."""
    product = a @ b
    return ((product if alpha is None else alpha * product) + (x if beta is None else beta * x)).to(product.dtype)


def sinkhorn(logits: Tensor, num_iters: int = 20) -> Tensor:
    """Normalises exp(logits) [..., n, n] by columns and then by rows, `num_iters` times, in float32."""
    check_tensor("logits", logits)
    if logits.ndim < 2 or logits.shape[-2] != logits.shape[-1]:
        raise ValueError(f"`logits` must have shape [..., n, n], got {list(logits.shape)}")
    check_counts(num_iters=num_iters)
    logs = widen(logits)
    for _ in range(num_iters):
        logs = logs.log_softmax(-2).log_softmax(-1)
    return logs.exp()


naive_sinkhorn = sinkhorn


def fp32_to_bf16_sr(x: Tensor, rand: Tensor | None = None) -> Tensor:
    """Rounds to bfloat16 stochastically, so without bias. It has no gradient.

    Args:
        x: float32.
        rand: int32 like `x`, or None to draw it. `x` rounds away from 0 where its 16 low bits exceed those of this.
    """
    check_tensor("x", x, dtypes=(torch.float32,))
    if rand is None:
        rand = torch.randint_like(x, 1 << 16, dtype=torch.int32)
    check_tensor("rand", rand, x.shape, x.device, (torch.int32,))
    x = x.detach()
    rounded = (x.view(torch.int32) + (~rand & 0xFFFF)) & -(1 << 16)
    return rounded.view(torch.float32).where(x.isfinite(), x).bfloat16()
