"""`fla eval compare`: several models trained on the same batches."""

import math
import sys
import time
from argparse import Namespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.evals.command import parse
from fla.evals.inputs import documents, encode
from fla.evals.results import plot, write_json
from fla.evals.training import (
    WARM_UP_STEPS,
    Batch,
    check_models,
    mixed_precision,
    new_model,
    train,
)
from fla.evals.user_input import byte_tokenizer, split_text

POINTS = 20  # on a curve
HELD_OUT_ROWS = 64


def read_tokens(arguments: Namespace, tokenizer: Any) -> tuple[Tensor, Tensor]:
    """The training tokens, and rows of held-out ones. It stops reading once there is ample text for the budget."""
    parts, size = [], 0
    for text in documents(arguments):
        parts.append(text)
        if (size := size + len(text)) > 2 * arguments.tokens + 2**20:
            break
    texts = split_text("\n\n".join(parts))
    training, held_out = (torch.tensor(encode(tokenizer, text), device=arguments.device) for text in texts)
    for name, ids in (("training", training), ("held-out (unrepeated)", held_out)):
        if len(ids) <= arguments.length:
            sys.exit(f"The {name} part of the text has {len(ids)} tokens, too few for --length {arguments.length}.")
    return training, held_out.unfold(0, arguments.length + 1, arguments.length)[:HELD_OUT_ROWS]


@torch.no_grad()
def held_out_loss(model: Any, rows: Tensor, batch_size: int) -> float:
    total = 0.0
    with mixed_precision(model.eval().device):
        for part in rows.split(batch_size):
            logits = model(part[:, :-1].contiguous()).logits.float()
            total += F.cross_entropy(logits.flatten(0, 1), part[:, 1:].flatten(), reduction="sum").item()
    model.train()
    return total / rows[:, 1:].numel()


def curve(model: Any, name: str, training: Tensor, held_out: Tensor, arguments: Namespace) -> list[dict[str, Any]]:
    """The clock leaves out the held-out passes, and the steps that compile kernels or capture the graph."""
    random, rows = (
        torch.Generator(model.device).manual_seed(arguments.seed),
        training.unfold(0, arguments.length + 1, 1),
    )

    def draw() -> Batch:
        batch = rows[torch.randint(len(rows), (arguments.batch_size,), generator=random, device=model.device)]
        return batch[:, :-1].contiguous(), batch[:, 1:].contiguous()

    each = arguments.batch_size * arguments.length
    steps, points, losses, seconds, since = math.ceil(arguments.tokens / each), [], [], 0.0, None
    for step, loss in enumerate(train(model, draw, steps, arguments, name), 1):
        losses.append(loss)
        if step in (WARM_UP_STEPS, steps) or step % math.ceil(steps / POINTS) == 0:
            mean = torch.stack(losses).mean().item()  # waits for the device
            seconds += time.perf_counter() - since if since and step > WARM_UP_STEPS else 0
            scores = {"training_loss": mean, "held_out_loss": held_out_loss(model, held_out, arguments.batch_size)}
            points.append({"tokens": step * each, "seconds": seconds} | scores)
            losses, since = [], time.perf_counter()
    return points


def main(argv: list[str] | None = None) -> None:
    arguments, tokenizer = parse("compare", argv), byte_tokenizer()
    check_models(arguments, len(tokenizer))
    training, held_out = read_tokens(arguments, tokenizer)
    runs: list[dict[str, Any]] = []
    for name in arguments.models:
        model = new_model(name, arguments, len(tokenizer), arguments.seed)
        points, size = curve(model, name, training, held_out, arguments), model.num_parameters()
        runs.append({"model": name, "parameters": size, "curve": points})
        write_json(arguments.output, {"settings": vars(arguments), "text_tokens": len(training), "runs": runs})
        print(f"{name}: held-out loss {points[-1]['held_out_loss']:.3f}, {size:,} parameters")
    with plot(arguments.output, 2) as panels:
        for axes, unit in zip(panels, ("tokens", "seconds"), strict=True):
            for run in runs:
                axes.plot(
                    *([point[key] for point in run["curve"]] for key in (unit, "held_out_loss")), label=run["model"]
                )
            axes.set(xlabel=unit, ylabel="held-out loss (nats a byte)")
            axes.ticklabel_format(axis="x", scilimits=(-3, 4))


if __name__ == "__main__":
    main()
