"""Padding helpers for layers written outside this package. A `Mixer` needs none: it is given packed input."""

from typing import TYPE_CHECKING

from torch import Tensor

from fla.ops.utils import prepare_cu_seqlens_from_mask
from fla.utils.checks import INTEGERS, check_tensor
from fla.utils.memo import tensor_cache

if TYPE_CHECKING:  # added at run time by `fla._compat.upstream_names`
    from fla._compat.upstream.padding import index_put_first_axis, unpad_input  # noqa: F401

__all__ = ["get_unpad_data", "index_first_axis", "pad_input"]


@tensor_cache
def get_unpad_data(attention_mask: Tensor) -> tuple[Tensor, Tensor, int]:
    """Returns the real tokens' indices in `attention_mask` [B, T], flattened, their `cu_seqlens`, and the longest
    length.
    """
    cu_seqlens = prepare_cu_seqlens_from_mask(attention_mask)
    return attention_mask.flatten().nonzero().flatten(), cu_seqlens, max(cu_seqlens.diff().tolist(), default=0)


def index_first_axis(x: Tensor, indices: Tensor) -> Tensor:
    """Returns the tokens `indices` [tokens] of `x` [B * T, ...]."""
    check_tensor("indices", indices, ["tokens"], dtypes=INTEGERS)
    return x.index_select(0, indices)


def pad_input(hidden_states: Tensor, indices: Tensor, batch_size: int, seq_len: int) -> Tensor:
    """Returns zeros [`batch_size`, `seq_len`, ...] with the packed `hidden_states` [n, ...] at `indices` [n]."""
    check_tensor("indices", indices, hidden_states.shape[:1], hidden_states.device, INTEGERS)
    padded = hidden_states.new_zeros(batch_size * seq_len, *hidden_states.shape[1:])
    return padded.index_copy_(0, indices.long(), hidden_states).unflatten(0, (batch_size, seq_len))
