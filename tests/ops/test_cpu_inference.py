"""The shortcuts that a CPU takes without gradients give what the differentiable forms give."""

from functools import partial

import pytest
import torch

from fla.layers import Attention, GatedDeltaNet
from fla.models import TransformerConfig, TransformerForCausalLM
from fla.models.utils import Cache
from fla.modules.rotary import RotaryEmbedding
from fla.modules.scaled_rotary import ScaledRotaryEmbedding
from fla.ops import mamba
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.nn.norm import normalize
from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import DenseKV, Mask
from fla.utils.tree import tensors_in


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def assert_same_without_gradients(function, *inputs, reference=None):
    before = [x.clone() for x in inputs]
    expected = (reference or function)(*(x.clone().requires_grad_() for x in inputs))
    with torch.no_grad():
        torch.testing.assert_close(function(*inputs), expected)
    torch.testing.assert_close(list(inputs), before, rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "length", "edges"), [(2, 1, None), (2, 11, None), (1, 11, [0, 7, 7, 8, 10])])
def test_mamba_in_groups_of_tokens(monkeypatch, rows, length, edges):
    monkeypatch.setattr(mamba, "_STATES_AT_ONCE", 3 * rows * 6 * 4)
    cu_seqlens, sequences = (None, rows) if edges is None else (torch.tensor(edges), len(edges) - 1)
    u, delta, (B, C) = randn(rows, length, 6), randn(rows, length, 6).abs(), randn(2, rows, length, 4)
    inputs = (u, delta, -randn(6, 4).abs(), B, C, randn(6), randn(sequences, 6, 4))
    assert_same_without_gradients(lambda *x: mamba.mamba_scan(*x, True, cu_seqlens), *inputs)


@pytest.mark.parametrize("v_first", [False, True])
def test_one_token_of_the_delta_rule(v_first):
    def last_of(op, q, k, v, g, beta, state, tokens):
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "state_v_first": v_first}
        outputs = []
        for part in zip(*(x.split(tokens, 1) for x in (q, k, v, g, beta)), strict=True):
            o, state = op(*part[:3], g=part[3], beta=part[4], initial_state=state, **options)
            outputs.append(o)
        return torch.cat(outputs, 1), state

    state = randn(2, 4, 5, 8) if v_first else randn(2, 4, 8, 5)
    assert_same_without_gradients(
        lambda *x: last_of(fused_recurrent_gated_delta_rule, *x, tokens=1),
        *(*randn(2, 2, 3, 2, 8), randn(2, 3, 4, 5), -randn(2, 3, 4).abs(), randn(2, 3, 4).sigmoid(), state),
        reference=lambda *x: last_of(chunk_gated_delta_rule, *x, tokens=3),
    )


@pytest.mark.parametrize("window", [None, 3, 9])
def test_one_query_of_grouped_heads(window):
    inputs = (randn(2, 1, 6, 5), *randn(2, 2, 9, 2, 5))
    assert_same_without_gradients(lambda q, k, v: attention(q, DenseKV(k, v), Mask(window=window)), *inputs)


@pytest.mark.parametrize("groups", [1, 3])
def test_norm_with_a_row_of_zeros(groups):
    x = torch.cat([randn(2, 12), torch.zeros(1, 12)])
    assert_same_without_gradients(lambda x, weight: normalize(x, weight, 1e-2, groups=groups), x, randn(12))


def test_float32_norm_with_a_residual():
    x, residual, weight = torch.randn(3, 12), torch.randn(3, 12), torch.randn(12)
    assert_same_without_gradients(lambda x, w, r: normalize(x, w, 1e-2, None, r, True), x, weight, residual)
    with torch.no_grad(), pytest.raises(ValueError, match="`residual` must have shape"):
        normalize(x, weight, 1e-2, None, residual[:1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_rotations_share_only_equal_tables(dtype):
    q, k = randn(2, 3, 4, 8).to(dtype), randn(2, 3, 2, 8).to(dtype)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    modules = RotaryEmbedding(8), RotaryEmbedding(8, 50.0), RotaryEmbedding(4), ScaledRotaryEmbedding(8, 50.0, yarn)
    for positions in (torch.tensor([[5, 6, 7]]), torch.tensor([[5, 6, 7], [0, 1, 90]])):
        for module in modules:
            assert_same_without_gradients(partial(module.rotate, positions=positions), q, k)


@pytest.mark.parametrize("kind", [partial(Attention, num_kv_heads=2), partial(GatedDeltaNet, head_dim=8)])
def test_steps_of_a_layer_leave_the_old_state_alone(kind):
    layer, x, cache = kind(hidden_size=32, num_heads=4, layer_idx=0).double(), randn(2, 6, 32), Cache()
    with torch.no_grad():
        outputs = [layer(x[:, :3], past_key_values=cache, use_cache=True)[0]]
        old = tensors_in(cache.layers[0].state)
        copies = [state.clone() for state in old]
        outputs += [layer(token, past_key_values=cache, use_cache=True)[0] for token in x[:, 3:].split(1, 1)]
        with pytest.raises(ValueError, match="holds 2 sequences"):
            layer(x[:1, :1], past_key_values=cache, use_cache=True)
    torch.testing.assert_close(torch.cat(outputs, 1), layer(x)[0])
    torch.testing.assert_close(old, copies, rtol=0, atol=0)


def test_generate_skips_the_decoders_call_unless_it_is_watched():
    model = TransformerForCausalLM(TransformerConfig(hidden_size=32, num_heads=4, num_hidden_layers=2, vocab_size=50))
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ids, calls = torch.arange(3, 13).view(2, 5), []
    bare = model.eval().generate(ids, **options)
    model.get_decoder().register_forward_hook(lambda *args: calls.append(None))
    torch.testing.assert_close(bare.logits, model.generate(ids, **options).logits, rtol=0, atol=0)
    assert len(calls) == 4
    with pytest.raises(ValueError, match="do not continue the cache"):
        changed = bare.sequences.index_fill(1, torch.tensor([6]), 49 - int(bare.sequences[0, 6]))
        model.generate(changed, past_key_values=bare.past_key_values, max_new_tokens=1)
