"""Reads a state that decays by key channel from its other side: S q, where the chunked kernels give S^T q."""

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.args import Inputs, Options
from fla.kernels.common.launch import launch
from fla.kernels.common.varlen import locate_chunk
from fla.kernels.recurrence import passes
from fla.kernels.recurrence.padding import crop, pad
from fla.kernels.recurrence.portable import channel_decay, tiles
from fla.kernels.recurrence.portable.gradients import load_errors
from fla.kernels.recurrence.portable.tiles import load_factor, load_rows, load_tokens, matmul, store_tokens
from fla.kernels.recurrence.run import Run


@triton.jit(do_not_specialize=["sequences", "length"])
def read_columns(
    q, k, v, g, states, errors, factors, spans, cu_seqlens, o, scale, sequences, length,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr, BK: tl.constexpr,
    BV: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """BK channels of one chunk's output. Here q is as wide as v, and o as k."""
    PARTS: tl.constexpr = (K + BK - 1) // BK
    column, cell = tl.program_id(0) % PARTS * BK, tl.program_id(0) // PARTS
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    head, cell = start * H + cell % H, cell.to(tl.int64)
    out = tl.zeros([CHUNK, BK], tl.float32)
    reads = tl.zeros([CHUNK, CHUNK], tl.float32)
    for row in range(0, V, BV):
        queries = load_tokens(q + head * V, tokens, row, H, V, CHUNK, BV)
        out = matmul(queries, load_rows(states + column, cell, row, ROWS, COLUMNS, BV, BK), out, PRECISION)
        written = load_errors(v + head * V, errors, cell, tokens, row, H, V, CHUNK, BV, ROWS)[0]  # its unit is 1
        reads = matmul(queries, tl.trans(written), reads, PRECISION)
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    reads = tl.where(rows >= columns, reads * load_factor(factors, cell, tiles.BETA, CHUNK)[None, :], 0)
    reads = reads.to(states.dtype.element_ty)
    keys = load_tokens(k + head * K, tokens, column, H, K, CHUNK, BK)
    steps = channel_decay.load_gate(g + head * K, None, None, 0, tokens, column, 0.0, H, K, CHUNK, BK, "given")[0]
    exponent = channel_decay.exponents(spans, channel_decay.SO_FAR, steps, PRECISION)
    later, earlier = channel_decay.facing(exponent)
    within = later * matmul(tl.where(rows > columns, reads, 0), keys * earlier, None, PRECISION)
    out = matmul(tl.where(rows == columns, reads, 0), keys, out * tl.exp2(exponent), PRECISION)
    # Each element chooses for itself, so that no later token changes its rounding.
    pending = ~channel_decay.fits(exponent, PRECISION)
    out += tl.where(pending, 0, within)
    if tl.max(pending.to(tl.int32)) > 0:
        for bit in range(4 + CHUNK // 32):
            decay = channel_decay.decay_over(spans, channel_decay.FIRST_LEVEL + bit, steps, PRECISION)
            level = tl.where(channel_decay.level_pairs(rows, columns, bit), reads, 0)
            out += tl.where(pending, decay * matmul(level, keys * decay, None, PRECISION), 0)
    store_tokens(o + head * K, out * scale, tokens, column, H, K)


def forward(q: Tensor, x: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """Returns the output and the final state."""
    run = Run(x, options)
    plan, tiling, k, v, last = run.plan, run.plan.tiling, run.x.k, run.x.v, run.new_state()
    passes.prepare(run, None)
    states, errors = passes.rebuild_states(run, last)
    o = k.new_empty(k.shape) if x.cu_seqlens is None else k.new_zeros(k.shape)
    sizes, keys = tiling.sizes, tiling.keys
    launch(
        read_columns, plan.cells * tiling.key_parts, pad(q, v.shape), k, v, run.x.g, states,
        errors, run.factors, run.spans[0], run.x.cu_seqlens, o, options.scale, plan.sequences, plan.length,
        H=sizes["H"], K=sizes["K"], V=sizes["V"], CHUNK=sizes["CHUNK"], BK=keys["BK"], BV=keys["BV"], ROWS=tiling.rows,
        COLUMNS=tiling.scan["BK"], PRECISION=keys["PRECISION"], num_stages=keys["num_stages"],
    )  # fmt: skip
    return crop(o, x.k.shape), crop(last, x.state_shape(options.v_first))
