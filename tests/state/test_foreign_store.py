"""Layers on a cache of another library's class."""

from itertools import pairwise

import pytest
import torch
from transformers import DynamicCache

from fla import layers
from tests.support.compare import assert_near
from tests.support.tolerances import EXACT

BUILD = {
    "GatedDeltaNet": {"num_heads": 2, "head_dim": 8},
    "GatedSlotAttention": {"num_heads": 2},
    "Mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8},
    "RWKV6Attention": {"num_heads": 2},
    "Attention": {"num_heads": 2},
    "ForgettingAttention": {"num_heads": 2},
}
NEED_A_COUNT = {"MultiScaleRetention": {"num_heads": 2}, "Attention": {"num_heads": 2, "window_size": 4}}


class Minimal:
    """Has only `update`, `__len__` and `__getitem__`, and only the keys that it was given."""

    def __init__(self):
        self.entries = []

    def __len__(self):
        return len(self.entries)

    def __getitem__(self, index):
        return self.entries[index]

    def update(self, attn_state=None, layer_idx=0, offset=1, cache_kwargs=None, **states):
        self.entries += [{} for _ in range(len(self), layer_idx + 1)]
        entry = self.entries[layer_idx]
        if attn_state is not None:
            old, window = entry.get("attn_state"), (cache_kwargs or {}).get("window_size", 0)
            joined = attn_state if old is None else [torch.cat(pair, 1) for pair in zip(old, attn_state, strict=True)]
            entry["attn_state"] = tuple(x[:, -window:] for x in joined)
        entry.update(states)
        return entry


class Counting(Minimal):
    seen = 0

    def get_seq_length(self, layer_idx=0):
        return self.seen

    def update(self, offset=1, **others):
        self.seen += offset
        return super().update(**others)


def build(name, options):
    layer = getattr(layers, name)(hidden_size=32, layer_idx=1, **options)
    for parameter in layer.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    return layer


def in_pieces(layer, x, cache, mask=None):
    outputs = []
    for start, end in pairwise([0, 6, 7, 10]):
        given = {"attention_mask": None if mask is None else mask[:, :end], "use_cache": True}
        output, _, returned = layer(x[:, start:end], past_key_values=cache, **given)[:3]
        assert returned is cache
        outputs.append(output)
    return torch.cat(outputs, 1)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("name", BUILD)
def test_pieces_equal_one_pass(name, gradients):
    layer, x = build(name, BUILD[name]), torch.randn(2, 10, 32)
    with torch.set_grad_enabled(gradients):
        assert_near(in_pieces(layer, x, Minimal()), layer(x)[0], EXACT)
        mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 1, 1, 0, 1, 1, 1, 1]])
        assert_near(in_pieces(layer, x, Minimal(), mask), layer(x, mask)[0], EXACT)


@pytest.mark.parametrize("name", NEED_A_COUNT)
def test_positions_come_from_the_mask_or_the_cache_and_are_never_guessed(name):
    layer, x = build(name, NEED_A_COUNT[name]), torch.randn(2, 10, 32)
    assert_near(in_pieces(layer, x, Minimal(), torch.ones(2, 10)), layer(x)[0], EXACT)
    assert_near(in_pieces(layer, x, Counting()), layer(x)[0], EXACT)
    with pytest.raises(ValueError, match="`get_seq_length`, or pass `attention_mask`"):
        in_pieces(layer, x, Minimal())


def test_what_such_a_cache_cannot_hold_is_refused_and_leaves_it_as_it_was():
    layer, x, cache = build("Attention", BUILD["Attention"]), torch.randn(1, 3, 32), Minimal()
    with pytest.raises(ValueError, match="packed documents"):
        layer(x, None, cache, cu_seqlens=torch.tensor([0, 1, 3]))
    assert len(cache) == 0
    layer(x, None, cache)
    with pytest.raises(ValueError, match="pads behind cached tokens"):
        layer(x, torch.tensor([[1, 1, 1, 1, 0, 1]]), cache)
    assert cache[1]["attn_state"][0].shape[1] == 3


@pytest.mark.parametrize("kind", [dict, list, DynamicCache])
def test_another_interface_is_refused(kind):
    with pytest.raises(TypeError, match=f"`past_key_values` must be.*got {kind.__name__}"):
        build("Attention", BUILD["Attention"])(torch.randn(1, 3, 32), None, kind())
