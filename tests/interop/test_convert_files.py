"""`fla.from_transformers` on checkpoints: multimodal ones, MTP heads, dtypes, and early refusals."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import fla
from fla.interop.convert import sources
from tests.interop.convert_cases import multimodal, original
from tests.support.compare import assert_near
from tests.support.tiny_models import OLD_CACHE_KEYWORD, tokens, uncached

pytestmark = OLD_CACHE_KEYWORD
UP = "model.layers.0.mlp.up_proj.weight"


def rewrite(folder, tensors=None, config=None):
    """Changes a saved model. A tensor of None is removed."""
    changed = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()} | (tensors or {})
    save_file({key: x for key, x in changed.items() if x is not None}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | (config or {})))


@pytest.fixture
def folder(tmp_path):
    original("qwen3").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe"])
def test_a_multimodal_model_gives_its_text_model_and_keeps_its_mtp_head(kind, tmp_path):
    model, ids = multimodal(kind), tokens(2, 12)
    mtp = {"mtp.fc.weight": torch.randn(48, 96), "mtp.layers.0.self_attn.q_proj.weight": torch.randn(128, 48)}
    model.save_pretrained(tmp_path / "theirs")
    rewrite(tmp_path / "theirs", mtp)
    for source in (model, tmp_path / "theirs"):
        with pytest.warns(UserWarning, match="only the text model"):
            converted = fla.from_transformers(source)
        torch.testing.assert_close(uncached(converted, ids), uncached(model, ids), rtol=0, atol=1e-4)
    converted.save_pretrained(tmp_path / "ours")
    fla.to_transformers(AutoModelForCausalLM.from_pretrained(tmp_path / "ours")).save_pretrained(tmp_path / "back")
    saved = load_file(tmp_path / "back" / "model.safetensors")
    torch.testing.assert_close({key: x for key, x in saved.items() if "mtp" in key}, mtp, rtol=0, atol=0)
    assert_near(uncached(AutoModelForCausalLM.from_pretrained(tmp_path / "back"), ids), uncached(model, ids), 1e-6)
    assert not hasattr(fla.from_transformers(tmp_path / "back", keep_mtp=False), "mtp")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_converts(encoding, tmp_path):
    model, file, ids = original("mamba2"), tmp_path / "config.json", tokens(1, 5)  # its config holds an infinity
    model.save_pretrained(tmp_path)
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert torch.equal(uncached(fla.from_transformers(tmp_path), ids), uncached(fla.from_transformers(model), ids))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize("text", ['{"cut": ', "[]"])
def test_a_damaged_json_file_is_named(folder, name, text):
    (folder / name).write_text(text)
    with pytest.raises(ValueError, match=f"^{name} of .* JSON"):
        fla.from_transformers(folder)


def test_float32_decays_stay_so_unless_a_dtype_is_given(tmp_path):
    original("qwen3_next").bfloat16().save_pretrained(tmp_path)
    precise = {"A_log": torch.rand(6), "norm.weight": torch.rand(20)}
    precise = {f"model.layers.0.linear_attn.{key}": x for key, x in precise.items()}
    rewrite(tmp_path, precise)
    model, ids = fla.from_transformers(str(tmp_path)), tokens(1, 5)
    restored = fla.to_transformers(model).state_dict()
    torch.testing.assert_close({key: restored[key] for key in precise}, precise, rtol=0, atol=0)
    assert model.dtype == uncached(model, ids).dtype == torch.bfloat16
    assert {x.dtype for x in fla.from_transformers(tmp_path, dtype=torch.float64).parameters()} == {torch.float64}
    assert {x.device.type for x in fla.from_transformers(tmp_path, device="meta").parameters()} == {"meta"}


@pytest.mark.parametrize("same", [True, False])
def test_a_stored_head_is_tied_only_if_it_equals_the_embeddings(folder, same):
    embeddings = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].clone()
    rewrite(folder, {"lm_head.weight": embeddings} if same else {}, {"tie_word_embeddings": True})
    model = fla.from_transformers(folder)
    assert (model.lm_head.weight is model.model.embeddings.weight) == model.config.tie_word_embeddings == same


@pytest.mark.parametrize(
    ("tensors", "config", "named"),
    [
        ({}, {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({}, {"attention_bias": True}, "attention_bias"),
        ({}, {"model_type": "custom"}, "type 'custom'"),
        ({}, {"fuse_norm": True}, "already"),
        ({UP + "_scale": torch.ones(1)}, {}, f"extra tensor {UP}_scale"),
        ({UP: None}, {}, UP),
        ({UP: torch.ones(48, 64)}, {}, rf"{UP} has shape \[48, 64\]"),
        ({UP: torch.ones(64, 48, dtype=torch.int8)}, {}, f"quantised weights: {UP}"),
    ],
)
def test_refusals_come_before_any_tensor_is_read(folder, tensors, config, named, monkeypatch):
    rewrite(folder, tensors, config)
    monkeypatch.setattr(sources.Checkpoint, "tensors", lambda *_: pytest.fail("tensors were read"))
    with pytest.raises(ValueError, match=named):
        fla.from_transformers(folder)


def test_a_file_that_is_cut_short_is_named(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors of .* is cut short"):
        fla.from_transformers(folder)


def test_remote_code_is_not_run(folder):
    (folder / "own.py").write_text("raise SystemError('remote code ran')")
    rewrite(folder, config={"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}})
    restored = fla.to_transformers(fla.from_transformers(folder))
    assert type(restored).__name__ == "Qwen3ForCausalLM" and not hasattr(restored.config, "auto_map")


def test_a_hub_name_fetches_shards_only_after_their_keys_are_accepted(tmp_path, monkeypatch):
    model, fetched = original("qwen3"), []
    model.generation_config.max_length = 77
    model.save_pretrained(tmp_path, max_shard_size=100_000)

    def download(name, file, revision):
        assert (name, revision) == ("some/model", "v2")
        fetched.append(file)
        if not (tmp_path / file).exists():
            raise LocalEntryNotFoundError(file)
        return str(tmp_path / file)

    monkeypatch.setattr(sources, "hf_hub_download", download)
    converted = fla.from_transformers("some/model", revision="v2")
    assert converted.generation_config.max_length == 77
    assert torch.equal(converted.lm_head.weight, model.lm_head.weight)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    index["weight_map"]["model.unknown"] = index["weight_map"][UP]
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    fetched.clear()
    with pytest.raises(ValueError, match=r"model\.unknown"):
        fla.from_transformers("some/model", revision="v2")
    assert all(file.endswith(".json") for file in fetched)


def test_bad_arguments(folder):
    for options, named in [
        ({"share_weights": True}, "share"),
        ({"revision": "v2"}, "revision"),
        ({"dtype": 8}, "dtype"),
    ]:
        with pytest.raises(ValueError, match=named):
            fla.from_transformers(folder, **options)
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        fla.from_transformers(Path(folder, "absent"))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors"):
        fla.from_transformers(folder)
