"""`fla linearize`."""

import argparse
import math
import shutil
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import set_seed

from fla.cli.loading import choose_device, load_model
from fla.evals.inputs import documents
from fla.linearization.recipe import split_budget, train_hybrid
from fla.linearization.report import SHORTEST_CONTEXT, measure, table, write_report
from fla.linearization.resuming import holds_run, record_run
from fla.linearization.student import kept_layers
from fla.linearization.teacher import as_teacher
from fla.linearization.text import text_rows, written_rows
from fla.models.base.causal_lm import CausalLM
from fla.utils.checks import check_counts
from fla.utils.files import atomic_write

_HELD_OUT_ROWS = 32  # at most, and at most a tenth of the text
_WRITTEN_SHARE = 0.25  # of the budget, without other text
_LONG_CONTEXT = 8192
_FREE_ON_RESUMING = ("output", "device", "context", "requests", "gradient_checkpointing", "traceback")


def run(arguments: argparse.Namespace) -> None:
    import_module("matplotlib")  # or its absence would show only after training
    processes = PartialState(cpu=choose_device(arguments.device).type == "cpu")
    output, checkpoints = arguments.output, arguments.output / "checkpoints"
    settings = {name: str(value) if isinstance(value, Path) else value for name, value in vars(arguments).items()}
    settings = {name: value for name, value in settings.items() if name not in _FREE_ON_RESUMING}
    settings["processes"] = processes.num_processes
    settings_file, text_file = checkpoints / "settings.json", checkpoints / "text.safetensors"
    if not holds_run(settings_file, settings) and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ValueError(f"{output} exists and is not an empty folder")

    teacher, tokenizer = load_model(argparse.Namespace(**vars(arguments) | {"device": str(processes.device)}))
    keep = arguments.keep if arguments.layers is None else arguments.layers
    kept_layers(as_teacher(teacher), keep)
    if arguments.even and arguments.layers is not None:
        raise ValueError("--even spaces a share of the layers, so it cannot go with --layers")
    longest = teacher.config.max_position_embeddings or _LONG_CONTEXT
    context = arguments.context or max(min(longest, _LONG_CONTEXT), SHORTEST_CONTEXT)
    check_counts(SHORTEST_CONTEXT, context=context)

    if text_file.exists():
        processes.print(f"Resuming from {checkpoints}")
        text = load_file(text_file)
    else:
        set_seed(arguments.seed + processes.process_index)
        text = _gather_text(arguments, teacher, tokenizer, processes)
        processes.wait_for_everyone()  # all have seen the empty folder
        if processes.is_main_process:
            record_run(settings_file, settings)
            with atomic_write(text_file) as draft:
                save_file(text, draft)
    processes.print(
        f"Training on {processes.device} for {arguments.tokens:,} tokens, "
        f"with {text['training'].numel():,} of text and {text['held_out'].numel():,} held out."
    )
    set_seed(arguments.seed)
    student = train_hybrid(
        teacher,
        text["training"],
        arguments.tokens,
        arguments.mixer,
        keep,
        start=arguments.start,
        even=arguments.even,
        batch_size=arguments.batch_size,
        gradient_checkpointing=arguments.gradient_checkpointing,
        checkpoints=checkpoints,
    )
    processes.wait_for_everyone()
    if not processes.is_main_process:
        return
    student.save_pretrained(output)
    tokenizer.save_pretrained(output)
    scores = {
        name: measure(model, teacher, tokenizer, text["held_out"], context, arguments.requests)
        for name, model in (("teacher", teacher), ("hybrid", student))
    }
    write_report(output / "report.json", scores, settings | {"context": context, "requests": arguments.requests})
    shutil.rmtree(checkpoints)
    print(f"{table(scores)}\nSaved to {output}. Its softmax layers are {scores['hybrid']['softmax_layers']}.")


def _gather_text(arguments: argparse.Namespace, teacher: CausalLM, tokenizer: Any, processes: Any) -> dict[str, Tensor]:
    """Returns the `training` rows and the `held_out` ones, which end the given text, or else the teacher's."""
    length, has_text = arguments.length, arguments.text is not None or arguments.dataset is not None
    to_write = math.ceil((arguments.write or (0 if has_text else _WRITTEN_SHARE * arguments.tokens)) / length)
    to_write = processes.num_processes * math.ceil(to_write / processes.num_processes)
    most = arguments.tokens + _HELD_OUT_ROWS * length
    given = text_rows(documents(arguments) if has_text else [], tokenizer, length, most)
    if has_text and len(given) < 2:
        raise ValueError(
            f"too little text: it does not fill two rows of --length {length}, to train on and to hold out"
        )
    held_out = min(_HELD_OUT_ROWS, math.ceil((len(given) or to_write) / 10))
    planned = torch.empty(to_write + len(given) - held_out, length, device="meta")
    split_budget(planned, arguments.tokens, arguments.batch_size)  # before the teacher spends time on writing
    arguments.output.mkdir(parents=True, exist_ok=True)  # likewise
    written = []
    if to_write:
        written = gather_object(
            [written_rows(teacher, tokenizer, to_write // processes.num_processes * length, length)]
        )
    rows = torch.cat([*written, given])
    return {"training": rows[:-held_out].clone(), "held_out": rows[-held_out:].clone()}
