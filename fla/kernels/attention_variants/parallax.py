"""Parallax: o = (1 + mean(a)) sum(p v) - sum(p a v), with p the softmax of q . k and the tilts a = r . k.

With e = dO . v, and means taken under p, the tilts' gradient is p (mean(e) - e). The logits' is p (e - dO . o) plus
the tilts' gradient times (a - mean(a)). `statistics` [2, H, tokens] holds log2 of p's denominator, and mean(a).

Each kernel takes `STEP` tokens at a time, and its own block, which needs the causal mask, apart from the others.
"""

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention.indexing import LOWEST
from fla.kernels.attention_variants.blocks import (
    BLOCK,
    SIZES,
    Blocks,
    blocks_of_readers,
    has_queries,
    last_dot,
    load_tokens,
    locate_block,
    oldest_block,
    row_dots,
    softmax_step,
    store_tokens,
    vector_at,
)
from fla.kernels.common.gates import LOG2_E

# The vectors of a cell of `by_query`, which the key kernel loads without a mask.
_LOG_SUM, _MEAN_TILT, _DELTA, _MEAN_READ, _VECTORS = (tl.constexpr(n) for n in range(5))


@triton.jit
def _masked(logits, lead, window, IS_OWN: tl.constexpr, WINDOWED: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    """The tile's first query is `lead` tokens after its first key."""
    rows, columns = tl.arange(0, logits.shape[0])[:, None], tl.arange(0, logits.shape[1])[None, :]
    age = columns - rows if TRANSPOSED else rows - columns
    if IS_OWN:
        logits = tl.where(age >= -lead, logits, float("-inf"))
    if WINDOWED:
        logits = tl.where(age < window - lead, logits, float("-inf"))
    return logits


@triton.jit
def _attend(running, q_tile, r_tile, k_tile, v_tile, scale, lead, window, IS_OWN: tl.constexpr, WINDOWED: tl.constexpr):
    peak, total, tilt, sums, tilted_sums = running
    logits, tilts = tl.dot(q_tile, tl.trans(k_tile)) * (scale * LOG2_E), tl.dot(r_tile, tl.trans(k_tile))
    weights, shrink, peak, total = softmax_step(_masked(logits, lead, window, IS_OWN, WINDOWED), peak, total)
    tilted = weights * tilts
    sums, tilted_sums = sums * shrink[:, None], tilted_sums * shrink[:, None]
    sums = tl.dot(weights.to(v_tile.dtype), v_tile, sums)
    tilted_sums = last_dot(tilted, v_tile, tilted_sums)
    return peak, total, tilt * shrink + tl.sum(tilted, 1), sums, tilted_sums


@triton.jit(do_not_specialize=SIZES)
def parallax_forward(
    q, r, k, v, o, plain, statistics,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    STEP: tl.constexpr, WINDOWED: tl.constexpr,
):  # fmt: skip
    """`plain` gets sum(p v), for the backward pass."""
    head, _, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, True
    )
    if not has_queries(start, past, count):
        return
    position, query = start + tl.arange(0, BLOCK), first_query + start
    exists, everywhere = (position >= past) & (position < count), tl.full([STEP], True, tl.int1)
    q_tile = load_tokens(q, query, head, exists, H, K, K_TILE)
    r_tile = load_tokens(r, query, head, exists, H, K, K_TILE)
    nothing, no_values = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, V_TILE], tl.float32)
    running = (nothing + LOWEST, nothing, nothing, no_values, no_values)

    for lead in tl.static_range(0, BLOCK, STEP):
        is_real = start + lead + tl.arange(0, STEP) < count
        own_keys = load_tokens(k, first_key + start + lead, head // GROUP, is_real, H // GROUP, K, K_TILE)
        own_values = load_tokens(v, first_key + start + lead, head // GROUP, is_real, H // GROUP, V, V_TILE)
        running = _attend(running, q_tile, r_tile, own_keys, own_values, scale, -lead, window, True, WINDOWED)
    oldest = oldest_block(start, past, count, window) * BLOCK
    if oldest < start:  # without this test, Triton keeps the own block in shared memory through the loop
        for other in range(oldest, start, STEP):
            k_tile = load_tokens(k, first_key + other, head // GROUP, everywhere, H // GROUP, K, K_TILE)
            v_tile = load_tokens(v, first_key + other, head // GROUP, everywhere, H // GROUP, V, V_TILE)
            running = _attend(running, q_tile, r_tile, k_tile, v_tile, scale, start - other, window, False, WINDOWED)

    peak, total, tilt, sums, tilted_sums = running
    factor, mean_tilt = (1 / total)[:, None], tilt / total
    store_tokens(o, ((1 + mean_tilt[:, None]) * sums - tilted_sums) * factor, query, head, exists, H, V)
    if plain is not None:
        store_tokens(plain, sums * factor, query, head, exists, H, V)
        statistic = head.to(tl.int64) * all_queries + first_query + position
        tl.store(statistics + statistic, peak + tl.log2(total), exists)
        tl.store(statistics + H * all_queries.to(tl.int64) + statistic, mean_tilt, exists)


@triton.jit
def _add_query_gradients(
    dq_tile, dr_tile, queries, k_tile, v_tile, scale, lead, window, IS_OWN: tl.constexpr, WINDOWED: tl.constexpr
):
    q_tile, r_tile, do_tile, log_sum, mean_tilt, delta, mean_read = queries
    logits = tl.dot(q_tile, tl.trans(k_tile)) * (scale * LOG2_E) - log_sum[:, None]
    reads, tilts = tl.dot(do_tile, tl.trans(v_tile)), tl.dot(r_tile, tl.trans(k_tile))
    weights = tl.exp2(_masked(logits, lead, window, IS_OWN, WINDOWED))
    d_tilts = weights * (mean_read[:, None] - reads)
    d_logits = weights * (reads - delta[:, None]) + d_tilts * (tilts - mean_tilt[:, None])
    dr_tile = tl.dot(d_tilts.to(k_tile.dtype), k_tile, dr_tile)
    return last_dot(d_logits, k_tile, dq_tile), dr_tile


@triton.jit(do_not_specialize=SIZES)
def parallax_query_gradients(
    q, r, k, v, do, by_query, o, plain, statistics, dq, dr,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    STEP: tl.constexpr, WINDOWED: tl.constexpr,
):  # fmt: skip
    head, cell, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, True
    )
    if start >= count:
        return
    position, query = start + tl.arange(0, BLOCK), first_query + start
    exists, everywhere = (position >= past) & (position < count), tl.full([STEP], True, tl.int1)
    q_tile = load_tokens(q, query, head, exists, H, K, K_TILE)
    r_tile = load_tokens(r, query, head, exists, H, K, K_TILE)
    do_tile = load_tokens(do, query, head, exists, H, V, V_TILE)
    statistics += head.to(tl.int64) * all_queries + first_query
    log_sum = tl.load(statistics + position, exists, float("inf"))
    mean_tilt = tl.load(statistics + H * all_queries.to(tl.int64) + position, exists, 0.0)
    delta = row_dots(do_tile, load_tokens(o, query, head, exists, H, V, V_TILE))
    mean_read = row_dots(do_tile, load_tokens(plain, query, head, exists, H, V, V_TILE))
    tl.store(vector_at(by_query, cell, _LOG_SUM, _VECTORS), log_sum)
    tl.store(vector_at(by_query, cell, _MEAN_TILT, _VECTORS), mean_tilt)
    tl.store(vector_at(by_query, cell, _DELTA, _VECTORS), delta)
    tl.store(vector_at(by_query, cell, _MEAN_READ, _VECTORS), mean_read)
    queries = (q_tile, r_tile, do_tile, log_sum, mean_tilt, delta, mean_read)
    dq_tile, dr_tile = tl.zeros([BLOCK, K_TILE], tl.float32), tl.zeros([BLOCK, K_TILE], tl.float32)

    for other in range(oldest_block(start, past, count, window) * BLOCK, start, STEP):
        k_tile = load_tokens(k, first_key + other, head // GROUP, everywhere, H // GROUP, K, K_TILE)
        v_tile = load_tokens(v, first_key + other, head // GROUP, everywhere, H // GROUP, V, V_TILE)
        dq_tile, dr_tile = _add_query_gradients(
            dq_tile, dr_tile, queries, k_tile, v_tile, scale, start - other, window, False, WINDOWED
        )
    for lead in tl.static_range(0, BLOCK, STEP):
        is_real = start + lead + tl.arange(0, STEP) < count
        own_keys = load_tokens(k, first_key + start + lead, head // GROUP, is_real, H // GROUP, K, K_TILE)
        own_values = load_tokens(v, first_key + start + lead, head // GROUP, is_real, H // GROUP, V, V_TILE)
        dq_tile, dr_tile = _add_query_gradients(
            dq_tile, dr_tile, queries, own_keys, own_values, scale, -lead, window, True, WINDOWED
        )

    store_tokens(dq, dq_tile * scale, query, head, exists, H, K)
    store_tokens(dr, dr_tile, query, head, exists, H, K)


@triton.jit
def _add_key_gradients(
    dk_tile, dv_tile, k_tile, v_tile, queries, start, scale, key_start, window, H: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, STEP: tl.constexpr, IS_OWN: tl.constexpr, WINDOWED: tl.constexpr,
):  # fmt: skip
    """Adds the share of the `STEP` queries from `start` on."""
    q, r, do, by_query, first_query, head, past, count = queries
    step = tl.cast(start, tl.int32) // STEP
    position = step * STEP + tl.arange(0, STEP)
    exists = (position >= past) & (position < count)
    q_tile = load_tokens(q, first_query + start, head, exists, H, K, k_tile.shape[1])
    r_tile = load_tokens(r, first_query + start, head, exists, H, K, k_tile.shape[1])
    do_tile = load_tokens(do, first_query + start, head, exists, H, V, v_tile.shape[1])
    vectors = by_query + step * STEP // BLOCK * (_VECTORS - 1) * BLOCK + position
    logits = tl.dot(k_tile, tl.trans(q_tile)) * (scale * LOG2_E) - tl.load(vectors + _LOG_SUM * BLOCK)[None, :]
    reads, tilts = tl.dot(v_tile, tl.trans(do_tile)), tl.dot(k_tile, tl.trans(r_tile))
    weights = tl.exp2(_masked(logits, step * STEP - key_start, window, IS_OWN, WINDOWED, True))
    tilts -= tl.load(vectors + _MEAN_TILT * BLOCK)[None, :]
    d_tilts = weights * (tl.load(vectors + _MEAN_READ * BLOCK)[None, :] - reads)
    d_logits = weights * (reads - tl.load(vectors + _DELTA * BLOCK)[None, :]) + d_tilts * tilts
    dv_tile = tl.dot((weights - weights * tilts).to(do_tile.dtype), do_tile, dv_tile)
    dk_tile = tl.dot(d_tilts.to(r_tile.dtype), r_tile, dk_tile)
    return last_dot(d_logits * scale, q_tile, dk_tile), dv_tile


@triton.jit(do_not_specialize=SIZES)
def parallax_key_gradients(
    q, r, k, v, do, by_query, dk, dv,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    STEP: tl.constexpr, WINDOWED: tl.constexpr,
):  # fmt: skip
    """dk and dv have a head for each query head."""
    head, cell, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    if start >= count:
        return
    is_real = start + tl.arange(0, BLOCK) < count
    k_tile = load_tokens(k, first_key + start, head // GROUP, is_real, H // GROUP, K, K_TILE)
    v_tile = load_tokens(v, first_key + start, head // GROUP, is_real, H // GROUP, V, V_TILE)
    dk_tile, dv_tile = tl.zeros([BLOCK, K_TILE], tl.float32), tl.zeros([BLOCK, V_TILE], tl.float32)
    first_reader, end = blocks_of_readers(start, past, count, window)
    queries = (q, r, do, by_query + (cell - start // BLOCK) * _VECTORS * BLOCK, first_query, head, past, count)

    for other in range(first_reader * BLOCK, end * BLOCK, STEP):
        dk_tile, dv_tile = _add_key_gradients(
            dk_tile, dv_tile, k_tile, v_tile, queries, other, scale, start, window, H, K, V, STEP, False, WINDOWED
        )
    for lead in tl.static_range(0, BLOCK, STEP):
        dk_tile, dv_tile = _add_key_gradients(
            dk_tile, dv_tile, k_tile, v_tile, queries, start + lead, scale, start, window, H, K, V, STEP, True, WINDOWED
        )

    store_tokens(dk, dk_tile, first_key + start, head, is_real, H, K)
    store_tokens(dv, dv_tile, first_key + start, head, is_real, H, V)


def _options(x: Blocks, window: int | None, held_width: int, streamed_width: int, **rule: bool) -> dict[str, int]:
    """Wide heads leave registers for half a block at a time."""
    steps = 2 if x.is_wide else 1
    pipeline = x.pipelined(held_width, streamed_width // steps, **rule)
    return {"STEP": BLOCK.value // steps, "WINDOWED": window is not None} | pipeline


def forward(
    q: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    window: int | None,
    keeps_work: bool,
    o: Tensor,
    plain: Tensor,
    statistics: Tensor,
) -> None:
    x = Blocks(q, k, v, (cu_queries, cu_keys, lengths), scale, window)
    x.launch(
        parallax_forward, x.q, r.contiguous(), x.k, x.v, o, *((plain, statistics) if keeps_work else (None, None)),
        **_options(x, window, 2 * x.key_tile, x.key_tile + x.value_tile, three_to_an_sm=True),
    )  # fmt: skip


def backward(
    q: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    o: Tensor,
    plain: Tensor,
    statistics: Tensor,
    do: Tensor,
    scale: float,
    window: int | None,
    dq: Tensor,
    dr: Tensor,
    dk: Tensor,
    dv: Tensor,
) -> None:
    x = Blocks(q, k, v, (cu_queries, cu_keys, lengths), scale, window)
    shared = (x.q, r.contiguous(), x.k, x.v, do.contiguous(), x.workspace(x.cells, _VECTORS.value, BLOCK.value))
    of_queries, of_keys = 2 * x.key_tile + x.value_tile, x.key_tile + x.value_tile
    x.launch(
        parallax_query_gradients, *shared, o, plain, statistics, dq, dr, **_options(x, window, of_queries, of_keys)
    )
    x.launch(parallax_key_gradients, *shared, dk, dv, **_options(x, window, of_keys, of_queries))
