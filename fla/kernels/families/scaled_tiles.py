"""float16 tiles with float32 sizes: three bits more than bfloat16, and its range.

Gated KalmaNet needs them. Its solution is up to 1 / ridge times longer along the directions that no key has, so
rounding it, or anything that it meets, leaks that part into the result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import CHUNK
from fla.kernels.recurrence.portable.tiles import inside, load_tokens, matmul, store_tokens

TINY = tl.constexpr(2.0**-120)  # the least size, whose reciprocal is finite


def allocate_rows(like: Tensor) -> tuple[Tensor, Tensor]:
    """Rows [B, T, H, K] and their sizes [B, T, H]."""
    return like.new_empty(like.shape, dtype=torch.float16), like.new_empty(like.shape[:3], dtype=torch.float32)


@triton.jit
def shrink_rows(x):
    """Returns the rows in float16, and their sizes. Those are powers of two, so bfloat16 is not rounded again."""
    x = x.to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(x), 1), TINY)
    size = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return (x * (1 / size)[:, None]).to(tl.float16), size


@triton.jit
def load_sizes(sizes, head, tokens, H: tl.constexpr):
    token = tl.arange(0, CHUNK)
    return tl.load(sizes + head + token * H, token < tokens, 0)


@triton.jit
def store_sizes(sizes, size, head, tokens, H: tl.constexpr):
    token = tl.arange(0, CHUNK)
    tl.store(sizes + head + token * H, size, token < tokens)


@triton.jit
def load_scaled(rows, sizes, head, tokens, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr):
    return load_tokens(rows + head * K, tokens, 0, H, K, CHUNK, BK), load_sizes(sizes, head, tokens, H)


@triton.jit
def load_wide(rows, sizes, head, tokens, column, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr):
    """The rows in float32. Without `sizes` they are a plain tensor."""
    tile = load_tokens(rows + head * K, tokens, column, H, K, CHUNK, BK).to(tl.float32)
    if sizes is not None:
        tile *= load_sizes(sizes, head, tokens, H)[:, None]
    return tile


@triton.jit
def store_wide(rows, sizes, tile, head, tokens, H: tl.constexpr, K: tl.constexpr):
    """The reverse of `load_wide`."""
    if sizes is None:
        store_tokens(rows + head * K, tile, tokens, 0, H, K)
    else:
        shrunk, size = shrink_rows(tile)
        store_tokens(rows + head * K, shrunk, tokens, 0, H, K)
        store_sizes(sizes, size, head, tokens, H)


@triton.jit
def add_matmul(rows, size, weights, values):
    """size rows + weights values, for float32 weights of any magnitude and float16 values."""
    unit = tl.maximum(tl.maximum(tl.max(tl.abs(weights), 1), tl.abs(size) * 2.0**-60), TINY)
    return matmul(weights * (1 / unit)[:, None], values, rows * (size / unit)[:, None], "fp16") * unit[:, None]


@triton.jit
def state_block(base, index, row, column, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr):
    """Pointers and mask for a block of matrix `index` in a stack of K x V matrices."""
    rows, columns = row + tl.arange(0, BK)[:, None], column + tl.arange(0, BV)[None, :]
    return base + index.to(tl.int64) * (K * V) + (rows * V + columns), inside(rows, K, BK) & inside(columns, V, BV)


@triton.jit
def load_block(base, index, row, column, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr):
    if base is None:
        return tl.zeros([BK, BV], tl.float32)
    else:
        pointers, mask = state_block(base, index, row, column, K, V, BK, BV)
        return tl.load(pointers, mask, 0)


@triton.jit
def store_block(base, index, block, column, K: tl.constexpr, V: tl.constexpr):
    pointers, mask = state_block(base, index, 0, column, K, V, block.shape[0], block.shape[1])
    tl.store(pointers, block, mask)


@triton.jit
def state_size(sizes, cell, column, V: tl.constexpr, BV: tl.constexpr):
    """A pointer. Each BV columns of a chunk's state have one size."""
    return sizes + cell * ((V + BV - 1) // BV) + column // BV


@triton.jit
def store_state(states, sizes, cell, state, column, K: tl.constexpr, V: tl.constexpr, BY_NORM: tl.constexpr):
    """Its size is its largest entry, or `BY_NORM` its Frobenius norm."""
    size = tl.sqrt(tl.sum(tl.sum(state * state, 1))) if BY_NORM else tl.max(tl.max(tl.abs(state), 1))
    tl.store(state_size(sizes, cell, column, V, state.shape[1]), size)
    store_block(states, cell, state * (1 / tl.maximum(size, TINY)), column, K, V)
