"""Command-line options that several commands share. Standard library only."""

import argparse
import math
from pathlib import Path
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    """Reports bad arguments in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")

    def option(self, flag: str, kind: Any, meaning: str, default: Any = None, **more: Any) -> None:
        note = "" if default is None else " (default: %(default)s)"
        self.add_argument(flag, type=kind, default=default, help=meaning + note, **more)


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
