"""The preconditioner of keys: normalisation, scan and squash. A program takes a chunk of one head.

The decay is the same for all channels, so inside a chunk the scan is a matmul with a triangle of decays.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels import args
from fla.kernels.common.launch import launch, power_of_two
from fla.kernels.common.rowwise import dense, load_float
from fla.kernels.common.varlen import count_slots, locate_chunk
from fla.kernels.families.linear_scan import (
    allocate_entering,
    by_chunks,
    chain,
    chunk_states,
    clear_unused,
    exp,
    load_state,
    reciprocal,
)
from fla.kernels.nn.l2norm import inverse_length, unit_gradient
from fla.kernels.recurrence.portable.tiles import matmul

CHUNK = 16
WARP_ELEMENTS = 1024
SMALL_TABLE = 2**22  # bytes; saving less is not worth two more launches
PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "bf16x3", torch.float32: "ieee"}
NORM_EPS = tl.constexpr(args.NORM_EPS)


@triton.jit(do_not_specialize=["sequences", "length", "skipped"])
def atk_kernel(
    k, g, beta, log_scale, entering, leaving, decays, scaled, normal,
    d_scaled, d_normal, d_leaving, d_entering, dk, dg, dbeta, scale_sums, cu_seqlens, sequences, length, log_x, eps,
    skipped, NORMALIZE: tl.constexpr, PRECISION: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Both sweeps of both passes: it writes the outputs that are not None, and the rest is compiled out.

    The tables of states begin after `skipped` slots.
    """
    slot, head = skipped + tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    _, start, _, tokens = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK)[None, :]
    gate, real, inside = (start + row) * HEADS + head, row < tokens, column < WIDTH
    place, mask, state = gate * WIDTH + column, real & inside, tl.program_id(0).to(tl.int64) * WIDTH + column
    key, decay, weight = load_float(k + place, mask), load_float(g + gate, real), load_float(beta + gate, real)
    first = load_state(entering, state, inside)
    if d_scaled is not None:
        gradient = load_float(d_scaled + place, mask)
    if NORMALIZE:
        factor = inverse_length(key, NORM_EPS)
        key *= factor
    written = weight * key * key

    # Each span is summed by itself: a difference of running sums would lose weak decays beside strong ones.
    earlier = tl.arange(0, CHUNK)[None, :] < row
    steps, whole = tl.where(earlier, decay, 0), tl.sum(decay)
    from_start = exp(tl.sum(tl.where(tl.arange(0, CHUNK)[None, :] >= row, decay, 0), 0))[:, None]
    to_end = exp(tl.sum(steps, 0))[:, None]
    if decays is not None:
        tl.store(decays + state, whole, inside)
    if leaving is not None:
        tl.store(leaving + state, exp(whole) * first + tl.sum(to_end * written, 0, keep_dims=True), inside)

    if scaled is not None or d_scaled is not None:
        between = tl.where(earlier, exp(tl.cumsum(steps, 0)), 0)
        kept = matmul(between, written, None, PRECISION) + from_start * first
        moment = kept + written + tl.cast(eps, tl.float32)
        rho = tl.log(moment) - tl.load(log_scale + head).to(tl.float32)
        softness = reciprocal(1 + tl.abs(rho))
        slope = -tl.cast(log_x, tl.float32) * softness
        multiplier = exp(slope * rho)
    if scaled is not None:
        tl.store(scaled + place, key * multiplier, mask)
    if normal is not None:
        tl.store(normal + place, key, mask)

    if d_scaled is not None:
        gradient *= multiplier
        d_rho = gradient * key * slope * softness
        d_moment = d_rho * reciprocal(moment)
    if d_entering is not None:
        tl.store(d_entering + state, tl.sum(from_start * d_moment, 0, keep_dims=True), inside)
        tl.store(scale_sums + tl.program_id(0), -tl.sum(d_rho))
    if dk is not None:
        d_moment += matmul(tl.trans(between), d_moment, None, PRECISION)
        d_moment += to_end * load_float(d_leaving + state, inside)
        tl.store(dg + gate, tl.sum(d_moment * kept, 1, keep_dims=True), real)
        tl.store(dbeta + gate, tl.sum(d_moment * key * key, 1, keep_dims=True), real)
        gradient += 2 * weight * key * d_moment
        if d_normal is not None:
            gradient += load_float(d_normal + place, mask)
        if NORMALIZE:
            gradient = unit_gradient(gradient, key, factor)
        tl.store(dk + place, gradient, mask)


def _sweep(
    tensors: tuple[Any, ...], cu_seqlens: Tensor | None, log_x: float, eps: float, normalize: bool,
    slots: range | None = None,
) -> None:  # fmt: skip
    batch, length, heads, width = tensors[0].shape
    sequences, block = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1, max(power_of_two(width), 16)
    slots = range(count_slots(batch, length, cu_seqlens, CHUNK)) if slots is None else slots
    launch(
        atk_kernel, len(slots) * heads, *tensors, dense(cu_seqlens), sequences, length, log_x, eps, slots.start,
        NORMALIZE=normalize, PRECISION=PRECISIONS[tensors[0].dtype], HEADS=heads, WIDTH=width, CHUNK=CHUNK,
        BLOCK=block, num_warps=max(CHUNK * block // WARP_ELEMENTS, 1),
    )  # fmt: skip


def forward(
    k: Tensor, g: Tensor, beta: Tensor, log_scale: Tensor, state: Tensor | None, cu_seqlens: Tensor | None,
    log_x: float, eps: float, normalize: bool, keep: bool, scaled: Tensor, final: Tensor, normal: Tensor | None,
    entering: Tensor,
) -> None:  # fmt: skip
    """Without `keep`, `entering` is empty, and large tables of states borrow the memory of the output."""
    inputs = tuple(map(dense, (k, g, beta, log_scale)))

    def sweep(first: Tensor | None, leaving: Tensor | None, decays: Tensor | None, slots: range | None = None) -> None:
        outputs = (scaled, normal) if decays is None else (None, None)
        _sweep((*inputs, first, leaving, decays, *outputs, *[None] * 8), cu_seqlens, log_x, eps, normalize, slots)

    count = count_slots(k.shape[0], k.shape[1], cu_seqlens, CHUNK)
    if keep or not SMALL_TABLE < 4 * count * k.shape[2] * k.shape[3] <= scaled.nbytes // 3:
        entering = entering if keep else allocate_entering(k, cu_seqlens, CHUNK, *k.shape[2:])
        by_chunks(sweep, entering, state, final, cu_seqlens, k.shape[1], CHUNK)
    else:
        decays, entering, clear = _borrow_tables(scaled, count)
        sweep(None, entering, decays)
        chain(entering, decays, state, final, cu_seqlens, k.shape[1], CHUNK, reverse=False)
        sweep(entering, None, None, range(clear))
        sweep(entering[clear:].clone(), None, None, range(clear, count))
    clear_unused(cu_seqlens, scaled, normal)


def _borrow_tables(output: Tensor, slots: int) -> tuple[Tensor, Tensor, int]:
    """A table of states at each end of `output`, and the number of slots whose tokens lie before the second."""
    memory, row = output.view(-1).view(torch.uint8), output.shape[2] * output.shape[3]
    size = 4 * slots * row
    start = (output.nbytes - size) // 16 * 16
    first, second = (memory[at : at + size].view(torch.float32).view(slots, *output.shape[2:]) for at in (0, start))
    # A packed chunk may begin up to a chunk later than its slot would.
    return first, second, max(start // (CHUNK * row * output.element_size()) - 1, 0)


def backward(
    d_scaled: Tensor, d_final: Tensor | None, d_normal: Tensor | None, entering: Tensor, k: Tensor, g: Tensor,
    beta: Tensor, log_scale: Tensor, state: Tensor | None, cu_seqlens: Tensor | None, log_x: float, eps: float,
    normalize: bool, dk: Tensor, dg: Tensor, dbeta: Tensor, d_log_scale: Tensor, d_state: Tensor,
) -> None:  # fmt: skip
    inputs = tuple(map(dense, (k, g, beta, log_scale, entering if len(entering) else state, None)))
    sums, decays = (chunk_states(k, cu_seqlens, CHUNK, *k.shape[2:]) for _ in range(2))
    d_scaled, scale_sums = d_scaled.contiguous(), sums.new_empty(sums.shape[:2])
    settings = (cu_seqlens, log_x, eps, normalize)
    _sweep((*inputs, decays, None, None, d_scaled, None, None, sums, None, None, None, scale_sums), *settings)
    chain(sums, decays, d_final, d_state, cu_seqlens, k.shape[1], CHUNK, reverse=True)
    _sweep((*inputs, None, None, None, d_scaled, dense(d_normal), sums, None, dk, dg, dbeta, None), *settings)
    torch.sum(scale_sums, 0, out=d_log_scale)
    clear_unused(cu_seqlens, dk, dg, dbeta)
