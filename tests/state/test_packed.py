"""Packed calls on a filled cache pad nothing, and a window bounds what they copy."""

import pytest
import torch

from benchmarks.meters import peak_mib
from fla.layers import Attention
from fla.models.utils import Cache
from fla.serving import Engine
from fla.state import slots
from tests.support.compare import assert_near
from tests.support.tiny_models import tiny_model, tokens

WINDOWS = pytest.mark.parametrize("window", [None, 5])


def attention_layer(window):
    return Attention(32, 2, window_size=window, layer_idx=0).double()


def stored_tokens(cache):
    return cache._layers[0].kv_cache[0].shape[:2].numel()


@WINDOWS
def test_packed_and_dense_calls_in_turn_equal_one_pass(window):
    layer, cache = attention_layer(window), Cache()
    calls = [(2, 2, 2), (9, 0, 1), (0, 12, 0), (1, 1, 1), (0, 0, 0), (3, 0, 8)]  # the new tokens of each sequence
    sequences = [torch.randn(sum(counts), 32).double() for counts in zip(*calls, strict=True)]
    pieces = [x.split(counts) for x, counts in zip(sequences, zip(*calls, strict=True), strict=True)]
    outputs = []
    for counts, *parts in zip(calls, *pieces, strict=True):
        if min(counts) == max(counts) > 0:
            outputs.append(layer(torch.stack(parts), past_key_values=cache)[0].unbind())
        else:
            cu_seqlens = torch.tensor([0, *counts]).cumsum(0)
            outputs.append(layer(torch.cat(parts)[None], None, cache, cu_seqlens=cu_seqlens)[0][0].split(counts))
    found = torch.cat([part for parts in zip(*outputs, strict=True) for part in parts])
    wanted = torch.cat([layer(x[None])[0][0] for x in sequences])
    assert_near(found, wanted, 1e-11)
    gradients = [torch.autograd.grad(o.square().sum(), list(layer.parameters())) for o in (found, wanted)]
    torch.testing.assert_close(*gradients)


@WINDOWS
def test_memory_is_linear_when_documents_continue(window):
    """One long document beside many short ones, which padding would multiply."""

    def peak(short):
        layer, cache, x = attention_layer(window), Cache(), torch.randn(1, 4 * short, 32).double()
        cu_seqlens = torch.tensor([0, 3 * short, *[1] * short]).cumsum(0)
        layer(x, None, cache, cu_seqlens=cu_seqlens)
        found = peak_mib(lambda: layer(x, None, cache.detach(), cu_seqlens=cu_seqlens)[0].sum().backward(), "cpu")
        assert stored_tokens(cache) <= 2 * x.shape[1]
        return found

    assert peak(512) < 5 * peak(128)


@WINDOWS
def test_a_stream_of_documents_keeps_only_what_it_continues(window):
    layer, cache, x = attention_layer(window), Cache(), torch.randn(1, 120, 32).double()
    positions = torch.cat([torch.arange(length) for length in (3, 30, 1, 2, 14, 1, 1, 40, 28)])[None]
    outputs = []
    for part, its_positions in zip(x.split(20, 1), positions.split(20, 1), strict=True):
        outputs.append(layer(part, None, cache.detach(), position_ids=its_positions)[0])
        assert stored_tokens(cache) <= 20 + (window or 40)
    assert_near(torch.cat(outputs, 1), layer(x, position_ids=positions)[0], 1e-11)


def test_a_packed_cache_refuses_what_does_not_continue_it():
    layer, cache, x = attention_layer(5), Cache(), torch.randn(1, 6, 32).double()
    cu_seqlens = torch.tensor([0, 2, 6])
    layer(x, None, cache, cu_seqlens=cu_seqlens)
    with pytest.raises(ValueError, match="holds 2 sequences, but the input has 3"):
        layer(x, None, cache, cu_seqlens=torch.tensor([0, 1, 2, 6]))
    with pytest.raises(ValueError, match="window of 5"):
        attention_layer(None)(x, None, cache, cu_seqlens=cu_seqlens)
    with pytest.raises(ValueError, match="cannot extend"):
        attention_layer(5).float()(x.float(), None, cache, cu_seqlens=cu_seqlens)
    assert stored_tokens(cache) == 6


def test_a_windowed_prefill_copies_only_the_windows_and_the_new_tokens(monkeypatch):
    model, attention, copied = tiny_model("hybrid"), slots.attention, []

    def watched(q, kv, mask, cu_seqlens=None):
        if cu_seqlens is not None and mask.window:
            copied.append(kv.keys.shape[:2].numel() - q.shape[1] - (len(cu_seqlens) - 1) * (mask.window - 1))
        return attention(q, kv, mask, cu_seqlens=cu_seqlens)

    monkeypatch.setattr(slots, "attention", watched)
    prompts = [tokens(1, length)[0].tolist() for length in (150, 2, 3, 2)]
    results = Engine(model, prefill_chunk=64).generate(prompts, max_new_tokens=2)
    assert len(copied) >= 3 and max(copied) <= 0
    wanted = model.generate(torch.tensor(prompts[:1]), max_new_tokens=2, do_sample=False)
    assert results[0].token_ids == wanted[0, 150:].tolist()
