"""All that lies between attention's projections and its softmax: norms, rotary positions and the KV cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chain import launch_chained, wait_for_inputs
from fla.kernels.common.launch import power_of_two
from fla.kernels.decoding.norm import Norm, load_gain
from fla.kernels.decoding.updates import slot_of


class Rotary(NamedTuple):
    frequencies: Tensor  # float32 [R]: channels i and R + i form a pair
    factor: float


@triton.jit(do_not_specialize=["table_stride", "page_size"])
def append_kernel(
    queries, lengths, ring_table, q, k, v, q_weight, k_weight, frequencies, keys, values, seen, slots, page_table,
    q_stride, k_stride, v_stride, table_stride, page_size, eps, factor, query_scale,
    T: tl.constexpr, H: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, R: tl.constexpr,
    NORM: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program takes one token's query head, or its key and value head."""
    token, head = (tl.program_id(0) // (H + KV_HEADS)).to(tl.int64), tl.program_id(0) % (H + KV_HEADS)
    sequence, is_query, channel = token // T, head < H, tl.arange(0, BD)
    position = tl.load(seen + sequence) + token % T
    if page_table is None:
        page = slot_of(slots, sequence)
    else:
        page = tl.load(page_table + sequence * table_stride + position // page_size).to(tl.int64)
    partner = tl.where(channel < R, channel + R, channel - R)
    if NORM != "none":
        weight = tl.where(is_query, q_weight, k_weight)
        gain, partner_gain = load_gain(weight, channel, NORM, D), load_gain(weight, partner, NORM, D)
    if frequencies is not None:
        angle = position.to(tl.float32) * tl.load(frequencies + channel % R)
        cos, sin = factor * tl.cos(angle), tl.where(channel < R, -factor, factor) * tl.sin(angle)
    wait_for_inputs(CHAINED)

    source = tl.where(is_query, q + token * q_stride + head * D, k + token * k_stride + (head - H) * D)
    x = tl.load(source + channel, channel < D, 0).to(tl.float32)
    other = tl.load(source + partner, channel < 2 * R, 0).to(tl.float32)
    value = tl.load(v + token * v_stride + (head - H) * D + channel, (channel < D) & (head >= H), 0)
    if NORM != "none":
        shrink = tl.rsqrt(tl.sum(x * x) / D + eps)
        x, other = x * shrink * gain, other * shrink * partner_gain
    if frequencies is not None:
        x = tl.where(channel < 2 * R, x * cos + other * sin, x)
    if is_query:
        tl.store(queries + (token * H + head) * D + channel, x * query_scale, channel < D)
    else:
        cell = ((page * page_size + position % page_size) * KV_HEADS + head - H) * D + channel
        tl.store(keys + cell, x, channel < D)
        tl.store(values + cell, value, channel < D)
    if (head == 0) & (token % T == T - 1):
        tl.store(lengths + sequence, position + 1)
        if page_table is None:
            tl.store(ring_table + sequence, page)


def append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    norms: tuple[Norm, Norm],
    rotary: Rotary | None,
    query_scale: float,
    keys: Tensor,
    values: Tensor,
    seen: Tensor,
    slots: Tensor | None,
    page_table: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Finishes q and k [N * T, heads * D], and stores k and v from the positions `seen` [N] on.

    Args:
        norms: Of each query head and each key head. They differ only in their weights.
        keys: [pages, page_size, heads, D], like `values`.
        page_table: int32 [N, columns]. Without it, sequence n has the ring `keys[slots[n]]`.

    Returns:
        The queries [N, T, heads, D], and the page table and the int32 lengths [N] with which to read the KV cache.
    """
    (_, page_size, kv_heads, width), sequences = keys.shape, len(seen)
    length, heads = len(q) // sequences, q.shape[1] // width
    queries, lengths = q.new_empty(sequences, length, heads, width), seen.new_empty(sequences, dtype=torch.int32)
    table = lengths.new_empty(sequences, 1) if page_table is None else page_table
    frequencies, factor = rotary or (None, 1.0)
    launch_chained(
        append_kernel, len(q) * (heads + kv_heads), queries, lengths, table, q, k, v, norms[0].weight, norms[1].weight,
        frequencies, keys, values, seen, slots, page_table, q.stride(0), k.stride(0), v.stride(0), table.stride(0),
        page_size, float(norms[0].eps), float(factor), float(query_scale), T=length, H=heads, KV_HEADS=kv_heads,
        D=width, BD=power_of_two(width), R=0 if frequencies is None else len(frequencies), NORM=norms[0].kind,
        num_warps=max(power_of_two(width) // 64, 1),
    )  # fmt: skip
    return queries, table, lengths
