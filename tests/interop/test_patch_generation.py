"""`generate` on a patched hybrid, which a twin of ours serves on the model's own tensors."""

import copy
import gc
import weakref

import pytest
import torch

import fla
from fla.interop.patch import generation
from fla.models.base.causal_lm import CausalLM
from tests.support.cuda_graphs import watch_graphs
from tests.support.patched_hybrids import IMAGE, RELEASE, VISION_START, pair, tiny_hybrid, tokens

pytestmark = pytest.mark.filterwarnings("error:.*without a CUDA graph")
CONVERTED = ["qwen3_5_text", "qwen3_5", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid", "kimi_linear"]
CONVERTED += ["nemotron_h", "granitemoehybrid", "mamba2", "lfm2", "falcon_h1", "qwen4_text", "qwen4_moe_text"]


@pytest.fixture
def served(monkeypatch):
    """For each call that a twin serves, the addresses of the storages of its weights."""
    if RELEASE < (5, 17):
        pytest.skip("older releases do not stack their experts, or lack these types")
    calls, generate = [], CausalLM.generate

    def noted(self, *args, **kwargs):
        calls.append({x.untyped_storage().data_ptr() for x in self.state_dict().values()})
        return generate(self, *args, **kwargs)

    monkeypatch.setattr(generation, "has_graphs", lambda device: True)
    monkeypatch.setattr(CausalLM, "generate", noted)
    return calls


def greedy(model, ids, **options):
    options.setdefault("attention_mask", torch.ones_like(ids))
    return model.eval().generate(ids, max_new_tokens=5, do_sample=False, **options)


@pytest.mark.parametrize("kind", [*CONVERTED[:4], *(pytest.param(k, marks=pytest.mark.slow) for k in CONVERTED[4:])])
def test_the_twin_gives_the_same_tokens_on_the_same_storage(served, kind):
    (plain, patched), ids = pair(kind), tokens(2, 7)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    expected = torch.cat([greedy(plain, row)[:, -5:] for row in (ids[:1, 3:], ids[1:])])
    if kind in ("mamba2", "granitemoehybrid") and RELEASE < (5, 27):
        with pytest.warns(UserWarning, match="does not normalise its 2 groups separately"):
            assert torch.equal(greedy(patched, ids, attention_mask=mask)[:, -5:], expected)
        assert not served
        return
    assert torch.equal(greedy(patched, ids, attention_mask=mask)[:, -5:], expected)
    assert len(served) == 1
    assert served[0] <= {x.untyped_storage().data_ptr() for x in patched.state_dict().values()}


def test_the_twin_follows_the_weights_and_keeps_none_alive(served):
    (plain, patched), ids = pair("qwen3_5_text"), tokens(1, 6)
    with torch.inference_mode():
        before = greedy(patched, ids)
    storage = weakref.ref(patched.lm_head.weight.untyped_storage())
    for model in (plain, patched):
        model.model.layers[1].self_attn.q_proj.weight.data.neg_()
        model.double()
    gc.collect()
    assert storage() is None
    after = greedy(patched, ids)
    assert torch.equal(after, greedy(plain, ids)) and not torch.equal(after, before)
    patched.generation_config.eos_token_id = int(after[0, 6])
    assert greedy(copy.deepcopy(patched), ids).shape == (1, 7)
    assert len(served) == 3
    assert torch.equal(greedy(fla.unpatch(patched), ids), after[:, :7]) and len(served) == 3


def test_sampling_and_beams(served):
    (plain, patched), ids = pair("qwen3_5_text"), tokens(2, 6)
    for options in ({"do_sample": True, "top_k": 5, "repetition_penalty": 1.3}, {"num_beams": 2}):
        results = []
        for model in (plain, patched):
            torch.manual_seed(1)
            results.append(model.eval().generate(input_ids=ids, max_new_tokens=4, **options))
        assert torch.equal(*results)
    assert len(served) == 2


def test_transformers_serves_what_the_twin_would_miss(served):
    (plain, patched), ids = pair("qwen3_5"), tokens(1, 9)
    pictured = ids.clone()
    pictured[:, 1], pictured[:, 2:6] = VISION_START, IMAGE
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    image["mm_token_type_ids"] = (pictured == IMAGE).long()
    assert torch.equal(greedy(patched, pictured, **image), greedy(plain, pictured, **image))
    ours, theirs = (greedy(model, ids, return_dict_in_generate=True) for model in (patched, plain))
    assert type(ours.past_key_values) is type(theirs.past_key_values)
    for model in (plain, patched):
        model.model.language_model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: -5 * output)
    assert torch.equal(greedy(patched, ids), greedy(plain, ids))
    assert not served


def test_an_adapter_is_never_skipped(served):
    peft, ids, results = pytest.importorskip("peft"), tokens(1, 6), []
    for model in pair("qwen3_5_text"):
        torch.manual_seed(1)
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["in_proj_qkv"], init_lora_weights=False))
        results.append(greedy(adapted, ids))
    assert torch.equal(*results) and not served
    assert torch.equal(greedy(adapted.merge_and_unload(), ids), results[0]) and served


@pytest.mark.filterwarnings("ignore:Position ids")
def test_a_tuned_prompt_is_never_skipped(served):
    peft, ids, results = pytest.importorskip("peft"), tokens(1, 6), []
    for model in pair("qwen3_5_text"):
        torch.manual_seed(1)
        tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
        results.append(tuned.eval().generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=4))
    assert torch.equal(*results) and not served


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["qwen3_5_text", pytest.param("qwen3_next", marks=pytest.mark.slow)])
@torch.no_grad()
def test_later_calls_replay_the_first_graph(served, kind, where, monkeypatch):
    plain, patched, ids = tiny_hybrid(kind).eval(), fla.patch(tiny_hybrid(kind).to(where)), tokens(1, 7)
    graphs = watch_graphs(monkeypatch, where)
    for _ in range(2):
        generated = greedy(patched, ids.to(where)).cpu()
        assert torch.equal(generated[:, 7:], plain(generated[:, :-1]).logits[:, 6:].argmax(-1))
        for model in (plain, patched):  # as an optimiser would
            model.model.layers[0].linear_attn.out_proj.weight.neg_()
            model.model.layers[1].self_attn.q_proj.weight.neg_()
            model.model.norm.weight.mul_(3)
    assert (graphs.captures, graphs.refusals) == (1, 0) and graphs.replays >= 6
