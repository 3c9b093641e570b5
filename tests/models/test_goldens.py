"""Logits that flash-linear-attention 0.6.0 computed from tiny checkpoints, whose weights follow from their names."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import fla  # noqa: F401
from tests.support.compare import assert_near

GOLDENS = sorted((Path(__file__).parent / "goldens").glob("*.json"))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("path", GOLDENS, ids=lambda path: path.stem)
def test_checkpoint_gives_the_golden_logits(path, where, tmp_path):
    case, golden, weights = json.loads(path.read_text()), np.load(path.with_suffix(".npz")), {}
    for key, (shape, mean, deviation) in case["tensors"].items():
        noise = np.random.RandomState(zlib.crc32(f"{case['name']}/{key}".encode())).standard_normal(shape)
        weights[key] = torch.tensor(mean + deviation * noise, dtype=torch.float32)
    (tmp_path / "config.json").write_text(json.dumps(case["config"]))
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})

    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)

    assert not report["missing_keys"] and not report["unexpected_keys"]
    with torch.no_grad():
        logits = model.to(where)(torch.tensor(golden["input_ids"], dtype=torch.long, device=where)).logits
    assert_near(logits, torch.tensor(golden["logits"]).reshape(logits.shape), case["tolerance"])
