"""Custom ops under `torch.func` and forward-mode AD, neither of which `torch.library` supports by itself.

Reverse mode (`grad`, `vjp`, `jacrev`) gives first derivatives, and `vmap` loops over the batch. Forward mode and second
derivatives are refused: the kernels have no formula for them, and they would otherwise be zero in silence.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor


def refuse_forward_mode(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} has no forward-mode derivative (jvp, jacfwd, dual tensors): use reverse mode, such as torch.func.vjp"
    )


def loop_over_batch(call: Callable[..., Any], info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, Any]:
    """A `vmap` rule that runs `call` on each entry of the batch."""
    results = [
        call(*(x.select(dim, n) if isinstance(dim, int) else x for x, dim in zip(inputs, in_dims, strict=True)))
        for n in range(info.batch_size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return type(results[0])(torch.stack(parts) for parts in zip(*results, strict=True)), 0


class _LastDerivative(torch.autograd.Function):
    """Returns `gradient`, tied to the tensors that it was computed from, so that differentiating it again raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.view_as(gradient)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.op_name, *_ = inputs

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(f"{ctx.op_name} has no second derivative")

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> NoReturn:
        refuse_forward_mode(ctx.op_name)


def transformable_function(
    name: str, op: Callable[..., Any], save: Callable[..., None], backward: Callable[..., Any]
) -> type[torch.autograd.Function]:
    """The autograd function that transforms accept, for `op`. Its `apply` is slow on the host."""

    class Transformable(torch.autograd.Function):
        @staticmethod
        def forward(*inputs: Any) -> Any:
            return op(*inputs)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            save(ctx, inputs, output)
            ctx.sources = [x for x in inputs if isinstance(x, Tensor) and x.is_floating_point()]

        @staticmethod
        def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            with torch.no_grad():
                # `vjp` runs this after its transform has ended. Detaching strips the wrappers, which have no storage.
                saved = tuple(None if x is None else x.detach() for x in ctx.saved_tensors)
                unwrapped = SimpleNamespace(**vars(ctx), saved_tensors=saved, needs_input_grad=ctx.needs_input_grad)
                gradients = backward(unwrapped, *output_gradients)
            sources = [*ctx.sources, *(dy for dy in output_gradients if dy is not None)]
            return tuple(None if dx is None else _LastDerivative.apply(name, dx, *sources) for dx in gradients)

        @staticmethod
        def jvp(ctx: Any, *_: Any) -> NoReturn:
            refuse_forward_mode(name)

        @staticmethod
        def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> Any:
            return loop_over_batch(Transformable.apply, info, in_dims, *inputs)

    return Transformable
