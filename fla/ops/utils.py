"""From a padding mask to the `cu_seqlens` that the ops take, and from those to each token's place."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.utils.checks import INTEGERS, MASKS, check_cu_seqlens_values, check_tensor

if TYPE_CHECKING:  # added at run time by `fla._compat.upstream_names`
    from fla._compat.upstream.chunks import *  # noqa: F403
    from fla._compat.upstream.indices import *  # noqa: F403
    from fla._compat.upstream.numerics import *  # noqa: F403
    from fla._compat.upstream.padding import *  # noqa: F403
    from fla._compat.upstream.triton_math import softplus  # noqa: F401

__all__ = ["prepare_cu_seqlens_from_mask", "prepare_lens_from_mask", "prepare_position_ids", "prepare_sequence_ids"]


def prepare_lens_from_mask(mask: Tensor) -> Tensor:
    """Returns int32 [B]: the number of real tokens, those that are not 0, in each sequence of `mask` [B, T]."""
    check_tensor("mask", mask, ("B", "T"), dtypes=MASKS)
    return mask.bool().sum(1, dtype=torch.int32)


def prepare_cu_seqlens_from_mask(mask: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    """Returns `cu_seqlens` [B + 1] of `dtype` for the real tokens of `mask` [B, T], once they are packed."""
    return F.pad(prepare_lens_from_mask(mask).cumsum(0, dtype=dtype), (1, 0))


def prepare_sequence_ids(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    """Returns the number of each packed token's sequence, int64 [T], for `cu_seqlens` [N + 1].

    Without `cu_seqlens_cpu` [N + 1], a copy on the host, it waits for the GPU.
    """
    check_tensor("cu_seqlens", cu_seqlens, ["N + 1"], dtypes=INTEGERS)
    if cu_seqlens_cpu is not None:
        check_tensor("cu_seqlens_cpu", cu_seqlens_cpu, cu_seqlens.shape, dtypes=INTEGERS)
    values = (cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu).tolist()
    if not values:
        raise ValueError("`cu_seqlens` is empty")
    check_cu_seqlens_values("cu_seqlens", values, values[-1])
    return torch.repeat_interleave(cu_seqlens.long().diff(), output_size=values[-1])


def prepare_position_ids(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    """Returns each packed token's index in its sequence, [T] in the dtype of `cu_seqlens` [N + 1].

    Without `cu_seqlens_cpu` [N + 1], a copy on the host, it waits for the GPU.
    """
    starts = cu_seqlens[prepare_sequence_ids(cu_seqlens, cu_seqlens_cpu)]
    return torch.arange(len(starts), dtype=starts.dtype, device=starts.device) - starts
