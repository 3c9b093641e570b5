"""Patched hybrids against transformers' own code."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers

import fla
from fla.interop.patch import experts
from fla.interop.patch.decoder import is_mixer
from fla.interop.patch.indexed import ngram_forward
from fla.interop.patch.layers import gated_output
from fla.interop.patch.mixers import mixer_forward
from fla.interop.patch.recipe import builder_of
from tests.support.compare import assert_near, relative_error
from tests.support.patched_hybrids import (
    HYBRIDS,
    IMAGE,
    RELEASE,
    VISION_START,
    named_gradients,
    pair,
    tiny_hybrid,
    tokens,
)
from tests.support.tolerances import PATCHED_HYBRID

FAMILIES = ["qwen3_5_text", "qwen3_next", "kimi_linear", "bamba", "lfm2"]
EVERY_TYPE = [kind if kind in FAMILIES else pytest.param(kind, marks=pytest.mark.slow) for kind in HYBRIDS]
pytestmark = pytest.mark.filterwarnings("error:.*(does not recognise|needs its full logits)")


def assert_same_step(plain, patched, tolerance=PATCHED_HYBRID, **inputs):
    expected, found = plain(**inputs).loss, patched(**inputs).loss
    assert_near(found, expected, tolerance)
    gradients = named_gradients(plain, expected)
    for name, gradient in named_gradients(patched, found).items():
        assert_near(gradient, gradients[name], tolerance, name)


def greedy(model, ids, **options):
    options.setdefault("attention_mask", torch.ones_like(ids))
    return model.eval().generate(ids, max_new_tokens=6, do_sample=False, **options)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_logits_gradients_and_greedy_tokens(kind):
    (plain, patched), ids = pair(kind), tokens(2, 21)
    assert any(builder_of(module) is mixer_forward for module in patched.modules())
    assert all(builder_of(module) in (mixer_forward, ngram_forward) for module in patched.modules() if is_mixer(module))
    assert_same_step(plain, patched, input_ids=ids, labels=ids, use_cache=False)
    with torch.no_grad():
        assert_near(patched.eval()(ids).logits, plain.eval()(ids).logits, PATCHED_HYBRID)
        generated = greedy(patched, ids)  # compared without a cache, since some releases get theirs wrong
        assert torch.equal(generated[:, -6:], plain(generated[:, :-1], use_cache=False).logits[:, -6:].argmax(-1))


@pytest.mark.parametrize("kind", EVERY_TYPE)
@torch.no_grad()
def test_padding_on_either_side(kind):
    (plain, patched), ids = (model.eval() for model in pair(kind)), tokens(3, 12)
    mask = torch.ones_like(ids)
    mask[0, :4], mask[1, -7:] = 0, 0
    positions = {} if kind == "mamba2" else {"position_ids": (mask.cumsum(1) - 1).clamp_min(0)}
    logits = patched(ids, attention_mask=mask, use_cache=False, **positions).logits
    alone = [ids[row, mask[row] == 1][None] for row in range(3)]
    for row in range(3):
        assert_near(logits[row, mask[row] == 1], plain(alone[row], use_cache=False).logits[0], PATCHED_HYBRID)
    together = greedy(patched, ids[::2], attention_mask=mask[::2])[:, -6:]
    assert torch.equal(together, torch.cat([greedy(plain, row)[:, -6:] for row in alone[::2]]))


def cache_name(names):
    return next(name for name in ("cache", "past_key_values", "cache_params") if name in names)


@pytest.mark.parametrize("kind", EVERY_TYPE)
@torch.no_grad()
def test_a_cache_continues_and_is_transformers_own(kind):
    (plain, patched), ids = (model.eval() for model in pair(kind)), tokens(2, 14)
    name, caches = cache_name(inspect.signature(plain.forward).parameters), []
    patched.register_forward_hook(lambda _, inputs, output: caches.append(output[cache_name(output)]))
    first = greedy(patched, ids[:, :2], disable_compile=True)  # in some releases only `generate` makes a cache
    start = first.shape[1] - 1
    ids = torch.cat([first[:, :start], ids[:, start:]], 1)
    expected, cache = plain(ids, use_cache=False).logits, caches[-1]
    theirs = patched if kind == "falcon_h1" and RELEASE < (5, 27) else plain  # its own step is wrong there
    for model, end in ((patched, 8), (theirs, 9), (patched, 13), (patched, 14)):
        places = torch.arange(start, end)
        where = {"cache_position": places} if RELEASE < (5, 4) else {}
        where |= {} if kind == "mamba2" else {"position_ids": places.expand(2, -1)}
        logits = model(ids[:, start:end], use_cache=True, **{name: cache}, **where).logits
        assert_near(logits, expected[:, start:end], PATCHED_HYBRID, f"tokens {start} to {end}")
        start = end
    if hasattr(getattr(cache, "layers", [None])[0], "cumulative_length_linear"):
        assert cache.layers[0].cumulative_length_linear == 14


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_other_ways_to_generate(options):
    (plain, patched), ids = pair("qwen3_5_text"), tokens(1, 4).repeat(1, 3)
    mask = torch.ones_like(ids)
    mask[:, :2] = 0
    try:
        expected = greedy(plain, ids, attention_mask=mask, **options)
    except (ValueError, RuntimeError) as error:
        pytest.skip(f"this release of transformers cannot: {error}")
    assert torch.equal(greedy(patched, ids, attention_mask=mask, **options), expected)


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "kimi_linear", "bailing_hybrid", "nemotron_h", "lfm2_moe"])
def test_the_experts_run_on_our_matmuls(kind, monkeypatch):
    (plain, patched), calls, matmul = pair(kind), [], experts.grouped_linear
    stacked = [module for module in plain.modules() if hasattr(module, "has_gate")]
    if not stacked:
        pytest.skip("this release of transformers has a module for each expert")
    monkeypatch.setattr(experts, "grouped_linear", lambda *args: calls.append(args) or matmul(*args))
    patched(tokens(1, 5))
    assert len(calls) == 2 * len(stacked)


@pytest.mark.parametrize("autocast", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("kind", ["qwen3_5_text", *(pytest.param(k, marks=pytest.mark.slow) for k in FAMILIES[2:])])
def test_sixteen_bits_are_as_accurate_as_in_transformers(kind, autocast, device):
    dense = {"mlp_layer_types": ["dense", "dense"]} if kind == "kimi_linear" else {}  # a rounding could change a route
    exact, ids = tiny_hybrid(kind, **dense).bfloat16().float(), tokens(1, 24)
    rounded = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)
    patched = fla.patch(copy.deepcopy(rounded)).to(device)
    expected = named_gradients(exact, exact(ids, labels=ids, use_cache=False).loss)
    found = []
    for model in (rounded, patched):
        with torch.autocast(model.device.type, torch.bfloat16, autocast):
            loss = model(ids.to(model.device), labels=ids.to(model.device), use_cache=False).loss
        found.append(named_gradients(model, loss))
    for name, gradient in expected.items():
        assert_near(found[1][name].cpu(), gradient, 0.03 + 3 * relative_error(found[0][name], gradient), name)


@pytest.mark.slow
def test_compiled_without_a_break_and_with_documents():
    (plain, patched), ids = pair("qwen3_5_text"), tokens(1, 8)
    whole = torch.compile(patched, backend="aot_eager", fullgraph=True)
    assert_near(whole(ids, labels=ids, use_cache=False).loss, plain(ids, labels=ids).loss, PATCHED_HYBRID)
    halves = ids.view(2, 4)
    packed = torch.compile(patched, backend="eager")(ids, labels=ids, position_ids=torch.arange(8)[None] % 4)
    assert_near(packed.loss, plain(halves, labels=halves).loss, PATCHED_HYBRID)


def test_images():
    (plain, patched), ids = pair("qwen3_5"), tokens(2, 12)
    ids[:, 1], ids[:, 2:6] = VISION_START, IMAGE
    images = {
        "pixel_values": torch.randn(32, 24),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
        "mm_token_type_ids": (ids == IMAGE).long(),
    }
    assert builder_of(patched.model.language_model.layers[0].linear_attn) is mixer_forward
    assert_same_step(plain, patched, input_ids=ids, labels=ids.masked_fill(ids > 80, -100), **images)
    assert torch.equal(greedy(patched, ids, **images), greedy(plain, ids, **images))


@pytest.mark.parametrize("kind", ["qwen3_5_text", pytest.param("kimi_linear", marks=pytest.mark.slow), "bamba"])
def test_lora_with_checkpointing(kind):
    peft, ids = pytest.importorskip("peft"), tokens(2, 9)
    models = []
    for model in pair(kind):
        torch.manual_seed(1)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        adapted = {"qwen3_5_text": ["in_proj_qkv", "in_proj_a", "out_proj"], "bamba": ["in_proj"]}
        targets = adapted.get(kind, ["k_proj", "f_b_proj", "o_proj"])
        models.append(peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)))
    assert_same_step(*models, input_ids=ids, labels=ids)


def test_saving_copies_and_undoing(tmp_path):
    (plain, patched), ids = pair("qwen3_next"), tokens(2, 9)
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for other in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert_same_step(plain, other, input_ids=ids, labels=ids)
    options = {"output_hidden_states": True, "output_router_logits": True}
    ours, theirs = patched(ids, **options), plain(ids, **options)
    for name in ("hidden_states", "router_logits"):
        assert_near(torch.stack(ours[name]), torch.stack(theirs[name]), PATCHED_HYBRID, name)
    assert [type(m) for m in fla.unpatch(patched).modules()] == [type(m) for m in plain.modules()]
    assert not any(builder_of(m) is mixer_forward for m in fla.patch(patched, mixers=False).modules())


def test_an_unknown_mixer_is_left_alone_with_one_warning():
    plain, ids = (
        tiny_hybrid("qwen3_next", num_hidden_layers=3, layer_types=["linear_attention"] * 2 + ["full_attention"]),
        tokens(1, 8),
    )
    for layer in plain.model.layers[:2]:

        class Doubled(type(layer.linear_attn)):
            def forward(self, *args, **kwargs):
                return 2 * super().forward(*args, **kwargs)

        layer.linear_attn.__class__ = Doubled
    with pytest.warns(UserWarning, match="does not recognise Doubled:") as warned:
        patched = fla.patch(copy.deepcopy(plain))
    assert len(warned) == 1
    assert_same_step(plain, patched, input_ids=ids, labels=ids)
    with pytest.raises(ValueError, match="Doubled cannot keep them apart"):
        patched(ids, position_ids=torch.arange(8)[None] % 4)


@pytest.mark.parametrize("kind", ["qwen3_5_text", *(pytest.param(k, marks=pytest.mark.slow) for k in FAMILIES[2:])])
def test_on_the_kernels(kernel_device, kind):
    patched = pair(kind, kernel_device)[1]
    ids = tokens(1, 9).to(kernel_device)
    expected = tiny_hybrid(kind)  # on the CPU, where transformers does not call these kernels itself
    loss = expected(ids.cpu(), labels=ids.cpu(), use_cache=False).loss
    gradients = named_gradients(expected, loss)
    for name, gradient in named_gradients(patched, patched(ids, labels=ids, use_cache=False).loss).items():
        assert_near(gradient.cpu(), gradients[name], 2e-3, name)


@pytest.mark.parametrize("hooked", [None, "norm", "out_proj"])
def test_the_gated_norm_joins_the_output_projection_unless_hooked(kernel_device, hooked):
    plain, patched = pair("qwen3_5_text")
    theirs, ours = plain.model.layers[0].linear_attn, patched.to(kernel_device).model.layers[0].linear_attn
    if hooked:
        for mixer in (theirs, ours):
            getattr(mixer, hooked).register_forward_hook(lambda module, inputs, output: 2 * output)
    o, gate = torch.randn(2, 1, 3, theirs.num_v_heads, theirs.head_v_dim)
    found = gated_output(ours.norm, ours.out_proj, o.to(kernel_device), gate.flatten(2).to(kernel_device))
    expected = theirs.out_proj(theirs.norm(o, gate).flatten(2))
    assert (type(found.grad_fn).__name__ == "NormLinearBackward") == (hooked is None)
    assert_near(found, expected, 2e-3)
    gradients = named_gradients(ours, found.mul_(3).square().sum())
    for name, gradient in named_gradients(theirs, (3 * expected).square().sum()).items():
        assert_near(gradients[name], gradient, 2e-3, name)
