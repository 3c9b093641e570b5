"""RWKV's token shift, as a causal convolution with the taps 1 and -1."""

from typing import Any

import torch
from torch import Tensor

from fla.modules.convolution import causal_conv1d
from fla.ops.cp.context import FLACPContext
from fla.utils.checks import check_cu_seqlens, check_tensor

__all__ = ["TokenShift", "token_shift"]


def token_shift(
    x: Tensor,
    cu_seqlens: Tensor | None = None,
    cache: Tensor | None = None,
    output_cache: bool = False,
    chunk_indices: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: FLACPContext | None = None,
) -> Any:
    """Computes x_{t-1} - x_t. No result depends on `chunk_indices`.

    Args:
        x: [B, T, C].
        cu_seqlens: [N + 1] boundaries of packed sequences, for B = 1.
        cache: The token before each sequence [N, C]. None means zero.
        output_cache: Whether to return the last token of each sequence too.
        cu_seqlens_cpu: [N + 1], a copy of `cu_seqlens` on the host, whose values are checked.
        cp_context: Splits the tokens across ranks.

    Returns:
        The difference [B, T, C], or with `output_cache` the pair of it and the new cache [N, C].
    """
    check_tensor("x", x, ("B", "T", "C"))
    state = None
    if cache is not None:
        check_tensor("cache", cache, (check_cu_seqlens(cu_seqlens, x), x.shape[2]), x.device)
        state = cache[..., None].expand(-1, -1, 2)
    ones = x.new_ones(x.shape[2])
    taps = torch.stack([ones, -ones], 1)
    y, state = causal_conv1d(
        x,
        taps,
        initial_state=state,
        output_final_state=output_cache,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        cp_context=cp_context,
    )
    return y if state is None else (y, state[..., 1].contiguous())


class TokenShift:
    """flash-linear-attention's autograd function: `TokenShift.apply` returns the difference and the cache or None."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        cache: Tensor | None = None,
        output_cache: bool = False,
        chunk_indices: Tensor | None = None,
        cu_seqlens_cpu: Tensor | None = None,
        chunk_size: int = 64,
    ) -> tuple[Tensor, Tensor | None]:
        result = token_shift(x, cu_seqlens, cache, output_cache, cu_seqlens_cpu=cu_seqlens_cpu)
        return result if output_cache else (result, None)

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        return cls.forward(None, *args, **kwargs)
