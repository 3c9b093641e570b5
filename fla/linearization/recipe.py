"""The three stages in order, on one budget."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import Tensor

from fla.linearization.resuming import record_run
from fla.linearization.stages import align, choose_layers, distill
from fla.linearization.student import Keep, kept_layers, linearize, restore_layers
from fla.linearization.teacher import as_teacher, check_rows
from fla.linearization.training import count_steps, tokens_in_a_step
from fla.models.base.causal_lm import CausalLM
from fla.utils.files import atomic_write

__all__ = ["train_hybrid"]

_ALIGN_SHARE, _ALIGN_LENGTH = 0.2, 512
_SAMPLE_ROWS = 8


def train_hybrid(
    teacher: Any,
    rows: Tensor,
    tokens: int,
    mixer: str = "gated_deltanet",
    keep: Keep = 0.25,
    *,
    start: str = "computed",
    even: bool = False,
    batch_size: int = 8,
    gradient_checkpointing: bool = False,
    checkpoints: str | Path | None = None,
    callbacks: Sequence[Any] = (),
) -> CausalLM:
    """Runs `fla.linearize`, `align`, `choose_layers` and `distill`, which describe the other arguments.

    Args:
        tokens: The whole budget. A fifth goes to aligning, on the first 512 tokens of each row.
        even: Whether a share `keep` is spaced evenly, and not chosen. A list is always kept as it is.
        gradient_checkpointing: Whether distilling recomputes each block's activations, to save memory.

    Returns:
        The student, in the teacher's dtype and in eval mode.
    """
    teacher = as_teacher(teacher)
    check_rows("rows", rows, teacher)
    align_tokens, distill_tokens = split_budget(rows, tokens, batch_size)
    kept = kept_layers(teacher, keep)
    share = keep if isinstance(keep, int | float) and kept and not even else None
    sample = rows[torch.linspace(0, len(rows) - 1, min(_SAMPLE_ROWS, len(rows))).long()]

    def place(name: str) -> Path | None:
        return None if checkpoints is None else Path(checkpoints, name)

    shared: dict[str, Any] = {"batch_size": batch_size, "callbacks": callbacks}
    student = linearize(teacher, mixer, kept if share is None else 0, start=start, sample=sample[::2])
    if checkpoints is not None:  # what the stages cannot see for themselves
        settings = {"mixer": mixer, "start": start, "keep": kept if share is None else share}
        record_run(Path(checkpoints, "recipe.json"), settings)
    align(student, teacher, rows[:, :_ALIGN_LENGTH], align_tokens, checkpoints=place("align"), **shared)
    if share is not None:
        student = restore_layers(student, teacher, _chosen_once(student, teacher, sample, share, place("layers.json")))
    with _recomputing(student) if gradient_checkpointing else nullcontext():
        distill(student, teacher, rows, distill_tokens, checkpoints=place("distill"), **shared)
    dtypes = {name: parameter.dtype for name, parameter in teacher.named_parameters()}  # a hybrid's decays are float32
    for name, parameter in student.named_parameters():
        parameter.data = parameter.data.to(dtypes.get(name, teacher.dtype))
    return student


def split_budget(rows: Tensor, tokens: int, batch_size: int) -> tuple[int, int]:
    """Returns the tokens for aligning and for distilling. Raises unless both stages have enough, and enough text."""
    count_steps(rows, tokens, batch_size)
    short = rows[:, :_ALIGN_LENGTH]
    aligning = count_steps(short, int(_ALIGN_SHARE * tokens), batch_size) * tokens_in_a_step(short, batch_size)
    count_steps(rows, tokens - aligning, batch_size)
    return aligning, tokens - aligning


@contextmanager
def _recomputing(student: Any) -> Iterator[None]:
    """Turns gradient checkpointing on, which newer releases of transformers call activation checkpointing."""
    if hasattr(student, "activation_checkpointing_enable"):
        enable, disable = student.activation_checkpointing_enable, student.activation_checkpointing_disable
    else:
        enable, disable = student.gradient_checkpointing_enable, student.gradient_checkpointing_disable
    enable({"use_reentrant": False})
    with suppress(AttributeError):  # older releases have added no hook
        student.disable_input_require_grads()  # only the reentrant kind needs it, and `disable` would leave it behind
    try:
        yield
    finally:
        disable()


def _chosen_once(student: CausalLM, teacher: CausalLM, rows: Tensor, keep: float, file: Path | None) -> list[int]:
    """All processes, and a resumed run, must keep the same layers, although rounding could break a tie either way."""
    layers: list[int] = []
    if PartialState(cpu=teacher.device.type == "cpu").is_main_process:
        if file is not None and file.exists():
            layers = json.loads(file.read_text())
        else:
            layers = choose_layers(student, teacher, rows, keep)
            if file is not None:
                with atomic_write(file) as draft:
                    draft.write_text(json.dumps(layers))
    return broadcast_object_list([layers])[0]
