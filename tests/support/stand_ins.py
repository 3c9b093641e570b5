"""Tiny local checkpoints under the hub names that the manual uses. A folder takes precedence over the hub."""

import torch

from tests.interop.convert_cases import original
from tests.serving.support import chat_tokenizer

SMOL, QWEN = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3.5-0.8B"
CASES = {SMOL: "llama", QWEN: "qwen3_5_text"}


def write_stand_ins(folder, names=CASES):
    for name in names:
        torch.manual_seed(0)
        model = original(CASES[name], vocab_size=260, max_position_embeddings=512)
        model.save_pretrained(folder / name)
        chat_tokenizer().save_pretrained(folder / name)
