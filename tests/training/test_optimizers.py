"""Parameter groups, Muon and the correction bias."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import transformers

from fla.modules.moe import expert_loads
from fla.training import CorrectionBiasCallback, MuonWithAdamW, parameter_groups
from tests.distributed.ranks import on_ranks
from tests.models.table import PLAIN, each
from tests.support.patched_hybrids import tiny_hybrid
from tests.support.tiny_models import left_mask, tiny_model, tokens
from tests.support.trainers import QUIET

EXPERTS = {"num_experts": 4, "top_k": 2, "intermediate_size": 16}


def names_in(group, model):
    members = set(map(id, group["params"]))
    return {name for name, parameter in model.named_parameters() if id(parameter) in members}


def trainer(model, rows, folder, settings, **keywords):
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(str(folder), **QUIET | {"max_steps": 1} | settings)
    return transformers.Trainer(model, arguments, train_dataset=rows, **keywords)


@each(PLAIN)
def test_every_parameter_is_in_one_group_and_only_matrices_decay(case):
    model = case.model()
    hidden, outer, spared = groups = parameter_groups(model, 0.2, muon=True)
    assert [(group["weight_decay"], group["use_muon"]) for group in groups] == [(0.2, True), (0.2, False), (0, False)]
    assert sorted(id(p) for group in groups for p in group["params"]) == sorted(map(id, model.parameters()))
    assert all(parameter.ndim == 2 for parameter in hidden["params"])
    assert any(name.endswith("embeddings.weight") for name in names_in(outer, model))
    assert "lm_head.weight" not in names_in(hidden, model)
    for name, parameter in model.named_parameters():
        if parameter.ndim < 2 or hasattr(parameter, "_no_weight_decay") or "conv" in name:
            assert name in names_in(spared, model)


def test_experts_decay_and_frozen_parameters_are_left_out():
    model = tiny_model(moe=EXPERTS)
    model.lm_head.requires_grad_(False)
    decayed, spared = (names_in(group, model) for group in parameter_groups(model))
    assert {"model.layers.0.mlp.experts.down_proj", "model.layers.0.mlp.router.weight"} <= decayed
    assert "lm_head.weight" not in decayed | spared
    with pytest.raises(ValueError, match="use_muon"):
        MuonWithAdamW(parameter_groups(model))


def test_a_model_of_transformers_gets_the_same_groups():
    model = tiny_hybrid("qwen3_5_moe_text")
    _, spared = (names_in(group, model) for group in parameter_groups(model))
    small = ("A_log", "dt_bias", "norm", "conv1d")
    assert spared == {name for name, _ in model.named_parameters() if any(part in name for part in small)}


def test_trainer_decays_only_the_matrices(tmp_path):
    model, ids = tiny_model(), tokens(1, 5)[0]
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.AdamW(parameter_groups(model, 0.5), lr=0.1)
    rows = [{"input_ids": ids, "labels": torch.full_like(ids, -100)}]  # no gradient, so only the decay acts
    trainer(model, rows, tmp_path, {}, optimizers=(optimizer, None)).train()
    for name, value in model.state_dict().items():
        is_spared = any(part in name for part in ("A_log", "dt_bias", "norm", "conv1d"))
        torch.testing.assert_close(value, before[name] * (1 if is_spared else 0.95))


def test_muon_with_adamw_equals_the_two_apart_through_a_schedule_and_a_restart():
    ids, model = tokens(2, 9), tiny_model().train()
    twin = copy.deepcopy(model)
    hidden, *rest = parameter_groups(twin, muon=True)
    apart = [torch.optim.Muon([hidden], adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(rest, betas=(0.9, 0.95))]
    state = None
    for rate in (1e-2, 3e-3):
        both = MuonWithAdamW(parameter_groups(model, muon=True))
        if state is not None:
            both.load_state_dict(state)
        for each_model, optimizers in ((model, [both]), (twin, apart)):
            each_model.zero_grad()
            each_model(ids, labels=ids).loss.backward()
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = rate
                optimizer.step()
        state = copy.deepcopy(both.state_dict())
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def test_trainer_runs_muon(tmp_path):
    model, ids = tiny_model(), tokens(1, 9)
    before = model(ids, labels=ids).loss
    optimizer = MuonWithAdamW(parameter_groups(model, muon=True))
    trainer(model, [{"input_ids": ids[0], "labels": ids[0]}], tmp_path, {}, optimizers=(optimizer, None)).train()
    assert model(ids, labels=ids).loss < before - 0.1


def test_the_callback_counts_the_real_tokens_of_all_micro_batches(tmp_path):
    model, ids, mask = tiny_model(moe=EXPERTS | {"correction_bias": True}), tokens(4, 12), left_mask([12, 2, 3, 5], 12)
    loads = expert_loads(model, model(ids, mask, output_router_logits=True).router_logits, mask).float()
    rows = [{"input_ids": x, "attention_mask": real, "labels": x} for x, real in zip(ids, mask, strict=True)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    trainer(model, rows, tmp_path, settings, callbacks=[CorrectionBiasCallback(0.25)]).train()
    biases = torch.stack([block.mlp.router.correction_bias for block in model.model.layers])
    assert torch.equal(biases, 0.25 * (loads.mean(1, keepdim=True) - loads).sign()) and biases.any()
    with pytest.raises(ValueError, match="has `correction_bias`"):
        trainer(tiny_model(moe=EXPERTS), rows, tmp_path, {}, callbacks=[CorrectionBiasCallback()]).train()


def train_on_two_ranks(folder):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    model, ids = tiny_model(moe=EXPERTS | {"correction_bias": True}), tokens(2, 12)
    alone = [expert_loads(model, model(x[None], output_router_logits=True).router_logits).float() for x in ids]
    *own, joint = (0.25 * (loads.mean(1, keepdim=True) - loads).sign() for loads in (*alone, sum(alone)))
    assert not any(torch.equal(biases, joint) for biases in own)
    rows, settings = [{"input_ids": x, "labels": x} for x in ids], {"per_device_train_batch_size": 1}
    run = trainer(model, rows, folder, settings, callbacks=[CorrectionBiasCallback(0.25)])
    assert run.args.world_size == 2
    run.train()
    assert torch.equal(torch.stack([block.mlp.router.correction_bias for block in model.model.layers]), joint)


@pytest.mark.slow
def test_the_callback_counts_the_tokens_of_all_ranks(tmp_path):
    pytest.importorskip("accelerate")
    on_ranks(2, train_on_two_ranks, tmp_path)
