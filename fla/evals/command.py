"""Reads and checks the command line of an eval."""

import argparse
import importlib
import os
import sys
from pathlib import Path

import torch

from fla.evals.arguments import build_parser


def parse(name: str, argv: list[str] | None) -> argparse.Namespace:
    """Parses the command line, and checks the extra, the output path and the device before any work starts."""
    arguments = build_parser(name).parse_args(argv)
    if name != "harness":
        importlib.import_module("matplotlib")  # or its absence would show only after the work
    arguments.device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    output = arguments.output
    if output.suffix != ".json" or output.is_dir():
        sys.exit(f"--output must be a file whose name ends in .json, got {output}")
    for option, value in vars(arguments).items():
        if option != "output" and isinstance(value, str | Path) and Path(value).resolve() == output.resolve():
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
