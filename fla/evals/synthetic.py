"""`fla eval synthetic`: small models trained on the tasks of `fla.evals.tasks`."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fla.evals.command import parse
from fla.evals.results import plot, write_json
from fla.evals.tasks import KEYS as KEYS
from fla.evals.tasks import TASKS, Task, batches
from fla.evals.tasks import parity as parity
from fla.evals.tasks import recall as recall
from fla.evals.training import (
    IGNORED,
    check_models,
    mixed_precision,
    model_loss,
    new_model,
    train,
)
from fla.modules.fused_cross_entropy import FusedCrossEntropyLoss


def query_loss(model: Any, tokens: Tensor, targets: Tensor, queries: int) -> Tensor:
    """The loss of sequences with `queries` targets each. Logits for the other positions would take most of a step."""
    targets, places = targets.topk(queries)  # `IGNORED` is below every token
    hidden = model.get_decoder()(tokens).last_hidden_state
    logits = model.lm_head(hidden.gather(1, places[..., None].expand(-1, -1, hidden.shape[2])))
    return FusedCrossEntropyLoss()(logits.flatten(0, 1), targets.flatten())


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
    arguments = parse("synthetic", argv)
    task = TASKS[arguments.task]
    arguments.tied = task.tied
    size = arguments.train_size = arguments.train_size or task.train_size
    sizes = arguments.test_sizes = sorted(set(arguments.test_sizes or task.test_sizes))
    if max(size, *sizes) > task.max_size:
        sys.exit(f"--train-size and --test-sizes: {arguments.task} has at most {task.max_size} {task.unit}.")
    loss = partial(query_loss, queries=size) if arguments.task == "mqar" else model_loss
    check_models(arguments, task.vocab_size)
    result: dict[str, Any] = {"settings": vars(arguments), "runs": []}
    for seed in arguments.seeds:
        for name in arguments.models:
            model, title = new_model(name, arguments, task.vocab_size, seed), f"{name}, seed {seed}"
            random = torch.Generator(model.device).manual_seed(seed)
            draw = batches(task, arguments.batch_size, size, arguments.steps, random).__next__
            losses = torch.stack(list(train(model, draw, arguments.steps, arguments, title, loss)))
            scores = [accuracy(model, task, each, arguments.test_rows, arguments.batch_size) for each in sizes]
            run = {"model": name, "seed": seed, "parameters": model.num_parameters(), "accuracy": scores}
            result["runs"].append(run | {"loss": [part.mean() for part in losses.chunk(20)]})
            write_json(arguments.output, result)
            print(f"{title}:", ", ".join(f"{score:.1%} at {each}" for each, score in zip(sizes, scores, strict=True)))
    draw_plot(arguments.output, result)


if __name__ == "__main__":
    main()
