"""Initial values. Each function fills a parameter in place, on any device, sharded or not."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def starts_as(module: Module, **initialisers: Callable[[Tensor], Any]) -> Module:
    """Fills the named parameters, now and when a model initialises itself. The functions must pickle."""
    module.initialisers = getattr(module, "initialisers", {}) | initialisers  # type: ignore[assignment]
    apply_initialisers(module)
    return module


@torch.no_grad()
def apply_initialisers(module: nn.Module) -> None:
    for name, initialise in getattr(module, "initialisers", {}).items():
        if (parameter := getattr(module, name)) is not None:
            initialise(parameter)


@torch.no_grad()
def fill(parameter: Any, values: Tensor | float) -> None:
    """`values` is the whole tensor, or broadcasts to it."""
    if parameter.is_meta:
        return
    values = torch.as_tensor(values, device=parameter.device).expand(parameter.shape).to(parameter.dtype)
    if hasattr(parameter, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values.contiguous(), parameter.device_mesh, parameter.placements)
    parameter.copy_(values)


def draw_uniform(like: Tensor, low: float, high: float) -> Tensor:
    return torch.empty_like(like, dtype=torch.float32).uniform_(low, high)


@torch.no_grad()
def uniform(parameter: Tensor, bound: float) -> None:
    parameter.uniform_(-bound, bound)


def fan_in(weight: Tensor, divisor: float = 1) -> None:
    uniform(weight, math.prod(weight.shape[1:]) ** -0.5 / divisor)


def xavier(weight: Tensor, gain: float = 2**-2.5) -> None:
    uniform(weight, gain * math.sqrt(6 / sum(weight.shape)))


def orthogonal(weight: Tensor, gain: float = 1) -> None:
    if not weight.is_meta:
        fill(weight, nn.init.orthogonal_(torch.empty(weight.shape, dtype=torch.float32, device=weight.device), gain))


@torch.no_grad()
def decay_rate(a_log: Tensor, low: float = 0, high: float = 16) -> None:
    """ln U(low, high)."""
    a_log.copy_(draw_uniform(a_log, low, high).clamp_min(1e-6).log())


@torch.no_grad()
def step_bias(bias: Tensor, low: float = 1e-3, high: float = 0.1, floor: float = 1e-4) -> None:
    """Makes softplus(bias) log-uniform in [low, high], and at least `floor`."""
    bias.copy_(draw_uniform(bias, math.log(low), math.log(high)).exp().clamp_min(floor).expm1().log())
