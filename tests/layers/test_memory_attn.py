"""Attention whose values come from a table of tokens."""

import pytest
import torch
import torch.nn.functional as F

from fla.layers import MemoryAttention
from tests.layers.linear_references import heads, rms, rotary, widened
from tests.models.case import Case
from tests.support.compare import assert_near
from tests.support.tiny_models import in_pieces, uncached


@torch.no_grad()
def test_the_layer_with_padding_equals_its_formula():
    layer = MemoryAttention(32, 4, 2, qkv_bias=True, qk_norm=True, vocab_size=11).double()
    for parameter in layer.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.2)
    x, ids = torch.randn(2, 7, 32).double(), torch.randint(11, (2, 7))
    mask = torch.tensor([[0, 0, 1, 1, 1, 0, 1], [1] * 7]).bool()
    found = layer(x, mask, input_ids=ids.where(mask, -5))[0]
    for row, real in enumerate(mask):
        q, k = heads(layer.q_proj(x[row, real]), 4), heads(layer.k_proj(x[row, real]), 2)
        v = k + rms(layer.m_norm, heads(layer.m_proj.weight[ids[row, real]], 2))
        q, k, v = (t.transpose(0, 1) for t in widened(4, rotary(rms(layer.q_norm, q)), rotary(rms(layer.k_norm, k)), v))
        wanted = layer.o_proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1))
        assert_near(found[row, real], wanted, 1e-6)  # rotary angles are float32


def test_another_type_of_model_gives_it_the_ids_and_resizes_its_table(tmp_path):
    mixer = {"type": "MemoryAttention", "num_heads": 2}
    case = Case("gated_deltanet", changes={"layer_overrides": {"layers": [1], "mixer": mixer}})
    model, ids = case.model(), case.tokens(2) + 6
    model.resize_token_embeddings(70, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert_near(
        in_pieces(type(model).from_pretrained(tmp_path), ids, [case.length - 1, 1]),
        uncached(model, ids),
        case.tolerance,
    )


def test_refusals():
    with pytest.raises(ValueError, match="`vocab_size`"):
        MemoryAttention(32, 4)
    with pytest.raises(TypeError, match="`input_ids`"):
        MemoryAttention(32, 4, vocab_size=5)(torch.randn(1, 3, 32))
    with pytest.raises(ValueError, match=r"`input_ids`.*`inputs_embeds`"):
        Case("memory_attn").model()(inputs_embeds=torch.randn(1, 3, 64))
