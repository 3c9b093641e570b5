"""NSA's gated sum of its three attentions, as a custom op with its gradients."""

from typing import Any

from torch import Tensor

from fla.ops.core.custom_op import KernelOp, save_inputs


def _allocate_output(
    selected: Tensor,
    compressed: Tensor | None,
    windowed: Tensor | None,
    g_slc: Tensor | None,
    g_cmp: Tensor | None,
    g_swa: Tensor | None,
    cu_queries: Tensor | None,
) -> Tensor:
    """The branches are [B, T, H, V] and the gates [B, T, H]. A missing gate is 1, and a missing branch has none."""
    return selected.new_empty(selected.shape)


def _allocate_gradients(
    do: Tensor,
    cu_queries: Tensor | None,
    selected: Tensor,
    compressed: Tensor | None,
    windowed: Tensor | None,
    g_slc: Tensor | None,
    g_cmp: Tensor | None,
    g_swa: Tensor | None,
) -> tuple[Any, Any, Any, Any, Any, Any]:
    inputs = selected, compressed, windowed, g_slc, g_cmp, g_swa
    return tuple(None if x is None else x.new_empty(x.shape) for x in inputs)  # type: ignore[return-value]


def _differentiate(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, cu_queries = ctx.saved_tensors
    return _BACKWARD(do, cu_queries, *inputs)


gated_sum = KernelOp("gated_sum", "sparse.gating:forward", _allocate_output, replay=True)
_BACKWARD = KernelOp("gated_sum_backward", "sparse.gating:backward", _allocate_gradients)
gated_sum.register_autograd(_differentiate, save_inputs)
