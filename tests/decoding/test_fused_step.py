"""The fused step computes what `mix` does: the same logits, and the same states in the same slots."""

import pytest
import torch

import fla
from fla.serving import Engine
from tests.decoding.cases import MAIN, OPTIONS, QWEN
from tests.decoding.support import assert_as_unfused, built
from tests.interop.convert_cases import original
from tests.serving.support import SMALL, draw, greedy, tokens
from tests.support.cuda_graphs import rerun_python, watch_graphs
from tests.support.tolerances import MODEL_BFLOAT16


def each(cases, *marks):
    return [pytest.param(case, kinds, id=case.name, marks=marks) for case, kinds in cases]


@pytest.mark.parametrize(("case", "kinds"), each(MAIN) + each(OPTIONS, pytest.mark.slow))
def test_one_token(case, kinds, fused, kernel_device):
    assert_as_unfused(built(case), kernel_device, 1, None)
    assert set(fused) == kinds


@pytest.mark.parametrize(("case", "kinds"), each([QWEN]) + each(MAIN[1:] + OPTIONS, pytest.mark.slow))
def test_drafts_and_then_a_batch(case, kinds, fused, kernel_device):
    assert_as_unfused(built(case), kernel_device, 2, [3, 1], None)
    assert set(fused) == kinds


@pytest.mark.slow
@pytest.mark.parametrize("rows", [5, 12, 40, 65])
def test_the_tiles_of_each_batch_size(rows, fused, kernel_device):
    model = QWEN[0].model(num_hidden_layers=1, attn=None, attn_options=None, num_v_heads=1)
    assert_as_unfused(model, kernel_device, rows, None)
    assert set(fused) == {"GatedDeltaNet", "GatedMLP"}


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 3])
def test_weights_that_are_wider_than_a_program_holds(rows, fused, kernel_device):
    model = QWEN[0].model(num_hidden_layers=1, attn=None, attn_options=None, intermediate_size=4500, hidden_size=8)
    assert_as_unfused(model, kernel_device, rows, None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "kimi_linear"])
def test_converted_mixtures_of_experts(name, fused, kernel_device):
    assert_as_unfused(fla.from_transformers(original(name)), kernel_device, 2, None)
    assert fused["MoE"]


def test_bfloat16_with_states_in_float16(fused, kernel_device):
    model = built(QWEN[0]).bfloat16()
    assert_as_unfused(model, kernel_device, 1, None, tolerance=MODEL_BFLOAT16, state_dtype=torch.float16)
    assert set(fused) == QWEN[1]


@pytest.mark.slow
def test_generate_and_the_engine_take_it(fused, kernel_device, monkeypatch):
    model, prompts = built(QWEN[0]), draw(4, 2)
    wanted = greedy(model, prompts, 3)
    model.to(kernel_device)
    graphs = watch_graphs(monkeypatch, kernel_device.type, rerun_python)
    assert greedy(model, prompts, 3) == wanted and graphs.replays and set(fused) == QWEN[1]
    fused.clear()
    engine = Engine(model, cuda_graphs=kernel_device.type == "cuda", **SMALL)
    assert tokens(engine.generate(prompts, max_new_tokens=3)) == wanted and set(fused) == QWEN[1]
