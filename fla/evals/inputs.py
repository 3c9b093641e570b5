"""Checkpoints and documents, from the disk or by name."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

import fla
from fla.evals.user_input import load_checkpoint, read_text
from fla.models.base.causal_lm import CausalLM


def on_disk(name: str, patterns: tuple[str, ...] = ("*.safetensors", "*.txt", "*.model", "*.jinja")) -> Path:
    if Path(name).exists():
        return Path(name)
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", *patterns]))
    except Exception as error:  # network errors have no common class
        sys.exit(f"{name} is not a folder, and cannot be fetched from the hub: {error}")


def load_model(arguments: argparse.Namespace) -> tuple[Any, Any]:
    model, tokenizer = load_checkpoint(on_disk(arguments.model), getattr(torch, arguments.dtype))
    if len(tokenizer) > model.config.vocab_size:
        sys.exit(f"{arguments.model}: the tokenizer has {len(tokenizer)} tokens, the model {model.config.vocab_size}.")
    if not isinstance(model, CausalLM) and not getattr(arguments, "unconverted", False):
        try:
            model = fla.from_transformers(model, share_weights=True)
        except (TypeError, ValueError) as error:
            sys.exit(f"{arguments.model}: {error}")
    return model.to(arguments.device).eval(), tokenizer


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def first_tokens(tokenizer: Any) -> list[int]:
    """The token that starts a text, if this tokenizer adds one."""
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):  # `splitlines` would also split inside strings
        try:
            if line.strip():
                yield f"{path}, line {number}", json.loads(line.lstrip("\ufeff"))  # `cat` keeps each file's mark
        except json.JSONDecodeError as error:
            sys.exit(f"{path}, line {number}: not a whole JSON value ({error.msg}). Put each record on one line.")


def _dataset(name: str, split: str) -> Iterator[tuple[str, Any]]:
    from datasets import load_dataset

    try:
        rows = load_dataset(*name.split(":", 1), split=split, streaming=True)
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows))
    except Exception as error:  # the errors of `datasets` have no common class
        sys.exit(f"Cannot read the data set {name}: {type(error).__name__}: {error}")


def documents(arguments: argparse.Namespace) -> Iterator[str]:
    """A text file is one document. Blank documents are left out."""
    path, field = arguments.text, arguments.field
    if path is None:
        records = _dataset(arguments.dataset, arguments.split)
    elif path.suffix.lower() in (".json", ".gz", ".zst", ".parquet", ".csv"):
        sys.exit(f"{path}: give plain text, or JSON Lines in a .jsonl file. For other formats use --dataset FOLDER.")
    elif path.suffix.lower() in (".jsonl", ".ndjson"):
        records = iter(list(_json_lines(path)))  # an error in the last line shows before the work starts
    else:
        records = iter([(str(path), {field: read_text(path)})])
    for place, record in records:
        if not isinstance(record, dict) or not isinstance(text := record.get(field), str):
            found = (
                f"the keys {list(record)}" if isinstance(record, dict) and field not in record else f"{record!r:.80}"
            )
            sys.exit(f'{place}: expected an object whose "{field}" (--field) is a string, got {found}.')
        try:
            text.encode()
        except UnicodeEncodeError:
            sys.exit(f"{place}: the text holds half of a surrogate pair, so it is not valid Unicode.")
        if text.strip():
            yield text
