"""Parameters are stored as DTensors, but layers and kernels compute on plain tensors. These convert."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

from fla._compat.torch_internals import parameter_shown_as


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, forward: bool, backward: bool) -> Tensor:
        ctx.group, ctx.backward_too = group, backward
        if not forward:
            return x.view_as(x)
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _Sum.apply(dy, ctx.group, ctx.backward_too, False), None, None, None


def fan_out(x: Tensor, group: Any) -> Tensor:
    """The same `x` goes into another computation on each rank, so its gradients add up."""
    return _Sum.apply(x, group, False, True)


def fan_in(x: Tensor, group: Any) -> Tensor:
    """The sum of the ranks' `x`, from which they all go on to the same loss."""
    return _Sum.apply(x, group, True, False)


def total(groups: list[Any], x: Tensor) -> Tensor:
    """The sum of the ranks' `x`, from which each goes on to a loss of its own."""
    for group in groups:
        x = _Sum.apply(x, group, True, True)
    return x


def shard(module: nn.Module, path: str, mesh: DeviceMesh, axis: int) -> None:
    owner, _, name = path.rpartition(".")
    whole = module.get_parameter(path)
    part = distribute_tensor(whole.detach(), mesh, [Shard(axis)], src_data_rank=None)
    module.get_submodule(owner).register_parameter(name, nn.Parameter(part, whole.requires_grad))


@contextmanager
def seen_as(module: nn.Module, view: Callable[[str, Any], Tensor]) -> Iterator[None]:
    """Shows `view(path, parameter)` in place of each parameter."""
    held = [
        (owner, name, parameter, f"{path}.{name}".lstrip("."))
        for path, owner in module.named_modules()
        for name, parameter in owner.named_parameters(recurse=False)
    ]
    with ExitStack() as stack:
        for owner, name, parameter, path in held:
            stack.enter_context(parameter_shown_as(owner, name, view(path, parameter)))
        yield


def check_divides(ranks: int, axis: str, owner: object, **counts: int) -> None:
    for name, count in counts.items():
        if count % ranks:
            raise ValueError(f"`{axis}` has {ranks} ranks, which do not divide {type(owner).__name__}'s {name}={count}")
