"""RWKV-4. A thread takes one channel through a sequence. The backward pass replays each chunk from its saved state."""

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.common.rowwise import dense, load_float
from fla.kernels.common.varlen import locate_sequence
from fla.kernels.families.linear_scan import LOGIT_FLOOR, clear_unused, exp

CHUNK, BLOCK = 8, 64


@triton.jit
def load_three(x, mask, WIDTH: tl.constexpr):
    return load_float(x, mask), load_float(x + WIDTH, mask), load_float(x + 2 * WIDTH, mask)


@triton.jit
def store_three(x, p, q, m, mask, WIDTH: tl.constexpr):
    tl.store(x, p, mask)
    tl.store(x + WIDTH, q, mask)
    tl.store(x + 2 * WIDTH, m, mask)


@triton.jit
def read_chunk(k, v, do, base, inside, left, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """Not yet widened, so that nothing waits for it until the next turn."""
    tokens = ()  # type: tuple
    for i in tl.static_range(CHUNK):
        place, mask = base + i * WIDTH, inside & (i < left)
        key, value = tl.load(k + place, mask, other=0), tl.load(v + place, mask, other=0)
        tokens += (key, value, value if do is None else tl.load(do + place, mask, other=0))
    return tokens


@triton.jit
def balance(a, b):
    """exp(a) and exp(b) over the larger of them, and its log."""
    top = tl.maximum(a, b)
    return exp(a - top), exp(b - top), top


@triton.jit(do_not_specialize=["length"])
def rwkv4_kernel(
    w, u, k, v, state, final, entering, o, do, d_final, dw, du, dk, dv, d_state, cu_seqlens, length,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """With `do` and `d_final` it is the backward pass."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    sequence, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    start, tokens, slot = locate_sequence(cu_seqlens, sequence, length, CHUNK)
    inside, row, chunks = column < WIDTH, sequence.to(tl.int64) * WIDTH, tl.cdiv(tokens, CHUNK)
    rate, bonus = exp(load_float(w + column, inside)), load_float(u + column, inside)
    p, q, m = load_three(state + 3 * row + column, inside, WIDTH)
    if d_final is not None:
        dp, dq, dm = load_three(d_final + 3 * row + column, inside, WIDTH)
        dm -= dp * p + dq * q  # what is left follows the maximum back to its key
        d_rate, d_bonus = tl.zeros_like(p), tl.zeros_like(p)
    stride: tl.constexpr = 1 if do is None else -1
    first = 0 if do is None else chunks - 1
    base, left = (start + first * CHUNK) * WIDTH + column, tokens - first * CHUNK
    coming = read_chunk(k, v, do, base, inside & (chunks > 0), left, WIDTH, CHUNK)
    for turn in range(chunks):
        chunk = first + stride * turn
        saved = entering + (slot + chunk).to(tl.int64) * (3 * WIDTH) + column
        if d_final is None:
            store_three(saved, p, q, m, inside, WIDTH)
        else:
            p, q, m = load_three(saved, inside, WIDTH)
        next_base, next_left, given = base + stride * CHUNK * WIDTH, left - stride * CHUNK, coming
        coming = read_chunk(k, v, do, next_base, inside & (turn + 1 < chunks), next_left, WIDTH, CHUNK)
        steps = ()  # type: tuple
        for i in tl.static_range(CHUNK):
            place, mask = base + i * WIDTH, inside & (i < left)
            key, value = given[3 * i].to(tl.float32), given[3 * i + 1].to(tl.float32)
            key = tl.where(i < left, tl.where(key < LOGIT_FLOOR, LOGIT_FLOOR, key), float("-inf"))
            fade = tl.where(i < left, rate, 0)
            steps += ((place, mask, key, value, fade, p, q, m, given[3 * i + 2].to(tl.float32)),)
            keep, write, m = balance(m - fade, key)
            p, q = keep * p + write * value, keep * q + write
        for i in tl.static_range(CHUNK):
            place, mask, key, value, fade, p_i, q_i, m_i, share = steps[CHUNK - 1 - i]
            past, present, _ = balance(m_i, bonus + key)
            inverse = 1 / (past * q_i + present)
            out = (past * p_i + present * value) * inverse
            if d_final is None:
                tl.store(o + place, out, mask)
            else:
                keep, write, _ = balance(m_i - fade, key)
                share, is_top = share * inverse, key > m_i - fade
                d_key = share * present * (value - out)
                tl.store(dk + place, d_key + write * (dp * value + dq) + tl.where(is_top, dm, 0), mask)
                tl.store(dv + place, share * present + write * dp, mask)
                dm = tl.where(is_top, 0, dm)
                d_rate, d_bonus = d_rate - fade * (keep * (dp * p_i + dq * q_i) + dm), d_bonus + d_key
                dp, dq = keep * dp + share * past, keep * dq - share * past * out
                p, q = p_i, q_i
        base, left = next_base, next_left
    if d_final is None:
        store_three(final + 3 * row + column, p, q, m, inside, WIDTH)
    else:
        store_three(d_state + 3 * row + column, dp, dq, dm + dp * p + dq * q, inside, WIDTH)
        tl.store(dw + row + column, d_rate, inside)
        tl.store(du + row + column, d_bonus, inside)


def _launch(sequences: int, k: Tensor, *tensors: Tensor | None) -> None:
    launch(
        rwkv4_kernel, sequences * ceil_div(k.shape[2], BLOCK), *map(dense, tensors), k.shape[1],
        WIDTH=k.shape[2], CHUNK=CHUNK, BLOCK=BLOCK, num_warps=BLOCK // 32,
    )  # fmt: skip


def forward(
    w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor, cu_seqlens: Tensor | None,
    o: Tensor, final: Tensor, entering: Tensor,
) -> None:  # fmt: skip
    _launch(len(state), k, w, u, k, v, state, final, entering, o, *[None] * 7, cu_seqlens)
    clear_unused(cu_seqlens, o)


def backward(
    do: Tensor, d_final: Tensor, final: Tensor, entering: Tensor, w: Tensor, u: Tensor, k: Tensor, v: Tensor,
    cu_seqlens: Tensor | None, dw: Tensor, du: Tensor, dk: Tensor, dv: Tensor, d_state: Tensor,
) -> None:  # fmt: skip
    _launch(len(final), k, w, u, k, v, final, None, entering, None, do, d_final, dw, du, dk, dv, d_state, cu_seqlens)
    clear_unused(cu_seqlens, dk, dv)
