"""Linear layers that share an input, or follow a norm, with fewer kernels and stored tensors in training on a GPU.

Everywhere else, and whenever a module is not plain, the modules are called as usual.
"""

from collections.abc import Sequence
from itertools import accumulate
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
from fla.utils.precision import cast, matmul_dtype

if TYPE_CHECKING:
    from fla.state.protocol import MixerState

ALIGNED = 16  # rows of other widths get slow stores and matmuls
NARROW = 64  # up to this width, a layer's own matmul costs more than copying its output


def _trains_on_kernels(x: Tensor) -> bool:
    return torch.is_grad_enabled() and type(x) is Tensor and uses_kernels(x) and not in_func_transform()


def matmul_weights(x: Tensor, layers: Sequence[Any]) -> list[Tensor] | None:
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

    The layers' outputs, side by side, are returned in parts of `widths` channels. The first parts pass convolutions,
    for each of which `silu` has an entry. `parameters` are the convolutions' taps, and then the layers' weights.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cu_seqlens: Tensor | None, widths: list[int], silu: list[bool], *parameters: Tensor
    ) -> Any:
        taps, weights = list(parameters[: len(silu)]), parameters[len(silu) :]
        projected, outputs = None, []
        if taps:  # one matmul serves the convolutions, and the narrow layers that follow them
            parts = len(taps)
            while parts < len(widths) and widths[parts] <= NARROW:
                parts += 1
            layers = len(weights) - (len(widths) - parts)
            projected = F.linear(x, _stacked(weights[:layers]))
            outputs, weights = _SPLIT(projected, widths[:parts], taps, cu_seqlens, silu), weights[layers:]
        ctx.save_for_backward(x, cu_seqlens, projected, *parameters)
        ctx.silu = silu
        return *outputs, *[F.linear(x, weight) for weight in weights]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, cu_seqlens, projected, *parameters), count = ctx.saved_tensors, len(ctx.silu)
        taps, weights = parameters[:count], parameters[count:]
        needs_x, _cu_seqlens, _widths, _silu, *needs_parameters = ctx.needs_input_grad
        dy, *dtaps = _JOIN(x, list(gradients), projected, taps, cu_seqlens, ctx.silu)
        dx = dy @ _stacked(weights) if needs_x else None
        dweights: Sequence[Tensor | None] = [None] * len(weights)
        if any(needs_parameters[count:]):
            heights = [weight.shape[0] for weight in weights]
            *dweights, _of_padding = (dy.flatten(0, 1).T @ x.flatten(0, 1)).split([*heights, -sum(heights) % ALIGNED])
        return dx, None, None, None, *dtaps, *dweights


def _stacked(weights: Sequence[Tensor]) -> Tensor:
    """The weights below one another, and rows of zeros up to a multiple of `ALIGNED`."""
    if padding := -sum([weight.shape[0] for weight in weights]) % ALIGNED:
        weights = [*weights, weights[0].new_zeros(padding, weights[0].shape[1])]
    return weights[0] if len(weights) == 1 else torch.cat(list(weights))


def _allocate_parts(
    joined: Tensor, widths: list[int], taps: list[Tensor], cu_seqlens: Tensor | None, silu: list[bool]
) -> list[Tensor]:
    return [joined.new_empty(*joined.shape[:2], width) for width in widths]


def _allocate_joined(
    x: Tensor,
    gradients: list[Tensor],
    projected: Tensor | None,
    taps: list[Tensor],
    cu_seqlens: Tensor | None,
    silu: list[bool],
) -> list[Tensor]:
    width = sum(gradient.shape[2] for gradient in gradients)
    return [x.new_empty(*x.shape[:2], width + -width % ALIGNED), *map(allocate_like, taps)]


_SPLIT = KernelOp("convolution_split_outputs", "nn.convolution:split_outputs", _allocate_parts, replay=True)
_JOIN = KernelOp("convolution_join_gradients", "nn.convolution:join_gradients", _allocate_joined, replay=True)


def linears(x: Tensor, layers: Sequence[Any], convolutions: Sequence[Any], state: "MixerState") -> Sequence[Tensor]:
    """Each layer applied to `x` [B, T, D], and the first of them followed by `convolutions`."""
    weights = matmul_weights(x, layers) if len(layers) > 1 and x.numel() > 0 else None
    if weights is None:
        outputs = [layer(x) for layer in layers]
    else:
        x, widths = cast(x, weights[0].dtype), [weight.shape[0] for weight in weights]
        if convolutions and state.is_blank and all(map(_has_kernel, convolutions)):
            silu, taps = [c.activation is not None for c in convolutions], [c.weight for c in convolutions]
            return _Linears.apply(x, state.batch.cu_seqlens, widths, silu, *taps, *weights)
        outputs = _Linears.apply(x, None, widths, [], *weights)
    return [state.conv(convolutions[n], y) if n < len(convolutions) else y for n, y in enumerate(outputs)]


def convolved_parts(
    x: Tensor, layers: Sequence[Any], widths: list[int], taps: Tensor, cu_seqlens: Tensor | None
) -> Sequence[Tensor] | None:
    """As `linears`, where one convolution with SiLU and `taps` [C, 1, W] spans the first C channels of the layers.

    Those come out in dense parts of `widths` channels, such as q, k and v. None if the layers have to be called.
    """
    is_usable = x.numel() > 0 and taps.shape[2] <= convolution.WIDEST_KERNEL_WINDOW
    weights = matmul_weights(x, layers) if is_usable else None
    if weights is None:
        return None
    heights = [weight.shape[0] for weight in weights]
    others = heights[list(accumulate(heights)).index(sum(widths)) + 1 :]
    x, silu = cast(x, weights[0].dtype), [True] * len(widths)
    return _Linears.apply(x, cu_seqlens, [*widths, *others], silu, *taps.split(widths), *weights)


def _has_kernel(module: Any) -> bool:
    plain = is_plain(module, convolution.ShortConvolution) and module.bias is None
    return plain and module.weight.shape[2] <= convolution.WIDEST_KERNEL_WINDOW


class _NormAndInput(torch.autograd.Function):
    """Hands `x` on beside its norm, so that the norm's backward pass adds up the two gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float, plus_one: bool) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.options = (eps, "silu", False, 1, plus_one)
        return _norm.FORWARD(x, None, None, weight, None, *ctx.options, None)[0], x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, passed: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx, _, _, dweight, _, _ = _norm.BACKWARD(x, None, dy, passed, weight, None, *ctx.options, None, False)
        return dx, None if weight is None else dweight, None, None


def norm_and_input(norm: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """norm(x), and the `x` to use from here on."""
    fusable = norm_weights(norm, RMSNorm, x, x, []) is not None
    return _NormAndInput.apply(x, norm.weight, norm.eps, adds_one(norm)) if fusable else (norm(x), x)


def rms_norm_and_input(x: Tensor, weight: Tensor, eps: float, plus_one: bool) -> tuple[Tensor, Tensor] | None:
    """`norm_and_input` for another library's RMS norm, or None if that has to be called."""
    return _NormAndInput.apply(x, weight, eps, plus_one) if trains_norm_on_kernels(x, weight) else None


def trains_norm_on_kernels(x: Tensor, weight: Tensor) -> bool:
    """Whether gradients are on, and the kernels can normalise the rows of `x` with `weight`."""
    fits = x.shape[-1:] == weight.shape and 0 < x.shape[-1] <= _norm.WIDEST_KERNEL_ROW and x.device == weight.device
    return fits and _trains_on_kernels(x)


def adds_one(norm: RMSNorm) -> bool:
    return norm.zero_centered_weight and norm.weight is not None


def norm_weights(norm: Any, kind: type, x: Tensor, other: Tensor, layers: Sequence[Any]) -> list[Tensor] | None:
    """`matmul_weights`, if the kernels also compute `norm`, of that `kind`, on `x` and its gate or residual `other`."""
    if not _trains_on_kernels(x):
        return None
    if kind is RMSNorm and isinstance(norm, ZeroCenteredRMSNorm):
        kind = ZeroCenteredRMSNorm
    plain = is_plain(norm, kind) and norm.bias is None and x.shape[-1] == norm.hidden_size <= _norm.WIDEST_KERNEL_ROW
    return matmul_weights(x, layers) if plain and type(other) is Tensor and other.shape == x.shape else None


def gated_norm_linear(norm: Any, x: Tensor, gate: Tensor, layer: Any) -> Tensor:
    """layer(norm(x, gate)) for `x` [B, T, ...], whose heads are merged after the norm. That result is not stored."""
    weights = norm_weights(norm, FusedRMSNormGated, x, gate, [layer])
    if weights is None:
        return layer(norm(x, gate).flatten(2))
    gating = "sigmoid" if norm.activation == "sigmoid" else "silu"
    return _NORM_LINEAR(x, None, gate, norm.weight, weights[0], None, norm.eps, gating)[0]


def rms_gated_norm_linear(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, gating: str, layer: Any
) -> Tensor | None:
    """`gated_norm_linear` for another library's norm, or None if that has to be called."""
    weights = matmul_weights(x, [layer]) if trains_norm_on_kernels(x, weight) and type(gate) is Tensor else None
    return None if weights is None else _NORM_LINEAR(x, None, gate, weight, weights[0], None, eps, gating)[0]


def norm_two_linears(norm: Any, x: Tensor, residual: Tensor, first: Any, second: Any) -> tuple[Tensor, ...] | None:
    """Both layers of norm(x + residual) [B, T, D], which is not stored, and the sum. None if they must be called."""
    weights = norm_weights(norm, RMSNorm, x, residual, [first, second])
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
        x, residual, gate, weight, None, eps, gating, False, 1, False, getattr(residual, "dtype", None)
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
    ctx.options, ctx.summed = (eps, gating, False, 1, False), residual is not None


def _differentiate(ctx: Any, dfirst: Tensor | None, dsecond: Tensor | None, dtotal: Tensor | None) -> tuple[Any, ...]:
    total, gate, weight, *matrices = ctx.saved_tensors
    _, _, _, _, *trained, _, _ = ctx.needs_input_grad  # of the two matrices
    dtotal, gradients = dtotal if ctx.summed else None, (dfirst, dsecond)
    rows = [None if w is None or d is None else d.flatten(0, 1) for w, d in zip(matrices, gradients, strict=True)]
    factors: list[Any] = [factor for pair in zip(rows, matrices, strict=True) if pair[0] is not None for factor in pair]
    if not factors:
        return dtotal, dtotal
    dy = factors[0] @ factors[1] if len(factors) == 2 else TWO_MATMULS(*factors)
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
TWO_MATMULS = Op(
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
