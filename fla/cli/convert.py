"""`fla convert`."""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import fla
from fla.cli.loading import is_ours, load_tokenizer
from fla.evals.inputs import on_disk


def run(arguments: argparse.Namespace) -> None:
    output, dtype = arguments.output, arguments.dtype and getattr(torch, arguments.dtype)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ValueError(f"{output} exists and is not an empty folder")
    folder = on_disk(arguments.model)
    goes_back, tokenizer = is_ours(folder), load_tokenizer(folder)
    if goes_back:
        ours: Any = AutoModelForCausalLM.from_pretrained(folder, torch_dtype=dtype or "auto", use_safetensors=True)
        model = fla.to_transformers(ours, share_weights=True)
    else:
        model = fla.from_transformers(folder, dtype=dtype)
    model.save_pretrained(output)
    if tokenizer is not None:
        tokenizer.save_pretrained(output)
    print(f"Saved a {type(model).__name__} of {model.num_parameters():,} parameters to {output}")
