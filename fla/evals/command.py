"""The command-line options that the evals share."""

import argparse
import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch

from fla.utils.options import positive


def new_parser(doc: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m fla.evals.{name}", description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add(parser, "--output", Path(f"runs/{name}.json"), "the JSON file; a plot goes beside it", type=Path)
    add(parser, "--device", "cuda" if torch.cuda.is_available() else "cpu", "where to run", type=str)
    parser.add_argument("--import", dest="modules", action="append", default=[], help="a module with your own model")
    return parser


def add(parser: argparse.ArgumentParser, flag: str, default: Any, meaning: str, **options: Any) -> None:
    """An option that takes a count unless `type` says otherwise, or several if `default` is a list."""
    options = {"type": positive, "nargs": "+" if isinstance(default, list) else None} | options
    parser.add_argument(flag, default=default, help=f"{meaning} (default: %(default)s)", **options)


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Parses the command line, and checks the output path and the device before any work starts."""
    arguments = parser.parse_args(argv)
    output = arguments.output
    if output.suffix != ".json" or output.is_dir():
        sys.exit(f"--output must be a file whose name ends in .json, got {output}")
    for name, value in vars(arguments).items():
        if name != "output" and isinstance(value, str | Path) and Path(value).resolve() == output.resolve():
            sys.exit(f"--output would overwrite the input {value}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot make the folder {output.parent}: {error.strerror}")
    if not os.access(output.parent, os.W_OK):
        sys.exit(f"Cannot write in the folder {output.parent}")
    try:
        torch.zeros(1, device=arguments.device).item()
    except (AssertionError, RuntimeError) as error:
        sys.exit(f"Cannot use --device {arguments.device}: {error}")
    if torch.device(arguments.device).type == "cuda" and torch.device(arguments.device).index is not None:
        torch.cuda.set_device(arguments.device)
    for module in arguments.modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            sys.exit(f"Cannot --import {module}: {error}")
    return arguments
