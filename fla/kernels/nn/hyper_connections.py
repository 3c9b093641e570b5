"""Reads and writes of a token's N residual streams. A program takes one token, so that each stream is read once."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import all_dense
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.rowwise import load_float

BLOCK = 512  # channels


def _launch(kernel: Any, x: Tensor, *args: Tensor | None, whole_rows: bool) -> None:
    """Each thread takes 8 channels of every stream, so that sums over the streams stay in its registers."""
    streams, width = x.shape[-2:]
    block = min(power_of_two(width), BLOCK)
    programs = x.numel() // (streams * width) * (1 if whole_rows else ceil_div(width, block))
    sizes = {"N": streams, "D": width, "BN": power_of_two(streams), "BD": block}
    launch(kernel, programs, *all_dense(x, *args), **sizes, num_warps=max(1, block // 256))


def pre(x: Tensor, weights: Tensor, y: Tensor) -> None:
    _launch(read_streams, x, weights, y, whole_rows=False)


def pre_backward(dy: Tensor, x: Tensor, weights: Tensor, dx: Tensor, d_weights: Tensor) -> None:
    _launch(read_streams_backward, x, weights, dy, dx, d_weights, whole_rows=True)


def post(x: Tensor, branch: Tensor, weights: Tensor, mixing: Tensor | None, y: Tensor) -> None:
    _launch(write_streams, x, branch, weights, mixing, y, whole_rows=False)


def post_backward(dy: Tensor, x: Tensor | None, branch: Tensor, *rest: Tensor | None) -> None:
    _launch(write_streams_backward, dy, x, branch, *rest, whole_rows=True)


@triton.jit
def stream_tile(token, first, N: tl.constexpr, D: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr):
    """The streams [BN, 1] and channels [1, BD] of a tile, with its offsets and mask."""
    stream, channel = tl.arange(0, BN)[:, None], first + tl.arange(0, BD)[None, :]
    return stream, channel, token * (N * D) + (stream * D + channel), (stream < N) & (channel < D)


@triton.jit
def read_streams(x, weights, y, N: tl.constexpr, D: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr):
    token, first = (tl.program_id(0) // tl.cdiv(D, BD)).to(tl.int64), tl.program_id(0) % tl.cdiv(D, BD) * BD
    stream, channel, offsets, mask = stream_tile(token, first, N, D, BN, BD)
    weighted = load_float(x + offsets, mask) * load_float(weights + token * N + stream, stream < N)
    tl.store(y + token * D + channel, tl.sum(weighted, 0, keep_dims=True), channel < D)


@triton.jit
def read_streams_backward(
    x, weights, dy, dx, d_weights, N: tl.constexpr, D: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr
):
    token, streams = tl.program_id(0).to(tl.int64), tl.arange(0, BN)
    weight, products = load_float(weights + token * N + streams, streams < N), tl.zeros([BN, BD], tl.float32)
    for first in range(0, D, BD):
        _, channel, offsets, mask = stream_tile(token, first, N, D, BN, BD)
        gradient = load_float(dy + token * D + channel, channel < D)
        products += load_float(x + offsets, mask) * gradient
        tl.store(dx + offsets, weight[:, None] * gradient, mask)
    tl.store(d_weights + token * N + streams, tl.sum(products, 1), streams < N)


@triton.jit
def write_streams(x, branch, weights, mixing, y, N: tl.constexpr, D: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr):
    token, first = (tl.program_id(0) // tl.cdiv(D, BD)).to(tl.int64), tl.program_id(0) % tl.cdiv(D, BD) * BD
    stream, channel, offsets, mask = stream_tile(token, first, N, D, BN, BD)
    total = load_float(weights + token * N + stream, stream < N) * load_float(branch + token * D + channel, channel < D)
    if mixing is None:
        total += load_float(x + offsets, mask)
    else:
        for source in tl.static_range(N):
            shares = load_float(mixing + (token * N + stream) * N + source, stream < N)
            total += shares * load_float(x + (token * N + source) * D + channel, channel < D)
    tl.store(y + offsets, total, mask)


@triton.jit
def write_streams_backward(
    dy, x, branch, weights, mixing, dx, d_branch, d_weights, d_mixing, N: tl.constexpr, D: tl.constexpr,
    BN: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """Without `mixing`, the gradient of x is `dy` itself."""
    token, rows, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BN)[:, None], tl.arange(0, BN)[None, :]
    weight = load_float(weights + token * N + rows, rows < N)
    by_weight, by_share = tl.zeros([BN, 1], tl.float32), tl.zeros([BN, BN], tl.float32)
    for first in range(0, D, BD):
        stream, channel, offsets, mask = stream_tile(token, first, N, D, BN, BD)
        gradient = load_float(dy + offsets, mask)
        by_weight += tl.sum(gradient * load_float(branch + token * D + channel, channel < D), 1, keep_dims=True)
        if mixing is not None:
            # All loads come before the stores, which they could not pass.
            sources = (load_float(x + token * N * D + channel, channel < D),)
            for source in tl.static_range(1, N):
                sources += (load_float(x + (token * N + source) * D + channel, channel < D),)  # type: ignore[assignment]
            for source in tl.static_range(N):
                shares = load_float(mixing + (token * N + stream) * N + source, stream < N)
                row = (token * N + source) * D + channel
                tl.store(dx + row, tl.sum(shares * gradient, 0, keep_dims=True), channel < D)
                by_share += tl.where(columns == source, tl.sum(gradient * sources[source], 1, keep_dims=True), 0)
        tl.store(d_branch + token * D + channel, tl.sum(weight * gradient, 0, keep_dims=True), channel < D)
    tl.store(d_weights + token * N + rows, by_weight, rows < N)
    if mixing is not None:
        tl.store(d_mixing + (token * N + rows) * N + columns, by_share, (rows < N) & (columns < N))
