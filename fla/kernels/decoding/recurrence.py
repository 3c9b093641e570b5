"""The state update of the delta rules, GLA and Mamba-2 from their raw projections, in place in the pool."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chain import launch_chained
from fla.kernels.common.gates import NORM_EPS, softplus, write_strength
from fla.kernels.common.launch import ceil_div, power_of_two
from fla.kernels.decoding import tiles
from fla.kernels.decoding.updates import begin_update, end_update, slot_of


class Update(NamedTuple):
    """One layer's recurrence. Per-token tensors are [tokens, heads * channels], maybe with fewer heads than H.

    Attributes:
        gate: How `g` becomes a log decay. "softplus" and "bounded" (by `low`) are those of `gates.log_decay`.
            "logsigmoid" is max(logsigmoid(g) / `high`, `low`). "step" is Mamba-2's, with a step size between the two.
        by_channel: Whether `g` has a value for each key channel.
        beta: Makes it a delta rule with unit q and k, whose write strength is `beta_range` times the sigmoid of this.
        skip: [heads] or [heads * V], the factor with which v is added to the output.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    gate: str
    scale: float
    by_channel: bool = False
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    low: float = 0.0
    high: float = 0.0
    beta: Tensor | None = None
    beta_range: float = 1.0
    skip: Tensor | None = None


@triton.jit
def advance_kernel(
    pool, o, q, k, v, g, beta, A_log, dt_bias, skip, slots, accepted, q_stride, k_stride, v_stride, g_stride,
    beta_stride, scale, low, high,
    T: tl.constexpr, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    Q_GROUP: tl.constexpr, K_GROUP: tl.constexpr, V_GROUP: tl.constexpr, G_GROUP: tl.constexpr, GATE: tl.constexpr,
    BY_CHANNEL: tl.constexpr, BETA_RANGE: tl.constexpr, SKIP_WIDTH: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program owns BV rows of one head's state [V, K]. A `GROUP` is the heads that share one head of an input."""
    SLICES: tl.constexpr = (V + BV - 1) // BV
    sequence, head = (tl.program_id(0) // (SLICES * H)).to(tl.int64), tl.program_id(0) // SLICES % H
    row = tl.program_id(0) % SLICES * BV + tl.arange(0, BV)[:, None]
    # With one warp and loads of one width, the state and the vectors share a layout, and nothing needs shared memory.
    column = tl.max_contiguous(tl.arange(0, BK), max(min(BK // 32, 4), 1))[None, :]
    places = pool + (slot_of(slots, sequence) * H + head) * (V * K) + (row * K + column)
    state = tl.load(places, (row < V) & (column < K), 0, eviction_policy="evict_first").to(tl.float32)
    channel, has_decay = (head // G_GROUP * K + column, column < K) if BY_CHANNEL else (head // G_GROUP, head < H)
    rate = 1.0 if A_log is None else tl.exp(tl.load(A_log + head).to(tl.float32))
    bias = 0.0 if dt_bias is None else tl.load(dt_bias + channel, has_decay, 0).to(tl.float32)
    if skip is not None:
        passed = tl.load(skip + head * SKIP_WIDTH + row % SKIP_WIDTH).to(tl.float32)
    count = begin_update(accepted, sequence, T, CHAINED)

    # All tokens are loaded at once, so that their latencies overlap.
    loaded = ()  # type: tuple
    for index in tl.static_range(T):
        token = sequence * T + index
        loaded += ((
            tl.load(q + token * q_stride + head // Q_GROUP * K + column, column < K, 0),
            tl.load(k + token * k_stride + head // K_GROUP * K + column, column < K, 0),
            tl.load(v + token * v_stride + head // V_GROUP * V + row, row < V, 0),
            tl.load(g + token * g_stride + channel, has_decay, 0),
            0.0 if beta is None else tl.load(beta + token * beta_stride + head),
        ),)  # fmt: skip
    for index in tl.static_range(T):
        query, key, value, raw, strength = loaded[index]
        query, key, value, raw = query.to(tl.float32), key.to(tl.float32), value.to(tl.float32), raw.to(tl.float32)
        written = value
        if GATE == "logsigmoid":
            decay = tl.maximum(-softplus(-raw) / high, low)
        elif GATE == "step":
            step = tl.minimum(tl.maximum(softplus(raw + bias), low), high)
            decay, written = -rate * step, value * step
        elif GATE == "softplus":
            decay = -rate * softplus(raw + bias)
        else:
            decay = low * tl.sigmoid(rate * (raw + bias))
        new = state * tl.exp(decay)
        if beta is not None:
            query *= tl.rsqrt(tl.sum(query * query, 1, keep_dims=True) + NORM_EPS)
            key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + NORM_EPS)
            written = (value - tl.sum(new * key, 1, keep_dims=True)) * write_strength(strength, BETA_RANGE)[0]
        new += written * key
        if accepted is None:
            state, output = new, scale * tl.sum(new * query, 1, keep_dims=True)
            if skip is not None:
                output += passed * value
            tl.store(o + ((sequence * T + index) * H + head) * V + row, output, row < V)
        else:
            state = tl.where(index < count, new, state)
    end_update(places, state, (row < V) & (column < K), accepted, T, CHAINED)


def advance(x: Update, pool: Tensor, slots: Tensor | None, length: int, accepted: Tensor | None = None) -> Tensor:
    """Returns the output [N * length, H * V]. `pool` [slots, H, V, K] advances only if `length` is 1.

    With `accepted` [N] the output is empty, and the pool advances by that many tokens.
    """
    (_, heads, values, keys), sequences = pool.shape, len(x.q) // length
    o = x.v.new_empty(len(x.v) if accepted is None else 0, heads * values)
    rows = tiles.state_rows(sequences * heads * values * keys, keys, length)
    strides = (0 if t is None else t.stride(0) for t in (x.q, x.k, x.v, x.g, x.beta))
    launch_chained(
        advance_kernel, sequences * heads * ceil_div(values, rows), pool, o if accepted is None else None, x.q, x.k,
        x.v, x.g, x.beta, x.A_log, x.dt_bias, x.skip, slots, accepted, *strides, float(x.scale), float(x.low),
        float(x.high), T=length, H=heads, K=keys, V=values, BK=power_of_two(keys), BV=rows,
        Q_GROUP=heads * keys // x.q.shape[1], K_GROUP=heads * keys // x.k.shape[1],
        V_GROUP=heads * values // x.v.shape[1], G_GROUP=heads * (keys if x.by_channel else 1) // x.g.shape[1],
        GATE=x.gate, BY_CHANNEL=x.by_channel, BETA_RANGE=x.beta_range,
        SKIP_WIDTH=0 if x.skip is None else x.skip.numel() // heads, num_warps=1,
    )  # fmt: skip
    return o
