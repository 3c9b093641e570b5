"""The order of the kernels, their tiles, and the buffers between them.

`fla.ops.core.online_kernels` describes the arguments.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.kernels.common.chunk_decay import extent, tile_width
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.varlen import count_slots
from fla.kernels.families.online.delta_scan import scan_delta, scan_delta_backward
from fla.kernels.families.online.factors import FACTORS
from fla.kernels.families.online.gradients import key_gradients, pair_gradients
from fla.kernels.families.online.norm_scan import scan_blocks, scan_blocks_backward
from fla.kernels.families.online.tables import eta_gradients, rate_gradients, unroll_rates, weigh_pairs
from fla.kernels.recurrence.padding import pad
from fla.kernels.recurrence.tiling import matmul_precision
from fla.utils import hardware


class Plan(NamedTuple):
    """The sizes of one call."""

    where: tuple[Tensor | None, int, int]  # the kernels' `cu_seqlens, sequences, length`
    chunk: int  # tokens in a tile
    cells: int  # chunks times heads
    scans: int  # programs of a scan
    dtype: torch.dtype  # of the buffers
    rates: dict[str, Any]  # the settings of the kernels that read only a chunk's rates
    pairs: dict[str, Any]  # of those that multiply its tokens
    keys: dict[str, Any]  # of `key_gradients`
    scan: dict[str, Any]  # of the scans


def aligned(*tensors: Tensor | None) -> list[Any]:
    """Dense, and starting at a multiple of 16 bytes, as the kernels need on Hopper."""
    return [None if x is None else pad(x, x.shape) for x in tensors]


def plan(q: Tensor, v: Tensor, cu_seqlens: Tensor | None, rule: str, block: int) -> Plan:
    (batch, length, heads, _), keys, values = q.shape, int(q.shape[3]), v.shape[3]
    gpu, width, where = hardware.gpu(q.device), tile_width(keys), extent(q, cu_seqlens)
    fast, precision = q.dtype == torch.bfloat16, matmul_precision(gpu, q.dtype)
    roomy = fast and gpu.tile_kib >= 200
    if rule != "delta":
        span = block
    elif fast:
        span = 64 if roomy or width <= 128 else 32
    else:  # tiles in float32
        span = 16
    chunk = max(16, power_of_two(span))
    rates = {"H": heads, "SPAN": span, "CHUNK": chunk, "num_warps": 1, "num_stages": 1}
    pairs = rates | {"K": keys, "RULE": rule, "PRECISION": precision, "num_warps": 4 if chunk > 16 else 1}
    key_tiles = pairs | {"V": values, "BK": width if fast and chunk == 16 else 64, "num_warps": 4}
    if rule == "delta":
        rows, warps, stages = (64, 8, 2) if roomy and width <= 128 else (32 if fast else 16, 4, 1)
        scan = {"H": heads, "K": keys, "V": values, "BK": width, "BV": rows, "CHUNK": span, "PRECISION": precision}
        scan |= {"STAGES": stages, "num_warps": warps}
        key_tiles |= {"num_stages": 2 if roomy else 1}
        parts = ceil_div(values, rows)
    else:
        scan, parts = pairs | {"BK": width, "num_warps": width // 16}, 1
    cells, dtype = count_slots(batch, length, cu_seqlens, span) * heads, q.dtype if fast else torch.float32
    return Plan(where, chunk, cells, where[1] * heads * parts, dtype, rates, pairs, key_tiles, scan)


def workspaces(q: Tensor, v: Tensor, cu_seqlens: Tensor | None, rule: str, block: int) -> tuple[Tensor, Tensor]:
    """Each chunk's pair matrices, and its factors."""
    call = plan(q, v, cu_seqlens, rule, block)
    pairs = q.new_empty(call.cells, 2 if rule == "delta" else 1, call.chunk, call.chunk, dtype=call.dtype)
    return pairs, q.new_empty(call.cells, FACTORS.value, call.chunk, dtype=torch.float32)


def forward(
    q: Tensor, k: Tensor, v: Tensor, p: Tensor | None, rates: Tensor, norm: Tensor | None, S: Tensor, second: Tensor,
    cu_seqlens: Tensor | None, rule: str, block: int, size: int, scale: float, eps: float, o: Tensor, last_s: Tensor,
    last_second: Tensor, pairs: Tensor, factors: Tensor,
) -> None:  # fmt: skip
    q, k, v, p, rates, norm, S, second = aligned(q, k, v, p, rates, norm, S, second)
    call, s_tables = plan(q, v, cu_seqlens, rule, block), None
    where, probes = call.where, k if p is None else p
    if rule != "ttt":
        s_tables = rates.new_empty(call.cells, call.chunk + 1, call.chunk)
        launch(unroll_rates, call.cells, rates, s_tables, None, None, factors, scale, *where, **call.rates)
    launch(weigh_pairs, call.cells, q, k, probes, rates, s_tables, pairs, factors, scale, *where, **call.pairs)
    shared = (pairs, factors, S, second, last_s, last_second, o)
    if norm is None:
        launch(scan_delta, call.scans, q, k, v, p, *shared, None, None, *where, **call.scan)
    else:
        launch(
            scan_blocks, call.scans, q, k, v, *norm, *shared, *[None] * 7, scale, eps, *where, SIZE=size, **call.scan
        )


def backward(
    do: Tensor, d_last_s: Tensor, d_last_second: Tensor, q: Tensor, k: Tensor, v: Tensor, p: Tensor | None,
    rates: Tensor, norm: Tensor | None, S: Tensor, second: Tensor, cu_seqlens: Tensor | None, pairs: Tensor,
    factors: Tensor, rule: str, block: int, size: int, scale: float, eps: float, dq: Tensor, dk: Tensor, dv: Tensor,
    dp: Tensor, d_rates: Tensor, d_norm: Tensor, dS: Tensor, d_second: Tensor,
) -> None:  # fmt: skip
    q, k, v, p, rates, norm, S, second, do = aligned(q, k, v, p, rates, norm, S, second, do)
    call, (heads, keys), values = plan(q, v, cu_seqlens, rule, block), q.shape[2:], v.shape[3]
    states, d_states = (pairs.new_empty(call.cells, 1 if rule == "ttt" else 2, values, keys) for _ in range(2))
    errors, d_biases, where = pairs.new_empty(v.shape), None, call.where
    firsts, ends = (pairs, factors, S, second, None, None, None), (*aligned(d_last_s, d_last_second), dS, d_second)
    if norm is None:
        dy, dz = do, dv
        launch(scan_delta, call.scans, q, k, v, p, *firsts, states, errors, *where, **call.scan)
        launch(scan_delta_backward, call.scans, q, k, p, pairs, factors, do, *ends, d_states, dv, *where, **call.scan)
    else:
        units, dy, dz = (torch.empty_like(errors) for _ in range(3))
        moments = factors.new_empty(call.cells, 2, call.chunk)
        d_biases = factors.new_empty(call.cells, values) if rule == "ttt" else None
        shares = factors.new_empty(2, where[1], heads, 2, values)  # of `d_norm`, from each scan and sequence
        launch(
            scan_blocks, call.scans, q, k, v, *norm, *firsts, do, states, errors, units, moments, dy, shares[0], scale,
            eps, *where, SIZE=size, **call.scan,
        )  # fmt: skip
        launch(
            scan_blocks_backward, call.scans, q, k, v, *norm, pairs, factors, dy, units, moments, *ends, d_states,
            d_biases, dz, dv, shares[1], scale, *where, SIZE=size, **call.scan,
        )  # fmt: skip
        d_norm.copy_(shares.sum((0, 1)).transpose(0, 1))

    s_tables = u_tables = history = None
    if rule != "ttt":
        s_tables, u_tables = (x.new_empty(call.cells, call.chunk + 1, call.chunk) for x in (rates, pairs))
        history = rates.new_empty(call.cells, call.chunk, 3)
        launch(unroll_rates, call.cells, rates, s_tables, u_tables, history, None, scale, *where, **call.rates)
    probes, parts = k if p is None else p, ceil_div(keys, call.keys["BK"])
    d_scores, d_tables = torch.empty_like(pairs), torch.empty_like(pairs)
    launch(
        pair_gradients, call.cells, q, k, probes, rates, s_tables, errors, dy, dz, d_biases, d_scores, d_tables, scale,
        *where, V=values, **call.pairs,
    )  # fmt: skip
    d_factors = factors.new_empty(call.cells, parts, *factors.shape[1:])
    launch(
        key_gradients, call.cells * parts, q, k, probes, factors, states, d_states, errors, dy, dz, dv, d_scores, dq,
        dk, None if p is None else dp, d_factors, scale, *where, **call.keys,
    )  # fmt: skip
    d_factors = d_factors.sum(1)
    if rule == "ttt":
        launch(eta_gradients, call.cells, d_tables, d_factors, d_rates, *where, **call.rates)
    else:
        launch(
            rate_gradients, call.cells, rates, s_tables, u_tables, history, d_tables, d_factors, d_rates, scale, *where,
            **call.rates, PROBED=rule == "delta",
        )  # fmt: skip
