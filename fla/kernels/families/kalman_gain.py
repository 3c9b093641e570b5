"""The write strength of IsoKDN. Its precision c follows a Möbius map, so time is a scan of 2 x 2 matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import all_dense, extent
from fla.kernels.common.gates import log_decay
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.replay import replayed
from fla.kernels.common.rowwise import load_float, sum_rows
from fla.kernels.common.varlen import locate_sequence
from fla.utils.allocation import allocate_like, allocate_tokens

TILE = 4096  # gates that one program reads
FEW_TOKENS, MANY_TOKENS = 16, 256  # in a block of the scan


@replayed
def forward(
    g: Tensor, omega: Tensor, r: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, first: Tensor | None,
    cu_seqlens: Tensor | None, information: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns beta, the final c, and the workspace [2, B, T, H]: each token's a, and the c before it."""
    g, omega, r, A_log, dt_bias, first = all_dense(g, omega, r, A_log, dt_bias, first)
    (cu_seqlens, sequences, length), heads = extent(g, cu_seqlens), g.shape[2]
    beta = allocate_tokens(r, cu_seqlens, torch.float32)
    last, (kept, before) = beta.new_empty(sequences, heads), (work := beta.new_empty(2, *r.shape))
    blocks, sizes = _gate_tiles(g, A_log)
    launch(mean_decays, blocks * heads, g, A_log, dt_bias, kept, len(g) * length, **sizes)
    launch(
        scan_precision, sequences * heads, kept, omega, r, first, beta, before, last, information, cu_seqlens, length,
        **_scan_tiles(g),
    )  # fmt: skip
    return beta, last, work


def backward(
    d_beta: Tensor, d_last: Tensor | None, work: Tensor, g: Tensor, omega: Tensor, r: Tensor, A_log: Tensor | None,
    dt_bias: Tensor | None, first: Tensor | None, cu_seqlens: Tensor | None, information: float,
) -> list[Tensor | None]:  # fmt: skip
    """The gradients of g, omega, r, `A_log`, `dt_bias` and the first c."""
    d_beta, d_last, g, omega, r, A_log, dt_bias = all_dense(d_beta, d_last, g, omega, r, A_log, dt_bias)
    (cu_seqlens, sequences, length), (heads, size), (kept, before) = extent(g, cu_seqlens), g.shape[2:], work
    d_kept, d_omega, d_r = (allocate_tokens(x, cu_seqlens) for x in (kept, omega, r))
    d_first, dg = work.new_empty(sequences, heads), allocate_like(g)
    launch(
        scan_precision_backward, sequences * heads, d_beta, d_last, kept, omega, r, before, d_kept, d_omega, d_r,
        d_first, information, cu_seqlens, length, **_scan_tiles(g),
    )  # fmt: skip
    blocks, sizes = _gate_tiles(g, A_log)
    sums = None if A_log is None else work.new_empty(blocks, 2, heads, size)
    launch(mean_decays_backward, blocks * heads, g, A_log, dt_bias, d_kept, dg, sums, len(g) * length, **sizes)
    if sums is None:
        return [dg, d_omega, d_r, None, None, d_first]
    sum_rows(sums, total := sums.new_empty(sums.shape[1:]))
    return [dg, d_omega, d_r, total[0].sum(1), total[1].flatten().clone(), d_first]


def _gate_tiles(g: Tensor, A_log: Tensor | None) -> tuple[int, dict]:
    batch, length, heads, size = g.shape
    width = power_of_two(size)
    tokens, gate = max(1, TILE // width), "given" if A_log is None else "softplus"
    return ceil_div(batch * length, tokens), {"H": heads, "K": size, "BK": width, "TOKENS": tokens, "GATE": gate}


def _scan_tiles(g: Tensor) -> dict:
    few = g.shape[1] <= FEW_TOKENS
    return {"H": g.shape[2], "BLOCK": FEW_TOKENS if few else MANY_TOKENS, "num_warps": 1 if few else 4}


@triton.jit
def load_gates(
    g, A_log, dt_bias, rows, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, TOKENS: tl.constexpr,
    GATE: tl.constexpr,
):  # fmt: skip
    """For some tokens of one head: their indices, their channels' offsets and mask, and `log_decay`'s results."""
    head, channel = tl.program_id(0) % H, tl.arange(0, BK)[None, :]
    gate = ((tl.program_id(0) // H).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)) * H + head
    offsets, mask = gate[:, None] * K + channel, (gate // H < rows)[:, None] & (channel < K)
    bias = head * K + tl.minimum(channel, K - 1)
    decay, by_x, by_rate = log_decay(tl.load(g + offsets, mask, 0), A_log, dt_bias, head, bias, 0.0, GATE)
    return gate, offsets, mask, decay, by_x, by_rate


@triton.jit(do_not_specialize=["rows"])
def mean_decays(
    g, A_log, dt_bias, kept, rows, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, TOKENS: tl.constexpr,
    GATE: tl.constexpr,
):  # fmt: skip
    gate, _, mask, decay, _, _ = load_gates(g, A_log, dt_bias, rows, H, K, BK, TOKENS, GATE)
    # A plain division may round every token's mean the same way, and the scan would add those errors up.
    tl.store(kept + gate, tl.div_rn(tl.sum(tl.where(mask, tl.exp(2 * decay), 0), 1), 1.0 * K), gate // H < rows)


@triton.jit(do_not_specialize=["rows"])
def mean_decays_backward(
    g, A_log, dt_bias, d_kept, dg, sums, rows, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, TOKENS: tl.constexpr,
    GATE: tl.constexpr,
):  # fmt: skip
    gate, offsets, mask, decay, by_x, by_rate = load_gates(g, A_log, dt_bias, rows, H, K, BK, TOKENS, GATE)
    d_mean = tl.load(d_kept + gate, gate // H < rows, 0)[:, None]
    d_decay = d_mean * (2 / K) * tl.exp(2 * decay)
    dx = tl.where(d_mean != 0, d_decay * by_x, 0)  # a row outside every sequence may hold NaN
    tl.store(dg + offsets, dx, mask)
    if sums is not None:
        channel = tl.arange(0, BK)
        sums += ((tl.program_id(0) // H).to(tl.int64) * 2 * H + tl.program_id(0) % H) * K + channel
        tl.store(sums, tl.sum(tl.where(d_mean != 0, d_decay * by_rate, 0), 0), channel < K)
        tl.store(sums + H * K, tl.sum(dx, 0), channel < K)


@triton.jit
def compose_maps(a0, b0, c0, d0, a1, b1, c1, d1):
    """x -> (a x + b) / (c x + d), the second after the first. No entry is negative, so nothing cancels."""
    a, b, c, d = a1 * a0 + b1 * c0, a1 * b0 + b1 * d0, c1 * a0 + d1 * c0, c1 * b0 + d1 * d0
    unit = 1 / (a + b + c + d)
    return a * unit, b * unit, c * unit, d * unit


@triton.jit
def compose_lines(slope0, offset0, slope1, offset1):
    return slope1 * slope0, slope1 * offset0 + offset1


@triton.jit
def load_noise(kept, omega, r, gate, real):
    """a, omega and r. A token that is not `real` keeps everything, and adds no noise."""
    return tl.load(kept + gate, real, 1), load_float(omega + gate, real), tl.load(r + gate, real, 1).to(tl.float32)


@triton.jit
def entry_at(x, index):
    return tl.sum(tl.where(tl.arange(0, x.shape[0]) == index, x, 0))


@triton.jit(do_not_specialize=["length"])
def scan_precision(
    kept, omega, r, first, beta, before, last, information, cu_seqlens, length, H: tl.constexpr, BLOCK: tl.constexpr
):
    owner = tl.program_id(0)
    start, tokens, _ = locate_sequence(cu_seqlens, owner // H, length, 1)
    carry = tl.full([], 1, tl.float32) if first is None else tl.load(first + owner).to(tl.float32)
    final = carry
    for done in range(0, tokens, BLOCK):
        token = done + tl.arange(0, BLOCK)
        gate, real = (start + token) * H + owner % H, token < tokens
        # Each token gets the map of its predecessor, so the scan gives the precision that it starts from.
        a, noise, variance = load_noise(kept, omega, r, gate - H, real & (token > 0))
        gain = tl.where(real & (token > 0), information / variance, 0)
        maps = tl.associative_scan((1 + gain * noise, gain * a, noise, a), 0, compose_maps)
        precision = (maps[0] * carry + maps[1]) / (maps[2] * carry + maps[3])
        a, noise, variance = load_noise(kept, omega, r, gate, real)
        z = a / precision + noise
        tl.store(before + gate, precision, real)
        tl.store(beta + gate, z / (variance + z), real)
        carry, final = entry_at(precision, BLOCK - 1), entry_at(1 / z + information / variance, tokens - 1 - done)
    tl.store(last + owner, final)


@triton.jit(do_not_specialize=["length"])
def scan_precision_backward(
    d_beta, d_last, kept, omega, r, before, d_kept, d_omega, d_r, d_first, information, cu_seqlens, length,
    H: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    owner = tl.program_id(0)
    start, tokens, _ = locate_sequence(cu_seqlens, owner // H, length, 1)
    carry = tl.zeros([], tl.float32) if d_last is None else tl.load(d_last + owner)
    earliest = carry
    for done in range(0, tokens, BLOCK):
        token = tokens - 1 - done - tl.arange(0, BLOCK)
        gate, real = (start + token) * H + owner % H, token >= 0
        # The same from the other end: the successor's map gives the gradient of the precision that a token leaves.
        follows = real & (token < tokens - 1)
        a, noise, variance = load_noise(kept, omega, r, gate + H, follows)
        spread = 1 / tl.load(before + gate + H, follows, 1)
        z = a * spread + noise
        through_beta = load_float(d_beta + gate + H, follows) * variance / (variance + z) / (variance + z)
        line = (a * spread / z * (spread / z), -a * spread * spread * through_beta)
        slope, offset = tl.associative_scan(line, 0, compose_lines)
        d_after = slope * carry + offset

        a, noise, variance = load_noise(kept, omega, r, gate, real)
        spread = 1 / tl.load(before + gate, real, 1)
        z = a * spread + noise
        share = load_float(d_beta + gate, real) / (variance + z) / (variance + z)
        dz = share * variance - d_after / z / z
        tl.store(d_kept + gate, dz * spread, real)
        tl.store(d_omega + gate, dz, real)
        tl.store(d_r + gate, -share * z - d_after * information / variance / variance, real)
        carry, earliest = entry_at(d_after, BLOCK - 1), entry_at(-dz * a * spread * spread, tokens - 1 - done)
    tl.store(d_first + owner, earliest)
