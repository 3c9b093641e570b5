"""Linear layers that share an input, or follow a norm, with fewer kernels and stored tensors in training on a GPU.

Everywhere else, and whenever a module is not plain, the modules are called as usual.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla._compat.torch_internals import in_func_transform
from fla.modules import convolution
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.modules.zero_centered_norm import ZeroCenteredRMSNorm
from fla.ops.core.custom_op import KernelOp, Op
from fla.ops.nn import norm as _norm
from fla.utils.allocation import allocate_like
from fla.utils.hardware import uses_kernels
from fla.utils.modules import is_plain
from fla.utils.precision import matmul_dtype

if TYPE_CHECKING:
    from fla.state.protocol import MixerState


def _trains_on_kernels(x: Tensor) -> bool:
    return torch.is_grad_enabled() and type(x) is Tensor and uses_kernels(x) and not in_func_transform()


def _weights(x: Tensor, layers: Sequence[Any]) -> list[Tensor] | None:
    """In the dtype of the matmuls, or None if the layers have to be called."""
    if not _trains_on_kernels(x):
        return None
    if not all(is_plain(layer) and layer.bias is None for layer in layers):
        return None
    dtype, weights = matmul_dtype(x), [layer.weight for layer in layers]
    if not all(weight.dtype == dtype or matmul_dtype(weight) == dtype for weight in weights):
        return None
    return [weight if weight.dtype == dtype else weight.to(dtype) for weight in weights]


class _Linears(torch.autograd.Function):
    """The backward pass is two matmuls, however many layers there are.

    `silu` has an entry for each convolution. `parameters` are the convolutions' taps, and then the layers' weights.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, cu_seqlens: Tensor | None, silu: tuple[bool, ...], *parameters: Tensor) -> Any:
        count = len(silu)
        outputs = [F.linear(x, weight) for weight in parameters[count:]]
        ctx.save_for_backward(x, cu_seqlens, *outputs[:count], *parameters)
        ctx.silu = silu
        for n in range(count):
            outputs[n] = convolution.FORWARD(outputs[n], parameters[n], None, None, None, cu_seqlens, silu[n], False)[0]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, cu_seqlens, *saved), count = ctx.saved_tensors, len(ctx.silu)
        inputs, parameters = saved[:count], saved[count:]
        taps, weights = parameters[:count], parameters[count:]
        needs_x, _cu_seqlens, _silu, *needs_parameters = ctx.needs_input_grad
        dy, sums = _JOIN(x, list(gradients), inputs, taps, cu_seqlens, list(ctx.silu))
        widths = [weight.shape[0] for weight in weights]
        padding = dy.shape[2] - sum(widths)
        dx = dy @ torch.cat([*weights, x.new_zeros(padding, x.shape[-1])]) if needs_x else None
        dweights: Sequence[Tensor | None] = [None] * len(widths)
        if any(needs_parameters[count:]):
            *dweights, _of_padding = (dy.flatten(0, 1).T @ x.flatten(0, 1)).split([*widths, padding])
        dtaps = [part.view(w.T.shape).T for part, w in zip(sums.split([w.numel() for w in taps]), taps, strict=True)]
        return dx, None, None, *dtaps, *dweights


def _allocate_joined(
    x: Tensor,
    gradients: list[Tensor],
    inputs: list[Tensor],
    taps: list[Tensor],
    cu_seqlens: Tensor | None,
    silu: list[bool],
) -> tuple[Tensor, Tensor]:
    width = sum(gradient.shape[2] for gradient in gradients)
    width += -width % 16  # rows that are not aligned would get slow stores and matmuls
    return x.new_empty(*x.shape[:2], width), x.new_empty(sum(weight.numel() for weight in taps), dtype=torch.float32)


_JOIN = KernelOp("convolution_join_gradients", "nn.convolution:join_gradients", _allocate_joined)


def linears(x: Tensor, layers: Sequence[Any], convolutions: Sequence[Any], state: "MixerState") -> Sequence[Tensor]:
    """Each layer applied to `x` [B, T, D], and the first of them followed by `convolutions`."""
    weights = _weights(x, layers) if len(layers) > 1 and x.numel() > 0 else None
    if weights is None:
        outputs = [layer(x) for layer in layers]
    elif convolutions and state.is_blank and all(map(_has_kernel, convolutions)):
        silu, taps = tuple(c.activation is not None for c in convolutions), [c.weight.squeeze(1) for c in convolutions]
        return _Linears.apply(x.to(weights[0].dtype), state.batch.cu_seqlens, silu, *taps, *weights)
    else:
        outputs = _Linears.apply(x.to(weights[0].dtype), None, (), *weights)
    return [state.conv(convolutions[n], y) if n < len(convolutions) else y for n, y in enumerate(outputs)]


def _has_kernel(module: Any) -> bool:
    plain = is_plain(module, convolution.ShortConvolution) and module.bias is None
    return plain and module.weight.shape[2] <= convolution.WIDEST_KERNEL_WINDOW


class _NormAndInput(torch.autograd.Function):
    """Hands `x` on beside its norm, so that the norm's backward pass adds up the two gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.options = (eps, "silu", False, 1)
        return _norm.FORWARD(x, None, None, weight, None, *ctx.options, None)[0], x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, passed: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx, _, _, dweight, _, _ = _norm.BACKWARD(x, None, dy, passed, weight, None, *ctx.options, None, False)
        return dx, None if weight is None else dweight, None


def norm_and_input(norm: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """norm(x), and the `x` to use from here on."""
    fusable = _fusable(norm, RMSNorm, x, x, []) is not None
    return _NormAndInput.apply(x, norm.gain(), norm.eps) if fusable else (norm(x), x)


def _fusable(norm: Any, kind: type, x: Tensor, other: Tensor, layers: Sequence[Any]) -> list[Tensor] | None:
    if not _trains_on_kernels(x):
        return None
    if kind is RMSNorm and isinstance(norm, ZeroCenteredRMSNorm):
        kind = ZeroCenteredRMSNorm
    plain = is_plain(norm, kind) and norm.bias is None and x.shape[-1] == norm.hidden_size <= _norm.WIDEST_KERNEL_ROW
    return _weights(x, layers) if plain and type(other) is Tensor and other.shape == x.shape else None


def gated_norm_linear(norm: Any, x: Tensor, gate: Tensor, layer: Any) -> Tensor:
    """layer(norm(x, gate)) for `x` [B, T, ...], whose heads are merged after the norm. That result is not stored."""
    weights = _fusable(norm, FusedRMSNormGated, x, gate, [layer])
    if weights is None:
        return layer(norm(x, gate).flatten(2))
    gating = "sigmoid" if norm.activation == "sigmoid" else "silu"
    return _NORM_LINEAR(x, None, gate, norm.weight, weights[0], None, norm.eps, gating)[0]


def norm_two_linears(norm: Any, x: Tensor, residual: Tensor, first: Any, second: Any) -> tuple[Tensor, ...] | None:
    """Both layers of norm(x + residual) [B, T, D], which is not stored, and the sum. None if they must be called."""
    weights = _fusable(norm, RMSNorm, x, residual, [first, second])
    return None if weights is None else _NORM_LINEAR(x, residual, None, norm.gain(), *weights, norm.eps, "silu")


def _run(
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    first: Tensor,
    second: Tensor | None,
    eps: float,
    gating: str,
) -> Any:
    y, total = _norm.FORWARD.run(
        x, residual, gate, weight, None, eps, gating, False, 1, getattr(residual, "dtype", None)
    )
    y = y.flatten(2).to(first.dtype)
    return F.linear(y, first), None if second is None else F.linear(y, second), total


def _fake(x: Tensor, residual: Tensor | None, gate: Any, weight: Any, first: Any, second: Any, *options: Any) -> Any:
    outputs = (
        None if matrix is None else matrix.new_empty(*x.shape[:2], matrix.shape[0]) for matrix in (first, second)
    )
    return *outputs, None if residual is None else allocate_like(residual)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, residual, *tensors, eps, gating = inputs
    _, _, total = output
    ctx.save_for_backward(x if residual is None else total, *tensors)
    ctx.options, ctx.summed = (eps, gating, False, 1), residual is not None


def _differentiate(ctx: Any, dfirst: Tensor | None, dsecond: Tensor | None, dtotal: Tensor | None) -> tuple[Any, ...]:
    total, gate, weight, *matrices = ctx.saved_tensors
    _, _, _, _, *trained, _, _ = ctx.needs_input_grad  # of the two matrices
    dtotal, gradients = dtotal if ctx.summed else None, (dfirst, dsecond)
    rows = [None if w is None or d is None else d.flatten(0, 1) for w, d in zip(matrices, gradients, strict=True)]
    factors: list[Any] = [factor for pair in zip(rows, matrices, strict=True) if pair[0] is not None for factor in pair]
    if not factors:
        return dtotal, dtotal
    dy = factors[0] @ factors[1] if len(factors) == 2 else _TWO_MATMULS(*factors)
    wider = None if total.dtype == dy.dtype else total.dtype
    dx, dwider, dgate, dweight, _, y = _norm.BACKWARD(
        total, gate, dy.view(total.shape), dtotal, weight, None, *ctx.options, wider, any(trained)
    )
    dmatrices = [
        d.T @ y.view(dy.shape) if d is not None and needed else None for d, needed in zip(rows, trained, strict=True)
    ]
    dx = dx if wider is None else dwider
    return dx, dx, dgate, dweight, *dmatrices


# An op, because a compiled graph would add the matmuls in a pass of its own.
_TWO_MATMULS = Op(
    "two_matmuls",
    "(Tensor a, Tensor b, Tensor c, Tensor d) -> Tensor",
    lambda a, b, c, d: (a @ b).addmm_(c, d),
    lambda a, b, c, d: a.new_empty(a.shape[0], b.shape[1]),
)
_INPUTS = (
    "Tensor x, Tensor? residual, Tensor? gate, Tensor? weight, Tensor first, Tensor? second, float eps, str gating"
)
_NORM_LINEAR = Op("norm_linear", f"({_INPUTS}) -> (Tensor, Tensor, Tensor)", _run, _fake)
_NORM_LINEAR.register_autograd(_differentiate, _save)
