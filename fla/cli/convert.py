"""`fla convert`."""

import argparse

import torch

import fla
from fla.cli.loading import is_ours
from fla.evals.inputs import on_disk
from fla.evals.user_input import has_tokenizer, load_tokenizer, load_weights


def run(arguments: argparse.Namespace) -> None:
    output, dtype = arguments.output, arguments.dtype and getattr(torch, arguments.dtype)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ValueError(f"{output} exists and is not an empty folder")
    folder = on_disk(arguments.model)
    goes_back, tokenizer = is_ours(folder), load_tokenizer(folder) if has_tokenizer(folder) else None
    if goes_back:
        model = fla.to_transformers(load_weights(folder, dtype or "auto"), share_weights=True)
    else:
        model = fla.from_transformers(folder, dtype=dtype)
    model.save_pretrained(output)
    if tokenizer is not None:
        tokenizer.save_pretrained(output)
    print(f"Saved a {type(model).__name__} of {model.num_parameters():,} parameters to {output}")
