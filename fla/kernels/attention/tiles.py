"""Tile rules of the attention kernels. They depend on shapes and the GPU alone, never on timing."""

from typing import NamedTuple

import torch

from fla.kernels.attention.problem import Problem
from fla.kernels.common.launch import power_of_two
from fla.utils.invariance import is_batch_invariant

FEWEST_KEYS_IN_SPLIT = 64
DECODE_PROGRAMS_PER_SM = 2
_DECODE_ROWS = 16
_SPARE_BYTES = 3 * 1024  # of shared memory, for barriers and reductions


class Tile(NamedTuple):
    rows: int  # of queries: tokens times heads
    keys: int
    warps: int
    stages: int


# By the wider of the padded key and value widths, for Hopper. Other GPUs shrink them to fit.
DECODE = {64: Tile(16, 128, 4, 3), 128: Tile(16, 32, 4, 4), 256: Tile(16, 64, 4, 2), 512: Tile(16, 32, 4, 3)}
FORWARD = {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(128, 64, 8, 2)}
QUERY_GRADIENTS = {64: Tile(128, 64, 8, 3), 128: Tile(128, 64, 8, 3), 256: Tile(128, 32, 8, 3)}
KEY_GRADIENTS = {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 2), 256: Tile(32, 128, 8, 3)}


def padded(width: int) -> int:
    """At least 64, as Triton 3.6 has miscompiled narrower accumulators on Hopper."""
    return max(power_of_two(width), 64)


def key_parts(width: int) -> tuple[int, int]:
    """Two tiles that cover a key, such as 512 and 64 for MLA's 576. The second is 0 if it would save nothing."""
    half = padded(width) // 2
    return (half, padded(width - half)) if padded(width - half) < half else (2 * half, 0)


def reads_values_from_keys(x: Problem) -> bool:
    """Whether the values are the first tile of the keys, so that one load serves both."""
    is_view = x.k.data_ptr() == x.v.data_ptr() and x.k.stride() == x.v.stride()
    return is_view and x.value_width == key_parts(x.key_width)[0]


def forward_tile(x: Problem) -> Tile:
    key_tile, key_rest = key_parts(x.key_width)
    values = 0 if reads_values_from_keys(x) else padded(x.value_width)
    width = max(key_tile, padded(x.value_width))
    is_decode = x.all_queries * x.heads_in_tile(x.group) <= 2 * _DECODE_ROWS * x.sequences
    if x.q.dtype == torch.float32:  # exact matmuls run without tensor cores
        tile = Tile(_DECODE_ROWS, 16, 4, 2)
    else:
        tile = DECODE[width] if is_decode or width not in FORWARD else FORWARD[width]
    return fitted(x, tile, key_tile + key_rest, key_tile + key_rest + values)


def query_gradients_tile(x: Problem) -> Tile:
    widths = padded(x.key_width), padded(x.value_width)
    return fitted(x, QUERY_GRADIENTS[max(widths)], sum(widths), sum(widths))


def key_gradients_tile(x: Problem) -> Tile:
    """Here the keys stay on chip and the queries stream past."""
    widths = padded(x.key_width), padded(x.value_width)
    rows, keys, warps, stages = KEY_GRADIENTS[max(widths)]
    if x.totals is not None and max(widths) > 64:  # the gate's terms need registers too
        rows = min(rows, 32)
    keys, rows, warps, stages = fitted(x, Tile(keys, rows, warps, stages), sum(widths), sum(widths))
    return Tile(rows, keys, warps, stages)


def fits_both_key_gradients(x: Problem) -> bool:
    """Whether the accumulators of dk and dv fit in registers together."""
    return padded(x.key_width) + padded(x.value_width) <= 256


def split_budget(x: Problem, tile: Tile, slots: int, head_blocks: int) -> int:
    """The programs for each block of heads that share out the histories, beyond one for each slot. 0 is no split."""
    history = (x.key_tokens - x.q.shape[1]) // x.pool if x.page_table is None else x.key_tokens
    is_decode = tile.rows == _DECODE_ROWS
    is_full = slots * head_blocks >= (32 if is_decode else 2) * x.gpu.sms
    if is_full or is_batch_invariant() or min(history, x.window) < 2 * FEWEST_KEYS_IN_SPLIT:
        return 0
    return max((DECODE_PROGRAMS_PER_SM if is_decode else 2) * x.gpu.sms // head_blocks, 1)


def fitted(x: Problem, tile: Tile, held_width: int, streamed_width: int) -> Tile:
    """Shrinks a tile until its rows, which stay on chip, and each stage of its keys fit in shared memory."""
    rows, keys, warps, stages = tile
    if x.gpu.arch != 90:
        stages = 2
        if x.gpu.arch >= 100 or x.gpu.arch == 0:  # tensor memory has 512 columns, and AMD's warps are twice as wide
            rows, warps = min(rows, 64), 4
    # Before Ampere, Triton multiplies without tensor cores and keeps the operands in float32.
    room = (x.gpu.shared_bytes - _SPARE_BYTES) // (4 if 0 < x.gpu.arch < 80 else x.q.element_size())
    while rows * held_width + stages * keys * streamed_width > room:
        if stages > 2:
            stages -= 1
        elif keys > 32 or (keys > 16 and rows <= 32):
            keys //= 2
        elif rows > 16:
            rows, warps = rows // 2, 4
        else:
            return Tile(rows, keys, warps, 1)
    return Tile(rows, keys, warps, stages)
