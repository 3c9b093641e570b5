"""Every subcommand's arguments. Only the standard library is imported here, so `--help` is quick."""

import argparse
from pathlib import Path

import fla
from fla.evals.arguments import EVALS
from fla.utils.options import Parser, add_text_options, positive, rate

DTYPES = ("float32", "bfloat16", "float16")
MIXERS = ("gated_deltanet", "kda", "gla", "mamba2")
STARTS = ("computed", "copy")


def build_parser() -> Parser:
    parser = Parser("fla", description="Serve, train, convert and score linear-attention and hybrid language models.")
    parser.add_argument("--version", action="version", version=fla.__version__)
    parser.set_defaults(traceback=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_arguments, summary in (
        ("serve", _serve, "serve a model over OpenAI's HTTP interface"),
        ("chat", _chat, "chat with a model in the terminal"),
        ("generate", _generate, "continue a prompt"),
        ("train", add_train_arguments, "train a small model on a text, or train a checkpoint further"),
        ("linearize", _linearize, "turn a pretrained transformer into a hybrid, by distilling it"),
        ("convert", _convert, "convert a checkpoint of transformers into one of fla, or back"),
        ("eval", _eval, "score a model, or compare architectures"),
        ("doctor", _doctor, "show versions and the kernels that will run, and test them"),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_arguments(command)
        if name != "eval":
            command.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


def _model(parser: Parser) -> None:
    parser.add_argument("model", help="checkpoint folder or hub name; a model of transformers is converted")
    _device(parser)
    parser.option("--dtype", str, "of the weights (default: float32 on the CPU, else the checkpoint's)", choices=DTYPES)


def _device(parser: Parser) -> None:
    parser.option("--device", str, "such as cuda:1 (default: a GPU if there is one, else the CPU)")


def _sampling(parser: Parser) -> None:
    parser.option("--max-new-tokens", int, "in a reply", 512)
    parser.option("--temperature", float, "0 is greedy", 0.0)
    parser.option("--top-k", int, "0 keeps all tokens", 0)
    parser.option("--top-p", float, "the probability to keep", 1.0)
    parser.option("--min-p", float, "the least probability, as a share of the largest", 0.0)
    parser.option("--repetition-penalty", float, "1 is none", 1.0)
    parser.option("--seed", int, "makes sampling repeatable")
    parser.option("--adapter", Path, "folder with a LoRA adapter that PEFT has saved")


def _named_folder(text: str) -> tuple[str, Path]:
    name, _, folder = text.partition("=")
    if not name or not folder:
        raise argparse.ArgumentTypeError(f"must be NAME=FOLDER, got {text!r}")
    return name, Path(folder)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, got {text!r}")
    return int(text)


def _serve(parser: Parser) -> None:
    _model(parser)
    parser.option("--host", str, "the address to listen on", "127.0.0.1")
    parser.option("--port", _port, "0 picks a free one", 8000)
    parser.option("--api-key", str, "that clients must send (default: $FLA_API_KEY, or none)")
    parser.option("--name", str, "that requests use (default: the model as given here)")
    parser.option("--adapter", _named_folder, "a LoRA adapter; repeat for more", action="append", metavar="NAME=FOLDER")
    parser.option("--max-running", int, "replies that run at once (default: sized from the device)")
    parser.option("--prefill-chunk", int, "prompt tokens in a step (default: sized from the device)")
    parser.option("--memory-bytes", int, "for states, KV pages and snapshots (default: sized from the device)")
    parser.option("--prefix-cache-bytes", int, "the snapshots' share of that; 0 turns the prefix cache off")
    parser.option("--speculate", str, "drafts tokens: lookup, mtp, or a smaller model", metavar="DRAFTER")
    parser.add_argument("--deterministic", action="store_true", help="gives a request the same bits in any batch")
    parser.option("--max-length", int, "tokens of a prompt and its reply (default: max_position_embeddings)")
    parser.option("--max-pending", int, "replies waiting or running, beyond which requests get 429", 1024)
    parser.option("--max-choices", int, "replies to one request: n times its prompts", 64)
    parser.option("--max-body-bytes", int, "beyond which a request gets 413", 2**21)
    parser.option("--shutdown-seconds", int, "that running requests get after SIGTERM", 300)


def _chat(parser: Parser) -> None:
    _model(parser)
    parser.option("--system", str, "the system message")
    _sampling(parser)


def _generate(parser: Parser) -> None:
    _model(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", help="text to continue")
    prompt.add_argument("--text", type=Path, help="text file to continue")
    parser.add_argument("--chat", action="store_true", help="send it as a user's message, through the chat template")
    _sampling(parser)


def _length(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"must be at least 2, one token to read and one to predict, got {text}")
    return int(text)


def add_train_arguments(parser: Parser) -> None:
    parser.option("--output", Path, "folder for the model and its tokenizer", required=True)
    parser.option("--text", Path, "text file to learn (default: Python's help topics)")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--config", type=Path, help="config.json of a new model (default: a small Gated DeltaNet)")
    start.add_argument("--checkpoint", type=Path, help="folder with a model and tokenizer to train further")
    parser.option("--steps", positive, "optimiser steps", 600)
    parser.option("--batch-size", positive, "examples in a step", 8)
    parser.option("--length", _length, "tokens in an example", 256)
    parser.option("--learning-rate", rate, "the peak", 5e-3)
    parser.option("--seed", int, "of the weights and the batches", 0)


def _linearize(parser: Parser) -> None:
    parser.add_argument("model", help="the teacher: a checkpoint folder or hub name")
    parser.option("--output", Path, "new or empty folder; the same command resumes an interrupted run", required=True)
    parser.option("--tokens", positive, "the whole training budget", 20_000_000)
    add_text_options(parser, split="train", required=False)
    parser.option("--write", positive, "tokens that the teacher writes (default: without text, a quarter of --tokens)")
    parser.option("--mixer", str, "that replaces softmax attention", MIXERS[0], choices=MIXERS)
    keep = parser.add_mutually_exclusive_group()
    keep.add_argument("--keep", type=float, default=0.25, help="the share that stays softmax (default: %(default)s)")
    keep.add_argument("--layers", type=int, nargs="+", help="the layers that stay softmax, counted from 0")
    parser.add_argument("--even", action="store_true", help="space the kept layers evenly, and do not choose them")
    parser.option("--start", str, "of the new mixers: fitted to the teacher, or only copied", STARTS[0], choices=STARTS)
    parser.option("--length", _length, "tokens in a sequence", 2048)
    parser.option("--batch-size", positive, "sequences in a step, on each GPU", 8)
    parser.add_argument("--gradient-checkpointing", action="store_true", help="recompute activations to save memory")
    parser.option("--context", positive, "of the report's long tests (default: the teacher's, up to 8192)")
    parser.option("--requests", positive, "that decode together in the report", 32)
    parser.option("--seed", int, "of the teacher's text and the batches", 0)
    parser.option("--device", str, "(default: a GPU if there is one; torchrun uses several)", choices=("cpu", "cuda"))
    parser.option("--dtype", str, "of both models (default: float32 on the CPU, else the teacher's)", choices=DTYPES)


def _convert(parser: Parser) -> None:
    parser.add_argument("model", help="checkpoint folder or hub name; one that was converted before goes back")
    parser.add_argument("output", type=Path, help="new or empty folder for the result and its tokenizer")
    parser.option("--dtype", str, "of the weights (default: the checkpoint's)", choices=DTYPES)


def _eval(parser: Parser) -> None:
    parser.add_argument("name", choices=EVALS, help="`fla eval NAME --help` lists its options")


def _doctor(parser: Parser) -> None:
    _device(parser)
