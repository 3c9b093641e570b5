"""Runs `transformers serve` on a model of this library. `fla serve` is faster, since it batches requests.

python examples/transformers_serve.py runs/demo --port 8000    # takes the arguments of `transformers serve`
"""

import sys

import transformers
from transformers.cli.transformers import main

import fla.models

# The server takes a checkpoint's class from the `transformers` module, by the name in its config. Ours is qualified
# where transformers has that name too. This is outside the guard below, as the model loads in a new process.
for name in dir(fla.models):
    if name.endswith("ForCausalLM"):
        known_as = f"fla.models.{name}" if name in dir(transformers) else name
        setattr(transformers, known_as, transformers.AutoModelForCausalLM)

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    main()
