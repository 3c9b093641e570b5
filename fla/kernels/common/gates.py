"""The activations that turn a layer's raw projections into a log decay and a write strength."""

import triton
import triton.language as tl

from fla.kernels import args

NORM_EPS = tl.constexpr(args.NORM_EPS)
DECAY_FLOOR = tl.constexpr(args.DECAY_FLOOR)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def softplus(x):
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    # The quotient undoes the rounding of 1 + small, which would cost a slow decay most of its digits.
    tail = tl.where(rounded == 1, small, tl.log(rounded) * small / tl.maximum(rounded - 1, 1e-10))
    return tl.maximum(x, 0) + tail


@triton.jit
def log_decay(x, A_log, dt_bias, head, bias_index, lower_bound, GATE: tl.constexpr):
    """Returns the log decay, and its derivatives by `x` and by `A_log`."""
    decay = x.to(tl.float32)
    by_x = 1.0
    by_rate = 0.0
    if GATE != "given":
        if dt_bias is not None:
            decay += tl.load(dt_bias + bias_index).to(tl.float32)
        rate = 1.0
        if A_log is not None:
            rate = tl.exp(tl.load(A_log + head).to(tl.float32))
        if GATE == "softplus":
            by_x = -rate * tl.sigmoid(decay)
            decay = -rate * softplus(decay)
            by_rate = decay
        else:
            by_x = lower_bound * rate * tl.sigmoid(rate * decay) * tl.sigmoid(-rate * decay)
            by_rate = by_x * decay
            decay = lower_bound * tl.sigmoid(rate * decay)
    floored = decay < DECAY_FLOOR
    return tl.where(floored, DECAY_FLOOR, decay), tl.where(floored, 0, by_x), tl.where(floored, 0, by_rate)


@triton.jit
def write_strength(x, RANGE: tl.constexpr):
    """Returns beta and its derivative by `x`."""
    beta = x.to(tl.float32)
    slope = 1.0
    if RANGE != 0:
        slope = RANGE * tl.sigmoid(beta) * tl.sigmoid(-beta)
        beta = RANGE * tl.sigmoid(beta)
    return beta, slope
