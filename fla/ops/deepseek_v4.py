"""DeepSeek-V4's attention: a window of tokens, and compressed entries that stand for blocks of earlier ones.

One vector, shared by all heads, is both key and value. All three functions are plain PyTorch, and compute in float32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.softmax.blockwise import Block, hide, walk, with_sink
from fla.ops.softmax.topk import best
from fla.utils.checks import INTEGERS, check_counts, check_tensor
from fla.utils.precision import widen

__all__ = ["naive_compress", "naive_v4_attention", "naive_v4_indexer"]


def naive_compress(
    kv: Tensor, gate: Tensor, position_bias: Tensor, compress_rate: int, overlap: bool = False
) -> Tensor:
    """Averages each whole block of tokens into one entry, with a softmax over the block for each channel.

    Args:
        kv: [B, T, D].
        gate: The logits [B, T, D].
        position_bias: [compress_rate, D], added to the logits of each block.
        compress_rate: The tokens in a block. Those after the last whole block are left out.
        overlap: Halves the channels: an entry pools the previous block's first half with its own block's second.

    Returns:
        [B, T // compress_rate, D or D / 2], in float32.
    """
    check_counts(compress_rate=compress_rate)
    check_tensor("kv", kv, ("B", "T", "D"))
    check_tensor("gate", gate, kv.shape, kv.device)
    check_tensor("position_bias", position_bias, (compress_rate, kv.shape[2]), kv.device)
    if overlap and kv.shape[2] % 2:
        raise ValueError(f"with `overlap`, `kv` needs an even number of channels, got {kv.shape[2]}")
    blocks, half = kv.shape[1] // compress_rate, kv.shape[2] // 2
    values, logits = (widen(x[:, : blocks * compress_rate]).unflatten(1, (blocks, compress_rate)) for x in (kv, gate))
    logits = logits + position_bias
    if overlap:
        values, logits = (
            torch.cat([F.pad(x[..., :half], (0, 0, 0, 0, 1, 0), value=absent)[:, :-1], x[..., half:]], 2)
            for x, absent in ((values, 0.0), (logits, -torch.inf))
        )
    return (logits.softmax(2) * values).sum(2)


@torch.no_grad()
def naive_v4_indexer(
    q_idx: Tensor, k_idx: Tensor, w_idx: Tensor, topk: int, compress_rate: int, scale: float | None = None
) -> Tensor:
    """Chooses each token's entries, by the score sum_h w_h scale relu(q_h . k). Among equal scores the earlier wins.

    Args:
        q_idx: Queries [B, T, H, D].
        k_idx: One key for each entry [B, S, D].
        w_idx: The weights of the heads [B, T, H].
        topk: The most entries for a token.
        compress_rate: Token t sees the first (t + 1) // compress_rate entries.
        scale: None means D^-1/2.

    Returns:
        Indices [B, T, min(topk, S)], best first, and -1 where a token sees too few entries.
    """
    check_counts(topk=topk, compress_rate=compress_rate)
    check_tensor("q_idx", q_idx, ("B", "T", "H", "D"))
    check_tensor("k_idx", k_idx, (len(q_idx), "S", q_idx.shape[3]), q_idx.device)
    check_tensor("w_idx", w_idx, q_idx.shape[:3], q_idx.device)
    if q_idx.numel() == 0:
        return q_idx.new_full((*q_idx.shape[:2], min(topk, k_idx.shape[1])), -1, dtype=torch.long)

    def choose(block: Block, q: Tensor, w: Tensor, _: Tensor) -> Tensor:
        scores = block.scale * (widen(q) @ widen(k_idx)[:, None].mT).relu()
        return best((w * scores).sum(1, keepdim=True), _seen_entries(block, k_idx, compress_rate), topk)

    return walk(choose, (q_idx, w_idx[..., None]), (q_idx,), scale=scale)[:, :, 0]


def naive_v4_attention(
    q: Tensor,
    kv: Tensor,
    compressed_kv: Tensor | None,
    sinks: Tensor | None,
    window_size: int,
    compress_rate: int | None = None,
    indices: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Computes one softmax over a window of tokens, the entries that a token sees, and a sink that has no value.

    Args:
        q: Queries [B, T, H, D].
        kv: The tokens' keys, which are their values too, [B, T, D].
        compressed_kv: The entries [B, S, D], or None.
        sinks: The sink's logit for each head [H], or None.
        window_size: Tokens that a query sees, its own included. With `sinks` it may be 0.
        compress_rate: Token t sees the first (t + 1) // compress_rate entries. Required with entries.
        indices: [B, T, any]: of those entries, a token reads only these. -1 stands for none.
        scale: None means D^-1/2.

    Returns:
        [B, T, H, D], in the dtype of q.
    """
    check_tensor("q", q, ("B", "T", "H", "D"))
    batch, length, heads, size = q.shape
    check_tensor("kv", kv, (batch, length, size), q.device)
    check_counts(1 if sinks is None else 0, window_size=window_size)
    if sinks is not None:
        check_tensor("sinks", sinks, (heads,), q.device)
    if compressed_kv is not None:
        check_tensor("compressed_kv", compressed_kv, (batch, "S", size), q.device)
        if compressed_kv.shape[1] > 0:
            check_counts(compress_rate=compress_rate)
    if indices is not None:
        if compressed_kv is None:
            raise ValueError("`indices` chooses among `compressed_kv`, which is None")
        check_tensor("indices", indices, (batch, length, "topk"), q.device, INTEGERS)
    if q.numel() == 0:
        return q.clone()
    entries = kv[:, :0] if compressed_kv is None else compressed_kv

    def attend(block: Block, queries: Tensor, chosen: Tensor | None, tokens: Tensor) -> Tensor:
        count, visible = entries.shape[1], _seen_entries(block, entries, compress_rate or 1)
        if chosen is not None:
            table = chosen.new_zeros(*chosen.shape[:3], count + 1, dtype=torch.bool)
            visible = (
                visible
                & table.scatter_(-1, chosen.where((chosen >= 0) & (chosen < count), count).long(), True)[..., :-1]
            )
        values = torch.cat([widen(tokens), widen(entries)[:, None]], 2)
        near, far = block.scores(queries, values).split([tokens.shape[2], count], -1)
        weights = with_sink(torch.cat([block.masked(near), hide(far, visible)], -1), sinks).softmax(-1)
        return weights[..., : values.shape[2]] @ values

    queries = (q, None if indices is None else indices[:, :, None])
    return walk(attend, queries, (kv[:, :, None],), scale=scale, window=window_size)


def _seen_entries(block: Block, entries: Tensor, rate: int) -> Tensor:
    """[1, 1, T, S]."""
    return torch.arange(entries.shape[1], device=block.device) < (block.positions(block.queries)[..., None] + 1) // rate
