"""The gradients of Gated KalmaNet's solution x, as if its iteration had converged.

Let y solve the same system for the gradient of x. Then the gradient of a token's A is -y x^T + c A, where the second
term comes from the ridge: c = -ratio (y . x) / f. A scan carries these back through the chunks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import CHUNK, RUNTIME, all_dense, extent, load_decays, tile_width
from fla.kernels.common.launch import launch
from fla.kernels.common.rowwise import load_float
from fla.kernels.common.varlen import locate_chunk, locate_sequence
from fla.kernels.families.ridge_solve import solve_systems, sum_keys, unit_rows
from fla.kernels.recurrence.portable.tiles import (
    decay_between,
    load_rows,
    load_tokens,
    matmul,
    store_rows,
    store_tokens,
)
from fla.utils.allocation import allocate_tokens

# Rows of a chunk's per-token terms, with G the decay from the start of the chunk.
RIDGE = tl.constexpr(0)  # c
ALONG_KEY = tl.constexpr(1)  # what the later tokens' c A give the entering state along this token's k k^T
ALONG_STATE = tl.constexpr(2)  # c G^2: what this token's gives it along that state itself
TERMS = tl.constexpr(3)


def backward(
    d_mixed: Tensor, d_last: Tensor | None, x: Tensor, q: Tensor, k: Tensor, gk: Tensor, alpha: Tensor | None,
    first: Tensor | None, cu_seqlens: Tensor | None, ratio: float, steps: int,
) -> list[Tensor | None]:  # fmt: skip
    """The gradients of q, k, gk, alpha and the first A."""
    d_mixed, d_last, q, k, alpha, first = all_dense(d_mixed, d_last, q, k, alpha, first)
    systems = sum_keys(k, gk, first, cu_seqlens)
    # The map from q to the mixed query is symmetric, so it also maps their gradients.
    dq, y, norms = solve_systems(systems, d_mixed, k, alpha, cu_seqlens, ratio, steps)
    (totals, states, state_sizes, d_first), y = systems, dq if y is None else y
    (heads, size), cells, where = k.shape[2:], state_sizes.numel(), extent(k, cu_seqlens)
    sizes, terms = {"H": heads, "K": size, "BK": tile_width(size)}, totals.new_empty(cells, TERMS.value, CHUNK.value)
    d_alpha = None if alpha is None else allocate_tokens(alpha, cu_seqlens)
    launch(ridge_terms, cells, d_mixed, q, x, y, alpha, totals, norms, terms, d_alpha, ratio, *where, **sizes)
    d_states = torch.empty_like(states, dtype=torch.bfloat16)
    launch(
        scan_gradients, where[1] * heads * sizes["BK"] // 64, k, x, y, totals, states, state_sizes, terms, d_last,
        d_states, d_first, *where, **sizes, num_stages=1 if torch.version.hip else 2,
    )  # fmt: skip
    dk, dgk = allocate_tokens(k, cu_seqlens), allocate_tokens(gk, cu_seqlens)
    launch(
        key_gradients,
        cells,
        k,
        x,
        y,
        totals,
        states,
        state_sizes,
        d_states,
        terms,
        dk,
        dgk,
        *where,
        **sizes,
        num_stages=1,
    )
    return [dq, dk, dgk, d_alpha, d_first]


@triton.jit
def term_row(terms, cell, ROW: tl.constexpr):
    return terms + (cell.to(tl.int64) * TERMS + ROW) * CHUNK + tl.arange(0, CHUNK)


@triton.jit(do_not_specialize=RUNTIME)
def ridge_terms(
    d_mixed, q, x, y, alpha, totals, norms, terms, d_alpha, ratio, cu_seqlens, sequences, length, H: tl.constexpr,
    K: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Also gives the gradient of alpha, and multiplies y by it in place."""
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    head = start * H + cell % H
    solution = load_tokens(x + head * K, tokens, 0, H, K, CHUNK, BK).to(tl.float32)
    adjoint = load_tokens(y + head * K, tokens, 0, H, K, CHUNK, BK).to(tl.float32)
    if alpha is not None:
        adjoint *= load_float(alpha + head + token * H, token < tokens)[:, None]
        store_tokens(y + head * K, adjoint, tokens, 0, H, K)
        change = solution - load_tokens(q + head * K, tokens, 0, H, K, CHUNK, BK).to(tl.float32)
        slope = tl.sum(load_tokens(d_mixed + head * K, tokens, 0, H, K, CHUNK, BK).to(tl.float32) * change, 1)
        tl.store(d_alpha + head + token * H, slope, token < tokens)
    norm = tl.load(norms + cell.to(tl.int64) * CHUNK + token)
    ridge = -ratio * tl.sum(solution * adjoint, 1) / tl.where(norm == 0, 1, norm)
    total, _ = load_decays(totals, cell)
    between = decay_between(total[:, None], total[None, :], token[:, None] >= token[None, :])
    tl.store(term_row(terms, cell, RIDGE), ridge)
    tl.store(term_row(terms, cell, ALONG_KEY), tl.sum(between * (ridge * tl.exp2(total))[:, None], 0))
    tl.store(term_row(terms, cell, ALONG_STATE), ridge * tl.exp2(total) * tl.exp2(total))


@triton.jit(do_not_specialize=RUNTIME)
def scan_gradients(
    k, x, y, totals, states, sizes, terms, d_last, d_states, d_first, cu_seqlens, sequences, length, H: tl.constexpr,
    K: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """64 rows of the gradient of the A that leaves each chunk."""
    row, owner = tl.program_id(0) % (BK // 64) * 64, tl.program_id(0) // (BK // 64)
    start, tokens, slot = locate_sequence(cu_seqlens, owner // H, length, CHUNK)
    gradient = tl.zeros([64, BK], tl.float32)
    if d_last is not None:
        gradient = load_rows(d_last, owner, row, K, K, 64, BK).to(tl.float32)
    for turn in range(tl.cdiv(tokens, CHUNK)):
        chunk = tl.cdiv(tokens, CHUNK) - 1 - turn
        cell, head, left = (
            (slot + chunk) * H + owner % H,
            (start + chunk * CHUNK) * H + owner % H,
            tokens - chunk * CHUNK,
        )
        store_rows(d_states, cell, gradient, row, K, K)
        total, whole = load_decays(totals, cell)
        along_state = tl.sum(tl.load(term_row(terms, cell, ALONG_STATE))) * tl.load(sizes + cell)
        gradient = gradient * tl.exp2(whole) + along_state * load_rows(states, cell, row, K, K, 64, BK).to(tl.float32)
        adjoint = tl.trans(load_tokens(y + head * K, left, row, H, K, CHUNK, 64)) * -tl.exp2(total)[None, :]
        gradient = matmul(adjoint, load_tokens(x + head * K, left, 0, H, K, CHUNK, BK), gradient, "bf16")
        weighted = tl.trans(load_tokens(k + head * K, left, row, H, K, CHUNK, 64))
        weighted = weighted * tl.load(term_row(terms, cell, ALONG_KEY))[None, :]
        gradient = matmul(weighted, load_tokens(k + head * K, left, 0, H, K, CHUNK, BK), gradient, "bf16")
    store_rows(d_first, owner, gradient, row, K, K)


@triton.jit
def net_arrivals(flows):
    """What reaches each token from earlier ones, less what leaves it for later ones."""
    token = tl.arange(0, CHUNK)
    flows = tl.where(token[:, None] < token[None, :], flows, 0)
    return tl.sum(flows, 0) - tl.sum(flows, 1)


@triton.jit(do_not_specialize=RUNTIME)
def key_gradients(
    k, x, y, totals, states, sizes, d_states, terms, dk, dgk, cu_seqlens, sequences, length, H: tl.constexpr,
    K: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """A decay's gradient sums what crosses it: from the entering state or a key, to a later token or the next chunk."""
    cell, token = tl.program_id(0), tl.arange(0, CHUNK)
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    head = start * H + cell % H
    total, whole = load_decays(totals, cell)
    ridge, size = tl.load(term_row(terms, cell, RIDGE)), tl.load(sizes + cell)
    keys = load_tokens(k + head * K, tokens, 0, H, K, CHUNK, BK)
    solution = load_tokens(x + head * K, tokens, 0, H, K, CHUNK, BK)

    # In a square tile, a row is a key and a column a later token.
    between = decay_between(total[None, :], total[:, None], token[:, None] <= token[None, :])
    with_solution = matmul(keys, tl.trans(solution), None, "bf16")
    of_solution = matmul(keys, tl.trans(load_tokens(y + head * K, tokens, 0, H, K, CHUNK, BK)), None, "bf16") * -between
    key_to_token = with_solution * of_solution
    of_solution, of_adjoint = of_solution.to(tl.bfloat16), (with_solution * -between).to(tl.bfloat16)
    overlaps = matmul(keys, tl.trans(keys), None, "bf16")
    key_to_token += between * ridge[None, :] * matmul(overlaps * overlaps, between, None, "bf16")
    arriving = net_arrivals(key_to_token)
    of_keys = (2 * overlaps * matmul(between * ridge[None, :], tl.trans(between), None, "bf16")).to(tl.bfloat16)

    small_keys, key_shrinkage = unit_rows(keys)
    solution, solution_shrinkage = unit_rows(solution)
    read = tl.zeros([CHUNK], tl.float32)
    with_state, key_to_next, state_to_next = read, read, 0.0
    for column in range(0, BK, 64):
        state, d_state = load_rows(states, cell, column, K, K, 64, BK), load_rows(d_states, cell, column, K, K, 64, BK)
        state_to_next += tl.sum(tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1))
        own_keys = load_tokens(k + head * K, tokens, column, H, K, CHUNK, 64)
        adjoint = load_tokens(y + head * K, tokens, column, H, K, CHUNK, 64)
        read += tl.sum(matmul(solution, tl.trans(state), None, "fp16") * adjoint, 1)
        d_state = d_state.to(tl.float32) + load_rows(d_states, cell, column, K, K, 64, BK, False).to(tl.float32)
        gradient = matmul(keys, tl.trans(d_state), None, "bf16") * tl.exp2(whole - total)[:, None]
        key_to_next += 0.5 * tl.sum(gradient * own_keys, 1)
        image = matmul(small_keys, tl.trans(state), None, "fp16") * (size * tl.exp2(0.5 * key_shrinkage))[:, None]
        with_state += tl.sum(image * own_keys, 1)
        gradient += image * (2 * tl.load(term_row(terms, cell, ALONG_KEY)))[:, None]
        gradient = matmul(of_solution, load_tokens(x + head * K, tokens, column, H, K, CHUNK, 64), gradient, "bf16")
        gradient = matmul(of_keys, own_keys, matmul(of_adjoint, adjoint, gradient, "bf16"), "bf16")
        store_tokens(dk + head * K, gradient, tokens, column, H, K)

    total, _ = load_decays(totals, cell)
    between = decay_between(total[None, :], total[:, None], token[:, None] <= token[None, :])
    through_state = between * with_state[:, None] * (ridge * tl.exp2(total))[None, :]
    read *= tl.exp2(0.5 * solution_shrinkage)
    arriving += tl.sum(through_state, 0) + size * tl.exp2(total) * (ridge * size * tl.exp2(total) - read)
    arriving += net_arrivals(through_state)
    crossing = tl.where(token[:, None] <= token[None, :], arriving[None, :], key_to_next[None, :])
    tl.store(dgk + head + token * H, tl.sum(crossing, 1) + tl.exp2(whole) * size * state_to_next, token < tokens)
