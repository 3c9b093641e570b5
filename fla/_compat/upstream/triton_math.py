"""Elementwise functions that other people's Triton kernels call. Each computes in float32."""

import triton
import triton.language as tl


@triton.jit
def exp(x):
    return tl.exp(x.to(tl.float32))


@triton.jit
def exp2(x):
    return tl.exp2(x.to(tl.float32))


@triton.jit
def log(x):
    return tl.log(x.to(tl.float32))


@triton.jit
def log2(x):
    return tl.log2(x.to(tl.float32))


@triton.jit
def softplus(x):
    x = x.to(tl.float32)
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1  # dividing by it undoes the rounding of the sum under the logarithm
    log1p = tl.where(rounded == 0, small, tl.log(1 + small) * small / tl.where(rounded == 0, 1.0, rounded))
    return tl.where(x < 0, 0.0, x) + log1p
