"""`fla.from_transformers` and `fla.to_transformers` against the models that they convert."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fla
from fla.interop.convert.configs import ARCHITECTURES
from fla.models.utils import Cache
from fla.modules.moe import Router
from fla.serving import Engine
from tests.interop.convert_cases import CASES, original
from tests.support.compare import assert_near
from tests.support.cuda_graphs import watch_graphs
from tests.support.tiny_models import OLD_CACHE_KEYWORD, left_mask, tiny_model, tokens, uncached

pytestmark = OLD_CACHE_KEYWORD
TYPES = [name for name in CASES if "-" not in name]
HYBRIDS = [name for name in TYPES if name not in ("llama", "qwen2", "qwen3", "qwen3_moe", "exaone_moe")]


def assert_equal_tensors(found, wanted):
    torch.testing.assert_close(dict(found.state_dict()), dict(wanted.state_dict()), rtol=0, atol=0, check_dtype=False)


def test_every_type_has_a_case():
    assert sorted(TYPES) == sorted(ARCHITECTURES)


def assert_same(converted, model, ids, mask, steps):
    torch.testing.assert_close(uncached(converted, ids), uncached(model, ids), rtol=0, atol=1e-4)
    options = {"max_new_tokens": steps, "do_sample": False}
    for found, row, real in zip(converted.generate(ids, attention_mask=mask, **options), ids, mask.bool(), strict=True):
        # Alone and uncached: in some releases, padding leaks into convolutions, and `falcon_h1` cannot use its cache.
        alone = model.generate(row[real][None], attention_mask=real[real][None].long(), use_cache=False, **options)
        assert torch.equal(found[len(row) :], alone[0, real.sum() :])


@pytest.mark.parametrize("name", CASES)
def test_logits_and_greedy_text_also_through_files(name, tmp_path):
    model, ids = original(name), tokens(2, 40)
    converted = fla.from_transformers(model)
    assert_same(converted, model, ids, left_mask([40, 5], 40), 6)
    model.save_pretrained(tmp_path / "theirs", max_shard_size=100_000)
    from_files = fla.from_transformers(tmp_path / "theirs")
    assert_equal_tensors(from_files, converted)
    from_files.save_pretrained(tmp_path / "ours")
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert type(loaded) is type(converted) and not report["missing_keys"] and not report["unexpected_keys"]
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == model.config.tie_word_embeddings
    assert_near(uncached(loaded, ids), uncached(converted, ids), 1e-6)
    restored = fla.to_transformers(loaded)
    assert type(restored) is type(model)
    assert_equal_tensors(restored, model)
    assert_near(uncached(restored, ids), uncached(model, ids), 1e-6)


@pytest.mark.parametrize("name", TYPES)
def test_gradients(name):
    model, ids, weights = original(name), tokens(2, 20), torch.randn(2, 20, 100)
    converted, holder = fla.from_transformers(model), copy.deepcopy(model)
    for each in (model, converted):
        (each(ids, use_cache=False).logits * weights).sum().backward()
    for held, parameter in zip(holder.parameters(), model.parameters(), strict=True):
        held.data = torch.zeros_like(held) if parameter.grad is None else parameter.grad
    wanted = fla.from_transformers(holder).state_dict()  # transformers' gradients in our layout
    for key, parameter in converted.named_parameters():
        if ".index_" in key:  # Qwen4's choice of keys has no gradient
            assert parameter.grad is None and not wanted[key].any()
        else:
            assert_near(parameter.grad, wanted[key], 1e-4, key)


@pytest.mark.parametrize("name", TYPES)
def test_there_and_back_changes_no_tensor_in_bfloat16(name):
    model = original(name).bfloat16()
    converted = fla.from_transformers(model)
    restored = fla.to_transformers(converted)
    assert_equal_tensors(restored, model)
    assert {x.dtype for each in (converted, restored) for x in each.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("name", HYBRIDS)
def test_packing_the_static_step_and_the_engine(name, monkeypatch):
    model, ids = fla.from_transformers(original(name)), tokens(2, 14)
    packed = model(ids.view(1, -1), position_ids=torch.arange(14).repeat(1, 2), use_cache=False).logits
    assert_near(packed.view(2, 14, -1), uncached(model, ids), 2e-5)
    graphs = watch_graphs(monkeypatch, "cpu")
    text = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, do_sample=False)
    assert graphs.captures == 1
    assert torch.equal(uncached(model, text)[:, 13:-1].argmax(-1), text[:, 14:])
    results = Engine(model, max_running=2).generate(ids.tolist(), max_new_tokens=4, ignore_eos=True)
    assert [result.token_ids for result in results] == text[:, 14:].tolist()


def test_a_trained_and_resized_model_goes_back_and_loads_in_transformers(tmp_path):
    model, ids = fla.from_transformers(original("qwen3_next")), tokens(2, 9)
    model.resize_token_embeddings(104, mean_resizing=False)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    fla.to_transformers(model).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded).__name__ == "Qwen3NextForCausalLM"
    torch.testing.assert_close(uncached(loaded, ids), uncached(model, ids), rtol=0, atol=1e-4)


def test_ngrams_stop_at_the_end_of_a_text_in_any_call():
    model, ids = original("qwen4_moe_text"), tokens(2, 16)
    ids[0, 4], ids[1, 8:10] = 7, 7
    converted, expected = fla.from_transformers(model), uncached(model, ids)
    cache, pieces = Cache(), ids.split([1, 4, 1, 1, 9], 1)
    with torch.no_grad():
        logits = torch.cat([converted(piece, past_key_values=cache).logits for piece in pieces], 1)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="need `input_ids`"):
        converted(inputs_embeds=torch.zeros(1, 2, 48))
    converted.config.eos_token_id = 9  # transformers would end its n-grams elsewhere
    with pytest.raises(ValueError, match="`layer_overrides` has changed"):
        fla.to_transformers(converted)
    model.model.layers[2].ple.ple_embedding.layer_multipliers += 2
    with pytest.raises(ValueError, match="layer_multipliers holds"):
        fla.from_transformers(model)


def test_the_way_back_refuses_what_has_no_place():
    with pytest.raises(ValueError, match="source_config"):
        fla.to_transformers(tiny_model())
    with pytest.raises(TypeError, match="LlamaForCausalLM"):
        fla.to_transformers(original("llama"))
    model = fla.from_transformers(original("llama"))
    model.config.window_size = 4
    with pytest.raises(ValueError, match="`window_size` has changed"):
        fla.to_transformers(model)
    model.config.window_size, model.lm_head.bias = None, torch.nn.Parameter(torch.ones(100))
    with pytest.raises(ValueError, match=r"lm_head\.bias"):
        fla.to_transformers(model)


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
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act"),
        ("nemotron_h", {"sliding_window": 4}, "sliding_window"),
        ("falcon_h1", {"projectors_bias": True}, "projectors_bias"),
        ("kimi_linear", {"num_key_value_heads": 2}, "num_key_value_heads"),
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
    with pytest.raises(ValueError, match=r"extra tensor model.layers.1.self_attn.o_proj.bias"):
        fla.from_transformers(model)


def pin_routes(model):
    """Biases further apart than any two scores fix the choice of experts. Their weights still follow the input."""
    for router in model.modules():
        if isinstance(router, Router):
            router.correction_bias = 2.0 * torch.arange(len(router.weight), device=model.device)


def assert_replays_match_plain_steps(model, ids, steps, tolerance):
    """The plain steps are given the replayed text, so that a near tie of two tokens cannot send them apart."""
    options = {"max_new_tokens": steps, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    replayed = model.generate(ids, attention_mask=ids > 0, **options)

    def next_token(row, text):
        return [replayed.sequences[row, len(text)].item()]

    plain = model.generate(
        ids, attention_mask=ids > 0, disable_compile=True, prefix_allowed_tokens_fn=next_token, **options
    )
    assert torch.equal(plain.sequences, replayed.sequences)
    assert_near(torch.stack(replayed.logits), torch.stack(plain.logits), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["exaone_moe", *HYBRIDS])
def test_decoding_through_a_cuda_graph(name, dtype, monkeypatch):
    graphs = watch_graphs(monkeypatch, "cuda")
    model, ids = fla.from_transformers(original(name)).to("cuda", dtype), tokens(2, 20, "cuda")
    if dtype == torch.bfloat16:  # rounding flips near ties of a router
        pin_routes(model)
    steps, tolerance = (12, 1e-4) if dtype == torch.float32 else (3, 5e-2)
    assert_replays_match_plain_steps(model, ids, steps, tolerance)
    assert (graphs.captures, graphs.refusals) == (1, 0)


@pytest.mark.slow
def test_pretrained_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name).float(), AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    ids = tokenizer(
        tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True), return_tensors="pt"
    )
    assert_same(fla.from_transformers(name, dtype=torch.float32), model, ids.input_ids, ids.attention_mask, 24)
