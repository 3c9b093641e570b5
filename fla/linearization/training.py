"""Runs one stage on transformers' `Trainer`, which brings progress, checkpoints and data parallelism."""

import math
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from fla.evals.training import has_bfloat16
from fla.linearization.resuming import latest_checkpoint
from fla.training.optimizers import parameter_groups
from fla.utils.checks import check_counts

_MOST_PASSES = 16  # over the text
_FEWEST_STEPS_BETWEEN_CHECKPOINTS = 200


class _OneGPUEach(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        """Without `torchrun`, `Trainer` would spread the student over all GPUs, and leave the teacher behind."""
        return min(super().n_gpu, 1)


class _Objective(nn.Module):
    """Owns only the trained parameters, so that no checkpoint and no all-reduce holds the others."""

    def __init__(self, loss: Callable[[Tensor], Tensor], parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.compute, self.trained = loss, nn.ParameterList(parameters)

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        return {"loss": self.compute(input_ids)}


def tokens_in_a_step(rows: Tensor, batch_size: int) -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) * batch_size * rows.shape[1]


def count_steps(rows: Tensor, tokens: int, batch_size: int) -> int:
    """Returns the steps that fit into a budget of `tokens`. Raises if none does, or if the text is too short for it."""
    check_counts(tokens=tokens, batch_size=batch_size)
    step = tokens_in_a_step(rows, batch_size)
    if tokens < step:
        raise ValueError(f"`tokens` leaves a stage {tokens:,}, but one step takes {step:,}: lower `batch_size`")
    if rows.numel() < (least := max(step, math.ceil(tokens / _MOST_PASSES))):
        raise ValueError(
            f"too little text: a stage has {rows.numel():,} tokens of it, and needs {least:,} to fill a batch and "
            f"to train on {tokens:,} in at most {_MOST_PASSES} passes. Give more text, or lower `tokens`"
        )
    return tokens // step


def rate_groups(module: nn.Module, rate: float, matrix_rms: float) -> list[dict[str, Any]]:
    """Groups for AdamW, whose steps have the size of its learning rate: `rate` times that of the weights."""
    groups = parameter_groups(module)  # it gives weight decay to the matrices alone
    return [{"params": group["params"], "lr": rate * (matrix_rms if group["weight_decay"] else 1)} for group in groups]


def train(
    loss: Callable[[Tensor], Tensor],
    groups: list[dict[str, Any]],
    rows: Tensor,
    steps: int,
    batch_size: int,
    checkpoints: str | Path | None,
    callbacks: Sequence[Any],
) -> None:
    """Minimises `loss` of batches of `rows`. It resumes from the latest of any `checkpoints`."""
    parameters = [parameter for group in groups for parameter in group["params"]]
    objective, device = _Objective(loss, parameters), parameters[0].device
    done, latest = (0, None) if checkpoints is None else latest_checkpoint(Path(checkpoints))
    if latest is not None and done >= steps:
        objective.load_state_dict(load_file(latest / "model.safetensors"))
        _check_finite(parameters)  # the last step is saved even if it has diverged
        return
    with tempfile.TemporaryDirectory() if checkpoints is None else nullcontext(checkpoints) as folder:
        settings = _OneGPUEach(
            output_dir=str(folder),
            max_steps=steps,
            per_device_train_batch_size=batch_size,
            lr_scheduler_type="cosine",
            warmup_steps=steps // 20,
            use_cpu=device.type == "cpu",
            bf16=has_bfloat16(device),
            dataloader_drop_last=True,
            dataloader_pin_memory=device.type == "cuda",
            accelerator_config={"non_blocking": device.type == "cuda"},
            logging_nan_inf_filter=False,  # it waits for the GPU in every step
            logging_steps=math.ceil(steps / 10),
            save_strategy="no" if checkpoints is None else "steps",
            save_steps=max(steps // 20, _FEWEST_STEPS_BETWEEN_CHECKPOINTS),
            save_total_limit=2,
            ddp_find_unused_parameters=False,
            remove_unused_columns=False,
            disable_tqdm=False,
            report_to="none",
            seed=torch.initial_seed() % 2**32,
        )
        if settings.device.type != device.type or (settings.device.index or 0) != (device.index or 0):
            raise ValueError(f"`Trainer` runs on {settings.device}, but the models are on {device}")
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0, fused=True)
        trainer = Trainer(objective, settings, _collate, rows, callbacks=list(callbacks), optimizers=(optimizer, None))
        result = trainer.train(None if latest is None else str(latest))
    _check_finite([torch.tensor(result.training_loss), *parameters])


def _check_finite(tensors: Sequence[Tensor]) -> None:
    if not all(x.isfinite().all() for x in tensors):
        raise ValueError("training diverged: start again with a lower `rate`")


def _collate(rows: list[Tensor]) -> dict[str, Tensor]:
    return {"input_ids": torch.stack(rows).long()}
