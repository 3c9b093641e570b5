"""DeepSeek-V4's compression, indexer and attention against loops over tokens in float64."""

import pytest
import torch

from fla.ops.deepseek_v4 import naive_compress, naive_v4_attention, naive_v4_indexer

B, T, H, D, RATE = 2, 37, 3, 6, 4
pytestmark = pytest.mark.usefixtures("small_blocks")


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same(found, wanted, leaves):
    dy = torch.randn_like(wanted)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found, leaves, dy), torch.autograd.grad(wanted, leaves, dy))


@pytest.mark.parametrize("overlap", [False, True])
def test_compress(overlap):
    kv, gate, bias = normal(B, T, D), normal(B, T, D), normal(RATE, D)
    entries = []
    for start in range(0, T - RATE + 1, RATE):
        pooled = [(t, slice(D // 2, D) if overlap else slice(D)) for t in range(start, start + RATE)]
        pooled += [(t, slice(D // 2)) for t in range(start - RATE, start) if overlap and start]
        weights = [(gate[:, t, channels] + bias[t % RATE, channels]).exp() for t, channels in pooled]
        entries.append(
            sum(w * kv[:, t, channels] for w, (t, channels) in zip(weights, pooled, strict=True)) / sum(weights)
        )
    assert_same(naive_compress(kv, gate, bias, RATE, overlap), torch.stack(entries, 1), (kv, gate, bias))
    assert naive_compress(kv[:, :3], gate[:, :3], bias, RATE, overlap).shape == (B, 0, D // 2 if overlap else D)


@pytest.mark.parametrize("topk", [3, 20])
def test_indexer(topk):
    q, k, w = normal(B, T, H, D), normal(B, T // RATE, D), normal(B, T, H)
    found, width = naive_v4_indexer(q, k, w, topk, RATE), min(topk, T // RATE)
    for row in range(B):
        for t in range(T):
            scores = [(w[row, t] @ (q[row, t] @ key).relu()).item() for key in k[row, : (t + 1) // RATE]]
            ranked = sorted(range(len(scores)), key=lambda entry, scores=scores: -scores[entry])
            assert found[row, t].tolist() == (ranked + [-1] * width)[:width]


@pytest.mark.parametrize(("entries", "window"), [("none", 5), ("all", 5), ("chosen", 5), ("all", 0)])
def test_attention(entries, window):
    q, kv, compressed, sinks = normal(B, T, H, D), normal(B, T, D), normal(B, T // RATE, D), normal(H)
    indices = torch.randint(-1, T // RATE, (B, T, 3)) if entries == "chosen" else None
    wanted = torch.empty(q.shape, dtype=q.dtype)
    for row in range(B):
        for t in range(T):
            seen = [
                s for s in range((t + 1) // RATE) if entries == "all" or (entries == "chosen" and s in indices[row, t])
            ]
            values = torch.cat([kv[row, max(t + 1 - window, 0) : t + 1], compressed[row, seen]])
            weights = (q[row, t] @ values.T * D**-0.5).exp()
            wanted[row, t] = weights @ values / (weights.sum(-1) + sinks.exp())[:, None]
    found = naive_v4_attention(q, kv, None if entries == "none" else compressed, sinks, window, RATE, indices)
    assert_same(found, wanted, (q, kv, sinks) + (compressed,) * (entries != "none"))


def test_a_prompt_too_short_for_an_entry_needs_no_rate():
    q, kv, sinks = normal(B, 3, H, D), normal(B, 3, D), normal(H)
    assert torch.equal(naive_v4_attention(q, kv, kv[:, :0], sinks, 5), naive_v4_attention(q, kv, None, sinks, 5))


def test_bad_arguments_are_named():
    q, kv, sinks = normal(B, T, H, D), normal(B, T, D), normal(H)
    with pytest.raises(ValueError, match="`compress_rate`"):
        naive_v4_attention(q, kv, kv[:, :2], sinks, 5)
    with pytest.raises(ValueError, match="`window_size`"):
        naive_v4_attention(q, kv, None, None, 0)
    with pytest.raises(ValueError, match="`indices`"):
        naive_v4_attention(q, kv, None, sinks, 5, indices=torch.zeros(B, T, 1, dtype=torch.long))
    with pytest.raises(ValueError, match="`overlap`"):
        naive_compress(kv[..., :5], kv[..., :5], normal(RATE, 5), RATE, True)
