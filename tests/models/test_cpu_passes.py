"""`generate`'s shorter way through plain blocks on a CPU."""

import pytest
import torch

from fla.models.base.block import Block
from tests.support.compare import assert_near
from tests.support.tiny_models import tiny_model, tokens, uncached
from tests.support.tolerances import EXACT, MODEL_BFLOAT16

SCORED = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
EXPERTS = {"num_experts": 4, "top_k": 2, "intermediate_size": 16}


@pytest.fixture
def block_calls(monkeypatch):
    calls, transform = [], Block.transform
    monkeypatch.setattr(Block, "transform", lambda *arguments: calls.append(1) or transform(*arguments))
    return calls


def assert_as_uncached(model, output, tolerance=EXACT):
    assert_near(torch.stack(output.logits, 1), uncached(model, output.sequences)[:, -4:-1], tolerance)


@pytest.mark.parametrize(
    ("changes", "is_plain"),
    [
        ({}, True),
        ({"zero_centered_norm": True}, True),
        ({"moe": EXPERTS}, True),
        ({"hidden_act": "powlu"}, True),
        ({"attnres_block_size": 2}, False),
        ({"layer_overrides": {"layers": [1], "mixer": None}}, False),
    ],
    ids=str,
)
def test_the_logits_are_those_of_one_pass(changes, is_plain, block_calls):
    model = tiny_model("hybrid", **changes)
    for name, x in model.named_parameters():
        if name.endswith("norm.weight"):
            x.data.uniform_(0.5, 1.5)
    output = model.generate(tokens(2, 11), **SCORED)
    assert (not block_calls) == is_plain
    assert_as_uncached(model, output)


def test_bfloat16_weights_and_autocast(block_calls):
    for weights in (torch.float32, torch.bfloat16):
        model = tiny_model(initializer_range=0.02).to(weights)
        with torch.autocast("cpu", torch.bfloat16, enabled=weights == torch.float32):
            block_calls.clear()
            output = model.generate(tokens(2, 5), **SCORED)
            assert not block_calls
            assert_as_uncached(model, output, MODEL_BFLOAT16)


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("name", ["", "attn_norm", "attn", "attn.q_proj", "mlp_norm", "mlp", "mlp.up_proj"])
def test_a_hook_sees_every_token(layer, name):
    model, lengths = tiny_model(), []

    def note(module, inputs, output):
        lengths.append((output[0] if isinstance(output, tuple) else output).shape[1])

    model.model.layers[layer].get_submodule(name).register_forward_hook(note)
    model.generate(tokens(1, 5), max_new_tokens=3)
    assert lengths == [5, 1, 1]


def test_a_hook_on_the_final_norm_sees_the_whole_prompt():
    model, lengths = tiny_model(), []
    model.model.norm.register_forward_hook(lambda module, inputs, y: lengths.append(y.shape[1]))
    model.generate(tokens(1, 5), max_new_tokens=2)
    assert lengths == [5, 1]


def test_attention_calls_a_projection_with_a_hook_and_keeps_its_modules():
    model = tiny_model("softmax")
    attention = model.model.layers[0].attn
    attention.v_proj.register_forward_hook(lambda module, inputs, y: -y)
    assert_as_uncached(model, model.generate(tokens(1, 5), **SCORED))
    assert isinstance(attention.q_proj, torch.nn.Linear)
