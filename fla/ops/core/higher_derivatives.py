"""Second derivatives and forward mode, for the ops that have both kernels and a form in plain PyTorch.

The kernels give first derivatives in reverse mode only. An op leaves them if it `may_carry_tangents`, and otherwise
passes their results through `twice_differentiable`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fla._compat.torch_internals import in_func_transform, is_batched_gradient
from fla.ops.core.custom_op import needs_gradient
from fla.utils.tree import map_tensors, tensors_in

Results = TypeVar("Results")
_PLACEHOLDER = torch.empty(0, device="cpu")


def twice_differentiable(results: Results, in_pytorch: Callable[..., Results], *inputs: Any) -> Results:
    """Returns the kernels' `results`. A backward pass with `create_graph` differentiates `in_pytorch(*inputs)` instead.

    `inputs` may be nested, and must hold every tensor that can have a gradient.
    """
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or in_func_transform():
        return results
    tensors = tensors_in(inputs)
    if not needs_gradient(*tensors):
        return results
    layout = map_tensors(lambda _: _PLACEHOLDER, inputs)  # holds no activation, so that checkpointing can free them

    def recompute(saved: list[Tensor]) -> list[Tensor]:
        return tensors_in(in_pytorch(*_refill(layout, saved)))

    return _refill(results, _Recomputed.apply(recompute, len(tensors), *tensors, *tensors_in(results)))


def _refill(tree: Any, tensors: list[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


class _Recomputed(torch.autograd.Function):
    """Takes `count` inputs, then the results, which it returns. Gradients flow to one group or to the other."""

    @staticmethod
    def forward(ctx: Any, recompute: Callable[..., list[Tensor]], count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[:count])
        ctx.recompute, ctx.count = recompute, count
        return tuple(y.detach() for y in tensors[count:])  # a view could not be written in place

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        create_graph = torch.is_grad_enabled()
        # A batch of gradients has no storage that a kernel could read.
        if not any(create_graph or is_batched_gradient(dy) for dy in output_gradients if dy is not None):
            return None, None, *[None] * ctx.count, *output_gradients
        with torch.enable_grad():
            inputs = [x.view_as(x) for x in ctx.saved_tensors]  # a tensor that is passed twice gets each share once
            pairs = zip(ctx.recompute(inputs), output_gradients, strict=True)
        roots = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
        wanted = [x for x in inputs if x.requires_grad]
        ys, dys = [y for y, _ in roots], [dy for _, dy in roots]
        found = iter(torch.autograd.grad(ys, wanted, dys, create_graph=create_graph, materialize_grads=True))
        return None, None, *(next(found) if x.requires_grad else None for x in inputs), *[None] * len(output_gradients)
