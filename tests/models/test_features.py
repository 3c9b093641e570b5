"""Features of `PreTrainedModel`, `generate` and PEFT that work on transformers' own models, on each of our types."""

import copy
import io
import json
import logging
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoModelForCausalLM

from fla.evals.user_input import byte_tokenizer
from fla.models.utils import Cache
from tests.models.table import PLAIN, each_slowly
from tests.support.compare import assert_near
from tests.support.tiny_models import left_mask, tiny_config, tiny_model, tokens, uncached
from tests.support.tolerances import EXACT, MODEL_BFLOAT16
from tests.support.trainers import QUIET

SCORED = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
PROMPT_TUNING = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3, "num_attention_heads": 1}
WITHOUT_PROMPT_TUNING = {"cat": "compressor needs `input_ids`", "yoco": "without YOCO's factor"}
WITHOUT_PROMPT_TUNING["memory_attn"] = "need `input_ids`"
OWN_CODE = """
from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM

class DoubledConfig(GatedDeltaNetConfig):
    factor: float = 2.0

class Doubled(GatedDeltaNetForCausalLM):
    config_class = DoubledConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits * self.config.factor
        return output
"""


@pytest.fixture
def peft():
    if transformers.__version__ < "4.56":
        pytest.skip("the installed PEFT needs a newer transformers")
    return pytest.importorskip("peft")


def assert_generates_as_plain_passes(model, ids, mask, tolerance, **options):
    """Compares the last row of a padded batch with one pass over its real tokens."""
    output = model.generate(input_ids=ids, attention_mask=mask, **SCORED, **options)
    history = output.sequences[-1:, int((mask[-1] == 0).sum()) : -1]
    with torch.no_grad():
        expected = model(input_ids=history, use_cache=False).logits[:, -3:]
    assert_near(torch.stack(output.logits, 1)[-1:], expected, tolerance)


@each_slowly(PLAIN, quick=("cyclic_flow_attention",))
def test_weights_offloaded_to_disk(case, tmp_path):
    pytest.importorskip("accelerate")
    model, ids = case.model(tie_word_embeddings=False), case.tokens(2)
    model.save_pretrained(tmp_path)
    places = {model.base_model_prefix: "disk", "lm_head": "cpu"}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "disk")
    assert_near(uncached(loaded, ids), uncached(model, ids), case.tolerance)


@each_slowly(PLAIN)
def test_loading_in_bfloat16_with_flash_attention_keeps_the_decays(case, tmp_path):
    model, ids = case.model(), case.tokens(2)
    model.save_pretrained(tmp_path)
    options = {"torch_dtype": torch.bfloat16, "attn_implementation": "flash_attention_2"}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    for name, parameter in loaded.named_parameters():
        is_decay = re.search(r"A\d?_log|dt\d?_bias", name)
        assert parameter.dtype == (torch.float32 if is_decay else torch.bfloat16), name
        assert torch.equal(parameter, model.get_parameter(name).to(parameter.dtype)), name
    assert uncached(loaded, ids).dtype == torch.bfloat16
    loaded.generate(ids, max_new_tokens=2)
    model.bfloat16().save_pretrained(tmp_path)
    assert {p.dtype for p in AutoModelForCausalLM.from_pretrained(tmp_path, **options).parameters()} == {torch.bfloat16}


def test_float32_decays_in_a_bfloat16_model_give_its_logits(tmp_path):
    model, ids = tiny_model(), tokens(2, 9)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    assert_near(uncached(loaded, ids), uncached(model, ids), MODEL_BFLOAT16)


@each_slowly(PLAIN)
def test_labels_for_the_kept_positions(case):
    model, ids = case.model(), case.tokens(2)
    logits = uncached(model, ids)[:, -4:]
    output = model(ids, labels=ids[:, -4:], logits_to_keep=4)
    assert_near(output.logits, logits, case.tolerance)
    balance = 0 if output.aux_loss is None else model.config.router_aux_loss_coef * output.aux_loss
    assert_near(output.loss, F.cross_entropy(logits[:, :-1].mT, ids[:, -3:]) + balance, case.tolerance)


def test_a_repeated_position_starts_no_document_unless_it_is_zero():
    model, ids = tiny_model(), tokens(1, 7)
    assert_near(model(ids, position_ids=torch.tensor([[0, 1, 2, 3, 3, 3, 4]])).logits, uncached(model, ids), EXACT)
    apart = torch.cat([uncached(model, piece) for piece in ids.split([2, 1, 1, 3], 1)], 1)
    assert_near(model(ids, position_ids=torch.tensor([[0, 1, 0, 0, 0, 1, 2]])).logits, apart, EXACT)


def test_documented_calls_give_no_warning(monkeypatch):
    model, ids, logged = tiny_model(vocab_size=257), tokens(1, 5), []
    for method in ("warning", "warning_once"):
        monkeypatch.setattr(logging.Logger, method, lambda _, message, *args: logged.append(message))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error")
        for each_model in (model.model, model):
            cache = Cache()
            output = each_model(ids[:, :4], past_key_values=cache)
            assert output.past_key_values is cache and output["past_key_values"] is cache
        model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, max_new_tokens=2)
        stops = {"stop_strings": ["7"], "tokenizer": byte_tokenizer(), "eos_token_id": 2}
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2, **stops)
        with torch.enable_grad():
            model.train()(ids, past_key_values=Cache())
    assert logged == []


@pytest.mark.parametrize("key", ["logit_scale", "logits_scaling", "final_logit_softcapping", "embedding_multiplier"])
def test_another_librarys_key_for_the_logits_is_warned_about(key):
    with pytest.warns(UserWarning, match=f"`{key}=0.5` is ignored"):
        tiny_model(**{key: 0.5})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tiny_model(**{key: None})


def test_a_checkpoints_own_code_runs_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model, ids, folder = tiny_model(), tokens(1, 4), tmp_path / "checkpoint"
    model.config.auto_map = {"AutoConfig": "own.DoubledConfig", "AutoModelForCausalLM": "own.Doubled"}
    model.save_pretrained(folder)
    if transformers.__version__ >= "5.17":  # older ones look for the file themselves
        with pytest.warns(UserWarning, match="`own.Doubled` is not used"):
            AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    (folder / "own.py").write_text(OWN_CODE)
    assert type(AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)) is type(model)
    own = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert_near(uncached(own, ids), 2 * uncached(model, ids), EXACT)
    assert "auto_map" in json.loads(own.config.to_json_string()) and not tiny_config().auto_map


@pytest.mark.slow
def test_export():
    model, ids, file = tiny_model("hybrid"), tokens(2, 9), io.BytesIO()
    torch.export.save(torch.export.export(model, (ids,)), file)
    file.seek(0)
    other = tokens(2, 9)
    assert_near(torch.export.load(file).module()(other).logits, uncached(model, other), EXACT)


@each_slowly(PLAIN, "padding")
def test_lora_has_default_targets(case, peft):
    model, ids = case.model(), case.tokens(2)
    before = uncached(model, ids)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    assert not torch.allclose(uncached(adapted, ids), before, atol=1e-3)
    assert_generates_as_plain_passes(adapted, ids, left_mask([case.length, 9], case.length), case.tolerance)


def test_lora_on_all_linear_layers_reaches_the_experts(peft, tmp_path):
    model, ids = tiny_model(moe={"num_experts": 4, "top_k": 2, "intermediate_size": 16}), tokens(2, 9)
    plain = copy.deepcopy(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    adapted(ids, labels=ids).loss.backward()
    factors = [p for name, p in adapted.named_parameters() if "experts" in name and "lora_B" in name]
    assert len(factors) == 4 and all(factor.grad.any() for factor in factors)
    torch.optim.SGD(factors, lr=100).step()
    assert not torch.allclose(uncached(adapted.eval(), ids), uncached(plain, ids), atol=1e-3)
    assert_generates_as_plain_passes(adapted, ids, left_mask([9, 5], 9), EXACT)
    adapted.save_pretrained(tmp_path)
    merged = peft.PeftModel.from_pretrained(plain, tmp_path).merge_and_unload()
    assert_near(uncached(merged, ids), uncached(adapted, ids), EXACT)


@pytest.mark.parametrize("option", [{"lora_dropout": 0.1}, {"use_dora": True}, {"target_parameters": []}], ids=str)
def test_experts_that_lora_leaves_out_are_named_unless_that_was_asked_for(option, peft, recwarn):
    model = tiny_model(moe={"num_experts": 4, "top_k": 2, "intermediate_size": 16})
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **option))
    assert not any("experts" in name and "lora" in name for name, _ in adapted.named_parameters())
    named = [str(each.message).split("`")[-2] for each in recwarn if "routed experts" in str(each.message)]
    assert named == [name for name in option if name != "target_parameters"]


@each_slowly([case for case in PLAIN if case.name not in WITHOUT_PROMPT_TUNING], "padding")
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_prompt_tuning(case, peft):
    config = peft.PromptTuningConfig(**PROMPT_TUNING)
    adapted, ids = peft.get_peft_model(case.model(), config).eval(), case.tokens(2)
    assert_generates_as_plain_passes(adapted, ids, left_mask([case.length, 9], case.length), case.tolerance)
    if "cache" not in case.lacks:
        with pytest.raises(ValueError, match="PEFT's prompt learning"):
            adapted.generate(input_ids=ids[:1], max_new_tokens=2, prompt_lookup_num_tokens=2)


@each_slowly([case for case in PLAIN if case.name in WITHOUT_PROMPT_TUNING])
def test_prompt_tuning_is_refused_with_a_reason(case, peft):
    adapted = peft.get_peft_model(case.model(), peft.PromptTuningConfig(**PROMPT_TUNING))
    with pytest.raises((NotImplementedError, ValueError), match=WITHOUT_PROMPT_TUNING[case.name]):
        adapted.generate(input_ids=case.tokens(1), max_new_tokens=2)


def test_prefix_tuning_works_on_softmax_layers_and_is_refused_on_others(peft):
    def adapt(variant):
        sizes = {"num_virtual_tokens": 3, "num_attention_heads": 2, "token_dim": 32}
        return peft.get_peft_model(tiny_model(variant), peft.PrefixTuningConfig(task_type="CAUSAL_LM", **sizes)).eval()

    adapted, ids = adapt("softmax"), tokens(2, 6)
    assert_generates_as_plain_passes(adapted, ids, left_mask([6, 4], 6), EXACT)
    adapted.train()(ids, labels=ids).loss.backward()
    assert adapted.prompt_encoder["default"].embedding.weight.grad.all()
    with pytest.raises(TypeError, match="InitialState"):
        adapt("hybrid")(ids)


def test_a_cache_of_transformers_is_continued_by_softmax_layers():
    model, ids, theirs = tiny_model("softmax"), tokens(2, 9), transformers.DynamicCache()
    for index, state in enumerate(model(ids[:, :5]).past_key_values):
        theirs.update(*(x.unflatten(2, (2, -1)).transpose(1, 2) for x in state["attn_state"]), index)
    assert_near(model(ids[:, 5:], past_key_values=theirs).logits, uncached(model, ids)[:, 5:], EXACT)


@each_slowly(PLAIN, "padding")
def test_trainer_trains_evaluates_and_predicts_after_resizing(case, tmp_path):
    pytest.importorskip("accelerate")
    model, ids = case.model(), case.tokens(2)
    model.resize_token_embeddings(72, mean_resizing=False)
    ids[:, 1] = 70
    rows, before = [{"input_ids": x, "labels": x} for x in ids], model(ids, labels=ids).loss.item()
    settings = {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_checkpointing": True}
    trainer = transformers.Trainer(model, transformers.TrainingArguments(str(tmp_path), **QUIET | settings), None, rows)
    trainer.train()
    result, output = trainer.predict(rows), model.eval()(ids, labels=ids)
    assert_near(torch.from_numpy(result.predictions), output.logits, case.tolerance)
    assert result.metrics["test_loss"] == pytest.approx(output.loss.item(), rel=case.tolerance) and output.loss < before


@each_slowly(PLAIN, "padding")
def test_an_adapter_on_all_linear_layers_generates_and_merges(case, peft):
    model, ids = case.model(), case.tokens(2)
    before = uncached(model, ids)
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    if case.name in ("mamba", "mamba2"):  # PEFT's rule for transformers' types of these names
        with pytest.raises(ValueError, match="'out_proj' is incompatible"):
            peft.get_peft_model(model, config)
        return
    adapted = peft.get_peft_model(model, config).train()
    adapted(ids, labels=ids).loss.backward()
    unused = [name for name, p in adapted.named_parameters() if "lora_B" in name and p.grad is None]
    assert all(any(part in name for part in case.unused) for name in unused), unused
    torch.optim.SGD([p for p in adapted.parameters() if p.requires_grad], lr=0.05).step()
    after = uncached(adapted.eval(), ids)
    assert not torch.allclose(after, before, atol=1e-4)
    assert_generates_as_plain_passes(adapted, ids, left_mask([case.length, 9], case.length), case.tolerance)
    with adapted.disable_adapter():
        assert_near(uncached(adapted, ids), before, case.tolerance)
    if case.name != "bitnet":  # its layers quantise the merged weight, but not an adapter's
        assert_near(uncached(adapted.merge_and_unload(), ids), after, case.tolerance)
