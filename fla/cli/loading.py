"""The device and the model that a subcommand's arguments name."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import fla
from fla.evals.inputs import on_disk
from fla.evals.user_input import load_checkpoint, read_config
from fla.models.base.causal_lm import CausalLM
from fla.models.base.config import DecoderConfig


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
        torch.zeros(1, device=device).item()
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"cannot use --device {name}: {error}") from None
    return device


def is_ours(folder: Path) -> bool:
    return isinstance(read_config(folder), DecoderConfig)


def load_tokenizer(folder: Path) -> Any:
    """None if the folder has none."""
    return AutoTokenizer.from_pretrained(folder, config=read_config(folder)) if any(folder.glob("tokenizer*")) else None


def load_model(arguments: argparse.Namespace) -> tuple[CausalLM, Any]:
    """The model, in eval mode on its device, and its tokenizer."""
    device, folder = choose_device(arguments.device), on_disk(arguments.model)
    dtype = getattr(torch, arguments.dtype) if arguments.dtype else torch.float32 if device.type == "cpu" else None
    if is_ours(folder):
        model, tokenizer = load_checkpoint(folder, dtype or "auto")
        return model.to(device).eval(), tokenizer
    if (tokenizer := load_tokenizer(folder)) is None:
        raise ValueError(f"{folder} has no tokenizer. Add the model's with `tokenizer.save_pretrained`.")
    return fla.from_transformers(folder, dtype=dtype, device=device).eval(), tokenizer
