"""`fla chat`."""

import argparse
import sys

from fla.cli.generate import load_engine, print_reply, sampling_params


def run(arguments: argparse.Namespace) -> None:
    params, engine = sampling_params(arguments), load_engine(arguments)
    if not engine.tokenizer.chat_template:
        raise ValueError(f"{arguments.model} has no chat template. `fla generate` continues plain text.")
    start = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    messages, is_terminal = list(start), sys.stdin.isatty()
    if is_terminal:
        print("/clear starts a new chat. /exit or Ctrl-D ends it.")
    while (line := _read_line("> " if is_terminal else "")) != "/exit":
        if line == "/clear":
            messages = list(start)
        elif line:
            messages.append({"role": "user", "content": line})
            messages.append({"role": "assistant", "content": print_reply(engine, messages, params)})


def _read_line(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except EOFError:
        return "/exit"
