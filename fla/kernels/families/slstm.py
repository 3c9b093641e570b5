"""The sLSTM cell, token by token. A program takes one head of one sequence, and computes in float32.

A small head's four recurrent matrices stay in registers. A larger one's are read from the cache for each token.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import all_dense, extent
from fla.kernels.common.gates import softplus
from fla.kernels.common.launch import launch, power_of_two
from fla.kernels.common.rowwise import load_float, tanh
from fla.kernels.common.varlen import locate_sequence
from fla.kernels.recurrence.portable.tiles import load_rows

LARGEST_RESIDENT = 64


def _sizes(x: Tensor) -> dict[str, Any]:
    heads, size = x.shape[3:]
    width = power_of_two(size)
    warps = min(max(width * width // 1024, 1), 8)
    return {"H": heads, "D": size, "BD": width, "RESIDENT": width <= LARGEST_RESIDENT, "num_warps": warps}


def forward(
    x: Tensor, weight: Tensor, first: Tensor, cu_seqlens: Tensor | None, h: Tensor, last: Tensor, work: Tensor | None
) -> None:
    """`work` [2, B, T, 4, H, D] receives each token's gates before their activations, and the state before it."""
    cu_seqlens, sequences, length = extent(x, cu_seqlens)
    launch(
        step_cells, sequences * x.shape[3], *all_dense(x, weight.mT, first), h, last,
        *((None, None) if work is None else work), cu_seqlens, length, **_sizes(x),
    )  # fmt: skip


def backward(
    dh: Tensor, d_last: Tensor, weight: Tensor, work: Tensor, cu_seqlens: Tensor | None, dx: Tensor, d_first: Tensor
) -> None:
    cu_seqlens, sequences, length = extent(dx, cu_seqlens)
    launch(
        step_cells_backward, sequences * dx.shape[3], *all_dense(dh, d_last, weight), *work, dx, d_first, cu_seqlens,
        length, **_sizes(dx),
    )  # fmt: skip


@triton.jit
def load_four(base, index, head, wanted, H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr):
    """One head of entry `index` of a tensor [..., 4, H, D]."""
    row, mask = base + (index * 4 * H + head) * D + tl.arange(0, BD), (tl.arange(0, BD) < D) & wanted
    first, second = load_float(row, mask), load_float(row + H * D, mask)
    return first, second, load_float(row + 2 * H * D, mask), load_float(row + 3 * H * D, mask)


@triton.jit
def store_four(base, index, head, rows, H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr):
    for part in tl.static_range(4):
        tl.store(base + ((index * 4 + part) * H + head) * D + tl.arange(0, BD), rows[part], tl.arange(0, BD) < D)


@triton.jit
def load_matrices(weight, head, D: tl.constexpr, BD: tl.constexpr):
    first, second = load_rows(weight, 4 * head, 0, D, D, BD, BD), load_rows(weight, 4 * head + 1, 0, D, D, BD, BD)
    third, fourth = load_rows(weight, 4 * head + 2, 0, D, D, BD, BD), load_rows(weight, 4 * head + 3, 0, D, D, BD, BD)
    return first, second, third, fourth


@triton.jit
def advance(gates, c, n, m):
    """Returns the forget and the input factor, tanh z, sigmoid o, and the new c, n and m."""
    remembered = m - softplus(-gates[1])
    m = tl.maximum(gates[0], remembered)
    forget, admit, z = tl.exp(remembered - m), tl.exp(gates[0] - m), tanh(gates[2])
    return forget, admit, z, tl.sigmoid(gates[3]), forget * c + admit * z, forget * n + admit, m


@triton.jit(do_not_specialize=["length"])
def step_cells(
    x, weight, first, out, last, all_gates, all_states, cu_seqlens, length, H: tl.constexpr, D: tl.constexpr,
    BD: tl.constexpr, RESIDENT: tl.constexpr,
):  # fmt: skip
    """Here `weight` is indexed [output, input]."""
    sequence, head, channel = tl.program_id(0) // H, tl.program_id(0) % H, tl.arange(0, BD)
    start, tokens, _ = locate_sequence(cu_seqlens, sequence, length, 1)
    h, c, n, m = load_four(first, sequence.to(tl.int64), head, True, H, D, BD)
    upcoming = load_four(x, start, head, tokens > 0, H, D, BD)
    if RESIDENT:
        resident = load_matrices(weight, head, D, BD)
    for token in range(tokens):
        given, upcoming = upcoming, load_four(x, start + token + 1, head, token + 1 < tokens, H, D, BD)
        matrices = resident if RESIDENT else load_matrices(weight, head, D, BD)
        gates = (
            given[0] + tl.sum(matrices[0] * h[None, :], 1), given[1] + tl.sum(matrices[1] * h[None, :], 1),
            given[2] + tl.sum(matrices[2] * h[None, :], 1), given[3] + tl.sum(matrices[3] * h[None, :], 1),
        )  # fmt: skip
        if all_gates is not None:
            store_four(all_gates, start + token, head, gates, H, D, BD)
            store_four(all_states, start + token, head, (h, c, n, m), H, D, BD)
        _forget, _admit, _z, shown, c, n, m = advance(gates, c, n, m)
        h = shown * c / n
        tl.store(out + ((start + token) * H + head) * D + channel, h, channel < D)
    store_four(last, sequence.to(tl.int64), head, (h, c, n, m), H, D, BD)


@triton.jit(do_not_specialize=["length"])
def step_cells_backward(
    d_out, d_last, weight, all_gates, all_states, dx, d_first, cu_seqlens, length, H: tl.constexpr, D: tl.constexpr,
    BD: tl.constexpr, RESIDENT: tl.constexpr,
):  # fmt: skip
    sequence, head, channel = tl.program_id(0) // H, tl.program_id(0) % H, tl.arange(0, BD)
    start, tokens, _ = locate_sequence(cu_seqlens, sequence, length, 1)
    dh, dc, dn, dm = load_four(d_last, sequence.to(tl.int64), head, True, H, D, BD)
    end = start + tokens - 1
    next_gates = load_four(all_gates, end, head, tokens > 0, H, D, BD)
    next_state = load_four(all_states, end, head, tokens > 0, H, D, BD)
    next_gradient = load_float(d_out + (end * H + head) * D + channel, (channel < D) & (tokens > 0))
    if RESIDENT:
        resident = load_matrices(weight, head, D, BD)
    for turn in range(tokens):
        gates, before, more = next_gates, next_state, turn + 1 < tokens
        dh += next_gradient
        next_gates = load_four(all_gates, end - turn - 1, head, more, H, D, BD)
        next_state = load_four(all_states, end - turn - 1, head, more, H, D, BD)
        next_gradient = load_float(d_out + ((end - turn - 1) * H + head) * D + channel, (channel < D) & more)
        forget, admit, z, shown, c, n, m = advance(gates, before[1], before[2], before[3])
        dc, dn = dc + dh * shown / n, dn - dh * shown * (c / n) / n
        d_remembered, di = (dc * before[1] + dn * before[2]) * forget, (dc * z + dn) * admit
        through_maximum, is_input = dm - d_remembered - di, gates[0] == m
        di, dm = di + tl.where(is_input, through_maximum, 0), d_remembered + tl.where(is_input, 0, through_maximum)
        d = (di, dm * tl.sigmoid(-gates[1]), dc * admit * (1 - z * z), dh * (c / n) * shown * (1 - shown))
        store_four(dx, end - turn, head, d, H, D, BD)
        matrices = resident if RESIDENT else load_matrices(weight, head, D, BD)
        terms = matrices[0] * d[0][None, :] + matrices[1] * d[1][None, :]
        dh = tl.sum(terms + matrices[2] * d[2][None, :] + matrices[3] * d[3][None, :], 1)
        dc, dn = dc * forget, dn * forget
    store_four(d_first, sequence.to(tl.int64), head, (dh, dc, dn, dm), H, D, BD)
