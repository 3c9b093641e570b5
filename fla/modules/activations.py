"""Activations, plain and gated."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fla._compat.torch_internals import is_traced
from fla.ops.core.custom_op import KernelOp, Op
from fla.utils.allocation import allocate_like
from fla.utils.checks import check_tensor
from fla.utils.hardware import uses_kernels
from fla.utils.precision import cast, matmul_dtype, widen

__all__ = [
    "ACT2FN",
    "bias_gelu_impl",
    "elu_p1",
    "fast_gelu_impl",
    "glu",
    "glu_linear",
    "logsigmoid",
    "powglu",
    "powglu_linear",
    "sigmoid",
    "sigmoidglu",
    "sigmoidglu_linear",
    "sqrelu",
    "swiglu",
    "swiglu_linear",
    "swish",
]


def sigmoid(x: Tensor) -> Tensor:
    """Returns 1 / (1 + exp(-x)), for `x` of any shape."""
    return torch.sigmoid(x)


def swish(x: Tensor) -> Tensor:
    """Returns x sigmoid(x), also called SiLU, for `x` of any shape."""
    return F.silu(x)


def logsigmoid(x: Tensor, temperature: float = 1.0) -> Tensor:
    """Returns ln sigmoid(x) / `temperature`, computed in float32, for `x` of any shape."""
    return (F.logsigmoid(widen(x)) / temperature).to(x.dtype)


def sqrelu(x: Tensor) -> Tensor:
    """Returns max(x, 0)^2, for `x` of any shape."""
    return F.relu(x).square()


def elu_p1(x: Tensor) -> Tensor:
    """Returns elu(x) + 1, for `x` of any shape. No cancellation rounds small values to zero."""
    return torch.where(x >= 0, x + 1, x.clamp_max(0).exp().to(x.dtype))


def fast_gelu_impl(x: Tensor) -> Tensor:
    """Returns the tanh approximation of GELU, for `x` of any shape."""
    return F.gelu(x, approximate="tanh")


def bias_gelu_impl(x: Tensor, bias: Tensor) -> Tensor:
    """Returns the tanh approximation of GELU, of `x` [..., D] plus `bias` [D]."""
    return fast_gelu_impl(widen(x) + bias).to(x.dtype)


ACT2FN: dict[str, Callable[..., Tensor]] = {
    "relu": F.relu,
    "sigmoid": sigmoid,
    "logsigmoid": logsigmoid,
    "silu": swish,
    "swish": swish,
    "sqrelu": sqrelu,
    "gelu": fast_gelu_impl,
    "bias_gelu": bias_gelu_impl,
}
GATES: dict[str, Callable[..., Tensor]] = {
    "silu": swish,
    "sigmoid": sigmoid,
    "gelu": F.gelu,
    "gelu_tanh": fast_gelu_impl,
}


def _reaches_kernel(x: Tensor, y: Tensor, activation: str) -> bool:
    if activation not in GATES:
        raise ValueError(f"`activation` must be one of {list(GATES)}, got {activation!r}")
    check_tensor("x", x)
    check_tensor("y", y, x.shape, x.device)
    return uses_kernels(x) and x.ndim > 0 and x.numel() > 0


def glu(x: Tensor, y: Tensor, activation: str) -> Tensor:
    """Computes activation(x) * y.

    Args:
        x: The gate, of any shape.
        y: Shaped like `x`.
        activation: "silu", "sigmoid", "gelu" or "gelu_tanh".

    Returns:
        A tensor of the shape and dtype of `x`.
    """
    if _reaches_kernel(x, y, activation):
        return _GLU(x, y, activation)
    return cast(GATES[activation](widen(x)) * y, x.dtype)


def glu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Computes a linear map of `glu`. Its input is not stored: the backward pass computes it again.

    Args:
        x: The gate [..., D].
        y: [..., D].
        weight: [outputs, D].
        bias: [outputs], or None.
        activation: As in `glu`.

    Returns:
        [..., outputs].
    """
    if not _reaches_kernel(x, y, activation):
        return _recomputed(lambda x, y, weight, bias: F.linear(glu(x, y, activation), weight, bias), x, y, weight, bias)
    dtype = matmul_dtype(weight)
    if matmul_dtype(x) != dtype:
        raise TypeError(f"`x` is {x.dtype} and `weight` is {weight.dtype}: outside autocast they must agree")
    check_tensor("weight", weight, ["outputs", x.shape[-1]], x.device)
    return _GLU_LINEAR(x, y, weight.to(dtype), None if bias is None else bias.to(dtype), activation)


def _recomputed(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    if torch.compiler.is_compiling() or is_traced() or not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    """Returns silu(x) * y, for `x` and `y` of one shape."""
    return glu(x, y, "silu")


def sigmoidglu(x: Tensor, y: Tensor) -> Tensor:
    """Returns sigmoid(x) * y, for `x` and `y` of one shape."""
    return glu(x, y, "sigmoid")


def swiglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`glu_linear` with silu."""
    return glu_linear(x, y, weight, bias, "silu")


def sigmoidglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`glu_linear` with sigmoid."""
    return glu_linear(x, y, weight, bias, "sigmoid")


def powglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None, power: float = 3.0) -> Tensor:
    """Returns `powglu` [..., D] through `weight` [outputs, D] and `bias` [outputs]. The backward recomputes it."""
    return _recomputed(lambda x, y, weight, bias: F.linear(powglu(x, y, power), weight, bias), x, y, weight, bias)


def powglu(x: Tensor, y: Tensor, power: float = 3.0) -> Tensor:
    """Returns x^(`power` / (sqrt(x) + 1)) * sigmoid(x) * y where x > 0, and `swiglu` elsewhere.

    `x` and `y` have one shape.
    """
    check_tensor("x", x)
    check_tensor("y", y, x.shape, x.device)
    wide = widen(x)
    base = torch.where(wide > 0, wide, 1)  # a NaN in the branch not taken would still reach the gradient
    raised = torch.where(wide > 0, base ** (power / (base.sqrt() + 1)), wide)
    return (raised * wide.sigmoid() * y).to(x.dtype)


def _allocate_product(x: Tensor, y: Tensor, kind: str) -> Tensor:
    return allocate_like(x)


def _allocate_gradients(
    x: Tensor, y: Tensor, dz: Tensor, weight: Tensor | None, kind: str, again: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    return allocate_like(x), allocate_like(y), allocate_like(x) if again else None


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.kind = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, dz: Tensor | None) -> tuple[Tensor, ...]:
    if dz is None:
        return ()
    dx, dy, *_ = _GLU_BACKWARD(*ctx.saved_tensors, dz, None, ctx.kind, False)
    return dx, dy


def _differentiate_linear(ctx: Any, dout: Tensor | None) -> tuple[Tensor | None, ...]:
    if dout is None:
        return ()
    x, y, weight, _ = ctx.saved_tensors
    _, _, trains_weight, trains_bias, _ = ctx.needs_input_grad
    dout = dout.reshape(-1, dout.shape[-1])
    dx, dy, z = _GLU_BACKWARD(x, y, dout, weight, ctx.kind, trains_weight)
    dweight = dout.T @ z.view(-1, x.shape[-1]).to(dout.dtype) if trains_weight else None
    return dx, dy, dweight, dout.sum(0) if trains_bias else None


def _project(z: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Autograd refuses in-place changes to the output of a custom function if that is a view.
    return F.linear(z.to(weight.dtype), weight, bias).detach()


_GLU = KernelOp("activations_glu", "nn.activations:glu", _allocate_product, replay=True)
_GLU_BACKWARD = KernelOp("activations_glu_backward", "nn.activations:glu_backward", _allocate_gradients)
_GLU.register_autograd(_differentiate, _save)
_GLU_LINEAR = Op(
    "activations_glu_linear",
    "(Tensor x, Tensor y, Tensor weight, Tensor? bias, str kind) -> Tensor",
    lambda x, y, weight, bias, kind: _project(_GLU.run(x, y, kind), weight, bias),
    lambda x, y, weight, bias, kind: weight.new_empty(*x.shape[:-1], weight.shape[0]),
)
_GLU_LINEAR.register_autograd(_differentiate_linear, _save)
