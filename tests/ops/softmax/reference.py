"""The definitions, for one sequence [T, heads, ...], with every score in memory. Scores are [H, t, s]."""

import torch
import torch.nn.functional as F


def spread(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def dots(q, k, scale=None):
    return torch.einsum("thd,shd->hts", q, spread(k, q)) * (q.shape[2] ** -0.5 if scale is None else scale)


def ages(q):
    return torch.arange(len(q))[:, None] - torch.arange(len(q))


def seen(q, window=None):
    return (ages(q) >= 0) & (ages(q) < (window or len(q)))


def between(g):
    """[H, t, s, ...]: g_{s+1} + ... + g_t."""
    totals = g.cumsum(0).transpose(0, 1)
    return totals[:, :, None] - totals[:, None]


def softmax(scores, visible, sink_bias=None):
    terms = scores.where(visible, -torch.inf).exp()
    total = terms.sum(-1, keepdim=True) + (0 if sink_bias is None else sink_bias.exp()[:, None, None])
    return terms / total.where(total > 0, 1)


def read(weights, v):
    return torch.einsum("hts,shd->thd", weights, spread(v, weights.transpose(0, 1)))


def attn(q, k, v, g=None, scale=None, window_size=None, sink_bias=None):
    scores = dots(q, k, scale) + (0 if g is None else between(g))
    return read(softmax(scores, seen(q, window_size), sink_bias), v)


def path(q, k, v, w, beta, g=None, scale=None, use_cache=False):
    scale, keys, rows = scale or q.shape[2] ** -0.5, k[:0], []
    for t in range(len(q)):
        keys = torch.cat([keys - beta[t, :, None] * (keys * w[t]).sum(-1, keepdim=True) * w[t], k[t : t + 1]])
        rows.append(F.pad(dots(q[t : t + 1], keys, 1), (0, len(q) - t - 1)))
    o = read(softmax(scale * (torch.cat(rows, 1) + (0 if g is None else between(g))), seen(q)), v)
    return (o, keys) if use_cache else o


def means(x, size):
    return x[: len(x) // size * size].unflatten(0, (-1, size)).mean(1)


def top(scores, candidates, count):
    scores = scores.tolist()
    return sorted(candidates, key=lambda index: -scores[index])[:count]


def in_blocks(chosen, q, size):
    """`chosen[h][t]` lists blocks."""
    table = [[[s // size in blocks for s in range(len(q))] for blocks in head] for head in chosen]
    return torch.tensor(table).repeat_interleave(q.shape[1] // len(chosen), 0) & seen(q)


def nsa(
    q,
    k,
    v,
    g_cmp=None,
    g_slc=None,
    g_swa=None,
    block_indices=None,
    block_counts=16,
    block_size=64,
    window_size=0,
    scale=None,
):
    size, o, by_token = block_size, 0, isinstance(block_counts, torch.Tensor)
    if g_cmp is not None:
        complete = (torch.arange(len(q) // size) + 1) * size - 1 <= torch.arange(len(q))[:, None]
        weights = softmax(dots(q, means(k, size), scale), complete)
        o = g_cmp[..., None] * read(weights, means(v, size))

    def choose(h, t):
        count = int(block_counts[t, h]) if by_token else block_counts
        if block_indices is not None:
            return block_indices[t, h, : count if by_token else None].tolist()
        importance = F.pad(weights[:, t].detach().unflatten(0, (k.shape[1], -1))[h].sum(0), (0, 1))
        importance[[0, max(t // size - 1, 0), t // size]] = torch.inf
        return top(importance, range(t // size + 1), count)

    chosen = [[choose(h, t) for t in range(len(q))] for h in range(k.shape[1])]
    selected = read(softmax(dots(q, k, scale), in_blocks(chosen, q, size)), v)
    o = o + (selected if g_slc is None else g_slc[..., None] * selected)
    return o + g_swa[..., None] * attn(q, k, v, None, scale, window_size) if window_size else o


def moba(q, k, v, chunk_size, topk):
    ranks = dots(q, means(k, chunk_size))
    chosen = [
        [[t // chunk_size, *top(row, range(t // chunk_size), topk - 1)] for t, row in enumerate(head)] for head in ranks
    ]
    return read(softmax(dots(q, k), in_blocks(chosen, q, chunk_size)), v)


def dsa(q, k, v, q_idx, k_idx, w_idx=None, indices=None, topk=2048, scale=None):
    ranks = (dots(q_idx, k_idx[:, None]).relu() * (1 if w_idx is None else w_idx.T[..., None])).sum(0)
    chosen = [top(row, range(t + 1), topk) for t, row in enumerate(ranks)] if indices is None else indices.tolist()
    return read(softmax(dots(q, k, scale), in_blocks([chosen], q, 1)), v)


def deltaformer(q, k, v, beta=None, C=None):
    earlier, v, u = softmax(dots(q, k), ages(q) > 0), spread(v, q), spread(v, q)[:0]
    for t in range(len(q)):
        u = torch.cat([u, v[t] - (1 if beta is None else beta[t, :, None]) * read(earlier[:, t : t + 1, :t], u)])
    return attn(q, k, u)


def wall_scores(q, k, g, g_scalar=None, scale=None):
    decay = between(g).where(seen(q)[..., None], 0).exp()
    scores = torch.einsum("thd,shd,htsd->hts", q, spread(k, q), decay) * (scale or q.shape[2] ** -0.5)
    return scores + (0 if g_scalar is None else between(g_scalar))


def wall(q, k, v, g, g_scalar=None, sink_bias=None, scale=None, window_size=None):
    return read(softmax(wall_scores(q, k, g, g_scalar, scale), seen(q, window_size), sink_bias), v)


def parallax(q, r, k, v, scale=None, window_size=None, causal=True):
    p, a = softmax(dots(q, k, scale), seen(q, window_size) | (not causal)), dots(r, k, 1)
    return read(p * (1 + (p * a).sum(-1, keepdim=True) - a), v)


def stickbreaking(q, k, v, scale=None, attend_current=False):
    share = dots(q, k, scale).sigmoid() * (ages(q) >= (0 if attend_current else 1))
    weights = torch.stack([share[..., s] * (1 - share[..., s + 1 :]).prod(-1) for s in range(len(q))], -1)
    return read(weights, v), (1 - share).prod(-1).T
