"""Tile rules of the decode step's kernels. They depend on shapes and the GPU alone, never on timing."""

from typing import NamedTuple

from fla.kernels.common.launch import ceil_div, power_of_two
from fla.utils.hardware import GPU

MOST_TOKENS = 64  # more are left to cuBLAS
_CACHED_BYTES = 32 * 2**20  # of weights, that can wait in the L2 cache without evicting each other
_MOST_SPLITS = 8
_MATMUL_ROWS = 64  # of Hopper's instruction


class Tile(NamedTuple):
    """The work of one program of a projection.

    Attributes:
        tokens: 1 multiplies without tensor cores.
        rows: Of the weight.
        depth: Columns that are multiplied at once, by each slice if there are any.
        slices: Neighbouring blocks of `depth` columns, one for each warp, or 0 for a plain tile.
        held: Steps along the columns that are loaded into registers before the input is ready.
        convolves: Whether the kernel applies the convolutions too.
        prefetches: Whether the L2 cache is asked for the other steps meanwhile.
    """

    tokens: int
    rows: int
    depth: int
    slices: int = 0
    held: int = 0
    warps: int = 4
    stages: int = 1
    convolves: bool = False
    prefetches: bool = True


def projection_tile(gpu: GPU, tokens: int, outputs: int, inputs: int, matrices: int, item_size: int) -> Tile:
    """For `matrices` weights [outputs, inputs] that each program reads side by side."""
    width = max(power_of_two(inputs), 64)
    if tokens == 1:
        return _one_token_tile(inputs, width, matrices)
    blocks, enough = ceil_div(outputs, _MATMUL_ROWS), gpu.sms * 5 // 9
    is_cached = outputs * inputs * matrices * item_size <= _CACHED_BYTES
    block_tokens = max(power_of_two(tokens), 8)
    if (tokens <= 8 and is_cached) or (tokens <= 16 and blocks * matrices < enough):
        return _sliced_tile(block_tokens, inputs, width, matrices, item_size)
    if tokens > 32 and blocks < enough:  # too few programs, even if each reads two matrices
        block_tokens = 32
    while block_tokens > 8 and blocks * matrices * ceil_div(tokens, block_tokens) < enough:
        block_tokens //= 2
    # More programs than SMs should run two to an SM, or the last wave leaves many idle.
    room = min(200 if blocks * ceil_div(tokens, block_tokens) <= gpu.sms else 100, gpu.tile_kib - 8) * 1024
    column_bytes, depth = (_MATMUL_ROWS * matrices + block_tokens) * item_size, min(width, 256)
    while depth > 32 and 4 * depth * column_bytes > room:
        depth //= 2
    stages = min(room // (depth * column_bytes), 4 if depth == 256 or (matrices == 2 and tokens > 32) else 5)
    return Tile(block_tokens, _MATMUL_ROWS, depth, stages=stages, prefetches=is_cached)


def split_inputs(gpu: GPU, tokens: int, outputs: int, inputs: int, item_size: int) -> tuple[int, Tile] | None:
    """The inputs of each split and its tile, where programs that share out the tokens would reread a long weight."""
    splits = min(gpu.sms // ceil_div(outputs, _MATMUL_ROWS), _MOST_SPLITS)
    if tokens <= 32 or splits < 4 or inputs < 3072:
        return None
    return 128 * ceil_div(inputs, 128 * splits), Tile(64, _MATMUL_ROWS, 256 // item_size, stages=3)


def _one_token_tile(inputs: int, width: int, matrices: int) -> Tile:
    if width <= 1024:
        return Tile(1, min(4096 // width, 16) // matrices, width, held=1, warps=max(width // 512, 1), convolves=True)
    depth, rows = 1024 if width <= 4096 else 2048, 8 if width == 2048 else 4
    return Tile(1, rows // matrices, depth, held=min(ceil_div(inputs, depth), 4), warps=depth // 256, convolves=True)


def _sliced_tile(tokens: int, inputs: int, width: int, matrices: int, item_size: int) -> Tile:
    depth = min(width, 128 // item_size)
    is_short = width <= 1024 and (tokens == 8 or matrices == 1)  # so that a thread can hold more of the weights
    slices = min(width // depth, 4 if is_short else 8 if width <= 2048 else 16)
    held = min(ceil_div(inputs, slices * depth), 4 if is_short else 4 // matrices)
    return Tile(tokens, 16, depth, slices, held, warps=slices, convolves=tokens == 8)


def state_rows(numbers: int, keys: int, length: int) -> int:
    """The rows of `keys` numbers that one warp updates, if all states have `numbers`. No row's bits depend on it."""
    share = 1024 if numbers > 2**20 else 512 if length == 1 else 256
    return share // max(power_of_two(keys), 32)


def expand_tile(inputs: int) -> tuple[int, int, int]:
    """The rows and columns of an expert's first weights that a program multiplies at once, and its warps."""
    return 4, min(max(power_of_two(inputs), 16), 2048), 8


def contract_tile(inputs: int, top_k: int) -> tuple[int, int, int]:
    """Likewise for their last weights, of which a program reads `top_k` side by side."""
    return 4, min(max(power_of_two(inputs), 16), max(4096 // power_of_two(top_k), 16)), 8
