"""Reads modules as the arguments of kernels. A module that a kernel cannot stand in for gives None."""

from typing import Any

from torch import Tensor, nn

from fla.kernels.decoding.norm import Norm
from fla.modules.convolution import ShortConvolution
from fla.modules.interleaved_linear import InterleavedLinear
from fla.modules.layernorm_gated import RMSNormGated
from fla.modules.norm import FusedRMSNormGated, GroupNorm, LayerNorm, RMSNorm
from fla.modules.zero_centered_norm import ZeroCenteredRMSNorm
from fla.utils.modules import is_plain

_NORM_KINDS = {RMSNorm: "rms", ZeroCenteredRMSNorm: "rms", LayerNorm: "layer"}
_WIDEST_NORM = 16384  # a program holds a row in registers


def are_readable(device_of: Tensor, *tensors: Tensor | None) -> bool:
    """Whether each is absent, or an ordinary contiguous tensor on the device of the first argument."""
    return all(
        x is None or (type(x) in (nn.Parameter, Tensor) and x.device == device_of.device and x.is_contiguous())
        for x in tensors
    )


def read_norm(module: Any, x: Tensor) -> Norm | None:
    """For a norm that is called with one input, on the device of `x`."""
    kind = _NORM_KINDS.get(type(module))
    return None if kind is None else _read(module, x, kind, module.hidden_size)


def read_output_norm(module: Any, x: Tensor) -> Norm | None:
    """For the norm of a mixer's heads. The caller adds the gate."""
    if type(module) is FusedRMSNormGated:
        return _read(module, x, "rms", module.hidden_size, "sigmoid" if module.activation == "sigmoid" else "silu")
    if type(module) is RMSNormGated:
        return _read(module, x, "rms", module.group_size or module.hidden_size, _gating(module))
    if type(module) is GroupNorm:
        return _read(module, x, "rms" if module.is_rms_norm else "layer", module.hidden_size // module.num_groups)
    return read_norm(module, x)


def _gating(module: RMSNormGated) -> str:
    return "silu" if module.norm_before_gate else "first"


def _read(module: Any, x: Tensor, kind: str, group: int, gating: str = "silu") -> Norm | None:
    if not (is_plain(module, type(module)) and are_readable(x, module.weight, module.bias) and group <= _WIDEST_NORM):
        return None
    if isinstance(module, RMSNorm) and module.zero_centered_weight:
        kind = "zero_centered"
    return Norm(kind, module.weight, module.bias, module.eps, group, gating=gating)


def read_linear(module: Any, x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias of a projection of `x`."""
    if is_plain(module, InterleavedLinear):
        weight, bias = module.weight, None
    elif is_plain(module, nn.Linear):
        weight, bias = module.weight, module.bias
    else:
        return None
    has_dense_rows = weight.stride()[-2:] == (x.shape[-1], 1) and weight.shape[-1] == x.shape[-1]
    fits = has_dense_rows and (weight.device, weight.dtype) == (x.device, x.dtype)
    return (weight, bias) if fits and are_readable(x, bias) and (bias is None or bias.dtype == x.dtype) else None


def are_joinable(convolutions: list[Any], x: Tensor) -> bool:
    """Whether one launch can run these convolutions, each with SiLU."""
    if not all(
        is_plain(c, ShortConvolution) and c.activation and are_readable(x, c.weight, c.bias) for c in convolutions
    ):
        return False
    return len({(c.kernel_size, c.weight.dtype, c.bias is None or c.bias.dtype) for c in convolutions}) <= 1


def are_plain_sequences(*modules: Any, length: int = 2) -> bool:
    """Whether each only calls its `length` children in turn."""
    return all(is_plain(module, nn.Sequential) and len(module) == length for module in modules)
