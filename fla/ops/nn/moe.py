"""The data movement and the matmuls of a mixture of experts. On a GPU none of them waits for the host.

`places` [tokens, choices] gives the row of each choice among the rows sorted by expert. Those of expert e end at
`ends[e]`, an int32, and the last end is the number of rows.
"""

from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.core.custom_op import KernelOp, Op
from fla.utils.hardware import gpu, is_on_host, uses_kernels
from fla.utils.precision import cast, widen


def spread(x: Tensor, places: Tensor) -> Tensor:
    """Copies each token to the rows of its choices."""
    if uses_kernels(x):
        return _SPREAD(x, places, None, None)[0]
    if is_on_host(x) and x.shape[0] == 1:
        return x.expand(places.shape[1], -1).contiguous()
    return x.index_select(0, places.flatten().argsort() // places.shape[1])


def collect(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """For each token, the weighted sum of the rows of its choices."""
    if uses_kernels(rows):
        return _COLLECT(rows, places, weights)
    return cast((widen(rows[places]) * weights.unsqueeze(2)).sum(1), rows.dtype)


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiplies the rows of expert e by `weight[e]` [outputs, inputs]."""
    if torch.is_autocast_enabled(rows.device.type) and rows.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(rows.device.type)
        rows, weight = rows.to(dtype), weight.to(dtype)
    if rows.dtype != weight.dtype:
        raise TypeError(f"the experts' weights are {weight.dtype}, but their input is {rows.dtype}")
    return _MATMUL(rows, weight, ends)


def _pytorch_serves(x: Tensor, experts: int, outputs: int) -> bool:
    """Whether to use `grouped_mm`. On other GPUs and types it loops on the host, and it is slow for a few rows."""
    if x.shape[1] % 8 or outputs % 8 or x.shape[0] == 0 or x.dtype == torch.float64:
        return False
    if not x.is_cuda:
        return x.is_cpu and not uses_kernels(x)
    return x.dtype == torch.bfloat16 and gpu(x.device).arch in (90, 100) and experts < min(len(x) / 16, 1024)


def _allocate_matmul(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


def _allocate_outer(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(ends.shape[0], dy.shape[1], x.shape[1])


def _matmul(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    dense = weight.is_contiguous() or weight.mT.is_contiguous()
    # Weights that are views into a flat buffer may start anywhere.
    if dense and weight.data_ptr() % 16 == 0 and _pytorch_serves(x, *weight.shape[:2]):
        return F.grouped_mm(x.contiguous(), weight.mT, offs=ends)
    if not uses_kernels(x):
        return torch.cat([F.linear(*pair) for pair in zip(x.tensor_split(ends[:-1].tolist()), weight, strict=True)])
    import_module("fla.kernels.nn.moe").matmul(x, weight, ends, out := _allocate_matmul(x, weight, ends))
    return out


def _outer(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    if _pytorch_serves(x, len(ends), dy.shape[1]):
        return F.grouped_mm(dy.contiguous().mT, x.contiguous(), offs=ends)
    if not uses_kernels(x):
        cuts = ends[:-1].tolist()
        return torch.stack([a.mT @ b for a, b in zip(dy.tensor_split(cuts), x.tensor_split(cuts), strict=True)])
    import_module("fla.kernels.nn.moe").outer(dy, x, ends, out := _allocate_outer(dy, x, ends))
    return out


def _allocate_sums(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    return rows.new_empty(places.shape[0], rows.shape[1])


def _allocate_copies(
    x: Tensor, places: Tensor, weights: Tensor | None, rows: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """With `weights` the copies are weighted, and the second output is the dot product of x with each of its `rows`."""
    return x.new_empty(places.numel(), x.shape[1]), None if weights is None else weights.new_empty(weights.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _save_places(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    _, places, _, _ = inputs
    ctx.save_for_backward(places)


def _matmul_gradients(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, ends = ctx.saved_tensors
    for_x, for_weight, *_ = (needed and dy is not None for needed in ctx.needs_input_grad)
    return _MATMUL(dy, weight.mT, ends) if for_x else None, _OUTER(dy, x, ends) if for_weight else None


def _spread_gradients(ctx: Any, drows: Tensor | None, _: Tensor | None) -> tuple[Tensor, ...]:
    return () if drows is None else (_COLLECT(drows, *ctx.saved_tensors, None),)


def _collect_gradients(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return ()
    rows, places, weights = ctx.saved_tensors
    drows, dweights = _SPREAD(dy, places, weights, rows)
    return drows, None, dweights


_MATMUL = Op("experts_matmul", "(Tensor x, Tensor weight, Tensor ends) -> Tensor", _matmul, _allocate_matmul)
_OUTER = Op("experts_outer", "(Tensor dy, Tensor x, Tensor ends) -> Tensor", _outer, _allocate_outer)
_SPREAD = KernelOp("experts_spread", "nn.moe:spread", _allocate_copies)
_COLLECT = KernelOp("experts_collect", "nn.moe:collect", _allocate_sums)
_MATMUL.register_autograd(_matmul_gradients, _save)
_SPREAD.register_autograd(_spread_gradients, _save_places)
_COLLECT.register_autograd(_collect_gradients, _save)
