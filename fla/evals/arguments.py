"""The options of each eval. Only the standard library is imported here, so `--help` is quick."""

import argparse
import inspect
from pathlib import Path
from typing import Any

from fla.utils.options import Parser, add_text_options, positive, rate

TASK_NAMES = ("recall", "mqar", "overwrite", "parity")


def build_parser(name: str) -> Parser:
    add_options = EVALS[name]
    parser = Parser(
        f"fla eval {name}",
        description=inspect.getdoc(add_options),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    _add(parser, "--output", Path(f"runs/{name}.json"), "the JSON file; a plot goes beside it", type=Path)
    parser.add_argument("--device", help="such as cuda:1 (default: a GPU if there is one, else the CPU)")
    parser.add_argument("--import", dest="modules", action="append", default=[], help="a module with your own model")
    add_options(parser)
    return parser


def _add(parser: Parser, flag: str, default: Any, meaning: str, **options: Any) -> None:
    """An option that takes a count unless `type` says otherwise, or several if `default` is a list."""
    options = {"type": positive, "nargs": "+" if isinstance(default, list) else None} | options
    parser.add_argument(flag, default=default, help=f"{meaning} (default: %(default)s)", **options)


def _add_model_options(parser: Parser, unconverted: bool = True) -> None:
    parser.add_argument("model", help="checkpoint folder or hub name; a model of transformers is converted")
    _add(parser, "--dtype", "float32", "of the weights", type=str, choices=["float32", "bfloat16", "float16"])
    if unconverted:
        parser.add_argument("--unconverted", action="store_true", help="run a model of transformers as it is")


def _add_training_options(parser: Parser, hidden_size: int, batch_size: int) -> None:
    meaning = "each TYPE, TYPE:field=value,..., or a config.json, checkpoint folder or hub name to take the shape from"
    parser.add_argument("--models", nargs="+", required=True, help=meaning)
    _add(parser, "--hidden-size", hidden_size, "width of a TYPE")
    _add(parser, "--layers", 2, "depth of a TYPE")
    _add(parser, "--heads", 2, "heads of a TYPE")
    _add(parser, "--batch-size", batch_size, "sequences in a step")
    _add(parser, "--learning-rate", 3e-3, "the peak", type=rate)
    parser.set_defaults(tied=False)
    parser.add_argument("--cuda-graph", action="store_true", help="replay each step: much faster for tiny models")


def _harness(parser: Parser) -> None:
    """Runs tasks of lm-evaluation-harness.

    fla eval harness runs/demo --tasks hellaswag my_task.yaml
    """
    _add_model_options(parser)
    parser.add_argument("--tasks", nargs="+", required=True, help="names of tasks or groups, or YAML files")
    _add(parser, "--batch-size", 8, "requests in a call of the model")
    _add(parser, "--shots", None, "examples in each prompt, in place of the task's own number", type=int)
    _add(parser, "--limit", None, "documents of each task")
    _add(parser, "--length", None, "tokens of context, in place of the model's max_position_embeddings")
    parser.add_argument("--chat", action="store_true", help="apply the tokenizer's chat template")
    parser.add_argument("--samples", action="store_true", help="keep each request and its answer in the result")


def _perplexity(parser: Parser) -> None:
    """Perplexity by position. Text streams through the cache, so a recurrent model needs constant memory.

    fla eval perplexity runs/demo --text book.txt --length 65536
    """
    _add_model_options(parser)
    add_text_options(parser)
    _add(parser, "--length", None, "start afresh after this many tokens of a document")
    _add(parser, "--chunk", 2048, "tokens in a call of the model")
    _add(parser, "--max-tokens", None, "stop after this many")
    parser.add_argument("--join", action="store_true", help="read all documents as one, with end tokens between them")


def _needle(parser: Parser) -> None:
    """Needle in a haystack: hides a number in a long text and asks for it, by length and depth.

    fla eval needle HuggingFaceTB/SmolLM2-135M-Instruct --lengths 512 2048 8192
    """
    _add_model_options(parser, unconverted=False)
    _add(parser, "--lengths", [512, 1024, 2048, 4096, 8192], "of the prompt, in tokens")
    _add(parser, "--depths", [0, 25, 50, 75, 100], "percent of the haystack before the needle", type=float)
    _add(parser, "--trials", 8, "needles in each cell")
    _add(parser, "--batch-size", 16, "requests that run together")
    _add(parser, "--seed", 0, "of the needles", type=int)
    parser.add_argument("--text", type=Path, help="the haystack, repeated as needed (default: three dull sentences)")


def _compare(parser: Parser) -> None:
    """Trains several models on the same batches of a text, and plots the loss against tokens and against time.

    fla eval compare --text book.txt --models gated_deltanet gla transformer --tokens 2000000
    """
    add_text_options(parser, split="train")
    _add_training_options(parser, hidden_size=128, batch_size=8)
    _add(parser, "--tokens", 2**20, "the budget of each model, in bytes of text")
    _add(parser, "--length", 256, "tokens in a sequence")
    _add(parser, "--seed", 0, "of the weights and the batches", type=int)


def _synthetic(parser: Parser) -> None:
    """Trains small models on a task that tells architectures apart, and tests them at several sizes.

    recall: key-value pairs, then keys whose values are asked for. The size is the number of pairs.
    mqar: the same as Arora et al. (2023) set it, with 8,192 tokens, a length of 512 and 100,000 training examples.
    overwrite: each key gets four values, and the latest is asked for. The size is the number of writes.
    parity: bits, with the parity so far as each position's target. The size is the length.

    fla eval synthetic parity --models delta_net delta_net:allow_neg_eigval=true
    """
    parser.add_argument("task", choices=TASK_NAMES)
    _add_training_options(parser, hidden_size=64, batch_size=64)
    _add(parser, "--steps", 2000, "optimiser steps")
    _add(parser, "--seeds", [0, 1, 2], "one run for each", type=int)
    _add(parser, "--train-size", None, "the largest in training; the task sets one")
    _add(parser, "--test-sizes", None, "the task sets some", nargs="+")
    _add(parser, "--test-rows", 1024, "sequences at each size")


EVALS = {
    "harness": _harness,
    "perplexity": _perplexity,
    "needle": _needle,
    "compare": _compare,
    "synthetic": _synthetic,
}
