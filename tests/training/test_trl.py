"""TRL's trainers. Each first loss is compared with one from plain passes over single sequences."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers

import fla
from tests.models.table import PLAIN
from tests.support.cuda_graphs import watch_graphs
from tests.support.patched_hybrids import tiny_hybrid
from tests.support.tiny_models import tiny_model
from tests.support.tolerances import EXACT
from tests.support.trainers import QUIET, word_tokenizer

trl, datasets, peft = (pytest.importorskip(name) for name in ("trl", "datasets", "peft"))
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
CASES = {case.name: case for case in PLAIN}
EOS, BETA = 2, 0.1
PROMPTS = [[5, 6, 7], [8, 9, 31, 11, 33]]  # the tokenizer splits a word at its special tokens, "0" and "2"
CHOSEN, REJECTED = [[13, 14, 15, 16], [17]], [[18, 19], [34, 35, 36]]
EXPERTS = {"num_experts": 4, "top_k": 2, "intermediate_size": 16, "aux_loss_scale": 0.5}
each_way = pytest.mark.parametrize(
    "way", ["path", pytest.param("object", marks=pytest.mark.slow), pytest.param("lora", marks=pytest.mark.slow)]
)


def text(ids):
    return "".join(f" {token}" for token in ids) + " "


def saved(model, folder):
    model.save_pretrained(folder)
    word_tokenizer(model.config.vocab_size).save_pretrained(folder)
    return str(folder)


def make_trainer(kind, model, way, rows, folder, settings=(), auto=transformers.AutoModelForCausalLM, **keywords):
    """Returns the trainer of `model`, which gets it by "path", as an "object", or by path with "lora"."""
    path = saved(model, folder / "model")
    if way == "lora":
        task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
        keywords["peft_config"] = peft.LoraConfig(task_type=task)
    common = {"max_steps": 1, "bf16": False, "per_device_train_batch_size": len(rows), "learning_rate": 1e-3}
    arguments = getattr(trl, f"{kind}Config")(str(folder), **QUIET | common | dict(settings))
    return getattr(trl, f"{kind}Trainer")(
        model=auto.from_pretrained(path) if way == "object" else path,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=word_tokenizer(model.config.vocab_size),
        **keywords,
    )


@torch.no_grad()
def disturbed(trainer):
    """Moves the policy away from its reference, and returns a copy of it."""
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    policy = copy.deepcopy(trainer.model).eval()
    for module in policy.modules():
        vars(module).pop("forward", None)  # TRL's wrapper, which still calls the original
    return policy


@torch.no_grad()
def log_probs(model, prompt, completion):
    ids = torch.tensor([prompt + completion])
    return -F.cross_entropy(model(input_ids=ids).logits[0, :-1], ids[0, 1:], reduction="none")[len(prompt) - 1 :]


def log_ratios(policy, reference, prompts, completions):
    pairs = [(prompt, [*completion, EOS]) for prompt, completion in zip(prompts, completions, strict=True)]
    return torch.stack([(log_probs(policy, *pair) - log_probs(reference, *pair)).sum() for pair in pairs])


def assert_first_loss(trainer, expected):
    before = [parameter.clone() for parameter in trainer.model.parameters()]
    assert trainer.train().training_loss == pytest.approx(float(expected), rel=EXACT)
    assert not all(map(torch.equal, before, trainer.model.parameters()))


def documents():
    return [{"input_ids": [*prompt, *chosen, EOS]} for prompt, chosen in zip(PROMPTS, CHOSEN, strict=True)]


def preferences():
    triples = zip(PROMPTS, CHOSEN, REJECTED, strict=True)
    return [dict(zip(("prompt", "chosen", "rejected"), map(text, triple), strict=True)) for triple in triples]


def mean_loss(model, rows):
    return -torch.cat([log_probs(model, row["input_ids"][:1], row["input_ids"][1:]) for row in rows]).mean()


@each_way
@pytest.mark.parametrize("packing", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_sft(way, packing, tmp_path):
    trainer = make_trainer("SFT", tiny_model("hybrid"), way, documents(), tmp_path, {"packing": packing})
    assert_first_loss(trainer, mean_loss(disturbed(trainer), documents()))


@pytest.mark.parametrize("name", ["mamba2", "mamba", "bitnet"])
def test_a_type_that_transformers_has_too_loads_as_ours(name, tmp_path):
    model = CASES[name].model()
    loaded = trl.trainer.utils.create_model_from_path(saved(model, tmp_path / "first"), device_map=None)
    assert type(loaded) is type(model)
    loaded.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["architectures"] == [type(model).__name__] and "auto_map" not in config


@pytest.mark.parametrize("name", ["moe", pytest.param("mom", marks=pytest.mark.slow)])
@pytest.mark.parametrize("packing", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sft_keeps_the_balancing_loss(name, packing, tmp_path):
    model = tiny_model(moe=EXPERTS) if name == "moe" else CASES["mom"].model(aux_loss_scale=0.5)
    balance = model(**transformers.DataCollatorWithFlattening()(documents())).aux_loss.item()
    trainer = make_trainer("SFT", model, "path", documents(), tmp_path, {"packing": packing})
    assert_first_loss(trainer, mean_loss(model, documents()) + 0.5 * balance)


def test_a_balancing_loss_that_trl_cannot_compute_is_named():
    with pytest.warns(UserWarning, match="normalises their sigmoids"):
        assert CASES["gla"].config(moe=EXPERTS | {"scoring": "sigmoid"}).num_experts_per_tok == 2
    with pytest.raises(AttributeError, match="router_aux_loss_coef=0"):
        print(CASES["mom"].config(moe=EXPERTS).num_experts_per_tok)


@each_way
def test_dpo(way, tmp_path):
    reference = tiny_model("hybrid")
    trainer = make_trainer("DPO", reference, way, preferences(), tmp_path, {"beta": BETA})
    policy = disturbed(trainer)
    margins = log_ratios(policy, reference, PROMPTS, CHOSEN) - log_ratios(policy, reference, PROMPTS, REJECTED)
    assert_first_loss(trainer, -F.logsigmoid(BETA * margins).mean())


@each_way
def test_kto(way, tmp_path):
    reference, labels = tiny_model("hybrid"), [True, False]
    rows = [
        {"prompt": text(p), "completion": text(c), "label": y} for p, c, y in zip(PROMPTS, CHOSEN, labels, strict=True)
    ]
    trainer = make_trainer("KTO", reference, way, rows, tmp_path, {"beta": BETA})
    policy = disturbed(trainer)
    good, bad = log_ratios(policy, reference, PROMPTS, CHOSEN)
    divergence = log_ratios(policy, reference, PROMPTS, CHOSEN[::-1]).mean().clamp_min(0)
    assert_first_loss(trainer, 1 - (BETA * torch.stack([good - divergence, divergence - bad])).sigmoid().mean())


@each_way
def test_reward_modelling(way, tmp_path):
    model, auto = tiny_model("hybrid", num_labels=1), transformers.AutoModelForSequenceClassification
    trainer = make_trainer("Reward", model, way, preferences(), tmp_path, auto=auto)
    scorer = disturbed(trainer)
    scorer = scorer.merge_and_unload() if way == "lora" else scorer

    @torch.no_grad()
    def rewards(completions):
        sequences = [torch.tensor([[*p, *c, EOS]]) for p, c in zip(PROMPTS, completions, strict=True)]
        return torch.cat([scorer.score(scorer.model(ids).last_hidden_state[0, -1]) for ids in sequences])

    assert_first_loss(trainer, -F.logsigmoid(rewards(CHOSEN) - rewards(REJECTED)).mean())


@each_way
def test_grpo_and_its_rollouts_replay_a_graph(way, tmp_path, monkeypatch):
    graphs, reference, rollouts = watch_graphs(monkeypatch), tiny_model("hybrid"), []

    def reward(prompts, completion_ids, **_):
        rollouts.extend(zip(([*map(int, prompt.split())] for prompt in prompts), completion_ids, strict=True))
        return [float(sum(ids)) for ids in completion_ids]

    settings = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 6, "beta": BETA}
    settings |= {"loss_type": "dr_grpo", "generation_kwargs": {"do_sample": True}}
    rows = [{"prompt": text(prompt)} for prompt in PROMPTS]
    trainer = make_trainer("GRPO", reference, way, rows, tmp_path, settings, reward_funcs=reward)
    policy = disturbed(trainer)
    loss = trainer.train().training_loss
    assert (graphs.captures, graphs.replays, graphs.refusals) == (1, 4, 0)  # after the prompt and the capture

    rewards = torch.tensor([float(sum(ids)) for _, ids in rollouts]).view(2, 2)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    total = 0
    for rollout, advantage in zip(rollouts, advantages.flatten(), strict=True):
        gap = log_probs(reference, *rollout) - log_probs(policy, *rollout)
        total += (BETA * (gap.exp() - gap - 1) - advantage).sum()
    assert loss == pytest.approx(total.item() / (4 * 6), abs=1e-6) and abs(loss) > 1e-4  # the advantages cancel


@pytest.mark.slow
def test_rollouts_in_mixed_precision_replay_unless_the_model_forbids_it(tmp_path, monkeypatch):
    graphs, rows = watch_graphs(monkeypatch), [{"prompt": text(prompt)} for prompt in PROMPTS]
    settings = {"num_generations": 2, "max_completion_length": 4, "bf16": True}

    def reward(completion_ids, **_):
        return [float(ids[0]) for ids in completion_ids]

    for forbids in (True, False):
        trainer = make_trainer("GRPO", tiny_model(), "object", rows, tmp_path, settings, reward_funcs=reward)
        trainer.model.generation_config.disable_compile = forbids
        trainer.train()
        assert graphs.captures == (not forbids)


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("kind", ["ours", "lora", "patched"])
def test_replayed_rollouts_follow_the_policy_as_it_trains(kind, where, tmp_path, monkeypatch):
    graphs, gaps, way = watch_graphs(monkeypatch, where), [], "lora" if kind == "lora" else "object"
    model = fla.patch(tiny_hybrid("qwen3_5_text")) if kind == "patched" else tiny_model("hybrid")

    def reward(prompts, completion_ids, **_):
        """Also notes how far each token, which was sampled from the best two, is behind the second best."""
        for prompt, completion in zip(prompts, completion_ids, strict=True):
            ids = torch.tensor([[*map(int, prompt.split()), *completion]], device=where)
            with torch.no_grad():
                logits = trainer.model(input_ids=ids, use_cache=False).logits[0, -len(completion) - 1 : -1]
            gaps.extend((logits.topk(2).values[:, 1] - logits[range(len(completion)), completion]).tolist())
        return [float(sum(ids)) for ids in completion_ids]

    settings = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 8, "top_k": 2}
    settings |= {"max_steps": 2, "learning_rate": 5e-2, "use_cpu": where == "cpu"}
    rows, as_it_is = [{"prompt": text(prompt)} for prompt in PROMPTS], SimpleNamespace(from_pretrained=lambda _: model)
    trainer = make_trainer("GRPO", model, way, rows, tmp_path, settings, as_it_is, reward_funcs=reward)
    before = [parameter.clone() for parameter in trainer.model.parameters()]
    trainer.train()
    assert not all(map(torch.equal, before, trainer.model.parameters()))
    assert graphs.captures in (1, 2) and graphs.refusals == 0 and graphs.replays >= 12
    assert len(gaps) > 64 and max(gaps) < 1e-2
