"""`fla eval needle`: finding a number in a long text."""

import random
import re
import sys
from collections.abc import Sequence
from itertools import cycle, islice, product
from typing import Any

import torch
from torch import Tensor

from fla.evals.command import parse
from fla.evals.inputs import encode, first_tokens, load_model
from fla.evals.results import plot, write_json
from fla.evals.user_input import read_text
from fla.serving import Engine

FILLER = " The river runs past the mill. The road climbs the hill. Clouds drift by, and the day goes on."
NAMES = ("amber", "birch", "comet", "delta", "ember", "fjord", "grove", "heron")
NEEDLE = " The secret number of {name} is {number}."
QUESTION = "\nWhat is the secret number of {name}? The secret number of {name} is"
ANSWER_TOKENS = 12  # a space and seven digits, even as bytes


def hide(tokenizer: Any, haystack: list[int], length: int, depth: float, name: str, number: int) -> list[int]:
    """A prompt of exactly `length` tokens, with `depth` percent of the haystack before the needle."""
    needle, question = (encode(tokenizer, text.format(name=name, number=number)) for text in (NEEDLE, QUESTION))
    start = first_tokens(tokenizer)
    fixed = len(start + needle + question)
    if length < fixed:
        raise ValueError(f"the needle and the question alone take {fixed} tokens, but --lengths has {length}")
    hay, cut = list(islice(cycle(haystack), length - fixed)), round((length - fixed) * depth / 100)
    return start + hay[:cut] + needle + hay[cut:] + question


def is_found(number: int, answer: str) -> bool:
    return re.findall(r"\d+", answer.replace(",", ""))[:1] == [str(number)]


def search(
    engine: Engine, haystack: list[int], lengths: Sequence[int], depths: Sequence[float], count: int, seed: int
) -> tuple[list[dict[str, Any]], Tensor]:
    """Hides `count` needles at each length and depth. Returns the trials, and the shares found [lengths, depths]."""
    draw = random.Random(seed)
    trials: list[dict[str, Any]] = [
        {"length": length, "depth": depth, "name": draw.choice(NAMES), "number": draw.randrange(10**6, 10**7)}
        for length, depth, _ in product(lengths, depths, range(count))
    ]
    prompts = (hide(engine.tokenizer, haystack, **trial) for trial in trials)
    for trial, answer in zip(trials, engine.generate(prompts, max_new_tokens=ANSWER_TOKENS), strict=True):
        trial.update(answer=answer.text, found=is_found(trial["number"], answer.text or ""))
    found = torch.tensor([trial["found"] for trial in trials]).double()
    return trials, found.view(len(lengths), len(depths), count).mean(-1)


def main(argv: list[str] | None = None) -> None:
    arguments = parse("needle", argv)
    lengths, depths = arguments.lengths, arguments.depths
    if not all(0 <= depth <= 100 for depth in depths):
        sys.exit(f"--depths must be between 0 and 100, got {depths}")
    if not (text := read_text(arguments.text) if arguments.text else FILLER).strip():
        sys.exit(f"{arguments.text} holds no text.")
    model, tokenizer = load_model(arguments)
    try:
        engine = Engine(model, tokenizer, max_running=arguments.batch_size)
        trials, found = search(engine, encode(tokenizer, text), lengths, depths, arguments.trials, arguments.seed)
    except ValueError as error:
        sys.exit(f"Cannot test {arguments.model}: {error}")
    write_json(arguments.output, {"settings": vars(arguments), "accuracy": found, "trials": trials})
    print("Found:", ", ".join(f"{row.mean():.0%} at {length}" for length, row in zip(lengths, found, strict=True)))
    with plot(arguments.output) as (axes,):
        axes.figure.colorbar(axes.imshow(found.T.tolist(), vmin=0, vmax=1, aspect="auto"), label="share found")
        axes.set(title=arguments.model, xlabel="tokens", xticks=range(len(lengths)), xticklabels=lengths)
        axes.set(ylabel="depth", yticks=range(len(depths)), yticklabels=[f"{depth:g}%" for depth in depths])


if __name__ == "__main__":
    main()
