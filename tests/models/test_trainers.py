"""Trainer, the flattening collator and TRL."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import fla
from tests.support.compare import assert_near
from tests.support.manual import run_page
from tests.support.tiny_models import tiny_model, tokens
from tests.support.tolerances import EXACT
from tests.support.trainers import QUIET, word_tokenizer
from tests.support.transformers_models import tiny_transformers_model

pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def make(kind):
    if kind == "patched":
        return fla.patch(tiny_transformers_model("llama", num_hidden_layers=1, use_cache=False))
    return tiny_model("hybrid", fuse_cross_entropy=False, fuse_linear_cross_entropy=kind == "fused").train()


def documents():
    return [{"input_ids": tokens(1, length)[0].tolist()} for length in (5, 9, 6, 12)]


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@torch.no_grad()
def loss_of_each_alone(model, rows):
    pieces = [torch.tensor([row["input_ids"]]) for row in rows]
    return F.cross_entropy(torch.cat([model(x).logits[0, :-1] for x in pieces]), torch.cat([x[0, 1:] for x in pieces]))


def trainer(model, rows, folder, **settings):
    arguments = transformers.TrainingArguments(str(folder), **QUIET | settings)
    return transformers.Trainer(copy.deepcopy(model), arguments, transformers.DataCollatorWithFlattening(), rows, rows)


@pytest.mark.parametrize("kind", ["ours", "fused", "patched"])
def test_accumulation_and_checkpointing_make_the_same_step(kind, tmp_path):
    model, rows, steps = make(kind), documents(), []
    for size, parts in ((4, 1), (2, 2)):
        run = trainer(
            model,
            rows,
            tmp_path,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=parts,
            max_steps=1,
            gradient_checkpointing=parts > 1,
            optim="sgd",
            learning_rate=1.0,
            max_grad_norm=0.0,
        )
        assert run.train().training_loss == pytest.approx(loss_of_each_alone(model, rows).item(), rel=EXACT)
        steps.append(weights(run.model) - weights(model))
    assert_near(*steps, 1e-4)


@pytest.mark.parametrize("kind", ["ours", "patched"])
@pytest.mark.parametrize("steps", [4, pytest.param(30, marks=pytest.mark.slow)])
def test_a_resumed_run_in_mixed_precision_equals_the_whole_one(kind, steps, tmp_path):
    model, rows = make(kind), documents()
    settings = {"per_device_train_batch_size": 2, "max_steps": steps, "learning_rate": 1e-2, "bf16": True}
    whole = trainer(model, rows, tmp_path, save_strategy="steps", save_steps=steps // 2, **settings)
    whole.train()
    resumed = trainer(make(kind), rows, tmp_path, **settings)
    resumed.train(str(tmp_path / f"checkpoint-{steps // 2}"))
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert resumed.evaluate()["eval_loss"] < loss_of_each_alone(model, rows)


def test_evaluation_has_a_loss_and_predictions_with_the_fused_head(tmp_path):
    model, rows = make("fused"), documents()
    result = trainer(model, rows, tmp_path, per_device_eval_batch_size=4).predict(rows)
    alone = torch.cat([model(torch.tensor([row["input_ids"]])).logits for row in rows], 1)
    assert_near(torch.from_numpy(result.predictions), alone, EXACT)
    assert result.metrics["test_loss"] == pytest.approx(loss_of_each_alone(model, rows).item(), rel=EXACT)


def test_a_tuple_from_the_fused_head_has_no_logits_in_evaluation_either():
    model, ids = make("fused").eval(), tokens(1, 5)
    loss, cache = model(ids, labels=ids, return_dict=False)
    assert cache.get_seq_length() == 5
    assert_near(loss, model(ids, labels=ids).loss, EXACT)


@pytest.mark.parametrize("extras", [{}, {"return_flash_attn_kwargs": True, "return_seq_idx": True}])
def test_flattened_documents_stay_apart(extras):
    model, rows = make("ours"), documents()
    loss = model(**transformers.DataCollatorWithFlattening(**extras)(rows)).loss
    assert_near(loss, loss_of_each_alone(model, rows), EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ours", "patched"])
def test_trl_packs_documents_and_keeps_them_apart(kind, tmp_path):
    trl, datasets, tokenizer = pytest.importorskip("trl"), pytest.importorskip("datasets"), word_tokenizer()
    model, rows = make(kind), documents()
    expected = loss_of_each_alone(model, rows).item()
    settings = trl.SFTConfig(str(tmp_path), packing=True, max_length=20, max_steps=1, bf16=False, **QUIET)
    run = trl.SFTTrainer(model, settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer)
    assert run.train().training_loss == pytest.approx(expected, rel=EXACT)


@pytest.mark.slow
def test_the_finetuning_example(script):
    peft = pytest.importorskip("peft")
    tiny_transformers_model("llama", num_hidden_layers=1).save_pretrained("base")
    word_tokenizer().save_pretrained("base")
    Path("text").write_text("\n\n".join(" ".join(map(str, [n % 97, n // 97, *range(10, 30)])) for n in range(300)))
    printed = script("finetune.py --model base --text text --output lora --steps 8 --length 32")
    before, after = map(float, re.search(r"([\d.]+) nats a token before, ([\d.]+)", printed).groups())
    assert after < before - 0.05
    adapted = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("base"), "lora")
    assert adapted.base_model.model.model.layers[0].mlp.down_proj.lora_B["default"].weight.any()
    with pytest.raises(SystemExit, match="needs more than --length"):
        script("finetune.py --model base --text text --output lora --length 100000")


def test_the_training_page(tmp_path, monkeypatch):
    page = run_page("training", tmp_path, monkeypatch)
    assert page.rewards.shape == (2, 1) and page.cache.get_seq_length() == 32 and page.scores.shape == (2, 4, 6)
    assert all(parameter.grad.any() for parameter in page.initial_state.parameters())
    assert_near(page.log_probs, -F.cross_entropy(page.head(page.hidden).mT, page.target, reduction="none"), EXACT)
