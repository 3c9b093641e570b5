"""Wall attention's forward pass without the tree, whose memory only the backward pass needs.

Keys are decayed to the end of their block. Queries walk from the newest block back, and take on each one's decay.
"""

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.attention.forward import normalizer
from fla.kernels.attention_variants import gates, softmax
from fla.kernels.attention_variants.blocks import (
    BLOCK,
    SIZES,
    Blocks,
    has_queries,
    load_tokens,
    locate_block,
    matrix_at,
    oldest_block,
    store_tokens,
)
from fla.kernels.attention_variants.carried.wall import decays_over, load_steps, own_scores
from fla.kernels.recurrence.portable.channel_decay import SO_FAR, TO_COME, span_tables


@triton.jit(do_not_specialize=SIZES)
def decay_keys(
    k, g, spans, decayed_keys, block_decays,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
):  # fmt: skip
    head, cell, first_key, _, _, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, False
    )
    if start + BLOCK >= count:  # no query passes the last block
        return
    everywhere = tl.full([BLOCK], True, tl.int1)
    k_tile = load_tokens(k, first_key + start, head // GROUP, everywhere, H // GROUP, K, K_TILE)
    steps = load_steps(g, first_key + start, head, everywhere, H, K, K_TILE)
    tl.store(matrix_at(block_decays, cell, 1, K_TILE), tl.exp2(tl.sum(steps, 0, keep_dims=True)))
    decayed = k_tile * decays_over(spans, TO_COME, steps.to(tl.float16))
    tl.store(matrix_at(decayed_keys, cell, BLOCK, K_TILE), decayed.to(k_tile.dtype))


@triton.jit(do_not_specialize=SIZES)
def wall_forward(
    q, k, v, g, spans, decayed_keys, block_decays, gate_sums, block_totals, sink, o, log_sums,
    cu_queries, cu_keys, lengths, scale, sequences, row_slots, query_tokens, key_tokens, all_queries, all_keys, window,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_TILE: tl.constexpr, V_TILE: tl.constexpr,
    WINDOWED: tl.constexpr,
):  # fmt: skip
    head, cell, first_key, first_query, past, count, start = locate_block(
        tl.program_id(0), cu_queries, cu_keys, lengths, sequences, row_slots, query_tokens, key_tokens, H, True
    )
    if not has_queries(start, past, count):
        return
    position, everywhere = start + tl.arange(0, BLOCK), tl.full([BLOCK], True, tl.int1)
    exists = (position >= past) & (position < count)
    q_tile = load_tokens(q, first_query + start, head, exists, H, K, K_TILE)
    own_keys = load_tokens(k, first_key + start, head // GROUP, position < count, H // GROUP, K, K_TILE)
    steps = load_steps(g, first_key + start, head, position < count, H, K, K_TILE).to(tl.float16)
    scores = own_scores(q_tile, own_keys, spans, steps)
    logits = softmax.own_logits(scores, scale, gate_sums, cell, count - start, window, False)
    own_values = load_tokens(v, first_key + start, head // GROUP, position < count, H // GROUP, V, V_TILE)
    sums, peak, total = softmax.nothing_attended(V_TILE)
    sums, peak, total = softmax.attend(sums, peak, total, logits, own_values)

    queries, so_far = q_tile * decays_over(spans, SO_FAR, steps), softmax.gates_so_far(gate_sums, cell)
    for back in range(1, start // BLOCK - oldest_block(start, past, count, window) + 1):
        k_tile = tl.load(matrix_at(decayed_keys, cell - back, BLOCK, K_TILE))
        v_tile = load_tokens(v, first_key + start - back * BLOCK, head // GROUP, everywhere, H // GROUP, V, V_TILE)
        sums, peak, total = softmax.attend_to_earlier(
            sums, peak, total, queries.to(k_tile.dtype), k_tile, v_tile, scale, so_far, gate_sums, block_totals, cell,
            cell - back, window, WINDOWED,
        )  # fmt: skip
        queries *= tl.load(block_decays + (cell - back) * K_TILE + tl.arange(0, K_TILE))[None, :]

    factor, log_sum = normalizer(peak, total, sink, head, True)
    store_tokens(o, sums * factor[:, None], first_query + start, head, exists, H, V)
    tl.store(log_sums + head.to(tl.int64) * all_queries + first_query + position, log_sum, exists)


def forward(
    x: Blocks, g: Tensor, gate: Tensor | None, sink: Tensor | None, is_windowed: bool, o: Tensor, log_sums: Tensor
) -> None:
    spans = span_tables(x.q, BLOCK.value)[0]
    decayed = x.workspace(x.cells, BLOCK.value, x.key_tile, dtype=x.q.dtype), x.workspace(x.cells, x.key_tile)
    x.launch(decay_keys, x.k, g, spans, *decayed)
    x.launch(
        wall_forward, x.q, x.k, x.v, g, spans, *decayed, *gates.summed(x, gate), sink, o, log_sums,
        WINDOWED=is_windowed, **x.pipelined(x.key_tile),
    )  # fmt: skip
