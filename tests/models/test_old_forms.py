"""Checkpoints in old layouts, configs as people edit them, and model types that transformers has too."""

import json
import sys
import warnings

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import fla
from tests.models.case import Case
from tests.support.processes import run_python
from tests.support.tiny_models import uncached


def fuse_gate_and_up(weights):
    for key in [key for key in weights if key.endswith("mlp.up_proj.weight")]:
        gate = key.replace("up_proj", "gate_proj")
        weights[gate] = torch.cat([weights[gate], weights.pop(key)])


def stack_mixes(weights):
    for path in [key.removesuffix("x_r") for key in weights if key.endswith("x_r")]:
        weights[f"{path}x_x"] = torch.cat([weights.pop(f"{path}x_{letter}")[0] for letter in "rwkvag"])


def rename(weights, old="backbone.embeddings.", new="backbone.embedding."):
    weights.update({key.replace(old, new): weights.pop(key) for key in list(weights) if old in key})


OLD = {"gated_deltanet": fuse_gate_and_up, "samba": fuse_gate_and_up, "rwkv7": stack_mixes, "mamba2": rename}


def write(folder, config, weights, form="safetensors"):
    config.save_pretrained(folder)
    if form == "bin":
        torch.save(weights, folder / "pytorch_model.bin")
    elif form == "shards":
        places = {key: f"part{n % 2}.safetensors" for n, key in enumerate(weights)}
        for file in set(places.values()):
            save_file({key: x for key, x in weights.items() if places[key] == file}, folder / file, {"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    else:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["safetensors", "shards", "bin"])
@pytest.mark.parametrize("model_type", OLD)
def test_from_pretrained_converts_old_layouts(model_type, form, tmp_path):
    model = Case(model_type).model(tie_word_embeddings=form == "shards")
    OLD[model_type](weights := model.state_dict())
    if model.config.tie_word_embeddings:
        del weights["lm_head.weight"]
    write(tmp_path, model.config, weights, form)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded, model)
    assert_same(AutoModel.from_pretrained(tmp_path), model.base_model)
    loaded.save_pretrained(tmp_path / "again")
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "again"), model)


@pytest.mark.parametrize("model_type", OLD)
def test_load_state_dict_converts_old_layouts(model_type):
    model, other, wrapped = (Case(model_type).model() for _ in range(3))
    OLD[model_type](weights := model.state_dict())
    keys = list(weights)
    other.load_state_dict(weights)
    torch.nn.Sequential(wrapped).load_state_dict({f"0.{key}": x for key, x in weights.items()})
    assert_same(other, model)
    assert_same(wrapped, model)
    assert list(weights) == keys


@pytest.mark.parametrize("names", ["k", "qk"])
def test_a_tied_feature_map_loads_under_either_name(names, tmp_path):
    model = Case("linear_attn").model(feature_map="hedgehog", tie_feature_map_qk=True)
    weights = {key.replace("map_q", f"map_{n}"): x.clone() for key, x in model.state_dict().items() for n in names}
    assert any("feature_map_k" in key for key in weights)
    write(tmp_path, model.config, weights)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded, model)


def test_a_shard_with_only_the_gate_is_no_old_layout():
    model, key = Case("gated_deltanet").model(), "model.layers.0.mlp.gate_proj.weight"
    gate = torch.randn_like(model.state_dict()[key])
    assert not model.load_state_dict({key: gate}, strict=False).unexpected_keys
    assert torch.equal(model.state_dict()[key], gate)


@pytest.mark.parametrize("old, new", [("attn_norm.", "attn.norm."), ("model.embeddings", "model.embed_tokens")])
def test_an_unknown_layout_leaves_no_weight_random(old, new, tmp_path):
    model = Case("gated_deltanet").model()
    rename(weights := model.state_dict(), old, new)
    write(tmp_path, model.config, weights)
    with pytest.raises(ValueError, match=f"lacks .*{old}.* unknown .*{new}"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


def test_a_tensor_that_nothing_needs_is_reported(tmp_path):
    model, spare = Case("delta_net").model(), "model.layers.0.attn.norm.weight"
    write(tmp_path, model.config, model.state_dict() | {spare: torch.ones(64)})
    with pytest.warns(UserWarning, match=f"nothing reads the checkpoint's `{spare}`, so"):
        loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert list(report["unexpected_keys"]) == [spare]
    assert_same(loaded, model)


def test_each_kind_of_unread_tensor_is_named_once_and_a_head_never(tmp_path):
    model = Case("delta_net").model()
    spare = {f"model.layers.{index}.attn.{name}": torch.ones(1) for index in (0, 1) for name in ("o_proj.bias", "sink")}
    write(tmp_path, model.config, model.state_dict() | spare)
    with pytest.warns(UserWarning, match=r"checkpoint's `\S*0.attn.o_proj.bias`, `\S*0.attn.sink` and 2 more"):
        type(model.model).from_pretrained(tmp_path)


ODDITIES = {
    "gla": {"use_gk": True, "clamp_min": None, "share_conv_kernel": True, "rms_norm_eps": 1e-6, "hidden_ratio": 4.0},
    "gsa": {"use_rope": False, "share_conv_kernel": True, "intermediate_size": None, "num_hidden_layers": 2.0},
    "transformer": {"attention_bias": False, "num_heads": 2.0, "num_kv_heads": None, "note": {"by": "me"}},
    "mamba": {"dt_rank": 4.0, "expand": 2.0, "state_size": 16.0},
    "mamba2": {"rms_norm": True, "time_step_rank": 128, "dt_limit": [0, {"__float__": "Infinity"}]},
    "rwkv7": {"num_heads": 32, "value_dim": None, "hidden_ratio": 4.0, "head_dim": 32.0},
}


@pytest.mark.parametrize("model_type", ODDITIES)
def test_an_edited_config_loads_the_same(model_type, tmp_path):
    case = Case(model_type, changes={"num_heads": 2, "num_kv_heads": None} if model_type == "transformer" else {})
    model, ids, file = case.model(), case.tokens(1), tmp_path / "config.json"
    write(tmp_path, model.config, model.state_dict())
    file.write_text(json.dumps(json.loads(file.read_text()) | ODDITIES[model_type]), encoding="utf-8-sig")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is ignored")
        for kind in (AutoModelForCausalLM, type(model)):
            torch.testing.assert_close(uncached(kind.from_pretrained(tmp_path), ids), uncached(model, ids))


def test_an_old_field_that_would_matter_warns():
    with pytest.warns(UserWarning, match="`rms_norm_eps` is ignored.*`norm_eps`"):
        assert Case("gated_deltanet").model(rms_norm_eps=0.5).model.norm.eps == 1e-6


@pytest.mark.parametrize("fields", [{"head_size": 64}, {"architectures": ["Rwkv7ForCausalLM"]}])
def test_the_other_port_of_rwkv7_is_refused(fields, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "rwkv7"} | fields))
    with pytest.raises(ValueError, match="another port"):
        AutoConfig.from_pretrained(tmp_path)


def test_a_new_model_cannot_take_a_type_of_transformers():
    class Config(fla.models.GatedDeltaNetConfig):
        model_type = "llama"

    with pytest.raises(ValueError, match="llama"):
        fla.models.base.registry.register(type("Model", (), {"config_class": Config}))


def test_shared_types_load_as_their_makers_meant(tmp_path):
    for model_type in ("mamba", "mamba2", "bitnet"):
        Case(model_type).model().save_pretrained(tmp_path / "ours" / model_type)
    run_python(f"""
        import sys
        if {sys.modules.get("kernels", 0) is None}:
            sys.modules["kernels"] = None
        import torch, transformers
        from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
        sizes = dict(vocab_size=32, hidden_size=16, num_hidden_layers=1, bos_token_id=1, eos_token_id=2)
        own = dict(
            mamba={{}}, mamba2=dict(num_heads=4, head_dim=8, n_groups=1, state_size=8, chunk_size=8),
            bitnet=dict(num_attention_heads=2, num_key_value_heads=2, intermediate_size=16),
        )
        ids, folder = torch.arange(8)[None], {str(tmp_path)!r}
        for name in own:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **sizes, **own[name]))
            model.save_pretrained(f"{{folder}}/{{name}}")

        def theirs():
            models = [AutoModelForCausalLM.from_pretrained(f"{{folder}}/{{name}}") for name in own]
            return [(type(m), transformers.CONFIG_MAPPING[m.config.model_type], m(ids).logits.tolist()) for m in models]

        before = theirs()
        import fla
        assert theirs() == before and "fla.models" not in sys.modules
        for name in own:
            for kind in (AutoModel, AutoModelForCausalLM):
                assert type(kind.from_pretrained(f"{{folder}}/ours/{{name}}")).__module__ == f"fla.models.{{name}}"
        assert theirs() == before
        assert type(transformers.MambaConfig.from_pretrained(f"{{folder}}/ours/mamba")) is transformers.MambaConfig
    """)
