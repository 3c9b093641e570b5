"""RMS, layer and group normalisation, with a residual added before it and a gate applied after it."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from fla.ops.nn.norm import check_groups, normalize
from fla.utils.checks import check_tensor
from fla.utils.precision import widen

__all__ = [
    "FusedLayerNormGated",
    "FusedLayerNormGatedLinear",
    "FusedLayerNormSwishGate",
    "FusedLayerNormSwishGateLinear",
    "FusedRMSNormGated",
    "FusedRMSNormGatedLinear",
    "FusedRMSNormSwishGate",
    "FusedRMSNormSwishGateLinear",
    "GroupNorm",
    "GroupNormLinear",
    "LayerNorm",
    "LayerNormLinear",
    "RMSNorm",
    "RMSNormLinear",
    "group_norm",
    "group_norm_linear",
    "layer_norm",
    "layer_norm_gated",
    "layer_norm_gated_linear",
    "layer_norm_linear",
    "layer_norm_swish_gate_linear",
    "rms_norm",
    "rms_norm_gated",
    "rms_norm_gated_linear",
    "rms_norm_linear",
    "rms_norm_swish_gate_linear",
]


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Any:
    """Computes the RMS norm of s = x + residual over the last axis, in float32.

    Args:
        x: [..., D].
        weight: [D], or None.
        bias: [D], or None.
        residual: [..., D], or None.
        eps: Added to the mean square.
        prenorm: Whether to return s too.
        residual_in_fp32: Whether s is float32 when there is no `residual`. With one, s has its dtype.

    Returns:
        y [..., D] in the dtype of `x`, or with `prenorm` the pair `(y, s)`.
    """
    return normalize(x, weight, eps, bias, residual, prenorm, residual_in_fp32)


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """`rms_norm`, with the mean removed first unless `is_rms_norm`."""
    return group_norm(x, weight, bias, residual, eps, prenorm, residual_in_fp32, is_rms_norm)


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    num_groups: int = 1,
) -> Any:
    """`layer_norm` of each of `num_groups` contiguous parts of the last axis. Weight and bias span them all."""
    return normalize(x, weight, eps, bias, residual, prenorm, residual_in_fp32, not is_rms_norm, num_groups)


def layer_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
    *,
    is_rms_norm: bool = False,
) -> Any:
    """`layer_norm`, with y multiplied by an activation of a gate.

    Args:
        g: The gate [..., D].
        activation: "swish", its synonym "silu", or "sigmoid".
    """
    _check_activation(activation)
    check_tensor("x", x)
    check_tensor("g", g, x.shape, x.device)
    gating = "sigmoid" if activation == "sigmoid" else "silu"
    return normalize(x, weight, eps, bias, residual, prenorm, residual_in_fp32, not is_rms_norm, 1, g, gating)


def _check_activation(activation: str) -> None:
    if activation not in ("swish", "silu", "sigmoid"):
        raise ValueError(f"`activation` must be 'swish', 'silu' or 'sigmoid', got {activation!r}")


def _finish_with_linear(result: Any, weight: Tensor | None, bias: Tensor | None) -> Any:
    y, *total = result if isinstance(result, tuple) else (result,)
    check_tensor("the linear map's weight", weight, ["outputs", y.shape[-1]], y.device)
    assert weight is not None
    y = F.linear(y, weight.to(y.dtype), None if bias is None else bias.to(y.dtype))
    return (y, *total) if total else y


def layer_norm_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    num_groups: int = 1,
) -> Any:
    """Returns the result of `group_norm`, with a linear map applied to y.

    Args:
        norm_weight, norm_bias: The norm's, [D] or None.
        linear_weight: [outputs, D].
        linear_bias: [outputs], or None.
    """
    result = group_norm(x, norm_weight, norm_bias, residual, eps, prenorm, residual_in_fp32, is_rms_norm, num_groups)
    return _finish_with_linear(result, linear_weight, linear_bias)


def layer_norm_gated_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
    *,
    is_rms_norm: bool = False,
) -> Any:
    """Returns the result of `layer_norm_gated`, with a linear map applied to y as in `layer_norm_linear`."""
    options = (activation, residual, prenorm, residual_in_fp32, eps)
    result = layer_norm_gated(x, g, norm_weight, norm_bias, *options, is_rms_norm=is_rms_norm)
    return _finish_with_linear(result, linear_weight, linear_bias)


def layer_norm_swish_gate_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
    *,
    is_rms_norm: bool = False,
) -> Any:
    """Returns `layer_norm_gated_linear` with silu. `rms_norm` describes the norm's arguments."""
    weights, options = (norm_weight, norm_bias, linear_weight, linear_bias), (residual, prenorm, residual_in_fp32, eps)
    return layer_norm_gated_linear(x, g, *weights, "swish", *options, is_rms_norm=is_rms_norm)


group_norm_linear = layer_norm_linear
rms_norm_linear = partial(layer_norm_linear, is_rms_norm=True)
rms_norm_gated = partial(layer_norm_gated, is_rms_norm=True)
rms_norm_gated_linear = partial(layer_norm_gated_linear, is_rms_norm=True)
rms_norm_swish_gate_linear = partial(layer_norm_swish_gate_linear, is_rms_norm=True)


class _Norm(nn.Module):
    """The base of every norm.

    Args:
        hidden_size: D, the width of the last axis.
        elementwise_affine: Whether there is a weight [D].
        bias: Whether there is also a bias [D].
        eps: Added to the variance, or to the mean square.
        device, dtype: Of the parameters.
    """

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.elementwise_affine = elementwise_affine
        self.eps = eps
        for name, wanted in (("weight", elementwise_affine), ("bias", elementwise_affine and bias)):
            parameter = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype)) if wanted else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class RMSNorm(_Norm):
    """`rms_norm` with a learned weight. The call takes that function's other arguments.

    Args:
        hidden_size: D, the width of the last axis.
        elementwise_affine: Whether there is a weight [D].
        bias: Whether there is also a bias [D].
        eps: Added to the mean square.
        zero_centered_weight: The weight starts at 0, and the factor is 1 + weight.
    """

    zero_centered_weight = False

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered_weight: bool = False,
    ) -> None:
        if zero_centered_weight:  # before the base class initialises the weight
            self.zero_centered_weight = True
        super().__init__(hidden_size, elementwise_affine, bias, eps, device, dtype)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.zero_centered_weight and self.weight is not None:
            nn.init.zeros_(self.weight)

    def gain(self) -> Tensor | None:
        """Returns the factor [D]. 1 + weight is formed in float32, since 16 bits would round it."""
        return widen(self.weight) + 1 if self.zero_centered_weight and self.weight is not None else self.weight

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        """Returns `rms_norm` of these arguments."""
        return rms_norm(x, self.gain(), self.bias, residual, self.eps, prenorm, residual_in_fp32)


class LayerNorm(_Norm):
    """`layer_norm` with a learned weight. Unlike PyTorch's, it has no bias unless asked."""

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        """Returns `layer_norm` of these arguments."""
        return layer_norm(x, self.weight, self.bias, residual, self.eps, prenorm, residual_in_fp32)


class GroupNorm(_Norm):
    """`group_norm` with a learned weight. Unlike PyTorch's, it works on the last axis, token by token."""

    def __init__(
        self,
        num_groups: int,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        is_rms_norm: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_groups(num_groups, hidden_size)
        super().__init__(hidden_size, elementwise_affine, bias, eps, device, dtype)
        self.num_groups = num_groups
        self.is_rms_norm = is_rms_norm

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        """Returns `group_norm` of these arguments."""
        return group_norm(
            x, self.weight, self.bias, residual, self.eps, prenorm, residual_in_fp32, self.is_rms_norm, self.num_groups
        )

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {super().extra_repr()}, is_rms_norm={self.is_rms_norm}"


class _ThenLinear(nn.Module):
    """Follows a norm by the linear map that the call brings."""

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        return _finish_with_linear(super().forward(x, residual, prenorm, residual_in_fp32), weight, bias)


class RMSNormLinear(_ThenLinear, RMSNorm):  # type: ignore[misc]
    """`RMSNorm`, followed by the linear map whose `weight` [outputs, D] and `bias` are passed in the call."""


class LayerNormLinear(_ThenLinear, LayerNorm):  # type: ignore[misc]
    """`LayerNorm`, followed by the linear map whose `weight` [outputs, D] and `bias` are passed in the call."""


class GroupNormLinear(_ThenLinear, GroupNorm):  # type: ignore[misc]
    """`GroupNorm`, followed by the linear map whose `weight` [outputs, D] and `bias` are passed in the call."""


class _GatedNorm(_Norm):
    activation = "swish"
    is_rms_norm = False

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        options = (self.activation, residual, prenorm, residual_in_fp32, self.eps)
        return layer_norm_gated(x, g, self.weight, self.bias, *options, is_rms_norm=self.is_rms_norm)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


class FusedLayerNormSwishGate(_GatedNorm):
    """`layer_norm_gated` with silu and a learned weight."""


class FusedLayerNormGated(_GatedNorm):
    """`layer_norm_gated` with a learned weight."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        activation: str = "swish",
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _check_activation(activation)
        super().__init__(hidden_size, elementwise_affine, bias, eps, device, dtype)
        self.activation = activation


class FusedRMSNormGated(FusedLayerNormGated):
    """`rms_norm_gated` with a learned weight: norm(x) * activation(g), for x and g [..., D].

    Args:
        hidden_size: D, the width of the last axis.
        elementwise_affine: Whether there is a weight [D].
        eps: Added to the mean square.
        activation: "swish", its synonym "silu", or "sigmoid".
    """

    is_rms_norm = True

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, False, activation, eps, device, dtype)


class FusedRMSNormSwishGate(FusedRMSNormGated):
    """`FusedRMSNormGated` with silu."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, eps, "swish", device, dtype)


class FusedRMSNormSwishGateLinear(FusedRMSNormSwishGate):
    """`FusedRMSNormGated`, followed by the linear map that the call brings."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
        activation: str = "swish",
    ) -> None:
        FusedLayerNormGated.__init__(self, hidden_size, elementwise_affine, False, activation, eps, device, dtype)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        g: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        """Returns the result of `rms_norm_gated`, with y mapped by `weight` [outputs, D] and `bias`."""
        return _finish_with_linear(super().forward(x, g, residual, prenorm, residual_in_fp32), weight, bias)


class FusedLayerNormSwishGateLinear(FusedRMSNormSwishGateLinear):
    """`FusedRMSNormSwishGateLinear` with the mean removed. The constructor's `bias` is the norm's."""

    is_rms_norm = False

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
        bias: bool = False,
        activation: str = "swish",
    ) -> None:
        FusedLayerNormGated.__init__(self, hidden_size, elementwise_affine, bias, activation, eps, device, dtype)


FusedRMSNormGatedLinear, FusedLayerNormGatedLinear = FusedRMSNormSwishGateLinear, FusedLayerNormSwishGateLinear
