"""The command-line arguments of the examples, evals and benchmarks."""

import argparse
import contextlib
import re
import runpy
import sys
from unittest import mock


class _Parsing(BaseException):
    """Stops a script at the point where it would read its command line."""


def arguments_of(root, script):
    """The arguments of `script`, a path under `root`, by flag. Positional ones go by their number."""

    def stop(parser, *_, **__):
        raise _Parsing(parser)

    file = root / script
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop))
        stack.enter_context(mock.patch.object(sys, "argv", [script]))
        if script.startswith("examples/"):  # run as files; the others with `-m`
            stack.enter_context(mock.patch.object(sys, "path", [str(file.parent), *sys.path]))
        try:
            runpy.run_path(str(file), run_name="__main__")
        except _Parsing as stopped:
            actions = stopped.args[0]._actions
        else:
            raise AssertionError(f"{script} reads no command line")
    positional = [action for action in actions if not action.option_strings]
    named = {flag: action for action in actions for flag in action.option_strings if action.dest != "help"}
    return {str(key): _describe(action) for key, action in [*enumerate(positional), *named.items()]}


def _describe(action):
    default = "by machine" if action.dest == "device" else str(action.default)
    choices = action.choices and sorted(map(str, action.choices))
    return {"nargs": action.nargs, "required": action.required, "default": default, "choices": choices}


def describe_release(checkout):
    table = {}
    for folder in ("examples", "evals", "benchmarks"):
        for file in sorted((checkout / folder).glob("*.py")):
            text, script = file.read_text(), f"{folder}/{file.name}"
            if '__name__ == "__main__"' in text and re.search(r"parse|import main", text):
                table |= {f"{script} {flag}": entry for flag, entry in arguments_of(checkout, script).items()}
    return table
