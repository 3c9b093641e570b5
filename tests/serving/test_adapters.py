"""Adapters mixed in one batch give what PEFT gives for each alone."""

import json

import pytest
from safetensors.torch import load_file, save_file

from fla.serving import Engine
from tests.models.case import Case, table
from tests.serving.support import HYBRID, MOE_HYBRID, RECURRENT, SMALL, adapted, draw, each, greedy, tokens
from tests.support.cuda_graphs import watch_graphs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PATTERNS = {"rank_pattern": {"k_proj": 5}, "alpha_pattern": {"layers.0.attn.v_proj": 1}, "use_rslora": True}


def check_mixed(model, folder, second):
    models = {None: model, "all": adapted(model, folder / "all"), "some": adapted(model, folder / "some", **second)}
    prompts, engine = draw(21, 3), Engine(model, **SMALL | {"max_running": 5})
    wanted = {name: greedy(own, prompts, 5) for name, own in models.items()}
    assert wanted[None] != wanted["all"] != wanted["some"] != wanted[None]
    engine.load_adapter("all", folder / "all")
    assert tokens(engine.generate(prompts, max_new_tokens=5, adapter="all")) == wanted["all"]
    engine.load_adapter("some", folder / "some")
    requests = [{"prompt": prompt, "adapter": name} for prompt in prompts for name in models]
    for _ in range(2):
        results = engine.generate(requests, max_new_tokens=5)
        assert tokens(results) == [wanted[name][index] for index in range(2) for name in models]
    assert all(result.cached_tokens for result in results[:3])
    assert greedy(model, prompts, 5) == wanted[None]


@pytest.mark.parametrize("how", ["eager", "padded", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", [RECURRENT, MOE_HYBRID], ids=["recurrent", "hybrid"])
def test_each_adapter_equals_peft(case, how, tmp_path, monkeypatch):
    if how == "padded":
        watch_graphs(monkeypatch)
    model = case.model().to("cuda" if how == "cuda" else "cpu")
    check_mixed(model, tmp_path, {"targets": ["k_proj", "v_proj"], **PATTERNS})


@each(
    [
        *(case for case in table() if not case.variant and case.model_type != "cat"),
        Case("gla", "depths", {"attnres_block_size": 2}),
    ],
    lambda case: not case.variant,
)
def test_every_linear_layer_of_every_type(case, tmp_path):
    check_mixed(case.model(), tmp_path, {"r": 3})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"targets": ["embeddings"]}, "embeddings.* no LoRA factor of a linear layer"),
        ({"targets": ["q_proj"], "modules_to_save": ["lm_head"]}, "lm_head.weight`, which is no LoRA factor"),
    ],
)
def test_what_is_not_plain_lora_is_refused(settings, cause, tmp_path):
    model = HYBRID.model()
    adapted(model, tmp_path, **settings)
    with pytest.raises(ValueError, match=cause):
        Engine(model).load_adapter("a", tmp_path)


def test_a_refused_folder_leaves_the_engine_as_it_was(tmp_path):
    model, prompts = HYBRID.model(), draw(5)
    engine, wanted = Engine(model), greedy(adapted(model, tmp_path / "good"), prompts, 3)
    engine.load_adapter("good", tmp_path / "good")
    adapted(HYBRID.model(), tmp_path / "other", ["lm_head"])
    adapted(HYBRID.model(hidden_size=48), tmp_path / "wide", ["q_proj"])
    for name, cause in (("other", "differs from the model's"), ("wide", "needs finite factors"), ("good", "`name`")):
        with pytest.raises(ValueError, match=cause):
            engine.load_adapter(name, tmp_path / name)
    weights, config = tmp_path / "good/adapter_model.safetensors", tmp_path / "good/adapter_config.json"
    save_file({key: x for key, x in load_file(weights).items() if "lm_head.lora_B" not in key}, weights)
    with pytest.raises(ValueError, match="for `lm_head`"):
        engine.load_adapter("half", tmp_path / "good")
    config.write_text(json.dumps({"peft_type": "IA3"}))
    with pytest.raises(ValueError, match="peft_type='IA3'"):
        engine.load_adapter("ia3", tmp_path / "good")
    with pytest.raises(ValueError, match=r"'wide' is unknown.*\['good'\]"):
        engine.submit([1], adapter="wide")
    assert tokens(engine.generate(prompts, max_new_tokens=3, adapter="good")) == wanted


def test_layers_that_mix_up_the_tokens_are_refused(tmp_path):
    model = Case("cat").model()
    adapted(model, tmp_path, ["q_proj"])
    with pytest.raises(ValueError, match="one row for each token"):
        Engine(model).load_adapter("a", tmp_path)
