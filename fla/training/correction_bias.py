"""Balances a mixture of experts under transformers' `Trainer`, without a loss."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import TrainerCallback

from fla.models.base.decoder import Decoder
from fla.modules.moe import Router, expert_loads, update_correction_bias

__all__ = ["CorrectionBiasCallback"]


class CorrectionBiasCallback(TrainerCallback):
    """Updates the experts' correction bias after each optimiser step, from the real tokens of all its batches.

    Args:
        rate: The size of an update.
    """

    def __init__(self, rate: float = 1e-3) -> None:
        if not rate > 0:
            raise ValueError(f"`rate` must be positive, got {rate}")
        self.rate = rate
        self._loads: Tensor | None = None
        self._hook: RemovableHandle | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        modules = list(kwargs["model"].modules())
        routers = [module for module in modules if isinstance(module, Router)]
        if not routers or any(router.correction_bias is None for router in routers):
            raise ValueError("`CorrectionBiasCallback` needs a model whose `moe` has `correction_bias`")
        self._stop_counting()  # after a run that failed
        self._hook = next(module for module in modules if isinstance(module, Decoder)).register_forward_hook(
            self._count
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loads, self._loads = self._loads, None
        if loads is not None:
            if dist.is_available() and dist.is_initialized():
                dist.all_reduce(loads)
            update_correction_bias(kwargs["model"], loads, self.rate)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop_counting()

    def _stop_counting(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = self._loads = None

    def _count(self, decoder: nn.Module, inputs: Any, output: Any) -> None:
        if decoder.training and torch.is_grad_enabled():  # not in evaluation, rollouts or a reference pass
            is_real = output.router_logits[-1].any(-1)  # the logits are zero at the pads
            loads = expert_loads(decoder, output.router_logits, is_real)
            self._loads = loads if self._loads is None else self._loads + loads
