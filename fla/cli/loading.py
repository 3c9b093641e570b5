"""The device and the model that a subcommand's arguments name."""

import argparse
from pathlib import Path
from typing import Any

import torch

import fla
from fla.evals.inputs import on_disk
from fla.evals.user_input import check_is_checkpoint, load_checkpoint, load_tokenizer, read_config
from fla.models.base.causal_lm import CausalLM
from fla.models.base.config import DecoderConfig


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
        torch.zeros(1, device=device).item()
    except (AssertionError, RuntimeError) as error:
        cause = str(error).partition(". ")[0]  # for a missing back end, torch goes on for pages
        raise ValueError(f"cannot use --device {name}: {cause}") from None
    return device


def is_ours(folder: Path) -> bool:
    check_is_checkpoint(folder)
    return isinstance(read_config(folder), DecoderConfig)


def load_model(arguments: argparse.Namespace) -> tuple[CausalLM, Any]:
    """The model, in eval mode on its device, and its tokenizer."""
    device, folder = choose_device(arguments.device), on_disk(arguments.model)
    dtype = getattr(torch, arguments.dtype) if arguments.dtype else torch.float32 if device.type == "cpu" else None
    if is_ours(folder):
        model, tokenizer = load_checkpoint(folder, dtype or "auto")
        return model.to(device).eval(), tokenizer
    tokenizer = load_tokenizer(folder)
    return fla.from_transformers(folder, dtype=dtype, device=device).eval(), tokenizer
