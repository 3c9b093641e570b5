"""Log-linear attention on a Fenwick tree of chunk sums.

Node n, whose lowest set bit is 2^j, sums the 2^j chunks before chunk n. The 2^j chunks from n on read it with level
7 + j, and their sum is its gradient. So the backward pass is the forward one mirrored: a chunk reads one node for each
set bit of its number, and one node's gradient for each clear bit. Node n lies in the slot of chunk n, as [V, K].
"""

from math import gcd

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chunk_decay import CHUNK, RUNTIME, all_dense, extent, load_decays, running_decays, tile_width
from fla.kernels.common.launch import launch
from fla.kernels.common.varlen import locate_chunk
from fla.kernels.recurrence.portable.tiles import (
    decay_between,
    load_rows,
    load_tokens,
    matmul,
    store_rows,
    store_tokens,
)
from fla.utils.allocation import allocate_tokens

INNER = tl.constexpr(7)  # levels inside a chunk
BITS = tl.constexpr(32)
MEMBERS = 8  # heads whose dq or dk one program sums


def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, cu_seqlens: Tensor | None, scale: float
) -> Tensor:
    q, k, v, scales = all_dense(q, k, v, scales)
    o = allocate_tokens(v, cu_seqlens)
    _run("o", q, k, None, v, scales, running_decays(g, cu_seqlens), cu_seqlens, scale, o, None, None, None)
    return o


def backward(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, cu_seqlens: Tensor | None, scale: float
) -> list[Tensor]:
    q, k, v, scales, do = all_dense(q, k, v, scales, do)
    dv, dg, d_scales = allocate_tokens(v, cu_seqlens), allocate_tokens(g, cu_seqlens), scales.new_zeros(scales.shape)
    totals, groups, heads = running_decays(g, cu_seqlens), q.shape[2], v.shape[2]
    terms, crossings = (
        totals.new_empty(*totals.shape[:2], 2, CHUNK.value),
        totals.new_zeros(*totals.shape[:2], BITS.value),
    )
    parts = totals.new_zeros(*q.shape[:3], heads // groups // gcd(heads // groups, MEMBERS), q.shape[3])
    _run("dq", q, k, do, v, scales, totals, cu_seqlens, scale, d_scales, parts, terms, crossings)
    dq = parts.sum(3).to(q.dtype)
    _run("dk", k, q, v, do, scales, totals, cu_seqlens, scale, dv, parts, terms, crossings)
    launch(decay_gradients, len(totals) * heads, terms, crossings, dg, *extent(q, cu_seqlens), H=heads, num_warps=1)
    return [dq, parts.sum(3).to(k.dtype), dv, dg, d_scales]


def _run(
    role: str, own: Tensor, other: Tensor, own_values: Tensor | None, values: Tensor, scales: Tensor, totals: Tensor,
    cu_seqlens: Tensor | None, scale: float, *results: Tensor | None,
) -> None:  # fmt: skip
    (groups, keys), (heads, size) = own.shape[2:], values.shape[2:]
    cells, members = len(totals) * heads, 1 if role == "o" else gcd(heads // groups, MEMBERS)
    nodes, spans = own.new_empty(cells, size, keys), totals.new_empty(cells)
    shared = (other, values, scales, totals, nodes, spans, scale, *extent(own, cu_seqlens))
    sizes = {"G": groups, "H": heads, "K": keys, "V": size, "BK": tile_width(keys), "BV": tile_width(size)}
    sizes["LEVELS"] = scales.shape[3]
    launch(sum_nodes, cells, *shared, **sizes, MIRROR=role == "dk", num_stages=2)
    launch(
        read_nodes,
        cells // members,
        own,
        own_values,
        *results,
        *shared,
        **sizes,
        MEMBERS=members,
        ROLE=role,
    )


@triton.jit
def load_level(scales, level, tokens, scale, H: tl.constexpr, LEVELS: tl.constexpr):
    token = tl.arange(0, CHUNK)
    return scale * tl.load(scales + token * (H * LEVELS) + level, (token < tokens) & (level < LEVELS), 0).to(tl.float32)


@triton.jit(do_not_specialize=RUNTIME)
def sum_nodes(
    other, values, scales, totals, nodes, spans, scale, cu_seqlens, sequences, length,
    G: tl.constexpr, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    LEVELS: tl.constexpr, MIRROR: tl.constexpr,
):  # fmt: skip
    """Writes a node from k and v, or its gradient from q and do; and in `spans` the log decay over those chunks."""
    cell, head = tl.program_id(0), tl.program_id(0) % H
    _, start, before, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, CHUNK)
    if tokens <= 0 or before == 0:
        return
    count = before // CHUNK & -(before // CHUNK)
    level = INNER + tl.sum((count >> tl.arange(0, BITS) > 1).to(tl.int32))
    node, since = tl.zeros([BV, BK], tl.float32), 0.0
    for done in range(tl.minimum(count, tl.cdiv(tokens, CHUNK)) if MIRROR else count):
        gap = done if MIRROR else -1 - done
        token, left = start + gap * CHUNK, tokens - gap * CHUNK
        total, whole = load_decays(totals, cell + gap * H)
        weight = tl.exp2(since + (total if MIRROR else whole - total))
        if MIRROR:
            weight *= load_level(scales + (token * H + head) * LEVELS, level, left, scale, H, LEVELS)
        written = tl.trans(load_tokens(values + (token * H + head) * V, left, 0, H, V, CHUNK, BV))
        keys = load_tokens(other + (token * G + head // (H // G)) * K, left, 0, G, K, CHUNK, BK)
        node = matmul(written.to(tl.float32) * weight[None, :], keys, node, "bf16")
        since += whole
    store_rows(nodes, cell, node, 0, V, K)
    tl.store(spans + cell, since)


@triton.jit(do_not_specialize=RUNTIME)
def read_nodes(
    own, own_values, out, d_own, terms, crossings, other, values, scales, totals, nodes, spans, scale,
    cu_seqlens, sequences, length,
    G: tl.constexpr, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    LEVELS: tl.constexpr, MEMBERS: tl.constexpr, ROLE: tl.constexpr,
):  # fmt: skip
    """A chunk meets its nodes, and then itself.

    ROLE  own  own_values  values  out
    o     q                v       o
    dq    q    do          v       the gradient of `scales`
    dk    k    v           do      dv

    For the decay's gradient, `terms` gets what each token reads or writes, and `crossings` the sum for each node.
    """
    MIRROR: tl.constexpr = ROLE == "dk"
    PARTS: tl.constexpr = H // MEMBERS
    slot, part, token = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS, tl.arange(0, CHUNK)
    _, start, before, tokens = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
    if tokens <= 0:
        return
    number, chunks, group = before // CHUNK, tl.cdiv(before + tokens, CHUNK), (start * G + part // (PARTS // G)) * K
    mine = load_tokens(own + group, tokens, 0, G, K, CHUNK, BK)
    gradient = tl.zeros([CHUNK, BK], tl.float32)
    for member in tl.range(MEMBERS, num_stages=1, disable_licm=True):
        cell, head = slot.to(tl.int64) * H + part * MEMBERS + member, start * H + part * MEMBERS + member
        total, whole = load_decays(totals, cell)
        if ROLE != "o":
            my_values = load_tokens(own_values + head * V, tokens, 0, H, V, CHUNK, BV)
        sums, term = tl.zeros([CHUNK, BV], tl.float32), tl.zeros([CHUNK], tl.float32)
        since, by_level = whole - total if MIRROR else total, (head + token * H) * LEVELS
        for bit in tl.range(min(LEVELS, BITS) - INNER, num_stages=1):
            place = (number >> bit | 1) << bit
            if (number >> bit & 1) != MIRROR and place < chunks:
                node = load_rows(nodes, cell + (place - number) * H, 0, V, K, BV, BK)
                decay = tl.exp2(since)
                weight = decay
                if not MIRROR:
                    weight *= load_level(scales + head * LEVELS, INNER + bit, tokens, scale, H, LEVELS)
                since += tl.load(spans + cell + (place - number) * H)
                seen = matmul(mine, tl.trans(node), None, "bf16")
                if ROLE != "dq":
                    sums += seen * weight[:, None]
                if ROLE != "o":
                    met = tl.sum(seen * my_values.to(tl.float32), 1)
                    gradient = matmul(my_values.to(tl.float32) * weight[:, None], node, gradient, "bf16")
                    term += met * weight
                    tl.store(crossings + cell * BITS + bit, tl.sum(met * weight))
                    if ROLE == "dq":
                        tl.store(out + by_level + INNER + bit, met * decay * scale, token < tokens)

        theirs = load_tokens(other + group, tokens, 0, G, K, CHUNK, BK)
        their_values = load_tokens(values + head * V, tokens, 0, H, V, CHUNK, BV)
        apart, gap = token[:, None] ^ token[None, :], total[:, None] - total[None, :]
        causal = token[:, None] <= token[None, :] if MIRROR else token[:, None] >= token[None, :]
        between = decay_between(-gap if MIRROR else gap, 0.0, causal)
        weights = tl.zeros([CHUNK, CHUNK], tl.float32)
        for level in tl.static_range(INNER):
            vector = load_level(scales + head * LEVELS, level, tokens, scale, H, LEVELS)
            weights = tl.where(apart >= (1 << level) // 2, vector[None, :] if MIRROR else vector[:, None], weights)
        pairs = matmul(mine, tl.trans(theirs), None, "bf16") * between
        if ROLE != "dq":
            store_tokens(out + head * V, matmul(pairs * weights, their_values, sums, "bf16"), tokens, 0, H, V)
        if ROLE != "o":
            d_pairs = matmul(my_values, tl.trans(their_values), None, "bf16")
            gradient = matmul(d_pairs * between * weights, theirs, gradient, "bf16")
            if ROLE == "dq":
                pairs *= d_pairs
                for level in tl.static_range(min(INNER, LEVELS)):
                    chosen = (apart >= (1 << level) // 2) & (apart < (1 << level))
                    tl.store(out + by_level + level, scale * tl.sum(tl.where(chosen, pairs, 0), 1), token < tokens)
                pairs = tl.where(apart > 0, pairs * weights, 0)
                term += tl.sum(pairs, 1) - tl.sum(pairs, 0)
            tl.store(terms + (2 * cell + MIRROR) * CHUNK + token, term)
    if ROLE != "o":
        store_tokens(d_own + (start * PARTS + part) * K, gradient, tokens, 0, PARTS, K)


@triton.jit(do_not_specialize=RUNTIME)
def decay_gradients(terms, crossings, dg, cu_seqlens, sequences, length, H: tl.constexpr):
    """Sums the pairs of tokens that lie on both sides of each step. Between chunks, nothing has to cancel."""
    cell, token, bit = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK), tl.arange(0, BITS)[None, :]
    _, start, before, tokens = locate_chunk(cu_seqlens, tl.program_id(0) // H, sequences, length, CHUNK)
    if tokens <= 0:
        return
    # A pair passes over this chunk if it shares a run with the pair's reader, and is earlier, or with its writer.
    number, chunks, passing = before // CHUNK, tl.cdiv(before + tokens, CHUNK), 0.0
    for first in range(0, chunks, 32):
        others = first + tl.arange(0, 32)[:, None]
        passes = ((others ^ number) >> bit == 0) & tl.where(number >> bit & 1 == 1, others > number, others < number)
        passing += tl.sum(
            tl.load(crossings + (cell + (others - number) * H) * BITS + bit, passes & (others < chunks), 0)
        )
    later = tl.cumsum(tl.load(terms + 2 * cell * CHUNK + token), 0, reverse=True)
    earlier = tl.cumsum(tl.load(terms + (2 * cell + 1) * CHUNK + token - 1, token > 0, 0), 0)
    tl.store(dg + (start + token) * H + cell % H, later + earlier + passing, token < tokens)
