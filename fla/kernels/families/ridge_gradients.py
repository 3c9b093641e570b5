"""The backward pass of Gated KalmaNet, as if its iteration had converged.

Let y solve the same system for the gradient of x. Then the gradient of a token's A is -y x^T + c A, where the second
term comes from the ridge: c = -ratio (y . x) / f. A scan carries these back through the chunks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import CHUNK, RUNTIME, all_dense, extent, load_decays
from fla.kernels.common.launch import launch
from fla.kernels.common.rowwise import load_float
from fla.kernels.common.varlen import locate_chunk, locate_sequence
from fla.kernels.families.ridge_read import (
    decay_gradient,
    inner_product,
    net_arrivals,
    query_gradients,
    value_gradients,
)
from fla.kernels.families.ridge_solve import solve_systems
from fla.kernels.families.ridge_states import locate_scan, scan_settings, sum_outer, sum_states, tiles_of
from fla.kernels.families.scaled_tiles import (
    TINY,
    allocate_rows,
    load_block,
    load_scaled,
    load_sizes,
    load_wide,
    shrink_rows,
    store_block,
    store_sizes,
    store_state,
)
from fla.kernels.recurrence.portable.tiles import decay_between, load_tokens, matmul, store_tokens

# Rows of a chunk's per-token terms, with G the decay from the start of the chunk.
RIDGE = tl.constexpr(0)  # c
ALONG_PAIR = tl.constexpr(1)  # what this token gives the entering state along y x^T, without their sizes
ALONG_KEY = tl.constexpr(2)  # what the later tokens' c A give it along this token's k k^T
ALONG_STATE = tl.constexpr(3)  # c G^2: what this token's gives it along that state itself
TERMS = tl.constexpr(4)


def backward(
    do: Tensor, d_last_a: Tensor | None, d_last_u: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor,
    gk: Tensor, alpha: Tensor, first_a: Tensor | None, first_u: Tensor | None, cu_seqlens: Tensor | None, mixed: Tensor,
    mixed_sizes: Tensor, x: Tensor, x_sizes: Tensor, scale: float, ratio: float, steps: int, dq: Tensor, dk: Tensor,
    dv: Tensor, dg: Tensor, dgk: Tensor, d_alpha: Tensor, d_first_a: Tensor, d_first_u: Tensor,
) -> None:  # fmt: skip
    do, d_last_a, d_last_u, q, k, v, alpha = all_dense(do, d_last_a, d_last_u, q, k, v, alpha)
    first_a, first_u = all_dense(first_a, first_u)
    a, u = sum_states(k, v, gk, g, first_a, first_u, None, None, cu_seqlens)
    where, cells, tiles = extent(k, cu_seqlens), a.sizes.numel(), tiles_of(k, v) | {"num_stages": 1}
    key_tiles, read = {name: tiles[name] for name in ("H", "K", "BK", "num_stages")}, (mixed, mixed_sizes, k, v, do)
    d_mixed, y, reads = allocate_rows(k), allocate_rows(k), torch.empty_like(u.totals)
    launch(query_gradients, cells, *read, *u, *d_mixed, reads, scale, *where, **tiles)
    # The map from q to the mixed query is symmetric, so it also maps their gradients.
    norms = solve_systems(a, d_mixed, k, alpha, (dq, None), y, cu_seqlens, ratio, steps)
    terms = norms.new_empty(cells, TERMS.value, CHUNK.value)
    launch(
        ridge_terms, cells, *d_mixed, q, x, x_sizes, *y, alpha, a.totals, norms, terms, d_alpha, ratio, *where,
        **key_tiles,
    )  # fmt: skip

    d_a, d_u = ([torch.empty_like(sums.states), torch.empty_like(sums.sizes)] for sums in (a, u))
    programs, settings = scan_settings(k, v, where[1])
    launch(
        scan_gradients, programs, k, x, y[0], terms, *a, *d_a, d_last_a, d_first_a, mixed, mixed_sizes, do, u.totals,
        *d_u, d_last_u, d_first_u, scale, *where, **settings,
    )  # fmt: skip
    dk_by_u = d_mixed  # The two parts of dk nearly cancel, so this one is not rounded to bfloat16.
    launch(value_gradients, cells, *read, *u, *d_u, reads, *dk_by_u, dv, dg, scale, *where, **tiles)
    launch(key_gradients, cells, k, x, x_sizes, *y, *a, *d_a, terms, *dk_by_u, dk, dgk, *where, **key_tiles)


@triton.jit
def term_row(terms, cell, ROW: tl.constexpr):
    return terms + (cell.to(tl.int64) * TERMS + ROW) * CHUNK + tl.arange(0, CHUNK)


@triton.jit(do_not_specialize=RUNTIME)
def ridge_terms(
    d_mixed, d_mixed_sizes, q, x, x_sizes, y, y_sizes, alpha, totals, norms, terms, d_alpha, ratio, cu_seqlens,
    sequences, length, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Also gives the gradient of alpha, and multiplies the sizes of y by it in place."""
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    head = start * H + cell % H
    solution, x_size = load_scaled(x, x_sizes, head, tokens, H, K, BK)
    change = solution.to(tl.float32) * x_size[:, None] - load_wide(q, None, head, tokens, 0, H, K, BK)
    slope = tl.sum(load_wide(d_mixed, d_mixed_sizes, head, tokens, 0, H, K, BK) * change, 1)
    tl.store(d_alpha + head + token * H, slope, token < tokens)
    adjoint, y_size = load_scaled(y, y_sizes, head, tokens, H, K, BK)
    y_size *= load_float(alpha + head + token * H, token < tokens)
    norm = tl.load(norms + cell.to(tl.int64) * CHUNK + token)
    ridge = -ratio * tl.sum(solution.to(tl.float32) * adjoint, 1) * x_size * y_size / tl.where(norm == 0, 1, norm)
    total, _ = load_decays(totals, cell)
    between = decay_between(total[:, None], total[None, :], token[:, None] >= token[None, :])
    tl.store(term_row(terms, cell, RIDGE), ridge)
    tl.store(term_row(terms, cell, ALONG_PAIR), -tl.exp2(total) * x_size * y_size)
    tl.store(term_row(terms, cell, ALONG_KEY), tl.sum(between * (ridge * tl.exp2(total))[:, None], 0))
    tl.store(term_row(terms, cell, ALONG_STATE), ridge * tl.exp2(total) * tl.exp2(total))
    tl.debug_barrier()  # several threads read each size
    store_sizes(y_sizes, y_size, head, tokens, H)


@triton.jit
def sum_gradients_of_a(
    k, x, y, terms, totals, states, sizes, d_states, d_sizes, d_last, d_first, owner, cu_seqlens, length,
    H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    start, tokens, slot = locate_sequence(cu_seqlens, owner // H, length, CHUNK)
    gradient = load_block(d_last, owner, 0, 0, K, K, BK, BK).to(tl.float32)
    for turn in range(tl.cdiv(tokens, CHUNK)):
        chunk = tl.cdiv(tokens, CHUNK) - 1 - turn
        cell, head = (slot + chunk) * H + owner % H, (start + chunk * CHUNK) * H + owner % H
        left = tokens - chunk * CHUNK
        store_state(d_states, d_sizes, cell, gradient, 0, K, K, False)
        _, whole = load_decays(totals, cell)
        along_state = tl.sum(tl.load(term_row(terms, cell, ALONG_STATE))) * tl.load(sizes + cell)
        gradient = gradient * tl.exp2(whole) + along_state * load_block(states, cell, 0, 0, K, K, BK, BK).to(tl.float32)
        keys = load_tokens(k + head * K, left, 0, H, K, CHUNK, BK)
        gradient = matmul(tl.trans(keys) * tl.load(term_row(terms, cell, ALONG_KEY))[None, :], keys, gradient, "bf16")
        weights = tl.load(term_row(terms, cell, ALONG_PAIR))
        unit = tl.maximum(tl.max(tl.abs(weights)), TINY)
        adjoint = tl.trans(load_tokens(y + head * K, left, 0, H, K, CHUNK, BK)) * (weights / unit)[None, :]
        gradient += unit * matmul(adjoint, load_tokens(x + head * K, left, 0, H, K, CHUNK, BK), None, "fp16")
    store_block(d_first, owner, gradient, 0, K, K)


@triton.jit(do_not_specialize=RUNTIME)
def scan_gradients(
    k, x, y, terms, a_totals, a_states, a_sizes, d_a, d_a_sizes, d_last_a, d_first_a, mixed, mixed_sizes, do, u_totals,
    d_u, d_u_sizes, d_last_u, d_first_u, scale, cu_seqlens, sequences, length, H: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """The gradients of the A and the U that leave each chunk."""
    owner, column = locate_scan(V, BV)
    if column < 0:
        sum_gradients_of_a(
            k, x, y, terms, a_totals, a_states, a_sizes, d_a, d_a_sizes, d_last_a, d_first_a, owner, cu_seqlens, length,
            H, K, BK,
        )  # fmt: skip
    else:
        sum_outer(
            mixed, mixed_sizes, do, u_totals, d_u, d_u_sizes, d_last_u, d_first_u, scale, owner, column, cu_seqlens,
            length, H, K, V, BK, BV, BY_NORM=False, BACKWARD=True,
        )  # fmt: skip


@triton.jit(do_not_specialize=RUNTIME)
def key_gradients(
    k, x, x_sizes, y, y_sizes, totals, states, sizes, d_states, d_sizes, terms, dk_by_u, dk_sizes, dk, dgk, cu_seqlens,
    sequences, length, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """The gradients of k and gk. In a square tile, a row is a key and a column a later token."""
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    head = start * H + cell % H
    total, whole = load_decays(totals, cell)
    ridge, size, d_size = tl.load(term_row(terms, cell, RIDGE)), tl.load(sizes + cell), tl.load(d_sizes + cell)
    state_to_next = tl.exp2(whole) * size * d_size * inner_product(states, d_states, cell, 0, K, K, BK, BK)
    keys, key_size = shrink_rows(load_tokens(k + head * K, tokens, 0, H, K, CHUNK, BK))
    between = decay_between(total[None, :], total[:, None], token[:, None] <= token[None, :])

    overlaps = matmul(keys, tl.trans(keys), None, "fp16") * key_size[:, None] * key_size[None, :]
    arriving = net_arrivals(between * ridge[None, :] * matmul(overlaps * overlaps, between, None, "bf16"))
    of_keys = (2 * overlaps * matmul(between * ridge[None, :], tl.trans(between), None, "bf16")).to(tl.bfloat16)

    solution, x_size = load_scaled(x, x_sizes, head, tokens, H, K, BK)
    adjoint, y_size = load_scaled(y, y_sizes, head, tokens, H, K, BK)
    between *= key_size[:, None] * (-x_size * y_size)[None, :]
    of_adjoint = matmul(keys, tl.trans(solution), None, "fp16")
    of_solution = matmul(keys, tl.trans(adjoint), None, "fp16") * between
    arriving += net_arrivals(of_solution * of_adjoint * key_size[:, None])
    of_adjoint *= between
    unit = tl.maximum(tl.max(tl.maximum(tl.abs(of_solution), tl.abs(of_adjoint)), 1), TINY)
    of_solution = (of_solution * (1 / unit)[:, None]).to(tl.float16)
    of_adjoint = (of_adjoint * (1 / unit)[:, None]).to(tl.float16)

    read = tl.zeros([CHUNK], tl.float32)
    with_state, key_to_next = read, read
    for column in range(0, K, 64):
        state = load_block(states, cell, 0, column, K, K, BK, 64)
        own_keys = load_tokens(k + head * K, tokens, column, H, K, CHUNK, 64)
        own_adjoint = load_tokens(y + head * K, tokens, column, H, K, CHUNK, 64)
        read += tl.sum(matmul(solution, state, None, "fp16") * own_adjoint, 1)
        gradient = matmul(keys, load_block(d_states, cell, 0, column, K, K, BK, 64), None, "fp16")
        gradient = matmul(keys, tl.trans(load_block(d_states, cell, column, 0, K, K, 64, BK)), gradient, "fp16")
        gradient *= (key_size * d_size * tl.exp2(whole - total))[:, None]
        key_to_next += 0.5 * tl.sum(gradient * own_keys, 1)
        image = matmul(keys, state, None, "fp16") * (size * key_size)[:, None]
        with_state += tl.sum(image * own_keys, 1)
        gradient += image * (2 * tl.load(term_row(terms, cell, ALONG_KEY)))[:, None]
        pairs = matmul(of_solution, load_tokens(x + head * K, tokens, column, H, K, CHUNK, 64), None, "fp16")
        gradient += matmul(of_adjoint, own_adjoint, pairs, "fp16") * unit[:, None]
        gradient += load_wide(dk_by_u, dk_sizes, head, tokens, column, H, K, 64)
        store_tokens(dk + head * K, matmul(of_keys, own_keys, gradient, "bf16"), tokens, column, H, K)

    total, _ = load_decays(totals, cell)
    between = decay_between(total[None, :], total[:, None], token[:, None] <= token[None, :])
    through_state = between * with_state[:, None] * (ridge * tl.exp2(total))[None, :]
    read *= load_sizes(x_sizes, head, tokens, H) * load_sizes(y_sizes, head, tokens, H)
    arriving += tl.sum(through_state, 0) + size * tl.exp2(total) * (ridge * size * tl.exp2(total) - read)
    arriving += net_arrivals(through_state)
    tl.store(dgk + head + token * H, decay_gradient(arriving, key_to_next, state_to_next), token < tokens)
