"""The activation of a gate per channel, of which each thread takes up to 64 a chunk.

With the library's logarithm and divisions, `log_decay` would be a third of these kernels' instructions.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.kernels.common.gates import DECAY_FLOOR, LOG2_E

SERIES_TERMS = gl.constexpr(6)  # the rest is below float32's rounding


@gluon.jit
def reciprocal(x):
    """Of a positive number that needs none of a division's range checks."""
    root = gl.rsqrt(x)
    return root * root


@gluon.jit
def log_one_plus(x):
    """For x from 0 to 1, as 2 artanh(x / (2 + x))."""
    ratio, series = x * reciprocal(2 + x), 2 / (2 * SERIES_TERMS - 1)
    for term in gl.static_range(SERIES_TERMS - 2, -1, -1):
        series = series * (ratio * ratio) + 2 / (2 * term + 1)
    return ratio * series


@gluon.jit
def channel_log_decay(raw, settings, head, bias_index, GATE: gl.constexpr):
    """As `log_decay`, to float32's rounding."""
    A_log, dt_bias, lower_bound = settings
    decay, by_x, by_rate = raw.to(gl.float32), 1.0, 0.0
    if GATE != "given":
        x = decay if dt_bias is None else decay + gl.load(dt_bias + bias_index).to(gl.float32)
        rate = 1.0 if A_log is None else gl.exp2(gl.load(A_log + head).to(gl.float32) * LOG2_E)
        small = gl.exp2(gl.abs(x) * (-LOG2_E if GATE == "softplus" else -LOG2_E * rate))
        larger = reciprocal(1 + small)  # of the sigmoids of x and -x
        sigmoid = gl.where(x < 0, small * larger, larger)
        if GATE == "softplus":
            decay = -rate * (gl.maximum(x, 0.0) + log_one_plus(small))
            by_x, by_rate = -rate * sigmoid, decay
        else:
            decay, by_x = lower_bound * sigmoid, lower_bound * rate * (small * larger) * larger
            by_rate = by_x * x
    floored = decay < DECAY_FLOOR
    return gl.where(floored, DECAY_FLOOR, decay), gl.where(floored, 0.0, by_x), gl.where(floored, 0.0, by_rate)
