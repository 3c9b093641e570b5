"""Where each sequence and each chunk of a batch lies, worked out on the device with no table.

Tokens are numbered through the flattened batch. A chunk never crosses a sequence, and is known by its slot. Packed
sequence n owns the slots from `start // CHUNK + n` on, so at most one slot after each sequence is empty.
`cu_seqlens` is None for dense rows of `length` tokens. Offsets are clamped, so bad ones stay in bounds.
"""

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.launch import ceil_div


def count_slots(batch: int, length: int, cu_seqlens: Tensor | None, chunk: int) -> int:
    return batch * ceil_div(length, chunk) if cu_seqlens is None else length // chunk + cu_seqlens.shape[0] - 1


@triton.jit
def read_offset(cu_seqlens, index, length):
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + index), 0), length).to(tl.int32)


@triton.jit
def locate_sequence(cu_seqlens, sequence, length, CHUNK: tl.constexpr):
    """Returns the sequence's first token (int64), its number of tokens, and its first slot."""
    if cu_seqlens is None:
        start = sequence.to(tl.int64) * length
        tokens = length
        slot = sequence * tl.cdiv(length, CHUNK)
    else:
        first = read_offset(cu_seqlens, sequence, length)
        tokens = tl.maximum(read_offset(cu_seqlens, sequence + 1, length) - first, 0)
        slot = first // CHUNK + sequence
        start = first.to(tl.int64)
    return start, tokens, slot


@triton.jit
def locate_chunk(cu_seqlens, slot, sequences, length, CHUNK: tl.constexpr, lanes=None):
    """Returns the slot's sequence, its first token (int64), and the sequence's tokens before it and from it on.

    The last number is not positive for an empty slot. Gluon passes its own `lanes`, 0 to 127.
    """
    if cu_seqlens is None:
        sequence = slot // tl.cdiv(length, CHUNK)
    else:
        # A 128-way search: one round of loads for most batches, where bisection would wait for several.
        sequence = slot * 0
        span = sequences
        while span > 1:
            span = tl.cdiv(span, 128)
            probes = sequence + (tl.arange(0, 128) if lanes is None else lanes) * span
            firsts = read_offset(cu_seqlens, tl.minimum(probes, sequences), length) // CHUNK + probes
            sequence = tl.max(tl.where((firsts <= slot) & (probes < sequences), probes, sequence), 0)
    start, tokens, first_slot = locate_sequence(cu_seqlens, sequence, length, CHUNK)
    before = (slot - first_slot) * CHUNK
    return sequence, start + before, before, tl.where(before >= 0, tokens - before, 0)


@triton.jit
def unused_tokens(cu_seqlens, slot, sequences, length, CHUNK: tl.constexpr):
    """The tokens outside every packed sequence that this slot must zero: (any, first token, mask over CHUNK)."""
    first = read_offset(cu_seqlens, 0, length)
    end = read_offset(cu_seqlens, sequences, length)
    start = slot.to(tl.int64) * CHUNK
    tokens = start + tl.arange(0, CHUNK)
    found = (start < first) | ((start + CHUNK > end) & (start < length) & (end < length))
    return found, start, ((tokens < first) | (tokens >= end)) & (tokens < length)


@triton.jit
def sequence_sizes(cu_seqlens, members, sequences, length):
    starts = read_offset(cu_seqlens, tl.minimum(members, sequences), length)
    ends = read_offset(cu_seqlens, tl.minimum(members + 1, sequences), length)
    return tl.where(members < sequences, tl.maximum(ends - starts, 0), -1)


@triton.jit
def longest_first(cu_seqlens, turn, sequences, length, places):
    """The sequence whose turn it is, if each 64 run longest first. A long one started last would run alone.

    `places` are the indices of the rows and the columns of a 64 x 64 tile.
    """
    if cu_seqlens is None:
        return turn
    else:
        own, other = turn // 64 * 64 + places[0], turn // 64 * 64 + places[1]
        lead = sequence_sizes(cu_seqlens, other, sequences, length) - sequence_sizes(cu_seqlens, own, sequences, length)
        ranks = tl.sum(((lead > 0) | ((lead == 0) & (other < own))).to(tl.int32), 1)[:, None]
        return tl.sum(tl.sum(tl.where(ranks == turn % 64, own, 0), 1), 0)
