import json
from importlib import import_module
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fla.evals.user_input import byte_tokenizer

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 257, "initializer_range": 0.2}
TOKENS = {"bos_token_id": None, "eos_token_id": 256, "pad_token_id": 256}
MODELS = {
    "gated_deltanet": {"num_heads": 2, "head_dim": 16, "attn": {"layers": [1], "num_heads": 2}},
    "llama": {"num_attention_heads": 2, "intermediate_size": 64},
}


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A folder with a hybrid of ours and a model of transformers."""
    folder = tmp_path_factory.mktemp("checkpoints")
    torch.manual_seed(0)
    for kind, fields in MODELS.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **TOKENS, **fields))
        model.save_pretrained(folder / kind)
        byte_tokenizer().save_pretrained(folder / kind)
    return folder


@pytest.fixture
def command(monkeypatch, tmp_path, checkpoints):
    """Runs an eval in a temporary folder that holds the checkpoints, and returns its result."""
    monkeypatch.chdir(tmp_path)
    for kind in MODELS:
        Path(kind).symlink_to(checkpoints / kind)

    def run(line):
        name, *arguments = line.split()
        import_module(f"fla.evals.{name}").main(["--device", "cpu", *arguments])
        return json.loads(Path(f"runs/{name}.json").read_text("utf-8"))

    return run
