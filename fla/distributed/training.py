"""A training step on a mesh."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fla.distributed import checkpoint, context, patched, pipeline
from fla.distributed.local import total
from fla.models.base.loss import IGNORED, next_tokens, real_tokens
from fla.modules.moe import Router, expert_loads, update_correction_bias
from fla.utils.checks import INTEGERS, check_tensor


@dataclass
class Parallel:
    """A sharded model, from `parallelize`. Every rank must make the same calls.

    The data is read in `data_ranks` different parts. Ranks with the same `data_rank` must be given the same batches.

    Attributes:
        device: This rank's device.
        dtype: Of the hidden states.
        groups: The process group of each mesh axis that has several ranks.
    """

    model: Any
    data_rank: int
    data_ranks: int
    device: torch.device
    dtype: torch.dtype
    groups: dict[str, Any]

    @property
    def token_groups(self) -> list[Any]:
        """The process groups whose ranks have different tokens."""
        return [group for axis, group in self.groups.items() if axis not in ("pp", "tp")]

    def step(self, *batches: Mapping[str, Any], bias_rate: float = 0.0) -> Tensor:
        """Returns the mean loss over all ranks' targets and, unless gradients are off, adds its gradient.

        Each micro-batch holds the keywords of a call of the model, with `input_ids` and `labels` or `shift_labels`.
        A `bias_rate` also updates the routers' correction bias, from the tokens of all ranks.
        """
        if not batches:
            raise ValueError("`step` needs at least one batch")
        calls, pipe = [self._call(batch) for batch in batches], self.groups.get("pp")
        shapes = {tuple(call["input_ids"].shape) for call in calls}
        if pipe is not None and len(shapes) > 1:
            raise ValueError(f"with `pp`, the batches of a step need one shape, got {sorted(shapes)}")
        counts = torch.stack([(call["shift_labels"] != self._ignored).sum() for call in calls])
        items, loads = total(self.token_groups, counts.sum()), []
        ranks = math.prod(group.size() for group in self.token_groups)  # FSDP takes the mean of their gradients
        steers = bool(bias_rate) and any(isinstance(module, Router) for module in self.model.modules())
        if bias_rate and not (getattr(self.model.config, "moe", None) or {}).get("correction_bias"):
            raise ValueError("`bias_rate` needs a mixture of experts with a `correction_bias`")

        def run(number: int, x: Any = None) -> Tensor:
            call, last = dict(calls[number]), pipe is None or pipe.rank() == pipe.size() - 1
            tokens = call["input_ids"]
            if pipe is not None and pipe.rank() > 0:
                call |= {"input_ids": None, "inputs_embeds": x}
            call |= {"num_items_in_batch": items, "skip_logits": True} if last else {"shift_labels": None}
            output = self.model(**call, use_cache=False, return_dict=True, output_router_logits=steers)
            if steers:
                cu_seqlens = call.get("cu_seqlens", call.get("cu_seq_lens_q"))
                mask = real_tokens(tokens, call.get("attention_mask") if cu_seqlens is None else None, cu_seqlens)
                loads.append(expert_loads(self.model, output.router_logits, mask))
            return output.loss.float()[None] * ranks if last else output.logits

        loss = torch.zeros((), dtype=torch.float32, device=self.device)
        if pipe is None:
            for number in range(len(calls)):
                part = run(number)
                loss += part.detach()[0]
                if torch.is_grad_enabled():
                    part.backward()
        else:
            hidden = torch.empty(*shapes.pop(), self.model.config.hidden_size, dtype=self.dtype, device="meta")
            hidden.requires_grad_(torch.is_grad_enabled())
            parts = pipeline.run_schedule(run, len(calls), hidden, self.device, pipe)
            loss = total([pipe], loss if parts is None else parts.detach().sum())
        if steers:
            update_correction_bias(self.model, total(self.token_groups, torch.stack(loads).sum(0)), bias_rate)
        return total(self.token_groups, loss) / ranks

    @property
    def _ignored(self) -> int:
        return IGNORED if patched.is_patched(self.model) else getattr(self.model.criterion, "ignore_index", IGNORED)

    def _call(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        call = {
            name: x.to(self.device) if isinstance(x, Tensor) and name != "cu_seqlens_cpu" else x
            for name, x in batch.items()
        }
        check_tensor("input_ids", call.get("input_ids"), ["B", "T"], dtypes=INTEGERS)
        if patched.is_patched(self.model):
            call = patched.prepare(self.model, call, "cp" in self.groups)
        labels = (call.pop("labels", None), call.get("shift_labels"))
        call["shift_labels"] = next_tokens(call["input_ids"][..., None], *labels, self._ignored)
        return context.own_part(call, self.groups["cp"], self._ignored) if "cp" in self.groups else call

    @torch.no_grad()
    def clip_grad_norm(self, max_norm: float) -> Tensor:
        """Scales the whole model's gradient to a length of at most `max_norm`, and returns its former length."""
        if not max_norm > 0:
            raise ValueError(f"`max_norm` must be positive, got {max_norm}")
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        stage = math.prod(group.size() for axis, group in self.groups.items() if axis != "pp")
        squares = torch.zeros((), dtype=torch.float32, device=self.device)
        for gradient in gradients:
            axes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
            copies = stage // math.prod(size for size, placement in axes if not placement.is_replicate())
            squares += gradient.to_local().float().square().sum() / copies
        dist.all_reduce(squares)
        factor = (max_norm / (squares.sqrt() + 1e-6)).clamp_max(1)
        for gradient in gradients:
            gradient.to_local().mul_(factor)
        return squares.sqrt()

    def save(self, folder: str | os.PathLike, step: int, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Writes `folder`/step-N, whole or not at all. Every rank must see the same `folder`."""
        checkpoint.save(Path(folder), step, self._sharded(), optimizer)

    def load(self, folder: str | os.PathLike, optimizer: torch.optim.Optimizer | None = None) -> int | None:
        """Reads the latest checkpoint, from any mesh, and returns its step, or None if there is none."""
        return checkpoint.load(Path(folder), self._sharded(), optimizer, self.device)

    def _sharded(self) -> Any:
        self.model.reshard()  # after a forward pass alone, FSDP still shows whole embeddings
        return self.model
