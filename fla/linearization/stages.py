"""The three stages: align the new mixers, choose the layers that stay softmax, and distill the whole model."""

import copy
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from fla.linearization.resuming import record_run
from fla.linearization.student import kept_layers
from fla.linearization.teacher import (
    as_teacher,
    check_rows,
    hidden_states,
    mixer_of,
    replaced_layers,
    set_mixer,
    softmax_layers,
    trace_mixers,
)
from fla.linearization.training import count_steps, rate_groups, train
from fla.models.base.causal_lm import CausalLM
from fla.modules.fused_kl_div import fused_kl_div_loss

__all__ = ["align", "choose_layers", "distill"]

_OLD_WEIGHTS_SHARE = 0.2  # of the new mixers' rate


def align(
    student: CausalLM,
    teacher: Any,
    rows: Tensor,
    tokens: int,
    *,
    batch_size: int = 8,
    rate: float = 0.03,
    checkpoints: str | Path | None = None,
    callbacks: Sequence[Any] = (),
) -> None:
    """Trains each new mixer to give the output of the softmax layer that it replaces, from the teacher's input.

    The loss is the squared error as a share of the squared output, averaged over the layers.

    Args:
        student: From `fla.linearize`. It is changed in place, and its weights become float32.
        teacher: As for `fla.linearize`, on the student's device.
        rows: Token ids [N, T], which are shuffled by torch's seed.
        tokens: The budget, over all processes. It is rounded down to whole steps.
        batch_size: Rows in a step, for each process.
        rate: The peak learning rate. For matrices it is multiplied by the RMS of the teacher's.
        checkpoints: A folder to save progress in. The same call resumes from it, and another is refused.
        callbacks: For `Trainer`.
    """
    teacher = as_teacher(teacher)
    steps = _begin("align", student, teacher, rows, tokens, batch_size, rate, checkpoints)
    mixers = {layer: mixer_of(student, layer) for layer in replaced_layers(student, teacher)}

    def loss(input_ids: Tensor) -> Tensor:
        errors = []
        for layer, (x, y) in trace_mixers(teacher, mixers, input_ids).items():
            wanted = y.float()
            errors.append(F.mse_loss(mixers[layer](x.float())[0].float(), wanted) / (wanted.square().mean() + 1e-12))
        return torch.stack(errors).mean()

    with _training(student):
        groups = rate_groups(nn.ModuleList(mixers.values()), rate, _matrix_rms(teacher))
        train(loss, groups, rows, steps, batch_size, checkpoints, callbacks)


@torch.no_grad()
def choose_layers(student: CausalLM, teacher: Any, rows: Tensor, keep: float = 0.25) -> list[int]:
    """Returns the layers whose softmax attention the aligned mixers replace worst, for `restore_layers`.

    Starting from the teacher, it tries each remaining mixer, and swaps in those that raise the KL divergence least.
    Each round swaps a third of those that are still to go, so layers that cover for each other do not go together.

    Args:
        student: Aligned, and best made with `keep=0`. Any softmax layers that it has are among the result.
        teacher: As for `fla.linearize`, on the student's device.
        rows: Token ids [N, T]. They are one batch, so a few long ones suit.
        keep: The share of the teacher's softmax layers to return.
    """
    teacher = as_teacher(teacher)
    check_rows("rows", rows, teacher)
    if not isinstance(keep, int | float):
        raise TypeError(f"`keep` must be a share of the layers, got {keep!r}")
    remaining, fixed = replaced_layers(student, teacher), softmax_layers(student)
    wanted = len(kept_layers(teacher, keep)) - len(fixed)
    if wanted < 0:
        raise ValueError(f"`student` has {len(fixed)} softmax layers already, which is more than `keep={keep}`")
    mixers = {layer: copy.deepcopy(mixer_of(student, layer)).to(teacher.dtype) for layer in remaining}
    input_ids, head = rows.to(teacher.device).long(), teacher.lm_head.weight
    target = hidden_states(teacher, input_ids)

    def divergence_with(layer: int) -> Tensor:
        with _swapped(teacher, {other: mixers[other] for other in mixers if other == layer or other not in remaining}):
            return fused_kl_div_loss(hidden_states(teacher, input_ids), target, head, head)

    with tqdm(total=len(remaining) - wanted, desc="Choosing", unit="layer", delay=2) as bar:
        while len(remaining) > wanted > 0:
            ranking = torch.stack([divergence_with(layer) for layer in remaining]).argsort(stable=True).tolist()
            going = math.ceil((len(remaining) - wanted) / 3)
            remaining = [remaining[index] for index in ranking[going:]]
            bar.update(going)
    return sorted(fixed + remaining[:wanted])


def distill(
    student: CausalLM,
    teacher: Any,
    rows: Tensor,
    tokens: int,
    *,
    batch_size: int = 8,
    rate: float = 0.008,
    checkpoints: str | Path | None = None,
    callbacks: Sequence[Any] = (),
) -> None:
    """Trains the student on KL(teacher || student) of the next token, without forming all logits.

    The new mixers learn at `rate`, and the rest of the blocks at a fifth of it. The embeddings, the final norm and the
    head stay as they are. `align` describes the arguments.
    """
    teacher = as_teacher(teacher)
    steps = _begin("distill", student, teacher, rows, tokens, batch_size, rate, checkpoints)
    mixers = nn.ModuleList(mixer_of(student, layer) for layer in replaced_layers(student, teacher))
    blocks, matrix_rms = student.get_decoder().layers, _matrix_rms(teacher)
    with _training(student), _frozen({*student.parameters()} - {*blocks.parameters()}):
        groups = rate_groups(mixers, rate, matrix_rms)
        with _frozen({*mixers.parameters()}):
            groups += rate_groups(blocks, rate * _OLD_WEIGHTS_SHARE, matrix_rms)
        train(lambda ids: divergence(student, teacher, ids), groups, rows, steps, batch_size, checkpoints, callbacks)


def divergence(student: CausalLM, teacher: CausalLM, input_ids: Tensor) -> Tensor:
    """Returns the mean KL(teacher || student) over all positions, in nats."""
    with torch.no_grad():
        target = hidden_states(teacher, input_ids)
    heads = (student.lm_head.weight, teacher.lm_head.weight.detach())
    return fused_kl_div_loss(hidden_states(student, input_ids), target, *heads)


def _begin(
    stage: str,
    student: CausalLM,
    teacher: CausalLM,
    rows: Tensor,
    tokens: int,
    batch_size: int,
    rate: float,
    checkpoints: str | Path | None,
) -> int:
    """Checks the arguments before the student changes, records them in any `checkpoints`, and counts the steps."""
    check_rows("rows", rows, teacher)
    steps, layers = count_steps(rows, tokens, batch_size), replaced_layers(student, teacher)
    if not 0 < rate < math.inf:
        raise ValueError(f"`rate` must be a positive number, got {rate}")
    if not any(x.requires_grad for layer in layers for x in mixer_of(student, layer).parameters()):
        raise ValueError("the new mixers of `student` are frozen, so there is nothing to train")
    if checkpoints is not None:
        settings = {
            "stage": stage,
            "mixers": {str(layer): type(mixer_of(student, layer)).__name__ for layer in layers},
            "rows": {"shape": list(rows.shape), "sum": int(rows.sum())},
            "steps": steps,
            "batch_size": batch_size,
            "rate": float(rate),
        }
        record_run(Path(checkpoints, "stage.json"), settings)
    return steps


@torch.no_grad()
def _matrix_rms(teacher: CausalLM) -> float:
    """The usual size of a weight differs widely between models, and a good learning rate with it."""
    matrices = [x for x in teacher.get_decoder().layers.parameters() if x.ndim == 2]
    return torch.stack([x.float().square().mean().sqrt() for x in matrices]).median().item()


@contextmanager
def _training(student: CausalLM) -> Iterator[None]:
    was_training = student.training
    student.float().train()  # in 16 bits, small updates would be rounded away
    try:
        yield
    finally:
        student.train(was_training).zero_grad()


@contextmanager
def _frozen(parameters: Collection[nn.Parameter]) -> Iterator[None]:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    try:
        for parameter in trained:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


@contextmanager
def _swapped(model: CausalLM, mixers: dict[int, nn.Module]) -> Iterator[None]:
    own = {layer: mixer_of(model, layer) for layer in mixers}
    try:
        for layer, mixer in mixers.items():
            set_mixer(model, layer, mixer)
        yield
    finally:
        for layer, mixer in own.items():
            set_mixer(model, layer, mixer)
