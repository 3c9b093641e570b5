"""The scans of Gated KalmaNet's states A and U. Each chunk's entering state is kept in float16, with its size."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import CHUNK, extent, load_decays, running_decays, tile_width
from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.common.varlen import locate_sequence
from fla.kernels.families.scaled_tiles import load_block, load_wide, store_block, store_state
from fla.kernels.recurrence.portable.tiles import load_tokens, matmul


class States(NamedTuple):
    """What each chunk needs of the tokens before it."""

    totals: Tensor  # the running log2 decays
    states: Tensor
    sizes: Tensor  # for A, its norm


def tiles_of(k: Tensor, v: Tensor) -> dict[str, int]:
    (heads, keys), values = k.shape[2:], v.shape[3]
    return {"H": heads, "K": keys, "V": values, "BK": tile_width(keys), "BV": min(tile_width(values), 128)}


def scan_settings(k: Tensor, v: Tensor, sequences: int) -> tuple[int, dict[str, int]]:
    """The programs of a scan, and their settings. A head has one for A, and one for each BV columns of U."""
    tiles = tiles_of(k, v)
    settings = {"num_warps": 8 if tiles["BK"] > 64 else 4, "num_stages": 1 if torch.version.hip else 2}
    return sequences * tiles["H"] * (1 + ceil_div(tiles["V"], tiles["BV"])), tiles | settings


def sum_states(
    k: Tensor, v: Tensor, gk: Tensor, g: Tensor, first_a: Tensor | None, first_u: Tensor | None, last_a: Tensor | None,
    last_u: Tensor | None, cu_seqlens: Tensor | None,
) -> tuple[States, States]:  # fmt: skip
    def allocate(decays: Tensor, columns: int, block: int) -> States:
        totals = running_decays(decays, cu_seqlens)
        states = totals.new_empty(*totals.shape[:2], k.shape[3], columns, dtype=torch.float16)
        return States(totals, states, totals.new_empty(*totals.shape[:2], ceil_div(columns, block)))

    cu_seqlens, sequences, length = extent(k, cu_seqlens)
    programs, settings = scan_settings(k, v, sequences)
    a, u = allocate(gk, settings["K"], settings["BK"]), allocate(g, settings["V"], settings["BV"])
    launch(scan_states, programs, k, v, *a, first_a, last_a, *u, first_u, last_u, cu_seqlens, length, **settings)
    return a, u


@triton.jit
def locate_scan(V: tl.constexpr, BV: tl.constexpr):
    """The program's sequence and head, and its first column of U. That is negative for A."""
    PARTS: tl.constexpr = 1 + (V + BV - 1) // BV
    return tl.program_id(0) // PARTS, (tl.program_id(0) % PARTS - 1) * BV


@triton.jit
def sum_outer(
    left, left_sizes, right, totals, states, sizes, first, last, scale, owner, column, cu_seqlens, length,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, BY_NORM: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    """Scans BV columns of the decayed sum of scale left right^T. `right` is bfloat16."""
    start, tokens, slot = locate_sequence(cu_seqlens, owner // H, length, CHUNK)
    state = load_block(first, owner, 0, column, K, V, BK, BV).to(tl.float32)
    for turn in range(tl.cdiv(tokens, CHUNK)):
        chunk = tl.cdiv(tokens, CHUNK) - 1 - turn if BACKWARD else turn
        cell, head = (slot + chunk) * H + owner % H, (start + chunk * CHUNK) * H + owner % H
        store_state(states, sizes, cell, state, column, K, V, BY_NORM)
        total, whole = load_decays(totals, cell)
        weights = scale * tl.exp2(total if BACKWARD else whole - total)
        written = tl.trans(load_wide(left, left_sizes, head, tokens - chunk * CHUNK, 0, H, K, BK)) * weights[None, :]
        values = load_tokens(right + head * V, tokens - chunk * CHUNK, column, H, V, CHUNK, BV)
        state = matmul(written, values, state * tl.exp2(whole), "bf16")
        state = matmul(written - written.to(tl.bfloat16).to(tl.float32), values, state, "bf16")
    if last is not None:
        store_block(last, owner, state, column, K, V)


@triton.jit(do_not_specialize=["length"])
def scan_states(
    k, v, a_totals, a_states, a_sizes, first_a, last_a, u_totals, u_states, u_sizes, first_u, last_u, cu_seqlens,
    length, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    owner, column = locate_scan(V, BV)
    if column < 0:
        sum_outer(
            k, None, k, a_totals, a_states, a_sizes, first_a, last_a, 1.0, owner, 0, cu_seqlens, length, H, K, K, BK,
            BK, BY_NORM=True, BACKWARD=False,
        )  # fmt: skip
    else:
        sum_outer(
            k, None, v, u_totals, u_states, u_sizes, first_u, last_u, 1.0, owner, column, cu_seqlens, length, H, K, V,
            BK, BV, BY_NORM=False, BACKWARD=False,
        )  # fmt: skip
