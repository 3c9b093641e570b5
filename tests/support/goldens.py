"""Tiny checkpoints, whose weights follow from their names, with the logits that upstream FLA computed."""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import fla  # noqa: F401

FOLDER = Path(__file__).parents[1] / "models" / "goldens"
GOLDENS = {file.stem: json.loads(file.read_text()) for file in sorted(FOLDER.glob("*.json"))}


def load_golden(name, folder, **config_changes):
    """Writes the checkpoint into `folder` and loads it. Returns the model, its input and upstream's logits."""
    case, golden, weights = GOLDENS[name], np.load(FOLDER / f"{name}.npz"), {}
    for key, (shape, mean, deviation) in case["tensors"].items():
        noise = np.random.RandomState(zlib.crc32(f"{case['name']}/{key}".encode())).standard_normal(shape)
        weights[key] = torch.tensor(mean + deviation * noise, dtype=torch.float32)
    (folder / "config.json").write_text(json.dumps(case["config"] | config_changes))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    ids = torch.tensor(golden["input_ids"], dtype=torch.long)
    return model, ids, torch.tensor(golden["logits"]).reshape(*ids.shape, -1)
