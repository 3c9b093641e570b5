"""Runs `transformers serve` on a model of this library. `fla serve` is faster, since it batches requests.

python examples/transformers_serve.py runs/demo --port 8000    # then come the options of `transformers serve`
"""

import sys

import transformers
from transformers.cli.transformers import main as run_transformers

import fla  # noqa: F401  # registers the model types


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    config = transformers.AutoConfig.from_pretrained(sys.argv[1])
    # The server takes a checkpoint's class from the `transformers` module, by the name in its config.
    for name in config.architectures or ():
        setattr(sys.modules["transformers"], name, transformers.AutoModelForCausalLM)
    sys.argv.insert(1, "serve")
    run_transformers()


if __name__ == "__main__":
    main()
