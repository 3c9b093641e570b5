"""Command-line options that several commands share. Standard library only."""

import argparse
import math
from pathlib import Path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text}")
    return float(text)


def add_text_options(parser: argparse.ArgumentParser, split: str = "test", required: bool = True) -> None:
    """Adds the options that `fla.evals.inputs.documents` reads."""
    source = parser.add_mutually_exclusive_group(required=required)
    source.add_argument("--text", type=Path, help="text file, or JSON Lines if its name ends in .jsonl or .ndjson")
    source.add_argument("--dataset", help="NAME or NAME:CONFIG, which `datasets` streams")
    parser.add_argument("--split", default=split, help="of --dataset (default: %(default)s)")
    parser.add_argument("--field", default="text", help="the key that holds a record's text (default: %(default)s)")
