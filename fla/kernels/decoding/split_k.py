"""A projection with few outputs and many inputs, split along its inputs so that all SMs share the weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chain import launch_chained, wait_for_inputs
from fla.kernels.common.launch import ceil_div
from fla.kernels.decoding.projection import Part, project
from fla.kernels.decoding.tiles import Tile

_BLOCK = 512


@triton.jit
def add_splits_kernel(
    y, sums, sums_stride, split_stride, residual, scale, D: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (D + BLOCK - 1) // BLOCK
    token, column = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(CHAINED)
    total = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + token * sums_stride + split * split_stride + column, column < D, 0)
    if residual is not None:
        total = tl.load(residual + token * D + column, column < D, 0) + scale * total
    tl.store(y + token * D + column, total, column < D)


def project_in_splits(part: Part, depth: int, tile: Tile, residual: Tensor | None, scale: float) -> Tensor:
    """`project` for one plain part with more than `depth` inputs. Each split takes `depth` of them."""
    x, outputs = part.x, part.outputs
    pieces = zip(x.split(depth, 1), part.weight[:, None].split(depth, 2), strict=True)  # a row is a block of its own
    first, *others = (Part(*piece) for piece in pieces)
    sums = project([first._replace(bias=part.bias), *others], tile, dtype=torch.float32)
    y, split_stride = x.new_empty(len(x), outputs), sums[1].storage_offset() - sums[0].storage_offset()
    launch_chained(
        add_splits_kernel, len(x) * ceil_div(outputs, _BLOCK), y, sums[0], sums[0].stride(0), split_stride, residual,
        float(scale), D=outputs, SPLITS=len(sums), BLOCK=_BLOCK, num_warps=4,
    )  # fmt: skip
    return y
