"""Configs, initialisation, saving and loading."""

import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM, GatedDeltaNetModel
from fla.models.utils import Cache
from tests.support.tiny_models import VARIANTS, assert_fresh, tiny_config, tiny_model, tokens, uncached, wide_config


@pytest.mark.parametrize("variant", VARIANTS)
def test_loading_keeps_every_value(variant, tmp_path):
    model = tiny_model(variant)
    for parameter in model.parameters():
        parameter.data.fill_(0.123)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is GatedDeltaNetForCausalLM and loaded.state_dict().keys() == model.state_dict().keys()
    assert all((parameter == 0.123).all() for parameter in loaded.parameters())
    assert type(AutoModel.from_pretrained(tmp_path)) is GatedDeltaNetModel


@pytest.mark.parametrize("tied", [False, True])
def test_round_trip_keeps_logits_and_ties(tied, tmp_path):
    model, ids = tiny_model("hybrid", tie_word_embeddings=tied), tokens(1, 12)
    model.save_pretrained(tmp_path)
    for other in (model, AutoModelForCausalLM.from_pretrained(tmp_path), pickle.loads(pickle.dumps(model))):
        assert torch.equal(uncached(other, ids), uncached(model, ids))
        assert (other.lm_head.weight is other.model.embeddings.weight) == tied
        assert other.model.layers[1].attn.A_log._no_weight_decay


def test_a_missing_tensor_is_initialised_and_its_neighbours_are_not(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    weights, missing = load_file(tmp_path / "model.safetensors"), "model.layers.0.attn.dt_bias"
    weights = {key: value.clone() for key, value in weights.items() if key != missing}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(loaded[key], value) for key, value in weights.items())
    assert F.softplus(loaded[missing]).min() >= 0.99e-3 and F.softplus(loaded[missing]).max() <= 0.101


def test_initial_values():
    assert_fresh(GatedDeltaNetForCausalLM(wide_config(pad_token_id=0)))


def test_meta_device():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(wide_config(tie_word_embeddings=True))
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    model.post_init()
    assert_fresh(model)
    assert not list(model.buffers()) and model.lm_head.weight is model.model.embeddings.weight


def test_resized_embeddings_train_and_load(tmp_path):
    model, ids = tiny_model(tie_word_embeddings=True), torch.tensor([[5, 107, 109]])
    model.resize_token_embeddings(110, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path)(ids, labels=ids).loss == model(ids, labels=ids).loss


def test_config_round_trip_keeps_unknown_keys(tmp_path):
    config = tiny_config("hybrid", use_cache=False, pad_token_id=7, hidden_ratio=4.0, conv_size=4.0, note="mine")
    config.save_pretrained(tmp_path)
    loaded = AutoConfig.from_pretrained(tmp_path)
    assert (loaded.use_cache, loaded.pad_token_id, loaded.note, loaded.attn) == (False, 7, "mine", config.attn)
    assert type(loaded.conv_size) is int
    assert tiny_config() == tiny_config() != tiny_config(num_heads=4)


def test_config_takes_its_fields_by_position():
    names = list(inspect.signature(GatedDeltaNetConfig.__init__).parameters)
    assert names[:4] == ["self", "attn_mode", "hidden_size", "expand_v"]
    assert names[31:35] == ["output_gate_activation", "attn_options", "moe", "layer_overrides"]
    assert GatedDeltaNetConfig("chunk", 128).hidden_size == 128


def test_attn_is_copied_with_its_defaults():
    given, config = {"layers": (1,), "num_heads": 4, "mine": 1}, tiny_config()
    config.attn = given
    defaults = {"num_kv_heads": 4, "qkv_bias": False, "window_size": None, "rope_theta": 10000.0}
    assert config.attn == {"layers": [1], "num_heads": 4, "mine": 1, **defaults}
    assert given == {"layers": (1,), "num_heads": 4, "mine": 1}
    with pytest.raises(ValueError, match="layers"):
        config.attn = {"layers": [2], "num_heads": 4}


def test_an_unknown_key_of_attn_warns_by_name():
    attn = [{"layers": [0], "num_heads": 4}, {"layers": [1], "num_heads": 4, "softcap": 30}]
    with pytest.warns(UserWarning, match="`attn` ignores the unknown key 'softcap'"):
        config = tiny_config(attn=attn)
    with pytest.warns(UserWarning, match="'softcap'"):
        GatedDeltaNetModel(config)


@pytest.mark.filterwarnings("error:.*(unknown key|nothing reads)")
def test_rotary_dim_and_o_bias_of_attn_are_built_saved_and_loaded(tmp_path):
    model = tiny_model(attn={"layers": [1], "num_heads": 4, "rotary_dim": 8, "o_bias": True})
    model.model.layers[1].attn.o_proj.bias.data.normal_()
    model.save_pretrained(tmp_path)
    loaded, ids = AutoModelForCausalLM.from_pretrained(tmp_path), tokens(1, 12)
    assert loaded.model.layers[1].attn.rotary.dim == 8
    assert torch.equal(uncached(loaded, ids), uncached(model, ids))


@pytest.mark.parametrize(
    "message, changes",
    [
        ("layers", {"attn": {"num_heads": 4}}),
        ("layers", {"attn": [{"layers": [0], "num_heads": 4}] * 2}),
        ("num_heads", {"attn": {"layers": [0], "num_heads": True}}),
        ("window_size", {"attn": {"layers": [0], "num_heads": 4, "window_size": 0}}),
        ("rope_theta", {"attn": {"layers": [0], "num_heads": 4, "rope_theta": float("inf")}}),
        ("qkv_bias", {"attn": {"layers": [0], "num_heads": 4, "qkv_bias": 1}}),
        ("num_kv_heads", {"attn": {"layers": [0], "num_heads": 4, "num_kv_heads": 3}}),
        ("o_bias", {"attn": {"layers": [0], "num_heads": 4, "o_bias": "no"}}),
        ("rotary_dim", {"attn": {"layers": [0], "num_heads": 4, "rotary_dim": 0}}),
        ("rotary_dim", {"attn": {"layers": [0], "num_heads": 4, "rotary_dim": 18}}),
        ("attnres_block_size", {"attnres_block_size": 3}),
        ("cannot both", {"fuse_linear_cross_entropy": True}),
        ("hidden_size", {"hidden_size": "64"}),
        ("head_dim", {"head_dim": None}),
        ("num_v_heads", {"num_v_heads": 3}),
        ("expand_v", {"expand_v": 1.3}),
        ("mode", {"attn_mode": "fastest"}),
    ],
)
def test_bad_config_is_named(message, changes):
    with pytest.raises(ValueError, match=message):
        tiny_model(**changes)


def test_saved_cache_continues_a_loaded_model(tmp_path):
    model, ids = tiny_model("hybrid"), tokens(2, 12)
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        cache = model(ids[:, :10]).past_key_values
        cache.save(tmp_path / "prompt.safetensors")
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
        again = loaded(ids[:, 10:], past_key_values=Cache.load(tmp_path / "prompt.safetensors", loaded)).logits
        assert torch.equal(again, model(ids[:, 10:], past_key_values=cache).logits)
