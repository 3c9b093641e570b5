"""The split of packed sequences among the ranks of context parallelism."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fla.utils.checks import INTEGERS, check_cu_seqlens_values, check_tensor

__all__ = ["FLACPContext", "build_cp_context"]


class FLACPContext:
    """One rank's share of a packed batch, from `build_cp_context`. Rank r holds `length` tokens from r * `length`.

    Args:
        bounds: The boundaries of all sequences, over all ranks.
        group: The process group.
        like: A tensor whose dtype and device `cu_seqlens` gets.
        conv1d_kernel_size: Kept for the caller.

    Attributes:
        cu_seqlens: The boundaries of the pieces of sequences on this rank.
        pre_num_conv_tokens: Tokens of its first sequence that lie on earlier ranks.
    """

    def __init__(self, bounds: Sequence[int], group: Any, like: Tensor, conv1d_kernel_size: int | None = None) -> None:
        self.bounds, self.group, self.conv1d_kernel_size = bounds, group, conv1d_kernel_size
        self.rank, self.length = dist.get_rank(group), bounds[-1] // dist.get_world_size(group)
        start, borders = self.rank * self.length, range(0, bounds[-1], self.length)
        self.earlier = [border - bounds[bisect_right(bounds, border) - 1] for border in borders]  # for every rank
        self.pre_num_conv_tokens = self.earlier[self.rank]
        self.own_cu_seqlens = sorted({min(max(bound - start, 0), self.length) for bound in bounds})
        self.cu_seqlens_cpu = torch.tensor(self.own_cu_seqlens, dtype=like.dtype, device="cpu")
        self.cu_seqlens = self.cu_seqlens_cpu.to(like.device)
        # The most ranks that any sequence has left behind when it reaches another.
        self.reach = -(-max(self.earlier) // self.length)

    def tail(self, x: Any) -> Any:
        """The tokens of `x` [1, T, ...] whose state the next rank needs. If it needs none, one token stands in."""
        goes_on = any(self.earlier[self.rank + 1 : self.rank + 2])
        return None if x is None else x[:, self.own_cu_seqlens[-2] if goes_on else -1 :]

    def stretched(self, steps: int) -> "FLACPContext":
        """Returns the context for `steps` tokens in place of each one."""
        return FLACPContext([bound * steps for bound in self.bounds], self.group, self.cu_seqlens)


def build_cp_context(
    cu_seqlens: Tensor,
    group: Any,
    conv1d_kernel_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    use_tf32x3_affine_chain: bool = True,
    layout: str = "contiguous",
) -> FLACPContext:
    """Splits packed sequences evenly over ranks, for context parallelism.

    Args:
        cu_seqlens: [N + 1] boundaries of all tokens, the same on every rank.
        group: The process group. Its size must divide the number of tokens.
        conv1d_kernel_size: Kept in the context.
        cu_seqlens_cpu: [N + 1], a copy of `cu_seqlens` on the host.
        use_tf32x3_affine_chain: A hint for other implementations. Here states are chained in float32.
        layout: Must be "contiguous".

    Returns:
        The `cp_context` that ops take.
    """
    if layout != "contiguous":
        raise ValueError(f"`layout` must be 'contiguous', got {layout!r}")
    check_tensor("cu_seqlens", cu_seqlens, ["N + 1"], dtypes=INTEGERS)
    if cu_seqlens_cpu is not None:
        check_tensor("cu_seqlens_cpu", cu_seqlens_cpu, cu_seqlens.shape, torch.device("cpu"), INTEGERS)
    values, ranks = (cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu).tolist(), dist.get_world_size(group)
    if ranks < 1:
        raise ValueError("this process is not a member of `group`")
    if len(values) < 2 or values[-1] < 1 or values[-1] % ranks:
        raise ValueError(f"`cu_seqlens` must end at a positive multiple of the {ranks} ranks, got {values[-1:]}")
    check_cu_seqlens_values("cu_seqlens", values, values[-1])
    return FLACPContext(values, group, cu_seqlens, conv1d_kernel_size)


def local_cu_seqlens(context: Any, x: Tensor, **excluded: Any) -> Tensor:
    """Checks a call with a `cp_context`, and returns `cu_seqlens` that replace its `cu_seqlens`."""
    if not isinstance(context, FLACPContext):
        raise TypeError(f"`cp_context` must come from `build_cp_context`, got {type(context).__name__}")
    for name, value in excluded.items():
        if value is not None and value is not False:
            raise ValueError(f"`cp_context` cannot be combined with `{name}`")
    check_tensor("the input", x)
    if x.shape[:2] != (1, context.length):
        raise ValueError(f"`cp_context` gives this rank [1, {context.length}] tokens, got {list(x.shape[:2])}")
    return context.cu_seqlens.to(x.device)
