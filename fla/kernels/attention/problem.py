"""One attention call's tensors and sizes, in the form that its kernels take."""

import math

import torch
from torch import Tensor

from fla.utils import hardware

_UNLIMITED = 2**30  # as a window or a reach ahead; sums with positions still fit 32 bits


class Problem:
    """The arguments of the attention ops: see `fla.ops.softmax.triton_backend`.

    Sparse attention sets these before it launches.

    Attributes:
        pool: Key c stands for the tokens from `c * pool` on, and is seen from the last of them. A sequence that starts
            at column s has its keys from row `s // pool` on.
        key_tokens: The columns of a batch entry, counted in tokens. For pages, those that the table has room for.
        chosen: int32 [key_tokens / 32, all_queries], with a bit for each key that a query may see.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        totals: Tensor | None,
        cu_queries: Tensor | None,
        cu_keys: Tensor | None,
        lengths: Tensor | None,
        page_table: Tensor | None,
        scale: float,
        window: int | None,
        causal: bool,
    ) -> None:
        self.q, self.k, self.v = q.contiguous(), _with_unit_stride(k), _with_unit_stride(v)
        self.totals = None if totals is None else _in_two_parts(totals * math.log2(math.e))
        self.layout = [None if x is None else x.contiguous() for x in (cu_queries, cu_keys, lengths)]
        self.page_table = None if page_table is None else _with_unit_stride(page_table)
        self.scale, self.window, self.ahead = scale, min(window or _UNLIMITED, _UNLIMITED), 0 if causal else _UNLIMITED
        self.pool, self.key_tokens = 1, k.shape[1] * (1 if page_table is None else page_table.shape[1])
        self.chosen: Tensor | None = None
        self.gpu = hardware.gpu(q.device)
        self.heads, self.key_width, self.value_width = q.shape[2], q.shape[3], v.shape[3]
        self.group = self.heads // k.shape[2]
        self.sequences = q.shape[0] if cu_queries is None else cu_queries.shape[0] - 1
        self.all_queries, self.all_keys = q.shape[0] * q.shape[1], k.shape[0] * k.shape[1]
        self.strides = (*self.k.stride()[:3], *self.v.stride()[:3])
        self.constants = {"H": self.heads, "GROUP": self.group, "K": self.key_width, "V": self.value_width}

    def sizes(self, slots: int) -> tuple[float, ...]:
        """The scale, and then the kernel arguments that `indexing.SIZES` names."""
        tokens = (self.q.shape[1], min(self.key_tokens, _UNLIMITED), self.all_queries, self.all_keys)
        return self.scale, self.sequences, slots, *tokens, self.window, self.ahead

    def heads_in_tile(self, rows: int) -> int:
        """Grouped query heads share a tile, so that their keys are read once. A gate differs by head."""
        return min(self.group, rows) if self.totals is None else 1


def paging(k: Tensor, page_table: Tensor | None) -> tuple[int, int, int, int]:
    """The kernel arguments `table_stride`, `pages`, `page_size` and `columns`."""
    return (0, 0, 0, 0) if page_table is None else (page_table.stride(0), len(k), k.shape[1], page_table.shape[1])


def _with_unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _in_two_parts(totals: Tensor) -> Tensor:
    """Float64 [H, ...] as float32 [H, 2, ...]: the rounded value, and the rest."""
    rounded = totals.float()
    return torch.stack([rounded, (totals - rounded).float()], 1).contiguous()
