"""A `KVView` as the variants' kernels take it: `cu_queries` for packed queries, and `cu_keys` or `lengths` for keys."""

import torch
from torch import Tensor

from fla._compat.torch_internals import constant_when_compiled
from fla.ops.core.custom_op import may_carry_tangents
from fla.ops.softmax import triton_backend
from fla.ops.softmax.kv import KVView, PagedKV
from fla.utils import hardware

Layout = tuple[Tensor | None, Tensor | None, Tensor | None]


@constant_when_compiled
def _widest_that_fits(device: torch.device) -> int:
    """The widest head whose blocks fit in shared memory. GPUs before Ampere lack the matmuls in bfloat16."""
    gpu = hardware.gpu(device)
    return 0 if 0 < gpu.arch < 80 else 256 if gpu.tile_kib >= 160 else 128 if gpu.tile_kib >= 96 else 64


def block_operands(q: Tensor, view: KVView, widest: int = 128) -> tuple[Tensor, Tensor, Tensor] | None:
    """q, k and v in one 16-bit dtype if the kernels that work by blocks take this call, and else None."""
    k, v = view.kv.keys, view.kv.values
    if isinstance(view.kv, PagedKV) or not hardware.uses_kernels(q) or 0 in (*q.shape, *k.shape):
        return None
    if may_carry_tangents() or max(k.shape[3], v.shape[3]) > min(widest, _widest_that_fits(q.device)):
        return None
    dtype = q.dtype
    if not dtype == k.dtype == v.dtype:  # under autocast, a norm may have returned float32
        if not torch.is_autocast_enabled(q.device.type):
            return None
        dtype = torch.get_autocast_dtype(q.device.type)
    return None if dtype == torch.float32 else (q.to(dtype), k.to(dtype), v.to(dtype))


def layout_of(view: KVView) -> Layout:
    cu_queries, cu_keys, lengths, _ = triton_backend.layout_of(view.kv, view.cu_seqlens)
    return cu_queries, cu_keys, lengths


def blank(like: Tensor, shape: tuple[int, ...], layout: Layout, dtype: torch.dtype | None = None) -> Tensor:
    """An output of the kernels, which write nothing for padding."""
    is_whole = all(x is None for x in layout)
    return like.new_empty(shape, dtype=dtype) if is_whole else like.new_zeros(shape, dtype=dtype)


def for_query_heads(x: Tensor, q: Tensor, layout: Layout) -> Tensor:
    """A `blank` gradient of x [B, S, H_kv, ...] with one head for each query head."""
    return blank(x, (*x.shape[:2], q.shape[2], *x.shape[3:]), layout)


def sum_groups(gradient: Tensor, x: Tensor) -> Tensor:
    """The gradient of x from that of `for_query_heads`."""
    return gradient if gradient.shape[2] == x.shape[2] else gradient.unflatten(2, (x.shape[2], -1)).sum(3)
