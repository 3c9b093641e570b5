"""Between padded batches and packed tokens. `fla.layers.utils` has the helpers that these build on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fla._compat.upstream.indices import prepare_token_indices
from fla.layers.utils import get_unpad_data, index_first_axis, pad_input
from fla.utils.checks import INTEGERS, check_tensor

__all__ = [
    "get_unpad_data",
    "index_first_axis",
    "index_put_first_axis",
    "pack_sequence",
    "pad_input",
    "unpack_sequence",
    "unpad_input",
]


def index_put_first_axis(x: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Puts the rows of `x` at `indices` of `first_axis_dim` rows of zeros."""
    return pad_input(x, indices, 1, first_axis_dim)[0]


def unpad_input(
    q: Tensor, states: Sequence[Tensor], attention_mask: Tensor, q_len: int, keepdim: bool = False
) -> tuple[Tensor, tuple[Tensor, ...], Tensor, tuple[Tensor, Tensor], tuple[int, int]]:
    """Drops the pads from the queries and from the keys, values and the like.

    Args:
        q: [B, q_len, ...].
        states: Each [B, S, ...].
        attention_mask: [B, S].
        q_len: S, or 1 for one query in each row.
        keepdim: Whether the packed tensors get a batch axis of 1.

    Returns:
        q, the states, the indices of q's tokens, the `cu_seqlens` of q and of the states, and their longest lengths.
    """
    indices, cu_seqlens, longest = get_unpad_data(attention_mask)
    rows, length = attention_mask.shape
    for name, x, tokens in (("q", q, q_len), *(("states", x, length) for x in states)):
        if x.shape[:2] != (rows, tokens):
            raise ValueError(f"`{name}` must have shape [{rows}, {tokens}, ...], got {list(x.shape)}")
    if q_len == length:
        q_indices, cu_seqlens_q, longest_q = indices, cu_seqlens, longest
    elif q_len == 1:
        cu_seqlens_q = torch.arange(rows + 1, dtype=torch.int32, device=q.device)
        q_indices, longest_q = cu_seqlens_q[:-1], 1
    else:
        raise ValueError(f"`q_len` must be 1, or the {length} columns of `attention_mask`, got {q_len}")

    def packed(x: Tensor, indices: Tensor) -> Tensor:
        tokens = index_first_axis(x.flatten(0, 1), indices)
        return tokens[None] if keepdim else tokens

    packed_states = tuple(packed(x, indices) for x in states)
    return packed(q, q_indices), packed_states, q_indices, (cu_seqlens_q, cu_seqlens), (longest_q, longest)


def pack_sequence(x: Tensor, cu_seqlens: Tensor, padding_side: str = "left") -> Tensor:
    """Maps [N, S, ...] to [tokens, ...]. Row n has the length that `cu_seqlens` gives it, and pads on one side."""
    check_tensor("cu_seqlens", cu_seqlens, [len(x) + 1], x.device, INTEGERS)
    return index_first_axis(x.flatten(0, 1), _places(cu_seqlens, x.shape[1], padding_side))


def unpack_sequence(
    x: Tensor, cu_seqlens: Tensor, padding_side: str = "left", desired_shape: Sequence[int] | None = None
) -> Tensor:
    """The inverse of `pack_sequence`, with zeros at the pads. S is the longest length, or that of `desired_shape`."""
    check_tensor("cu_seqlens", cu_seqlens, ["N + 1"], x.device, INTEGERS)
    rows = len(cu_seqlens) - 1
    width = max(cu_seqlens.diff().tolist(), default=0) if desired_shape is None else desired_shape[1]
    if desired_shape is not None and tuple(desired_shape) != (rows, width, *x.shape[1:]):
        raise ValueError(f"`desired_shape` must be {[rows, 'S', *x.shape[1:]]}, got {list(desired_shape)}")
    places = _places(cu_seqlens, width, padding_side)
    if len(places) != len(x):
        raise ValueError(f"`cu_seqlens` ends at {len(places)}, but `x` has {len(x)} tokens")
    return pad_input(x, places, rows, width)


def _places(cu_seqlens: Tensor, width: int, padding_side: str) -> Tensor:
    """Each packed token's index in the flattened batch."""
    if padding_side not in ("left", "right"):
        raise ValueError(f"`padding_side` must be 'left' or 'right', got {padding_side!r}")
    pads = width - cu_seqlens.diff()
    if (pads < 0).any():
        raise ValueError(f"`cu_seqlens` has a sequence that is longer than the {width} columns of a row")
    row, column = prepare_token_indices(cu_seqlens).long().unbind(1)
    return row * width + column + (pads[row] if padding_side == "left" else 0)
