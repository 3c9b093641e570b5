"""Sharded checkpoints in safetensors files, which any other mesh can read."""

import re
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict


def _tensors(model: nn.Module, optimizer: Any) -> dict[str, Tensor]:
    """Returns the tensors to save or load, which share their memory with the model and the optimiser."""
    tensors = dict(model.state_dict())
    for name, parameter in model.named_parameters() if optimizer is not None else ():
        for key, value in optimizer.state.get(parameter, {}).items():
            if not isinstance(value, Tensor):
                raise TypeError(f"the optimiser's state `{key}` is a {type(value).__name__}: only tensors are saved")
            tensors[f"optimizer.{name}.{key}"] = value
    return tensors


def save(folder: Path, step: int, model: nn.Module, optimizer: Any) -> None:
    """A checkpoint gets its name only when every rank has written all of its part."""
    unfinished, finished = folder / "unfinished", folder / f"step-{step}"
    if type(step) is not int or step < 0:
        raise ValueError(f"`step` must be an integer of at least 0, got {step!r}")
    if finished.exists():
        raise FileExistsError(f"{finished} exists already")
    if dist.get_rank() == 0:
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
    dist.barrier()
    writer = dcp.HuggingFaceStorageWriter(str(unfinished), save_distributed=True)
    dcp.save(_tensors(model, optimizer), storage_writer=writer)
    if dist.get_rank() == 0:
        unfinished.rename(finished)
    dist.barrier()


def load(folder: Path, model: nn.Module, optimizer: Any, device: torch.device) -> int | None:
    steps = [int(path.name[5:]) for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    if not steps:
        return None
    reader = dcp.HuggingFaceStorageReader(str(folder / f"step-{max(steps)}"))
    keys, own = sorted(reader.read_metadata().state_dict_metadata), model.state_dict()
    wanted = torch.tensor([key in own or key.startswith("optimizer.") for key in keys], device=device).int()
    dist.all_reduce(wanted)  # another stage may hold it
    if not wanted.all():
        raise ValueError(f"the model has no `{keys[int(wanted.argmin())]}`, which step {max(steps)} in {folder} holds")
    if optimizer is not None:
        saved = {key.rpartition(".")[0] for key in keys if key.startswith("optimizer.")}
        if not saved:
            raise ValueError(f"step {max(steps)} in {folder} holds no state for the `optimizer`")
        optimizer.zero_grad()
        get_optimizer_state_dict(model, optimizer)  # allocates the state of a new optimiser
        for name, parameter in model.named_parameters():
            if f"optimizer.{name}" not in saved:  # it has had no gradient yet
                optimizer.state.pop(parameter, None)
    with torch.no_grad():
        dcp.load(_tensors(model, optimizer), storage_reader=reader)
    return max(steps)
