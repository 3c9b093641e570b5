"""The two-gate Oja rule, token by token. Every row of the state adds to the output, so a program holds them all."""

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import all_dense, extent
from fla.kernels.common.gates import NORM_EPS
from fla.kernels.common.launch import launch, power_of_two
from fla.kernels.common.rowwise import load_float
from fla.kernels.common.varlen import locate_sequence
from fla.kernels.recurrence.portable.tiles import load_rows, store_rows


def step(
    q: Tensor, k: Tensor, v: Tensor, gv: Tensor, b: Tensor, c: Tensor, first: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, unit_q: bool, unit_k: bool, o: Tensor, last: Tensor,
) -> None:  # fmt: skip
    (cu_seqlens, sequences, length), (heads, keys), values = extent(q, cu_seqlens), q.shape[2:], v.shape[3]
    rows, columns = power_of_two(keys), power_of_two(values)
    warps = 8 if rows * columns > 4096 else 4
    launch(
        step_oja, sequences * heads, *all_dense(q, k, v, gv, b, c, first), o, last, scale, cu_seqlens, length, H=heads,
        K=keys, V=values, BK=rows, BV=columns, UNIT_Q=unit_q, UNIT_K=unit_k, num_warps=warps,
    )  # fmt: skip


@triton.jit(do_not_specialize=["length"])
def step_oja(
    q, k, v, gv, b, c, first, o, last, scale, cu_seqlens, length, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, UNIT_Q: tl.constexpr, UNIT_K: tl.constexpr,
):  # fmt: skip
    owner, rows, columns = tl.program_id(0), tl.arange(0, BK), tl.arange(0, BV)
    start, tokens, _ = locate_sequence(cu_seqlens, owner // H, length, 1)
    state = tl.zeros([BK, BV], tl.float32)
    if first is not None:
        state = load_rows(first, owner, 0, K, V, BK, BV).to(tl.float32)
    for token in range(tokens):
        head = (start + token) * H + owner % H
        by_key, by_value = head * K + rows, head * V + columns
        query, key = load_float(q + by_key, rows < K), load_float(k + by_key, rows < K)
        value, erase = load_float(v + by_value, columns < V), load_float(b + by_value, columns < V)
        if UNIT_Q:
            query *= tl.rsqrt(tl.sum(query * query) + NORM_EPS)
        if UNIT_K:
            key *= tl.rsqrt(tl.sum(key * key) + NORM_EPS)
        state *= tl.exp(load_float(gv + by_value, columns < V))[None, :]
        error = load_float(c + by_key, rows < K) * key - tl.sum(state * (erase * value)[None, :], 1)
        state += error[:, None] * value[None, :]
        tl.store(o + by_value, scale * tl.sum(state * query[:, None], 0), columns < V)
    store_rows(last, owner, state, 0, K, V)
