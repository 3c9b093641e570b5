"""Runs a subcommand, and reports bad input in one line."""

import sys
import traceback
from importlib import import_module

from fla.cli.arguments import build_parser
from fla.evals.arguments import build_parser as build_eval_parser

_EXTRAS = {
    "serve": ("fastapi", "llguidance", "prometheus_client", "pydantic", "pydantic_core", "starlette", "uvicorn"),
    "evals": ("accelerate", "datasets", "lm_eval", "matplotlib"),
}
_INTERRUPTED = 130


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    is_eval = argv[:1] == ["eval"]  # an eval parses its own options
    arguments = build_parser().parse_args(argv[:2] if is_eval else argv)
    try:
        if is_eval:
            build_eval_parser(arguments.name).parse_args(argv[2:])  # answers `--help` before torch loads
            import_module(f"fla.evals.{arguments.name}").main(argv[2:])
        else:
            import_module(f"fla.cli.{arguments.command}").run(arguments)
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        for extra, packages in _EXTRAS.items():
            if missing in packages:
                sys.exit(f"fla {arguments.command} needs {missing}: pip install 'fla-zoo[{extra}]'")
        raise
    except (OSError, ValueError) as error:
        if arguments.traceback:
            raise
        sys.exit(_one_line(f"fla {arguments.command}: {error}"))
    except SystemExit as end:
        if isinstance(end.code, str):
            if arguments.traceback:
                traceback.print_exc()
            sys.exit(_one_line(end.code))
        raise
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _one_line(message: str) -> str:
    return " ".join(message.split())
