import copy
import inspect
import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import transformers

import fla
from benchmarks.meters import peak_mib
from fla.interop.patch import rotary
from tests.support.compare import assert_near
from tests.support.tiny_models import tiny_model
from tests.support.tolerances import EXACT
from tests.support.transformers_models import LANGUAGE, OTHERS, VISION, batch, gradients, tiny_transformers_model

TRANSFORMERS_4 = transformers.__version__.startswith("4.")
pytestmark = pytest.mark.filterwarnings("error:.*needs its full logits")


def pair(kind="llama", device="cpu", **changes):
    model = tiny_transformers_model(kind, **changes).to(device)
    return model, fla.patch(copy.deepcopy(model))


def changed(model):
    return {name.split(".")[-1] for name, module in model.named_modules() if hasattr(module, "_fla_recipe")}


def assert_same_step(plain, patched, inputs, tolerance=EXACT):
    expected, found = plain(**inputs), patched(**inputs)
    assert found.logits is None
    assert_near(found.loss, expected.loss, tolerance)
    assert_near(gradients(patched, found.loss), gradients(plain, expected.loss), tolerance)


@pytest.mark.parametrize("kind", [*LANGUAGE, *VISION, *OTHERS])
def test_loss_gradients_and_logits_are_unchanged(kind):
    (plain, patched), inputs = pair(kind), batch(kind)
    own_loss = kind == "gemma3" and TRANSFORMERS_4
    with pytest.warns(UserWarning, match="needs its full logits") if own_loss else nullcontext():
        assert_same_step(plain, patched, inputs)
    assert_near(patched.eval()(**inputs).logits, plain.eval()(**inputs).logits, EXACT)
    parts = {"input_layernorm", "self_attn", "shared_expert" if kind in ("qwen3_next", "llama4_text") else "mlp"}
    absent = {"gpt2": parts, "cohere": {"input_layernorm"}, "qwen3_moe": {"mlp"}, "qwen3_vl_moe": {"mlp"}}
    if TRANSFORMERS_4:  # there its rotary function also splits the tables among three axes
        absent["glm4v"] = {"self_attn"}
    assert parts - absent.get(kind, set()) <= changed(patched) and not changed(plain)


@pytest.mark.parametrize("kind", ["phi3", pytest.param("gemma3_text", marks=pytest.mark.slow)])
def test_on_the_kernels(kernel_device, kind):
    assert_same_step(*pair(kind, kernel_device, num_hidden_layers=1), batch(kind, kernel_device))


@pytest.mark.slow
def test_under_autocast(device):
    with torch.autocast(device.type, torch.float16):
        assert_same_step(*pair("gemma3_text", device, num_hidden_layers=1), batch(device=device), 1e-2)


@pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(k, marks=pytest.mark.slow) for k in [*LANGUAGE, *VISION][1:])]
)
def test_thirty_steps_stay_together(kind):
    batches, curves = [batch(kind) for _ in range(3)] * 10, []
    for model in pair(kind):
        optimiser, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
        for inputs in batches:
            losses.append(model(**inputs).loss)
            losses[-1].backward()
            optimiser.step()
            optimiser.zero_grad()
        curves.append(torch.stack(losses))
    assert_near(*curves, 1e-4)
    assert curves[1][-3] < 0.9 * curves[1][0]


def test_the_arguments_of_the_loss():
    (plain, patched), ids = pair("granite"), batch()["input_ids"]
    logits = plain(ids).logits
    targets = torch.where(ids % 2 == 0, logits.argmax(-1), ids).masked_fill(ids > 70, -100)
    total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    for skips in (True, False):
        output = patched(ids, shift_labels=targets, num_items_in_batch=7, skip_logits=skips, return_token_accuracy=True)
        assert_near(output.loss, total / 7, EXACT)
        assert output.token_accuracy == (logits.argmax(-1) == targets).sum() / (targets >= 0).sum()
        assert (output.logits is None) == skips
    kept = patched(ids, shift_labels=targets[:, [1, 4]], logits_to_keep=torch.tensor([1, 4])).loss
    assert_near(kept, F.cross_entropy(logits[:, [1, 4]].flatten(0, 1), targets[:, [1, 4]].flatten()), EXACT)
    assert_near(patched(ids, labels=ids, return_dict=False)[0], plain(ids, labels=ids).loss, EXACT)
    assert not gradients(patched, patched(ids, labels=torch.full_like(ids, -100)).loss).any()
    with pytest.raises(ValueError, match="`skip_logits` needs"):
        patched(ids, skip_logits=True)
    with pytest.raises(ValueError, match="holds 100"):
        patched(ids, labels=torch.full_like(ids, 100))
    assert_near(patched(ids).logits, logits, EXACT)


def test_keys_saving_generation_copies_and_undoing(tmp_path):
    (plain, patched), inputs = pair(), batch()
    assert inspect.signature(patched.forward) == inspect.signature(plain.forward)
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert loaded.config.architectures == ["LlamaForCausalLM"] and not changed(loaded)
    for other in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched)), fla.patch(patched)):
        assert_same_step(plain, other, inputs)
    assert torch.equal(*(m.eval().generate(inputs["input_ids"], max_new_tokens=4) for m in (plain, patched)))
    assert [type(m) for m in fla.unpatch(patched).modules()] == [type(m) for m in plain.modules()]


@pytest.mark.parametrize("adapted", [["q_proj", "down_proj"], ["lm_head", "gate_proj"]])
@pytest.mark.parametrize("patched_first", [False, True])
def test_lora_on_any_linear(adapted, patched_first):
    peft = pytest.importorskip("peft")
    models = list(pair("gemma3_text", tie_word_embeddings=False, vocab_size=4000))
    models[1] = models[1] if patched_first else fla.unpatch(models[1])
    for index, model in enumerate(models):
        torch.manual_seed(1)
        models[index] = peft.get_peft_model(model, peft.LoraConfig(target_modules=adapted, init_lora_weights=False))
    plain, patched, inputs = models[0], models[1] if patched_first else fla.patch(models[1]), batch()
    assert_same_step(plain, patched, inputs)
    inputs = {name: x.repeat(4, 1) for name, x in inputs.items()}
    ours, theirs = (peak_mib(lambda m=m: m(**inputs).loss.backward(), "cpu") for m in (patched, plain))
    assert ours < theirs / 2


def test_parts_that_only_look_familiar_are_left_alone():
    plain = tiny_transformers_model("llama")
    layer = plain.model.layers[0]

    class Clamped(type(layer.mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    class EpsilonOutside(type(layer.input_layernorm)):
        def forward(self, x):
            return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)

    layer.mlp.__class__, layer.input_layernorm.__class__ = Clamped, EpsilonOutside
    assert changed(fla.patch(plain).model.layers[0]) == {"self_attn", "post_attention_layernorm"}


def test_a_head_with_an_unknown_tail_stays_right():
    class Shifted(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, **kwargs):
            logits = self.lm_head(self.model(input_ids).last_hidden_state) * 2
            logits[..., 0] = 5
            loss = self.loss_function(torch.sin(logits) + 1, labels, self.vocab_size)
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    plain = tiny_transformers_model("llama")
    plain.__class__ = Shifted
    with pytest.warns(UserWarning, match="Shifted needs its full logits"):
        assert_same_step(plain, fla.patch(copy.deepcopy(plain)), batch())


def test_what_cannot_be_patched_is_refused_by_name():
    model = tiny_transformers_model("llama")
    with pytest.raises(ValueError, match=r"LlamaModel \(llama\) is not a causal"):
        fla.patch(model.model)
    assert "mlp" in changed(fla.patch(model.model, loss=False))
    with pytest.raises(TypeError, match="gated_deltanet"):
        fla.patch(tiny_model())
    with pytest.raises(TypeError, match="Linear"):
        fla.patch(model.lm_head)
    model.forward = torch.no_grad()(model.forward)
    with pytest.raises(ValueError, match="has been replaced"):
        fla.patch(model)


def test_the_hooks_of_a_device_map_run_the_patch():
    hooks = pytest.importorskip("accelerate.hooks")
    plain = tiny_transformers_model("llama")
    hooked = hooks.add_hook_to_module(copy.deepcopy(plain), hooks.AlignDevicesHook("cpu"))
    assert_same_step(plain, fla.patch(hooked), batch())
    assert fla.unpatch(hooked)(**batch()).logits is not None


@pytest.mark.slow
def test_a_patched_model_is_one_graph():
    plain, patched = pair("gemma3_text", num_hidden_layers=1, use_cache=False)
    assert_same_step(plain, torch.compile(patched, backend="aot_eager", fullgraph=True), batch())


def test_only_the_patched_instance_rotates_on_our_kernel(monkeypatch):
    (plain, patched), calls, rotate = pair(), [], rotary.rotate_pairs
    monkeypatch.setattr(rotary, "rotate_pairs", lambda *args: calls.append(args) or rotate(*args))
    plain(**batch())
    assert not calls
    patched(**batch())
    assert len(calls) == 4  # q and k in two layers
