"""Converted hybrids on a mesh give the loss and the gradients of one process."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import fla
from fla.distributed import parallelize
from tests.distributed.compare import batch_of, compare_model, seeded_model, whole_loss
from tests.distributed.ranks import mesh_of, on_ranks
from tests.interop.convert_cases import CASES, options_of, original
from tests.support.compare import assert_near
from tests.support.tolerances import MODEL_BFLOAT16

HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid", "kimi_linear", "nemotron_h", "granitemoehybrid"]
HYBRIDS += ["falcon_h1", "falcon_h1-norm", "lfm2", "mamba", "mamba2"]
QWEN4 = ["qwen4_text", "qwen4_moe_text"]
CHANGES = {"kimi_linear": {"linear_num_heads": 4}, "falcon_h1-norm": {"mamba_n_groups": 1}}


def compare_converted(axis, names):
    for name in names:
        model = fla.from_transformers(original(name, **CHANGES.get(name, {}))).train()
        try:
            compare_model({axis: 2}, model)
        except Exception as error:
            raise AssertionError(name) from error


@pytest.mark.parametrize(
    ("axis", "names"),
    [
        pytest.param("tp", ["olmo_hybrid", "falcon_h1-norm", "mamba"], id="tp-across-heads"),
        pytest.param("tp", HYBRIDS, id="tp", marks=pytest.mark.slow),
        pytest.param("cp", HYBRIDS, id="cp", marks=pytest.mark.slow),
        pytest.param("tp", QWEN4, id="tp-qwen4", marks=pytest.mark.slow),
        pytest.param("cp", QWEN4, id="cp-qwen4", marks=pytest.mark.slow),
        pytest.param("ep", [name for name in CASES if name.endswith("moe_text")], id="ep", marks=pytest.mark.slow),
    ],
)
def test_loss_and_gradients(axis, names):
    for name in names:
        options_of(name)  # skips a release that lacks it
    on_ranks(2, compare_converted, axis, names)


def shard_in_bfloat16(folder):
    expected = whole_loss(seeded_model("gated_deltanet"), 1, 1)
    with pytest.warns(UserWarning, match="`A_log` and `dt_bias` are rounded"):
        model = AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.bfloat16)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh_of(dp=2))
    assert_near(whole_loss(model, 1, 1), expected, MODEL_BFLOAT16)

    model = seeded_model("gated_deltanet", torch.bfloat16)
    for parameter in (model.model.layers[0].attn.A_log, model.model.norm.weight):  # as Qwen3.5's files have them
        parameter.data = parameter.data.float()
    with pytest.warns(UserWarning, match="FSDP needs one dtype"):
        parallel = parallelize(model, mesh_of(dp=2))
    assert_near(parallel.step(batch_of(0, 0)), expected, MODEL_BFLOAT16)


def test_float32_decays_do_not_stop_a_bfloat16_model_from_sharding(tmp_path):
    seeded_model("gated_deltanet").save_pretrained(tmp_path)
    on_ranks(2, shard_in_bfloat16, tmp_path)
