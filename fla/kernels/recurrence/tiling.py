"""Tile rules: every launch setting follows from the shapes and the GPU, so nothing is tuned at run time.

The records are dicts, since each is passed to a launch as keywords.
"""

from functools import cache
from typing import NamedTuple, TypedDict

import torch

from fla.kernels.common.launch import ceil_div, power_of_two
from fla.utils import hardware

ROW_MULTIPLE = 8  # rows move 16 bytes at a time; Triton also miscompiles odd 16-bit rows on Hopper


class Sizes(TypedDict):
    """The compile-time arguments that all kernels share."""

    H: int
    HV: int
    K: int
    V: int
    CHUNK: int


class Tiles(TypedDict):
    PRECISION: str
    BK: int
    num_warps: int
    num_stages: int


class PrepareTiles(Tiles):
    COLUMNS: int
    ERASE: bool
    WRITES: int


class ScanTiles(Tiles):
    BV: int
    STAGES: int
    ERASE: bool


class GradientTiles(Tiles):
    BV: int
    WRITES: int


class Shape(NamedTuple):
    """All of a call that is compiled into its kernels' tiles."""

    dtype: torch.dtype
    heads: int
    value_heads: int
    key_size: int
    value_size: int
    erase: bool  # the delta rule, as opposed to an additive update
    by_channel: bool  # a decay for each key channel
    probe: bool = False  # the state is read with a key of its own
    writes: int = 1  # 2 for the low-rank update


class Tiling(NamedTuple):
    operand: torch.dtype  # of the workspaces, which feed the tensor cores
    may_split: bool  # whether a sequence may be cut into segments
    rows: int  # V, as the workspaces pad it
    key_parts: int  # the tiles of `keys` that cover K
    sizes: Sizes
    prepare: PrepareTiles
    prepare_registers: int | None  # a limit for each thread
    scan: ScanTiles
    pairs: GradientTiles
    keys: GradientTiles

    def matrix_size(self, rows: int, columns: int) -> int:
        """In a workspace. In float16 that takes one more column (see `portable/operands.py`)."""
        return rows * (columns + (self.operand == torch.float16))


class ChunkRule(NamedTuple):
    """The first rule of a precision that a GPU has the memory for applies."""

    least_kib: int
    stages: int
    chunk: int
    wide_chunk: int  # for keys of more than 128


_EXACT_RULES = (ChunkRule(96, stages=1, chunk=32, wide_chunk=32), ChunkRule(0, stages=1, chunk=32, wide_chunk=16))
_FAST_RULES = (
    ChunkRule(200, stages=3, chunk=64, wide_chunk=64),
    ChunkRule(160, stages=2, chunk=64, wide_chunk=64),
    ChunkRule(96, stages=2, chunk=64, wide_chunk=32),
    ChunkRule(0, stages=1, chunk=64, wide_chunk=32),
)
CHUNK_RULES = {
    "bf16": _FAST_RULES,
    "scaled": _FAST_RULES,
    "bf16x3": (ChunkRule(200, stages=1, chunk=64, wide_chunk=32), *_EXACT_RULES),
    "tf32x3": _EXACT_RULES,
    "ieee": _EXACT_RULES,
}


def matmul_precision(gpu: hardware.GPU, dtype: torch.dtype, may_scale: bool = False) -> str:
    if dtype == torch.bfloat16:
        return "bf16"
    if 0 < gpu.arch < 80:  # its tensor cores take neither bfloat16 nor TF32
        return "ieee"
    if dtype == torch.float16:
        # It cannot hold a state's range. So each operand is scaled into it, or else a matmul is three in bfloat16.
        return "scaled" if may_scale else "bf16x3"
    return "tf32x3" if gpu.arch else "ieee"


@cache
def tiling(gpu: hardware.GPU, shape: Shape) -> Tiling:
    keys, values = (ceil_div(size, ROW_MULTIPLE) * ROW_MULTIPLE for size in (shape.key_size, shape.value_size))
    width, kib = max(64, power_of_two(keys)), gpu.tile_kib
    precision = matmul_precision(gpu, shape.dtype, may_scale=not (shape.by_channel or shape.probe))
    fast = precision in ("bf16", "scaled")
    roomy = fast and kib >= 200
    rule = next(rule for rule in CHUNK_RULES[precision] if kib >= rule.least_kib)
    chunk = rule.chunk if width <= 128 else rule.wide_chunk
    if width > 128 and (shape.by_channel or shape.probe):  # these bring more tiles
        chunk = min(chunk, 32)
    rows = max(chunk, 32)

    if roomy:
        gram_width = min(width, 128)
    else:
        gram_width = chunk if fast else min(chunk, 32)
    prepare = PrepareTiles(
        PRECISION=precision,
        BK=chunk if shape.by_channel else gram_width,
        COLUMNS=width,
        ERASE=shape.erase,
        WRITES=shape.writes,
        num_warps=4,
        num_stages=rule.stages,
    )
    pairs = GradientTiles(
        PRECISION=precision,
        BK=gram_width,
        BV=rows if fast else 32,
        WRITES=shape.writes,
        num_warps=4,
        num_stages=rule.stages,
    )
    key_tiles = pairs.copy()
    if roomy and width == 128 and not shape.by_channel:  # whole rows need no second pass for the norm
        key_tiles.update({"BK": 128, "num_warps": 8, "num_stages": 3})
    else:
        key_tiles.update({"BK": chunk, "num_stages": min(rule.stages, 2)})
    scan = ScanTiles(
        PRECISION=precision,
        BK=width,
        BV=rows,
        STAGES=rule.stages,
        ERASE=shape.erase,
        num_warps=4,
        num_stages=rule.stages,
    )
    if fast:
        _fit_scan(scan, shape, chunk, kib)
    elif width > 128 and 0 < gpu.arch < 80:  # without tensor cores, the state passes through shared memory too
        scan["BV"] = 16
    row_block = max(scan["BV"], rows)
    three_to_an_sm = fast and shape.erase and not shape.by_channel and gpu.arch == 90
    return Tiling(
        operand=shape.dtype if fast else torch.float32,
        may_split=fast and width <= 128 and kib >= 96,
        rows=ceil_div(values, row_block) * row_block,
        key_parts=ceil_div(keys, key_tiles["BK"]),
        sizes=Sizes(H=shape.heads, HV=shape.value_heads, K=keys, V=values, CHUNK=chunk),
        prepare=prepare,
        prepare_registers=168 if three_to_an_sm else None,
        scan=scan,
        pairs=pairs,
        keys=key_tiles,
    )


def _fit_scan(scan: ScanTiles, shape: Shape, chunk: int, kib: int) -> None:
    """Adjusts a 16-bit scan's warps and stages to the tiles that it loads."""
    width, probe = scan["BK"], shape.probe or (shape.erase and shape.by_channel)
    if kib >= 200 and chunk == 64 and (width > 128 or (probe and width == 128 and shape.writes == 1)):
        # Three stages do not fit, and two overlap nothing unless eight warps share them.
        scan.update({"BV": 128, "STAGES": 2, "num_warps": 8})
    elif kib >= 200 and not shape.erase and not shape.by_channel and shape.value_size > 64:
        scan.update({"BV": 128, "num_warps": 8})  # each program makes its own q k^T, so fewer are better
    elif kib >= 200 and scan["PRECISION"] == "scaled" and shape.value_size > 64:
        scan.update({"BV": 128, "num_warps": 8})  # four warps scale their operands while the other four multiply
    if probe or shape.writes == 2:
        stage_kib = chunk * ((1 + probe + shape.writes) * width + scan["BV"] + 2 * shape.writes * chunk) * 2 // 1024
        scan["STAGES"] = scan["num_stages"] = max(1, min(scan["STAGES"], (kib - 10) // stage_kib))
