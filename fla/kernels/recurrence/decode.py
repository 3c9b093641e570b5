"""The recurrence one token at a time, for decoding. A program owns a few rows of the transposed state."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.args import Inputs, Options
from fla.kernels.common.gates import NORM_EPS, log_decay, write_strength
from fla.kernels.common.launch import ceil_div, launch, power_of_two
from fla.kernels.common.varlen import locate_sequence
from fla.kernels.recurrence.portable.tiles import load_rows, store_rows

ROWS = 16  # whatever the batch, so that a sequence gets the same bits alone and among others


@triton.jit(do_not_specialize=["length", "has_first", "has_last"])
def step_tokens(
    q, k, v, g, beta, A_log, dt_bias, first_state, cu_seqlens, p, b, gk, gv, o, last_state, slots, scale, lower_bound,
    length, has_first, has_last,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    NORMALIZE: tl.constexpr, GATE: tl.constexpr, BETA_RANGE: tl.constexpr, WIDE_BETA: tl.constexpr,
    V_FIRST: tl.constexpr, ERASE: tl.constexpr, BY_CHANNEL: tl.constexpr, PROBE_FIRST: tl.constexpr,
):  # fmt: skip
    SLICES: tl.constexpr = (V + BV - 1) // BV
    row, owner = tl.program_id(0) % SLICES * BV, tl.program_id(0) // SLICES
    head = owner % HV
    start, tokens, _ = locate_sequence(cu_seqlens, owner // HV, length, 1)
    if slots is not None:
        owner = tl.load(slots + owner // HV).to(tl.int32) * HV + head
    rows, columns = row + tl.arange(0, BV), tl.arange(0, BK)
    state = load_rows(first_state, owner, row, V, K, BV, BK, V_FIRST, has_first != 0).to(tl.float32)

    for step in range(tokens):
        gates = (start + step) * HV + head
        key_head = ((start + step) * H + head // (HV // H)) * K
        query = tl.load(q + key_head + columns, columns < K, 0).to(tl.float32)
        key = tl.load(k + key_head + columns, columns < K, 0).to(tl.float32)
        value = tl.load(v + gates * V + rows, rows < V, 0).to(tl.float32)
        if NORMALIZE:
            query *= tl.rsqrt(tl.sum(query * query) + NORM_EPS)
            key *= tl.rsqrt(tl.sum(key * key) + NORM_EPS)
        probe = key if p is None else tl.load(p + key_head + columns, columns < K, 0).to(tl.float32)
        if PROBE_FIRST:
            read = tl.sum(state * probe[None, :], 1)
        if BY_CHANNEL:
            raw, bias = tl.load(g + gates * K + columns, columns < K, 0), head * K + tl.minimum(columns, K - 1)
            state *= tl.exp(log_decay(raw, A_log, dt_bias, head, bias, lower_bound, GATE)[0])[None, :]
        elif g is not None:
            state *= tl.exp(log_decay(tl.load(g + gates), A_log, dt_bias, head, head, lower_bound, GATE)[0])
        if gk is not None:
            state *= tl.exp(tl.load(gk + gates * K + columns, columns < K, 0).to(tl.float32))[None, :]
        if gv is not None:
            state *= tl.exp(tl.load(gv + gates * V + rows, rows < V, 0).to(tl.float32))[:, None]
        if ERASE and not PROBE_FIRST:
            read = tl.sum(state * probe[None, :], 1)
        if b is not None:
            state += read[:, None] * tl.load(b + key_head + columns, columns < K, 0).to(tl.float32)[None, :]
        written = value - read if ERASE and b is None else value
        if beta is not None:
            if WIDE_BETA:
                written *= write_strength(tl.load(beta + gates * V + rows, rows < V, 0), BETA_RANGE)[0]
            else:
                written *= write_strength(tl.load(beta + gates), BETA_RANGE)[0]
        state += written[:, None] * key[None, :]
        tl.store(o + gates * V + rows, scale * tl.sum(state * query[None, :], 1), rows < V)

    if has_last != 0:
        store_rows(last_state, owner, state, row, V, K, V_FIRST)


def run(
    x: Inputs,
    options: Options,
    last_state: Tensor | None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """Returns the output. `last_state`, which may be the initial state itself, is filled if it is wanted.

    With contiguous `slots` [N], both states are pools, of which sequence n uses entry `slots[n]`.
    """
    *tensors, state, cu_seqlens, p, b, gk, gv = (None if t is None else t.contiguous() for t in (*x, gk, gv))
    (_, length, heads, keys), (value_heads, values) = x.q.shape, x.v.shape[2:]
    o = (torch.empty if cu_seqlens is None else torch.zeros)(x.v.shape, dtype=x.v.dtype, device=x.v.device)
    width = power_of_two(keys)
    last_state = o.new_empty(0, dtype=torch.float32) if last_state is None else last_state
    launch(
        step_tokens, x.sequences * value_heads * ceil_div(values, ROWS), *tensors,
        last_state if state is None else state, cu_seqlens, p, b, gk, gv, o, last_state, slots, options.scale,
        options.lower_bound, length, int(state is not None), int(options.keep_state),
        H=heads, HV=value_heads, K=keys, V=values, BK=width, BV=ROWS, NORMALIZE=options.normalize, GATE=options.gate,
        BETA_RANGE=options.beta_range, WIDE_BETA=x.beta is not None and x.beta.dim() == 4, V_FIRST=options.v_first,
        ERASE=options.erase, BY_CHANNEL=x.by_channel, PROBE_FIRST=options.probe_first, num_warps=max(1, width // 64),
    )  # fmt: skip
    return o
