"""Fresh interpreters: what an import does can be seen only once in a process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(code, cwd=ROOT, path=None, fails=False):
    """Returns what `code` printed, or its error output where it `fails`. `path` replaces PYTHONPATH."""
    env = os.environ | {"HF_HUB_OFFLINE": "1"} | ({} if path is None else {"PYTHONPATH": str(path)})
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert (result.returncode != 0) == fails, result.stdout[-1000:] + result.stderr[-4000:]
    return (result.stderr if fails else result.stdout).strip()


# Source for `run_python`: a model found through the Auto classes trains and generates.
USE_A_MODEL = """
import torch
from transformers import AutoConfig, AutoModelForCausalLM
sizes = dict(hidden_size=32, num_hidden_layers=1, num_heads=2, head_dim=16, vocab_size=50, eos_token_id=None)
model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gated_deltanet", **sizes))
ids = torch.arange(3, 9)[None]
model(ids, labels=ids).loss.backward()
assert all(p.grad.isfinite().all() for p in model.parameters())
assert model.eval().generate(ids, max_new_tokens=3).shape == (1, 9)
print(type(model).__name__)
"""
