"""Tile rules of the decode step's kernels. They depend on shapes and the GPU alone, never on timing."""

from typing import NamedTuple

from fla.kernels.common.launch import ceil_div, power_of_two
from fla.utils.hardware import GPU

MOST_TOKENS = 64  # with more, cuBLAS is faster


class Tile(NamedTuple):
    """The work of one program of a projection.

    Attributes:
        tokens: 1 multiplies without tensor cores.
        rows: Of the weight.
        depth: Columns that a slice multiplies at once.
        slices: Neighbouring blocks of `depth` columns, each for a warp of its own.
        held: Steps of `slices * depth` columns that are loaded before the input is ready.
        folds: Whether the kernel applies norms and convolutions too. Each program repeats the norm.
    """

    tokens: int
    rows: int
    depth: int
    slices: int = 1
    held: int = 0
    warps: int = 4
    stages: int = 1
    folds: bool = False
    convolves: bool = True
    unroll: int = 1
    prefetches: bool = True


def projection_tile(gpu: GPU, tokens: int, outputs: int, inputs: int, matrices: int, item_size: int) -> Tile:
    """For `matrices` weights [outputs, inputs] that each program reads side by side."""
    if tokens == 1:
        depth = min(max(power_of_two(inputs), 64), 1024)
        steps = ceil_div(inputs, depth)
        return Tile(1, (8 if steps <= 2 else 4) // matrices, depth, held=min(steps, 4), folds=True)
    depth = min(max(power_of_two(inputs) // 4, 16), 512 // item_size)
    steps = ceil_div(inputs, 4 * depth)
    if tokens <= 8 and gpu.tile_kib > 200:
        return Tile(power_of_two(tokens), 16, depth, 4, held=min(steps, 4 // matrices), folds=tokens <= 2)
    if tokens <= 16 or gpu.tile_kib <= 200:
        return Tile(16, 16, min(depth, 128 // matrices), 4, stages=3)
    if outputs >= 3072:
        return Tile(power_of_two(tokens), 64, min(4 * depth, 256 // item_size), stages=3)
    return Tile(32, 16, min(depth, 128 // item_size), 4, stages=4)


def state_rows(sequences: int, heads: int, values: int, keys: int) -> int:
    """The rows of a state [values, keys] that one warp updates. They do not affect each other's bits."""
    return (512 if sequences * heads * values * keys <= 2**20 else 1024) // max(power_of_two(keys), 32)


def expand_tile(inputs: int) -> tuple[int, int, int]:
    """The rows and columns of an expert's first weights that a program multiplies at once, and its warps."""
    return 4, min(max(power_of_two(inputs), 16), 2048), 8


def contract_tile(inputs: int, top_k: int) -> tuple[int, int, int]:
    """Likewise for their last weights, of which a program reads `top_k` side by side."""
    return 4, min(max(power_of_two(inputs), 16), max(4096 // power_of_two(top_k), 16)), 8
