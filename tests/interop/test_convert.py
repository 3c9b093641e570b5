"""`fla.from_transformers` against the models that it converts."""

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fla
from tests.support.compare import assert_near
from tests.support.cuda_graphs import watch_graphs
from tests.support.tiny_models import OLD_CACHE_KEYWORD, left_mask, tokens, uncached

pytestmark = OLD_CACHE_KEYWORD
SIZES = {
    "vocab_size": 100,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "eos_token_id": None,
    "pad_token_id": 0,
    "rms_norm_eps": 1e-3,
    "max_position_embeddings": 128,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 32}
LOCAL, GLOBAL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
CASES = {
    "llama": {"tie_word_embeddings": True, "rope_theta": 500.0},
    "llama-linear": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "llama-llama3": {
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH},
    },
    "llama-yarn": {
        "rope_scaling": {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.2, "beta_fast": 4, **STRETCH},
    },
    "qwen3": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3-yarn": {"rope_scaling": {"type": "yarn", **STRETCH}},
    "qwen3_moe": {**EXPERTS, "mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_moe-window": {**EXPERTS, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 8},
    "exaone_moe": {
        **EXPERTS,
        "sliding_window": 8,
        "layer_types": [LOCAL, GLOBAL, LOCAL],
        "n_group": 4,
        "topk_group": 2,
        "num_shared_experts": 2,
    },
    "exaone_moe-global": {**EXPERTS, "layer_types": [GLOBAL] * 3, "norm_topk_prob": False},
    "qwen3_next": {
        **EXPERTS,
        "layer_types": [LINEAR, GLOBAL, LINEAR],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "shared_expert_intermediate_size": 24,
    },
}


def original(name, **changes):
    kind = name.partition("-")[0]
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {kind}")
    options = SIZES | CASES.get(name, {}) | changes
    if "rope_scaling" in options:
        options["rope_scaling"] = dict(options["rope_scaling"])
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **options)).eval()
    for key, x in model.state_dict().items():
        if "A_log" in key:
            x.uniform_(-3, -1)
        else:
            x.add_(torch.randn_like(x), alpha=0.1)
    return model


def assert_same(converted, model, ids, mask, steps):
    torch.testing.assert_close(uncached(converted, ids), uncached(model, ids), rtol=0, atol=1e-4)
    texts = [m.generate(ids, attention_mask=mask, max_new_tokens=steps, do_sample=False) for m in (converted, model)]
    assert torch.equal(*texts)


@pytest.mark.parametrize("name", CASES)
def test_logits_and_greedy_text_also_after_reloading(name, tmp_path):
    model, ids = original(name), tokens(2, 40)
    converted = fla.from_transformers(model)
    assert_same(converted, model, ids, left_mask([40, 5], 40), 12)
    converted.save_pretrained(tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert type(loaded) is type(converted) and not report["missing_keys"] and not report["unexpected_keys"]
    assert (loaded.lm_head.weight is loaded.model.embeddings.weight) == (name == "llama")
    assert_near(uncached(loaded, ids), uncached(converted, ids), 1e-6)


def test_weights_are_copied_unless_shared_and_survive_resizing():
    model = original("qwen3_next")
    copied, shared = fla.from_transformers(model), fla.from_transformers(model, share_weights=True)
    theirs = {x.untyped_storage().data_ptr() for x in model.parameters()}
    assert not theirs & {x.untyped_storage().data_ptr() for x in copied.parameters()}
    assert shared.model.layers[0].attn.o_proj.weight.untyped_storage().data_ptr() in theirs
    ids = tokens(1, 9)
    copied.init_weights()  # not afterwards: some releases start any model's resized head afresh
    copied.resize_token_embeddings(104, mean_resizing=False)
    assert_near(uncached(copied, ids)[..., :100], uncached(shared, ids), 1e-6)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("mistral", {}, "mistral"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("qwen3", {"attention_dropout": 0.1}, "attention_dropout"),
        ("qwen3", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
    ],
)
def test_what_would_be_dropped_is_refused_by_name(name, changes, named):
    with pytest.raises(ValueError, match=named):
        fla.from_transformers(original(name, **changes))


def test_changed_and_headless_models_are_refused():
    model = original("llama")
    with pytest.raises(TypeError, match="LlamaModel"):
        fla.from_transformers(model.model)
    model.model.layers[1].self_attn.o_proj.bias = torch.nn.Parameter(torch.ones(48))
    with pytest.raises(ValueError, match=r"extra tensor model.layers.1.attn.o_proj.bias"):
        fla.from_transformers(model)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["qwen3_next", "exaone_moe"])
def test_decoding_through_a_cuda_graph(name, dtype, monkeypatch):
    graphs = watch_graphs(monkeypatch, "cuda")
    model, ids = fla.from_transformers(original(name)).to("cuda", dtype), tokens(2, 20, "cuda")
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    replayed, plain = (
        torch.stack(model.generate(ids, attention_mask=ids > 0, disable_compile=off, **options).logits)
        for off in (False, True)
    )
    assert (graphs.captures, graphs.refusals) == (1, 0)
    # In bfloat16 a near tie may send the two texts apart, so only the first steps are compared.
    steps, tolerance = (12, 1e-4) if dtype == torch.float32 else (3, 5e-2)
    assert_near(replayed[:steps], plain[:steps], tolerance)


@pytest.mark.slow
def test_pretrained_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name).float(), AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    ids = tokenizer(
        tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True), return_tensors="pt"
    )
    assert_same(fla.from_transformers(model), model, ids.input_ids, ids.attention_mask, 24)
