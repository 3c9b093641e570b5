"""Continues a prompt with a saved model.

python examples/generate.py runs/demo --prompt "The for statement"
"""

import argparse
import math
import sys
from pathlib import Path

import torch
from transformers import TextStreamer, set_seed

from fla.evals.user_input import load_checkpoint, positive, read_text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="folder with a model and its tokenizer")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", default="The statement", help="text to continue (default: %(default)r)")
    prompt.add_argument("--text", type=Path, help="text file to continue")
    parser.add_argument("--max-new-tokens", type=positive, default=400, help="(default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.6, help="0 is greedy (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not 0 <= arguments.temperature < math.inf:
        parser.error(f"--temperature must be 0 or a positive number, got {arguments.temperature}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    prompt = read_text(arguments.text) if arguments.text else arguments.prompt
    if not prompt:
        sys.exit("The prompt is empty: there is nothing to continue.")
    model, tokenizer = load_checkpoint(arguments.checkpoint)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
    sampling = {"temperature": arguments.temperature} if arguments.temperature else {}
    set_seed(arguments.seed)
    model.generate(
        **inputs,
        **sampling,
        do_sample=bool(sampling),
        max_new_tokens=arguments.max_new_tokens,
        streamer=TextStreamer(tokenizer, skip_special_tokens=True),
    )


if __name__ == "__main__":
    main()
