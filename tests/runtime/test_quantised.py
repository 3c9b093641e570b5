"""Models whose weights torchao has quantised decode in a graph."""

import pytest
import torch

from fla.serving import Engine
from tests.support.compare import assert_near
from tests.support.cuda_graphs import rerun_python, watch_graphs
from tests.support.tiny_models import SOFTMAX, tiny_model, tokens
from tests.support.tolerances import EXACT, MODEL_BFLOAT16

quantization = pytest.importorskip("torchao.quantization")
SCORED = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}


def on_gpu(config, **options):
    return pytest.param("cuda", config, options, marks=pytest.mark.gpu, id=config)


def quantised(model, config, **options):
    quantization.quantize_(model, getattr(quantization, config)(**options), lambda module, name: is_wide(module))
    return model


def is_wide(module):
    return isinstance(module, torch.nn.Linear) and module.out_features % 16 == 0


@pytest.mark.parametrize(
    ("device", "config", "options"),
    [
        ("cpu", "Int8WeightOnlyConfig", {}),
        on_gpu("Int8WeightOnlyConfig"),
        on_gpu("Float8WeightOnlyConfig"),
        on_gpu("Float8DynamicActivationFloat8WeightConfig"),
        on_gpu("Int4WeightOnlyConfig", group_size=32, int4_packing_format="tile_packed_to_4d"),
    ],
)
def test_generate_replays_a_graph(device, config, options, monkeypatch):
    model = tiny_model(head_dim=64, initializer_range=0.05, attn={"layers": [1], **SOFTMAX})
    model = quantised(model.to(device, torch.float32 if device == "cpu" else torch.bfloat16), config, **options)
    graphs = watch_graphs(monkeypatch, device, rerun_python)
    output = model.generate(tokens(2, 5, device), **SCORED)
    assert graphs.captures == 1 and graphs.replays >= 3 and not graphs.refusals
    with torch.no_grad():
        wanted = model(output.sequences[:, :-1]).logits[:, 4:]
    # Activations in 8 bits share a scale with the other tokens of their call.
    tolerance = EXACT if device == "cpu" else MODEL_BFLOAT16 * (3 if "Dynamic" in config else 1)
    assert_near(torch.stack(output.logits, 1), wanted, tolerance)


def test_a_graph_is_dropped_when_the_quantised_values_move(monkeypatch):
    model, prompt = quantised(tiny_model(), "Int8WeightOnlyConfig"), tokens(1, 4)
    graphs = watch_graphs(monkeypatch, stand_in=rerun_python)
    model.generate(prompt, max_new_tokens=4)
    model.generate(prompt, max_new_tokens=4)
    assert graphs.captures == 1
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.scale = weight.scale * 2
    model.generate(prompt, max_new_tokens=4)
    assert graphs.captures == 2


def test_the_engine_replays_graphs(monkeypatch):
    model, prompt = quantised(tiny_model(), "Int8WeightOnlyConfig"), tokens(1, 4)
    wanted = model.generate(prompt, max_new_tokens=4)[0, 4:].tolist()
    graphs = watch_graphs(monkeypatch, stand_in=rerun_python)
    (result,) = Engine(model, max_running=2, prefill_chunk=16).generate(prompt.tolist(), max_new_tokens=4)
    assert result.token_ids == wanted and graphs.replays
