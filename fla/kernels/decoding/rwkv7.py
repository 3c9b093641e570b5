"""RWKV-7's token shift, and its state update with everything between the projections."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chain import launch_chained
from fla.kernels.common.gates import NORM_EPS
from fla.kernels.common.launch import power_of_two
from fla.kernels.decoding.norm import Norm, finish_norm, load_gain, standardize
from fla.kernels.decoding.updates import begin_update, end_update, slot_of

_FASTEST_DECAY = tl.constexpr(-0.6065306597126334)  # -exp(-1/2)


@triton.jit
def shift_kernel(
    pool, y, x, shares, weight, bias, slots, accepted, x_stride, eps, T: tl.constexpr, D: tl.constexpr,
    BD: tl.constexpr, NORM: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    sequence, column = tl.program_id(0).to(tl.int64), tl.arange(0, BD)
    mask, state = column < D, pool + slot_of(slots, sequence) * D + column
    previous, gain = tl.load(state, mask, 0).to(tl.float32), load_gain(weight, column, NORM, D)
    loaded = ()  # type: tuple
    for part in tl.static_range(len(shares)):
        loaded += (tl.load(shares[part] + column, mask, 0),)
    for index in range(begin_update(accepted, sequence, T, CHAINED)):
        token = sequence * T + index
        row = standardize(tl.load(x + token * x_stride + column, mask, 0).to(tl.float32), mask, eps, D, NORM)
        row = finish_norm(row, gain, bias, None, column, mask, D, "").to(x.dtype.element_ty).to(tl.float32)
        if accepted is None:
            for each in tl.static_range(len(shares)):
                tl.store(y + (token * len(shares) + each) * D + column, row + (previous - row) * loaded[each], mask)
        previous = row
    end_update(state, previous, mask, accepted, T, CHAINED)


def shift(
    x: Tensor,
    norm: Norm,
    shares: Sequence[Tensor],
    pool: Tensor,
    slots: Tensor | None,
    length: int,
    accepted: Tensor | None = None,
) -> Sequence[Tensor]:
    """Normalises `x` [N * length, D], and blends in each of `shares` [D] of the token before.

    `pool` [slots, D] advances only if `length` is 1, or else by `accepted` [N] tokens, with empty outputs.
    """
    tokens, width = x.shape
    y, block = x.new_empty(tokens if accepted is None else 0, len(shares), width), power_of_two(width)
    launch_chained(
        shift_kernel, tokens // length, pool, y if accepted is None else None, x, tuple(shares), norm.weight, norm.bias,
        slots, accepted, x.stride(0), float(norm.eps), T=length, D=width, BD=block, NORM=norm.kind,
        num_warps=min(max(block // 256, 1), 16),
    )  # fmt: skip
    return y.unbind(1)


class Projections(NamedTuple):
    """Each [tokens, heads * channels], before any activation. The first layer has neither of the last two."""

    r: Tensor
    w: Tensor
    k: Tensor
    v: Tensor
    rate: Tensor
    gate: Tensor
    v_first: Tensor | None
    v_share: Tensor | None


class Weights(NamedTuple):
    """A layer's own parameters, and its output norm over each head."""

    k_k: Tensor
    k_a: Tensor
    r_k: Tensor
    norm: Norm
    has_eps_under_root: bool  # in the norm of the erased key


@triton.jit
def _load(x, STRIDE: tl.constexpr, token, channel, mask):
    return tl.load(x + token * STRIDE + channel, mask, 0).to(tl.float32)


@triton.jit
def rwkv7_kernel(
    pool, o, r, w, k, v, rate, gate, v_first, v_share, k_k, k_a, r_k, weight, bias, slots, accepted, eps,
    STRIDES: tl.constexpr, T: tl.constexpr, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr,
    BV: tl.constexpr, EPS_UNDER_ROOT: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program owns one head's state [K, V]."""
    sequence, head = (tl.program_id(0) // H).to(tl.int64), tl.program_id(0) % H
    row, column = tl.arange(0, BK)[:, None], tl.arange(0, BV)[None, :]
    is_key, is_value, keys, values = row < K, column < V, head * K + row, head * V + column
    places = pool + (slot_of(slots, sequence) * H + head) * (K * V) + (row * V + column)
    state = tl.load(places, is_key & is_value, 0).to(tl.float32)
    erased_share, rate_share = _load(k_k, 0, 0, keys, is_key), _load(k_a, 0, 0, keys, is_key)
    bonus_share, gain = _load(r_k, 0, 0, keys, is_key), load_gain(weight, values, "layer", H * V)
    for index in range(begin_update(accepted, sequence, T, CHAINED)):
        token = sequence * T + index
        query, decay = _load(r, STRIDES[0], token, keys, is_key), _load(w, STRIDES[1], token, keys, is_key)
        key, value = _load(k, STRIDES[2], token, keys, is_key), _load(v, STRIDES[3], token, values, is_value)
        strength = tl.sigmoid(_load(rate, STRIDES[4], token, keys, is_key))
        opening = _load(gate, STRIDES[5], token, values, is_value)
        if v_first is not None:
            share = tl.sigmoid(_load(v_share, STRIDES[7], token, values, is_value))
            value += share * (_load(v_first, STRIDES[6], token, values, is_value) - value)
        erased = key * erased_share
        square = tl.sum(erased * erased)
        erased *= tl.rsqrt(square + NORM_EPS if EPS_UNDER_ROOT else tl.maximum(square, 1e-24))
        key += key * (strength - 1) * rate_share
        read = tl.sum(state * erased, 0, keep_dims=True)
        state = state * tl.exp(tl.sigmoid(decay) * _FASTEST_DECAY) - erased * strength * read + key * value
        if accepted is None:
            y = standardize(tl.sum(state * query, 0, keep_dims=True), is_value, eps, V, "layer")
            y = finish_norm(y, gain, bias, None, values, is_value, H * V, "")
            tl.store(o + token * (H * V) + values, (y + tl.sum(query * key * bonus_share) * value) * opening, is_value)
    end_update(places, state, is_key & is_value, accepted, T, CHAINED)


def advance(
    x: Projections, own: Weights, pool: Tensor, slots: Tensor | None, length: int, accepted: Tensor | None = None
) -> Tensor:
    """Returns the input of the output projection. `pool` [slots, H, K, V] advances as in `shift`."""
    _, heads, keys, values = pool.shape
    o = x.v.new_empty(len(x.v) if accepted is None else 0, heads * values)
    rows, columns = power_of_two(keys), power_of_two(values)
    launch_chained(
        rwkv7_kernel, len(x.r) // length * heads, pool, o if accepted is None else None, *x, own.k_k, own.k_a, own.r_k,
        own.norm.weight, own.norm.bias, slots, accepted, float(own.norm.eps),
        STRIDES=tuple(0 if t is None else t.stride(0) for t in x), T=length, H=heads, K=keys, V=values, BK=rows,
        BV=columns, EPS_UNDER_ROOT=own.has_eps_under_root, num_warps=min(max(rows * columns // 1024, 1), 16),
    )  # fmt: skip
    return o
