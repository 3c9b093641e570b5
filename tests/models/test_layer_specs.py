"""`config.layer_specs()` and `config.layer_overrides`."""

import inspect

import pytest
import torch
from transformers import AutoConfig

import fla.layers
from fla.layers import Attention, Mamba2
from fla.models import GatedDeltaNetConfig
from fla.models.base import LayerSpec, ModuleSpec
from fla.models.base.layer_spec import MIXER_NAMES
from fla.modules import MoE
from fla.serving import Engine
from tests.models.case import Case
from tests.models.cases_mixed import ATTENTION, CASES
from tests.models.table import PLAIN, each
from tests.support.compare import assert_near
from tests.support.tiny_models import OLD_CACHE_KEYWORD, in_pieces, tiny_config, tiny_model, tokens, uncached
from tests.support.tolerances import EXACT

pytestmark = OLD_CACHE_KEYWORD
MOE = {"num_experts": 4, "top_k": 2, "intermediate_size": 16}
MAMBA = {"type": "Mamba2", "head_dim": 16, "state_size": 8}


def test_all_four_fields_become_specs_and_survive_saving(tmp_path):
    config = tiny_config(
        num_hidden_layers=4,
        attn={"layers": [1], "num_heads": 4},
        attn_options={"qk_norm": True, "window_size": 8.0},
        moe=MOE | {"layers": [1, 3], "aux_loss_scale": 0.5},
        layer_overrides=[{"layers": [2], "mixer": MAMBA, "mlp": None}, {"layers": [3], "mixer": None}],
    )
    softmax = {"num_heads": 4, "num_kv_heads": 4, "qkv_bias": False, "rope_theta": 1e4, "window_size": 8}
    wanted = [
        LayerSpec(ModuleSpec(), ModuleSpec()),
        LayerSpec(ModuleSpec(Attention, softmax | {"qk_norm": True}), ModuleSpec(MoE, MOE)),
        LayerSpec(ModuleSpec(Mamba2, {"head_dim": 16, "state_size": 8}), None),
        LayerSpec(None, ModuleSpec(MoE, MOE)),
    ]
    config.save_pretrained(tmp_path)
    assert config.layer_specs() == wanted == AutoConfig.from_pretrained(tmp_path).layer_specs()


def test_an_override_takes_the_model_wide_fields_but_not_those_of_the_own_mixer():
    mixer = {"type": "KimiDeltaAttention", "num_heads": 1}
    layer = tiny_model(norm_eps=1e-3, layer_overrides={"layers": [1], "mixer": mixer}).model.layers[1].attn
    assert (layer.hidden_size, layer.layer_idx, layer.o_norm.eps, layer.head_dim) == (64, 1, 1e-3, 128)


@pytest.mark.parametrize("name", MIXER_NAMES)
def test_any_mixer_fits_into_a_model(name):
    small = {
        "num_heads": 2,
        "num_kv_heads": 2,
        "head_dim": 32,
        "state_size": 16,
        "expand": 1,
        "num_slots": 8,
        "topk": 2,
    }
    small |= {"expand_ratio": 16}
    parameters = inspect.signature(getattr(fla.layers, name)).parameters
    mixer = {"type": name} | {key: value for key, value in small.items() if key in parameters}
    model, ids = tiny_model(num_hidden_layers=3, layer_overrides={"layers": [1, 2], "mixer": mixer}), tokens(2, 6)
    assert type(model.model.layers[2].attn).__name__ == name
    assert_near(in_pieces(model, ids, [5, 1]), uncached(model, ids), EXACT)


@each(PLAIN)
def test_every_type_takes_overrides_or_refuses_them(case):
    overrides = [
        {"layers": [0], "mixer": None, "mlp": {"type": "GatedMLP", "intermediate_size": 8}},
        {"layers": [2], "mixer": ATTENTION, "mlp": None},
    ]
    if "layer_overrides" in case.config().lacks:
        with pytest.raises(ValueError, match="layer_overrides"):
            case.config(num_hidden_layers=3, layer_overrides=overrides)
        return
    model, ids = case.model(num_hidden_layers=3, attn=None, layer_overrides=overrides), case.tokens(1)[:, :6]
    first, _, last = model.get_decoder().layers
    assert not first.has_mixer and not last.has_mlp and type(last.mixer_parts()[1]) is Attention
    assert_near(in_pieces(model, ids, [5, 1]), uncached(model, ids), case.tolerance)


def test_half_blocks_compute_their_one_sublayer():
    model = tiny_model(layer_overrides=[{"layers": [0], "mlp": None}, {"layers": [1], "mixer": None}])
    decoder, ids = model.model, tokens(2, 5)
    first, second = decoder.layers
    x = decoder.embeddings(ids)
    x = x + first.attn(first.attn_norm(x))[0]
    x = x + second.mlp(second.mlp_norm(x))
    assert_near(uncached(model, ids), model.lm_head(decoder.norm(x)), EXACT)
    assert [name for name, _ in first.named_children()] == ["attn_norm", "attn"]
    assert [name for name, _ in second.named_children()] == ["mlp_norm", "mlp"]


@each(CASES)
def test_the_engine_runs_mixed_models(case):
    model, ids = case.model(), case.tokens(2)
    wanted = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4)[:, -4:]
    results = Engine(model, max_running=2).generate(ids.tolist(), max_new_tokens=4)
    assert [result.token_ids for result in results] == wanted.tolist()


@pytest.mark.parametrize(
    ("overrides", "changes", "named"),
    [
        ({"mixer": {"type": "Mamba9"}}, {}, "unknown type 'Mamba9'"),
        ({"mixer": MAMBA | {"heads": 2}}, {}, "unknown key 'heads'"),
        ({"mixer": {"type": "GatedDeltaNet", "kwargs": 2}}, {}, "unknown key 'kwargs'"),
        ({"mixer": MAMBA | {"hidden_size": 32}}, {}, "unknown key 'hidden_size'"),
        ({"mixer": MAMBA | {"head_dim": "16"}}, {}, "head_dim"),
        ({"mixer": "Mamba2"}, {}, "a dict with a `type`"),
        ({"mixer": {"type": "BasedLinearAttention"}}, {}, "no cache"),
        ({"mlp": {"type": "MoE"}}, {}, "the field `moe`"),
        ({"mlp": {"type": "UngatedMLP"}}, {}, "needs the key 'intermediate_size'"),
        ({"layers": [], "ffn": None}, {}, "unknown key 'ffn'"),
        ({"layers": [2], "mlp": None}, {}, "indices below 2"),
        ({"mixer": None, "mlp": None}, {}, "neither"),
        ([{"mixer": MAMBA}, {"layers": [1], "mixer": None}], {}, "mixer of layer 1 is set twice"),
        ({"mixer": MAMBA}, {"attn": {"layers": [1], "num_heads": 4}}, "mixer of layer 1 is set twice"),
        ({"mlp": None}, {"moe": MOE}, "mlp of layer 0 is set twice"),
        ({"mlp": None}, {"attnres_block_size": 2}, "attnres_block_size"),
    ],
)
def test_bad_overrides_are_named(overrides, changes, named):
    with pytest.raises(ValueError, match=named):
        tiny_config(layer_overrides=overrides, **changes)


def test_a_block_left_empty_by_its_type_is_refused():
    with pytest.raises(ValueError, match="leaves layer 1 empty"):
        Case("mamba2").model(layer_overrides={"layers": [1], "mixer": None})


def test_overrides_cannot_be_given_by_position():
    parameter = inspect.signature(GatedDeltaNetConfig).parameters["layer_overrides"]
    assert parameter.kind is parameter.KEYWORD_ONLY


@pytest.mark.parametrize(
    ("model_type", "changes", "named"),
    [
        ("gla", {"multipliers": {"attention": 2}}, "multipliers"),
        ("gla", {"multipliers": {"logits": "2"}}, "logits"),
        ("gla", {"layer_overrides": {"post_norm": 1}}, "post_norm"),
        ("gla", {"layer_overrides": {"post_norm": True}, "multipliers": {"residual": 2}}, "post_norm"),
        ("rwkv7", {"layer_overrides": {"post_norm": True}}, "post_norm"),
        ("gla", {"residual_streams": {"count": 2}}, "residual_streams"),
        ("gla", {"residual_streams": {"count": 2, "rank": 2}, "attnres_block_size": 2}, "residual_streams"),
        ("rwkv7", {"residual_streams": {"count": 2, "rank": 2}}, "residual_streams"),
        ("gla", {"layer_overrides": {"mixer": {"type": "IndexedAttention", "index_budget": 7}}}, "index_budget"),
        ("gla", {"kept_tensors": {"lm_head.bias": [64]}}, "kept_tensors"),
        ("transformer", {"attn_options": {"qk_norm_kind": "all_heads"}}, "needs `qk_norm`"),
        ("transformer", {"attn_options": {"softmax_scale": 0}}, "softmax_scale"),
        ("transformer", {"moe": MOE | {"activation": "sqrelu", "swiglu_limit": 2}}, "activation"),
        ("transformer", {"moe": MOE | {"latent_size": 0}}, "latent_size"),
    ],
)
def test_bad_options_of_hybrids_are_named(model_type, changes, named):
    with pytest.raises(ValueError, match=named):
        Case(model_type).model(**changes)
