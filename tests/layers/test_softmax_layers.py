"""The layers over a cache, and the settings that the models read as their checkpoints were trained."""

import pytest
import torch
import torch.nn.functional as F

from fla import layers
from fla.models.utils import Cache
from tests.models.case import HYBRID, Case
from tests.support.compare import assert_near
from tests.support.tiny_models import uncached

SIZES = {"hidden_size": 32, "num_heads": 4, "num_kv_heads": 2, "layer_idx": 0}
OPTIONS = {
    "ForgettingAttention": {"window_size": 6},
    "PaTHAttention": {"use_forget_gate": True, "use_qk_norm": True},
    "NativeSparseAttention": {"head_dim": 8, "block_size": 3, "block_counts": 5, "window_size": 4},
    "MoBA": {"moba_chunk_size": 3, "moba_topk": 3},
    "DeltaFormerAttention": {},
    "WallAttention": {"window_size": 19, "use_scalar_gate": True, "gate_init_bias": 1.0},
    "Parallax": {"window_size": 6},
    "StickBreakingAttention": {},
}


def softmax_layer(name, **changes):
    return getattr(layers, name)(**SIZES | OPTIONS[name] | changes).double()


@pytest.mark.parametrize("name", OPTIONS)
def test_ragged_calls_on_a_cache_equal_one_pass_with_gradients(name, small_blocks):
    layer, cache = softmax_layer(name), Cache()
    calls = [(3, 20, 0), (22, 0, 0), (1, 1, 1), (0, 0, 0), (2, 19, 7)]  # the new tokens of each sequence
    sequences = [torch.randn(sum(counts), 32, dtype=torch.float64) for counts in zip(*calls, strict=True)]
    pieces = [x.split(counts) for x, counts in zip(sequences, zip(*calls, strict=True), strict=True)]
    outputs = []
    for counts, *parts in zip(calls, *pieces, strict=True):
        bounds = torch.tensor([0, *counts]).cumsum(0)
        outputs.append(layer(torch.cat(parts)[None], past_key_values=cache, cu_seqlens=bounds)[0][0].split(counts))
    found = torch.cat([part for parts in zip(*outputs, strict=True) for part in parts])
    wanted = torch.cat([layer(x[None])[0][0] for x in sequences])
    assert_near(found, wanted, 1e-11)
    gradients = [torch.autograd.grad(o.square().sum(), list(layer.parameters())) for o in (found, wanted)]
    torch.testing.assert_close(*gradients)


@torch.no_grad()
@pytest.mark.parametrize("name", OPTIONS)
def test_rolling_back_a_padded_call(name):
    layer, cache, x = softmax_layer(name), Cache(), torch.randn(2, 30, 32, dtype=torch.float64)
    mask = torch.ones(2, 30, dtype=torch.bool)
    mask[0, :4] = mask[1, 21] = False
    layer(x[:, :20], mask[:, :20], cache)
    cache.activate_past_recording()
    layer(torch.cat([x[:, 20:23], x[:, :5]], 1), mask[:, :28], cache)
    cache.crop(-5)
    assert_near(layer(x[:, 23:], mask, cache)[0], layer(x, mask)[0][:, 23:], 1e-11)


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "changes", "reach"),
    [("ForgettingAttention", {}, 6), ("Parallax", {}, 6), ("WallAttention", {}, 19), ("MoBA", {"moba_topk": 1}, 3)],
)
def test_the_first_token_reaches_only_so_far(name, changes, reach):
    layer, x = softmax_layer(name, **changes), torch.randn(1, 25, 32, dtype=torch.float64).repeat(2, 1, 1)
    x[1, 0] += 1
    assert (layer(x)[0].diff(dim=0)[0].norm(dim=-1) > 1e-12).tolist() == [True] * reach + [False] * (25 - reach)


@pytest.mark.parametrize("name", OPTIONS)
def test_autocast_with_a_cache(name):
    changes = {"NativeSparseAttention": {"block_counts": 9}, "MoBA": {"moba_topk": 9}}  # no choice for rounding to flip
    layer, cache, x = softmax_layer(name, **changes.get(name, {})).float(), Cache(), torch.randn(2, 25, 32)
    with torch.autocast("cpu", torch.bfloat16):
        o = torch.cat([layer(part, past_key_values=cache)[0] for part in x.split(20, 1)], 1)
    assert_near(o, layer(x)[0], 2e-2)
    assert all(g.isfinite().all() for g in torch.autograd.grad(o.sum(), list(layer.parameters())))


def test_moba_refuses_a_window():
    with pytest.raises(ValueError, match="window_size"):
        softmax_layer("MoBA", window_size=8)


@pytest.mark.parametrize(
    ("model_type", "given", "meant"),
    [
        ("forgetting_transformer", {"window_size": 4}, {}),
        ("nsa", {"block_counts": 5, "block_size": 2}, {"block_counts": 8, "block_size": 2}),
        ("moba", {"moba_topk": 1, "moba_chunk_size": 4}, {"moba_topk": 6, "moba_chunk_size": 4}),
        ("moba", {"window_size": 4}, {}),
        ("deltaformer", HYBRID, {}),
    ],
)
def test_a_checkpoint_keeps_its_meaning_with_one_warning(model_type, given, meant):
    case = Case(model_type)
    with pytest.warns(UserWarning, match=next(iter(given))) as caught:
        model = case.model(**given)
    other, ids = case.model(**meant), case.tokens(1)
    other.load_state_dict(model.state_dict())
    assert len(caught) == 1
    assert_near(uncached(model, ids), uncached(other, ids), 1e-6)


def test_stickbreaking_predicts_nothing_across_sequences():
    case = Case("stickbreaking_attn")
    ids = case.tokens(1)
    output = case.model()(ids, labels=ids, cu_seqlens=torch.tensor([0, 8, 21]))
    kept = [t for t in range(20) if t != 7]
    assert_near(output.loss, F.cross_entropy(output.logits[0, kept], ids[0, 1:][kept]), 1e-6)


def test_wall_gates_start_nearly_open():
    case = Case("wall_transformer")
    layer = type(case.model())(case.config(use_scalar_gate=True, gate_init_bias=5.0)).model.layers[0].attn
    assert (layer.g_proj.bias == 5).all() and (layer.gs_proj.bias == 5).all()
