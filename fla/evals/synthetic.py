"""Trains small models on a task that tells architectures apart, and tests them at several sizes.

recall: key-value pairs, then keys whose values are asked for. The size is the number of pairs.
parity: bits, with the parity so far as each position's target. The size is the length.

python -m fla.evals.synthetic parity --models delta_net delta_net:allow_neg_eigval=true
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.evals.command import add, new_parser, parse
from fla.evals.results import plot, write_json
from fla.evals.training import IGNORED, Batch, add_training_options, check_models, mixed_precision, new_model, train

KEYS = 256  # and as many values


def recall(rows: int, size: int, random: torch.Generator, testing: bool = False) -> Batch:
    """Rows of 3 * size tokens. In training each has 1 to `size` pairs. Queries are not followed by their answers."""
    draw: Callable[..., Tensor] = partial(torch.rand, generator=random, device=random.device)
    keys, values = draw(rows, KEYS).argsort()[:, :size], (draw(rows, size) * KEYS).long() + KEYS
    pairs = size if testing else (draw(rows, 1) ** 2 * size).long() + 1
    position = torch.arange(3 * size, device=random.device)
    asks = position >= 2 * pairs
    pair = torch.where(asks, (draw(rows, 3 * size) * pairs).long(), position // 2)
    key, value = keys.gather(1, pair), values.gather(1, pair)
    return torch.where(asks | (position % 2 == 0), key, value), value.where(asks, IGNORED)


def parity(rows: int, size: int, random: torch.Generator, testing: bool = False) -> Batch:
    """A test scores the last position only."""
    bits = torch.randint(2, (rows, size), generator=random, device=random.device)
    targets = bits.cumsum(1) % 2
    if testing:
        targets[:, :-1] = IGNORED
    return bits, targets


class Task(NamedTuple):
    draw: Callable[..., Batch]
    vocab_size: int
    unit: str
    first_size: int
    train_size: int
    test_sizes: list[int]


TASKS = {
    "recall": Task(recall, 2 * KEYS, "pairs", 8, 128, [8, 16, 32, 64, 96, 128, 192, 256]),
    "parity": Task(parity, 2, "length", 40, 40, [20, 40, 64, 128, 256, 512]),
}


def batches(task: Task, rows: int, size: int, steps: int, random: torch.Generator) -> Iterator[Batch]:
    """The size grows from the task's first in the first half of training. Padding keeps the shape, for a graph."""
    length = task.draw(1, size, random)[0].shape[1]
    for step in range(steps):
        tokens, targets = task.draw(rows, min(size, max(task.first_size, int(size * (2 * step / steps) ** 3))), random)
        padding = (0, length - tokens.shape[1])
        yield F.pad(tokens, padding), F.pad(targets, padding, value=IGNORED)


@torch.no_grad()
def accuracy(model: Any, task: Task, size: int, rows: int, batch_size: int) -> float:
    """Every model and seed meets the same rows."""
    tokens, targets = task.draw(rows, size, torch.Generator().manual_seed(2**31 - size), testing=True)
    with mixed_precision(model.device):
        guesses = [model.eval()(part.to(model.device)).logits.argmax(-1).cpu() for part in tokens.split(batch_size)]
    return (torch.cat(guesses) == targets)[targets != IGNORED].float().mean().item()


def draw_plot(path: Path, result: dict[str, Any]) -> None:
    """A line for each model's mean, and a dot for each seed."""
    settings, runs = result["settings"], result["runs"]
    sizes = settings["test_sizes"]
    with plot(path) as (axes,):
        for model in dict.fromkeys(run["model"] for run in runs):
            scores = torch.tensor([run["accuracy"] for run in runs if run["model"] == model])
            (line,) = axes.plot(sizes, scores.mean(0), label=model)
            axes.plot(sizes, scores.T, ".", color=line.get_color(), alpha=0.6)
        axes.axvline(settings["train_size"], color="grey", linestyle=":", label="largest in training")
        axes.set(title=settings["task"], xlabel=TASKS[settings["task"]].unit, ylabel="accuracy", xscale="log")
        axes.set(xticks=sizes, xticklabels=sizes, ylim=(-0.03, 1.03))
        axes.minorticks_off()


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__, "synthetic")
    parser.add_argument("task", choices=TASKS)
    add_training_options(parser, hidden_size=64, batch_size=64)
    add(parser, "--steps", 2000, "optimiser steps")
    add(parser, "--seeds", [0, 1, 2], "one run for each", type=int)
    add(parser, "--train-size", None, "the largest in training; 128 pairs or 40 bits")
    add(parser, "--test-sizes", None, "up to 256 pairs or 512 bits", nargs="+")
    add(parser, "--test-rows", 1024, "at each size")
    arguments = parse(parser, argv)
    task = TASKS[arguments.task]
    arguments.tied = arguments.task == "recall"  # untied, a model must first learn to copy each value on its own
    size = arguments.train_size = arguments.train_size or task.train_size
    sizes = arguments.test_sizes = sorted(set(arguments.test_sizes or task.test_sizes))
    if arguments.task == "recall" and max(size, *sizes) > KEYS:
        sys.exit(f"There are {KEYS} keys, so --train-size and --test-sizes cannot be larger.")
    check_models(arguments, task.vocab_size)
    result: dict[str, Any] = {"settings": vars(arguments), "runs": []}
    for seed in arguments.seeds:
        for name in arguments.models:
            model, title = new_model(name, arguments, task.vocab_size, seed), f"{name}, seed {seed}"
            random = torch.Generator(model.device).manual_seed(seed)
            draw = batches(task, arguments.batch_size, size, arguments.steps, random).__next__
            losses = torch.stack(list(train(model, draw, arguments.steps, arguments, title)))
            scores = [accuracy(model, task, each, arguments.test_rows, arguments.batch_size) for each in sizes]
            run = {"model": name, "seed": seed, "parameters": model.num_parameters(), "accuracy": scores}
            result["runs"].append(run | {"loss": [part.mean() for part in losses.chunk(20)]})
            write_json(arguments.output, result)
            print(f"{title}:", ", ".join(f"{score:.1%} at {each}" for each, score in zip(sizes, scores, strict=True)))
    draw_plot(arguments.output, result)


if __name__ == "__main__":
    main()
