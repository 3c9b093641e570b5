"""The scans of `ttt` and `titans`, whose error is the gradient of a loss behind a layer norm. A chunk is one block.

The norm couples all channels, so a program takes a whole head. Its tiles are transposed, with channels as rows: a block
is too short for the rows of a matmul, and the state can then stay in registers as the left operand. The chain from one
block to the next is what takes the time, so each block's inputs are loaded while the block before it is computed.
The norm is over SIZE channels, which zeros pad to K.
"""

import triton
import triton.language as tl

from fla.kernels.common.chunk_decay import RUNTIME
from fla.kernels.common.varlen import locate_sequence
from fla.kernels.families.online.factors import READ, WRITE, factor_row, load_carries, load_factors
from fla.kernels.recurrence.portable.tiles import inside, load_rows, matmul, store_rows


@triton.jit
def column_tile(base, head, tokens, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, CHUNK: tl.constexpr):
    """Pointers and mask [BK, CHUNK], with a column for each token."""
    channel, token = tl.arange(0, BK)[:, None], tl.arange(0, CHUNK)[None, :]
    return base + head * K + (token * (H * K) + channel), (token < tokens) & inside(channel, K, BK)


@triton.jit
def load_columns(base, head, tokens, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, CHUNK: tl.constexpr):
    pointers, mask = column_tile(base, head, tokens, H, K, BK, CHUNK)
    return tl.load(pointers, mask, 0)


@triton.jit
def store_columns(base, tile, head, tokens, H: tl.constexpr, K: tl.constexpr):
    pointers, mask = column_tile(base, head, tokens, H, K, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile.to(base.dtype.element_ty), mask)


@triton.jit
def load_channels(base, index, K: tl.constexpr, BK: tl.constexpr):
    channel = tl.arange(0, BK)
    return tl.load(base + index.to(tl.int64) * K + channel, inside(channel, K, BK), 0).to(tl.float32)


@triton.jit
def store_channels(base, index, vector, K: tl.constexpr):
    channel = tl.arange(0, vector.shape[0])
    tl.store(base + index.to(tl.int64) * K + channel, vector, inside(channel, K, vector.shape[0]))


@triton.jit
def load_states(S, second, owner, K: tl.constexpr, BK: tl.constexpr, RULE: tl.constexpr):
    """S transposed, and the bias or U transposed."""
    state = load_rows(S, owner, 0, K, K, BK, BK, False)
    if RULE == "ttt":
        return state, load_channels(second, owner, K, BK)
    else:
        return state, load_rows(second, owner, 0, K, K, BK, BK, False)


@triton.jit
def store_states(S, second, owner, state, other, K: tl.constexpr, RULE: tl.constexpr):
    store_rows(S, owner, state, 0, K, K, False)
    if RULE == "ttt":
        store_channels(second, owner, other, K)
    else:
        store_rows(second, owner, other, 0, K, K, False)


@triton.jit
def keep_states(states, cell, S, U, K: tl.constexpr, RULE: tl.constexpr):
    """For the kernels that work on one chunk."""
    if RULE == "ttt":
        store_rows(states, cell, S, 0, K, K)
    else:
        store_rows(states, 2 * cell, S, 0, K, K)
        store_rows(states, 2 * cell + 1, U, 0, K, K)


@triton.jit
def mean(x, SIZE: tl.constexpr):
    return tl.sum(x, 0) * (1 / SIZE)


@triton.jit
def real_channels(x, SIZE: tl.constexpr):
    return tl.where(inside(tl.arange(0, x.shape[0])[:, None], SIZE, x.shape[0]), x, 0)


@triton.jit
def standardize(y, eps, SIZE: tl.constexpr):
    """The layer norm before its weight and bias, and 1 over the standard deviation."""
    centred = real_channels(y - mean(y, SIZE)[None, :], SIZE)
    inverse = tl.rsqrt(mean(centred * centred, SIZE) + eps)
    return centred * inverse[None, :], inverse


@triton.jit
def through_norm(d_unit, along_unit, unit, inverse, SIZE: tl.constexpr):
    """The gradient of `standardize`, where `along_unit` is the mean of `d_unit * unit`."""
    return real_channels((d_unit - mean(d_unit, SIZE)[None, :] - unit * along_unit[None, :]) * inverse[None, :], SIZE)


@triton.jit
def feedback_matmul(a, b, total, RULE: tl.constexpr, PRECISION: tl.constexpr):
    """A matmul on the way from one block's state to the next. For `titans`, `a` enters as two terms of bfloat16.

    The norm divides a step by the state's spread. Once decay has shrunk that, steps overshoot and amplify any rounding.
    """
    total = matmul(a, b, total, PRECISION)
    if RULE == "titans" and PRECISION == "bf16":
        total = matmul(a - a.to(tl.bfloat16).to(tl.float32), b, total, PRECISION)
    return total


@triton.jit
def locate_block(block, owner, start, tokens, slot, H: tl.constexpr, SPAN: tl.constexpr):
    """The block's cell, its first token and head among all [tokens, H], and its tokens: none outside the sequence."""
    count = tl.where(block >= 0, tl.minimum(tokens - block * SPAN, SPAN), 0)
    return (slot + block) * H + owner % H, (start + block * SPAN) * H + owner % H, count


@triton.jit
def load_block(
    q, k, v, pairs, factors, place, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, CHUNK: tl.constexpr,
    RULE: tl.constexpr,
):  # fmt: skip
    """Queries, keys, values, P, and the factors."""
    cell, head, count = place
    queries, keys = load_columns(q, head, count, H, K, BK, CHUNK), load_columns(k, head, count, H, K, BK, CHUNK)
    values = load_columns(v, head, count, H, K, BK, CHUNK)
    reads = load_rows(pairs, cell, 0, CHUNK, CHUNK, CHUNK, CHUNK, True, count > 0)
    if RULE == "ttt":
        weights = (tl.load(factor_row(factors, cell, WRITE, CHUNK), count > 0, 0),)
    else:
        write_s, write_u = load_factors(factors, cell, WRITE, CHUNK, count > 0)
        read_s, read_u = load_factors(factors, cell, READ, CHUNK, count > 0)
        s_to_s, u_to_s, u_to_u = load_carries(factors, cell, CHUNK, count > 0)
        weights = (write_s, write_u, read_s, read_u, s_to_s, u_to_s, u_to_u)  # type: ignore[assignment]
    return queries, keys, values, reads, weights


@triton.jit(do_not_specialize=RUNTIME)
def scan_blocks(
    q, k, v, w, b, pairs, factors, first_s, first_second, last_s, last_second, o, do, states, errors, units, moments,
    dy, d_norm, scale, eps, cu_seqlens, sequences, length, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr,
    SIZE: tl.constexpr, SPAN: tl.constexpr, CHUNK: tl.constexpr, RULE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Writes `o` and the last states. Given `do` instead, it writes what the rest of the backward pass reads.

    That is each block's entering states, its errors, the `units` and `moments` of their norm, and the gradients of
    what enters the output's norm and of that norm's weight and bias.
    """
    owner = tl.program_id(0)
    start, tokens, slot = locate_sequence(cu_seqlens, owner // H, length, SPAN)
    weight, bias = load_channels(w, owner % H, K, BK)[:, None], load_channels(b, owner % H, K, BK)[:, None]
    S, second = load_states(first_s, first_second, owner, K, BK, RULE)
    d_weight = tl.zeros([BK, CHUNK], tl.float32)
    d_bias = d_weight
    place = locate_block(slot * 0, owner, start, tokens, slot, H, SPAN)
    ahead = load_block(q, k, v, pairs, factors, place, H, K, BK, CHUNK, RULE)
    for block in range(tl.cdiv(tokens, SPAN)):
        cell, head, count = locate_block(block, owner, start, tokens, slot, H, SPAN)
        queries, keys, values, reads, weights = ahead
        place = locate_block(block + 1, owner, start, tokens, slot, H, SPAN)
        ahead = load_block(q, k, v, pairs, factors, place, H, K, BK, CHUNK, RULE)
        if do is not None:
            d_out = load_columns(do, head, count, H, K, BK, CHUNK).to(tl.float32)
            keep_states(states, cell, S, second, K, RULE)

        z, y = feedback_matmul(S, keys, None, RULE, PRECISION), matmul(S, queries, None, PRECISION)
        if RULE == "ttt":
            z, y = z + second[:, None], scale * y + second[:, None]
        else:
            y = weights[2][None, :] * y + weights[3][None, :] * matmul(second, queries, None, PRECISION)
        unit, inverse = standardize(z, eps, SIZE)
        d_unit = weight * (weight * unit + bias - (values.to(tl.float32) - keys.to(tl.float32)))
        along_unit = mean(d_unit * unit, SIZE)
        error = through_norm(d_unit, along_unit, unit, inverse, SIZE)
        written = weights[0][None, :] * error
        if RULE == "ttt":
            S, second = matmul(written, tl.trans(keys), S, PRECISION), second + tl.sum(written, 1)
        else:
            S = feedback_matmul(written, tl.trans(keys), weights[4] * S + weights[5] * second, RULE, PRECISION)
            second = feedback_matmul(weights[1][None, :] * error, tl.trans(keys), weights[6] * second, RULE, PRECISION)

        y = matmul(error, tl.trans(reads), y, PRECISION)
        y_unit, y_inverse = standardize(y, eps, SIZE)
        if do is None:
            store_columns(o, y + weight * y_unit + bias, head, count, H, K)
        else:
            store_columns(errors, error, head, count, H, K)
            store_columns(units, unit, head, count, H, K)
            row = moments + cell.to(tl.int64) * (2 * CHUNK) + tl.arange(0, CHUNK)
            tl.store(row, inverse)
            tl.store(row + CHUNK, along_unit)
            d_y = d_out + through_norm(weight * d_out, mean(weight * d_out * y_unit, SIZE), y_unit, y_inverse, SIZE)
            store_columns(dy, d_y, head, count, H, K)
            d_weight, d_bias = d_weight + d_out * y_unit, d_bias + d_out
    if do is None:
        store_states(last_s, last_second, owner, S, second, K, RULE)
    else:
        store_channels(d_norm, 2 * owner, tl.sum(d_weight, 1), K)
        store_channels(d_norm, 2 * owner + 1, tl.sum(d_bias, 1), K)


@triton.jit
def load_rebuilt(dy, units, moments, place, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, CHUNK: tl.constexpr):
    """What `scan_blocks` wrote for the scan backwards."""
    cell, head, count = place
    row = moments + cell.to(tl.int64) * (2 * CHUNK) + tl.arange(0, CHUNK)
    d_y, unit = load_columns(dy, head, count, H, K, BK, CHUNK), load_columns(units, head, count, H, K, BK, CHUNK)
    return d_y, unit, tl.load(row, count > 0, 0), tl.load(row + CHUNK, count > 0, 0)


@triton.jit(do_not_specialize=RUNTIME)
def scan_blocks_backward(
    q, k, v, w, b, pairs, factors, dy, units, moments, d_last_s, d_last_second, d_first_s, d_first_second, d_states,
    d_biases, dz, dv, d_norm, scale, cu_seqlens, sequences, length, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr,
    SIZE: tl.constexpr, SPAN: tl.constexpr, CHUNK: tl.constexpr, RULE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Writes dz, dv, and the gradients of the first states and of those that leave each block.

    It also writes the gradients of the norm's weight and bias through the errors.
    """
    owner = tl.program_id(0)
    start, tokens, slot = locate_sequence(cu_seqlens, owner // H, length, SPAN)
    weight, bias = load_channels(w, owner % H, K, BK)[:, None], load_channels(b, owner % H, K, BK)[:, None]
    dS, d_second = load_states(d_last_s, d_last_second, owner, K, BK, RULE)
    d_weight = tl.zeros([BK, CHUNK], tl.float32)
    d_bias = d_weight
    blocks = tl.cdiv(tokens, SPAN)
    place = locate_block(blocks - 1, owner, start, tokens, slot, H, SPAN)
    ahead = load_block(q, k, v, pairs, factors, place, H, K, BK, CHUNK, RULE)
    rebuilt = load_rebuilt(dy, units, moments, place, H, K, BK, CHUNK)
    for step in range(blocks):
        cell, head, count = locate_block(blocks - 1 - step, owner, start, tokens, slot, H, SPAN)
        queries, keys, values, reads, weights = ahead
        d_y, rounded_unit, inverse, along_unit = rebuilt
        place = locate_block(blocks - 2 - step, owner, start, tokens, slot, H, SPAN)
        ahead = load_block(q, k, v, pairs, factors, place, H, K, BK, CHUNK, RULE)
        rebuilt = load_rebuilt(dy, units, moments, place, H, K, BK, CHUNK)
        keep_states(d_states, cell, dS, d_second, K, RULE)

        d_error = matmul(dS, keys, None, PRECISION)
        if RULE == "ttt":
            store_channels(d_biases, cell, d_second, K)
            d_error = weights[0][None, :] * (d_error + d_second[:, None])
        else:
            d_error = weights[0][None, :] * d_error + weights[1][None, :] * matmul(d_second, keys, None, PRECISION)
        d_error = matmul(d_y, reads, d_error, PRECISION)

        # The error is `through_norm` of `pull`. That map is symmetric, and itself depends on `unit` and `inverse`.
        unit = rounded_unit.to(tl.float32)
        miss = weight * unit + bias - (values.to(tl.float32) - keys.to(tl.float32))
        pull, error_along_unit = weight * miss, mean(d_error * unit, SIZE)
        d_pull = through_norm(d_error, error_along_unit, unit, inverse, SIZE)
        d_miss = weight * d_pull
        d_unit = weight * d_miss - inverse[None, :] * (d_error * along_unit[None, :] + pull * error_along_unit[None, :])
        d_z = through_norm(d_unit, mean(d_unit * unit + d_pull * pull, SIZE), unit, inverse, SIZE)
        if RULE == "ttt":
            dS = matmul(d_z, tl.trans(keys), dS, PRECISION)
            dS = matmul(scale * d_y.to(tl.float32), tl.trans(queries), dS, PRECISION)
            d_second += tl.sum(d_z + d_y, 1)
        else:
            d_second = weights[5] * dS + weights[6] * d_second
            d_second = matmul(weights[3][None, :] * d_y, tl.trans(queries), d_second, PRECISION)
            dS = matmul(d_z, tl.trans(keys), weights[4] * dS, PRECISION)
            dS = matmul(weights[2][None, :] * d_y, tl.trans(queries), dS, PRECISION)
        store_columns(dz, d_z, head, count, H, K)
        store_columns(dv, -d_miss, head, count, H, K)
        d_weight, d_bias = d_weight + d_pull * miss + d_miss * unit, d_bias + d_miss
    store_states(d_first_s, d_first_second, owner, dS, d_second, K, RULE)
    store_channels(d_norm, 2 * owner, tl.sum(d_weight, 1), K)
    store_channels(d_norm, 2 * owner + 1, tl.sum(d_bias, 1), K)
