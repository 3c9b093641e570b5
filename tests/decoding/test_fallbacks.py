"""What a user adds to a model still runs in the fused step, and costs only the fusion of that module."""

import copy

import pytest
import torch
from torch import nn

import fla
from fla.layers import GatedDeltaNet
from tests.decoding.cases import MAIN, QWEN
from tests.decoding.support import assert_as_unfused, built
from tests.support.compare import assert_near
from tests.support.cuda_graphs import rerun_python, watch_graphs
from tests.support.patched_hybrids import tiny_hybrid
from tests.support.pooled import PooledDecoder, without_kernels
from tests.support.tolerances import PATCHED_HYBRID


def distort(module, inputs, output):
    return (1.5 * output[0] + 0.1, *output[1:]) if isinstance(output, tuple) else 1.5 * output + 0.1


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case, _ in MAIN], ids=lambda case: case.name)
def test_a_hook_on_any_module_runs(case, fused, kernel_device):
    model = built(case).to(kernel_device)
    decoder, ids = PooledDecoder(model, 1, 256), torch.tensor([[5]], device=kernel_device)
    called = []
    with without_kernels():
        handles = [m.register_forward_hook(lambda module, *_: called.append(module)) for m in model.modules()]
        decoder.step(ids)
    for handle in handles:
        handle.remove()
    by_role = {name.split(".", 3)[-1] + type(m).__name__: m for name, m in model.named_modules() if m in called}
    for role, module in by_role.items():
        called.clear()
        with module.register_forward_hook(lambda module, *_: called.append(module)):
            decoder.step(ids)
        assert called == [module], role


@pytest.mark.parametrize(
    ("names", "kinds"),
    [
        pytest.param("attn.k_proj attn.o_proj mlp.up_proj", QWEN[1], id="projections"),
        pytest.param("attn_norm mlp_norm", QWEN[1], id="norms", marks=pytest.mark.slow),
        pytest.param("attn.v_conv1d attn.q_norm", {"GatedMLP"}, id="inner", marks=pytest.mark.slow),
    ],
)
def test_a_hook_changes_the_result_as_in_mix(names, kinds, fused, kernel_device):
    model = built(QWEN[0])
    for name, module in model.named_modules():
        if name.endswith(tuple(names.split())):
            module.register_forward_hook(distort)
    assert_as_unfused(model, kernel_device, 1, None)
    assert set(fused) == kinds


@pytest.mark.slow
def test_lora_keeps_the_rest_fused(fused, kernel_device):
    peft = pytest.importorskip("peft")
    model = built(QWEN[0])
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    assert_as_unfused(peft.inject_adapter_in_model(config, model), kernel_device, 2, [1, 2], None)
    assert set(fused) == QWEN[1]


class Halved(GatedDeltaNet):
    def output(self, o, x, gate=None):
        return super().output(o, x, gate) / 2


@pytest.mark.parametrize("how", ["subclass", "instance", "switch", "autocast"])
def test_what_the_kernels_would_miss_takes_mix(how, fused, kernel_device, monkeypatch):
    model = QWEN[0].model(num_hidden_layers=1, attn=None, attn_options=None, layer_overrides={"mlp": None})
    layer = model.to(kernel_device).model.layers[0].attn
    if how == "subclass":
        layer.__class__ = Halved
    elif how == "instance":
        layer.mix = lambda x, state: GatedDeltaNet.mix(layer, x, state) / 2
    elif how == "switch":
        monkeypatch.setenv("FLA_FUSED_STEP", "0")
    with torch.autocast(kernel_device.type, torch.bfloat16, enabled=how == "autocast"):
        PooledDecoder(model, 1, 4).step(torch.tensor([[5]], device=kernel_device))
    assert not fused


def test_the_weights_are_neither_copied_nor_moved(fused, kernel_device):
    model = QWEN[0].model(num_hidden_layers=1, attn=None, attn_options=None).to(kernel_device)
    before = {key: x.data_ptr() for key, x in model.state_dict().items()}
    ids = torch.tensor([[5]], device=kernel_device)
    first = PooledDecoder(model, 1, 4).step(ids)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight.data.mul_(0.5)  # which no version counter shows
    second = PooledDecoder(model, 1, 4).step(ids)
    assert_near(second, model(ids).logits, 1e-4)
    assert not torch.allclose(first, second) and fused
    assert before == {key: x.data_ptr() for key, x in model.state_dict().items()}


@pytest.mark.slow
def test_a_patched_qwen_reads_its_interleaved_weights_in_place(fused, kernel_device, monkeypatch):
    plain = tiny_hybrid("qwen3_5_text").eval()
    patched, logits = fla.patch(copy.deepcopy(plain).to(kernel_device)), []

    def note(ids, scores):
        logits.append(scores.clone())
        return scores

    watch_graphs(monkeypatch, kernel_device.type, rerun_python)
    monkeypatch.setattr("fla.decoding.step.Step.call", None)  # no projection is called as a module
    prompt = torch.tensor([[5, 6, 7]], device=kernel_device)
    ids = patched.generate(prompt, max_new_tokens=3, do_sample=False, logits_processor=[note]).cpu()
    assert_near(torch.stack(logits, 1), plain(ids[:, :-1]).logits[:, 2:], PATCHED_HYBRID)
    assert set(fused) == QWEN[1]
