"""Hyper-connections: a residual of n streams, which each sublayer reads and writes with weights for each token.

The caller computes the weights. Sums are in float32, and results have the dtype of x.
"""

from typing import Any

import torch
from torch import Tensor

from fla.ops.core.custom_op import KernelOp, nonempty_on_kernels, save_inputs
from fla.utils.allocation import allocate_like
from fla.utils.checks import check_optional, check_tensor
from fla.utils.precision import widen

__all__ = ["fused_hc_post", "fused_hc_pre", "naive_hc_post", "naive_hc_pre"]
MOST_STREAMS = 16  # that the kernels hold in registers


def fused_hc_pre(x: Tensor, pre: Tensor) -> Tensor:
    """Computes a sublayer's input, sum_i pre_i x_i.

    Args:
        x: The streams [..., n, D].
        pre: Their weights [..., n].

    Returns:
        [..., D].
    """
    _check_streams(x, "pre", pre)
    return _PRE(x, pre) if _on_kernels(x) else naive_hc_pre(x, pre)


def fused_hc_post(x: Tensor, branch: Tensor, post: Tensor, mixing: Tensor | None = None) -> Tensor:
    """Computes the next streams, of which the i-th is sum_j mixing_ij x_j + post_i branch.

    Args:
        x: The streams [..., n, D].
        branch: The sublayer's output [..., D].
        post: Its weight in each stream [..., n].
        mixing: [..., n, n]. None means the identity.

    Returns:
        [..., n, D].
    """
    _check_post(x, branch, post, mixing)
    return _POST(x, branch, post, mixing) if _on_kernels(x) else naive_hc_post(x, branch, post, mixing)


def naive_hc_pre(x: Tensor, pre: Tensor) -> Tensor:
    """`fused_hc_pre` in plain PyTorch."""
    _check_streams(x, "pre", pre)
    return (pre[..., None] * widen(x)).sum(-2).to(x.dtype)


def naive_hc_post(x: Tensor, branch: Tensor, post: Tensor, mixing: Tensor | None = None) -> Tensor:
    """`fused_hc_post` in plain PyTorch."""
    _check_post(x, branch, post, mixing)
    streams = widen(x)
    if mixing is not None:
        with torch.autocast(x.device.type, enabled=False):
            streams = mixing.to(streams.dtype) @ streams
    return (streams + post[..., None] * widen(branch)[..., None, :]).to(x.dtype)


def _check_streams(x: Tensor, name: str, weights: Tensor) -> None:
    check_tensor("x", x)
    if x.dim() < 2:
        raise ValueError(f"`x` must have shape [..., n, D], got {list(x.shape)}")
    check_tensor(name, weights, x.shape[:-1], x.device)


def _check_post(x: Tensor, branch: Tensor, post: Tensor, mixing: Tensor | None) -> None:
    _check_streams(x, "post", post)
    check_tensor("branch", branch, (*x.shape[:-2], x.shape[-1]), x.device)
    check_optional("mixing", mixing, (*x.shape[:-1], x.shape[-2]), x.device)


def _on_kernels(x: Tensor) -> bool:
    return nonempty_on_kernels(x) and x.shape[-2] <= MOST_STREAMS


def _allocate_pre(x: Tensor, pre: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-2], x.shape[-1])


def _allocate_pre_gradients(dy: Tensor, x: Tensor, pre: Tensor) -> tuple[Tensor, Tensor]:
    return allocate_like(x), allocate_like(pre)


def _allocate_post(x: Tensor, branch: Tensor, post: Tensor, mixing: Tensor | None) -> Tensor:
    return allocate_like(x)


def _allocate_post_gradients(
    dy: Tensor, x: Tensor | None, branch: Tensor, post: Tensor, mixing: Tensor | None
) -> tuple[Tensor | None, Tensor, Tensor, Tensor | None]:
    dx, d_mixing = (None, None) if mixing is None else (allocate_like(dy), allocate_like(mixing))
    return dx, allocate_like(branch), allocate_like(post), d_mixing


def _save_post(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, branch, post, mixing = inputs
    save_inputs(ctx, (None if mixing is None else x, branch, post, mixing), output)


def _differentiate_post(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
    x, *others = ctx.saved_tensors
    dx, *gradients = _POST_BACKWARD(dy, x, *others)
    return dy if x is None else dx, *gradients


_PRE = KernelOp("hc_pre", "nn.hyper_connections:pre", _allocate_pre, replay=True)
_PRE_BACKWARD = KernelOp("hc_pre_backward", "nn.hyper_connections:pre_backward", _allocate_pre_gradients)
_POST = KernelOp("hc_post", "nn.hyper_connections:post", _allocate_post, replay=True)
_POST_BACKWARD = KernelOp("hc_post_backward", "nn.hyper_connections:post_backward", _allocate_post_gradients)
_PRE.register_autograd(lambda ctx, dy: _PRE_BACKWARD(dy, *ctx.saved_tensors), save_inputs)
_POST.register_autograd(_differentiate_post, _save_post)
