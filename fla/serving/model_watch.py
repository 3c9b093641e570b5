"""Which models can be served, and what the engine does when its model changes, as in reinforcement learning."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fla._compat.signatures import original
from fla.models.base.causal_lm import CausalLM
from fla.serving.lora import HOOKS_LOCK
from fla.serving.runner import Runner


def check_model(model: Any) -> None:
    if not isinstance(model, CausalLM):
        raise TypeError(
            f"`model` must be a `fla` language model, got {type(model).__name__}. `fla.from_transformers` converts "
            "others, and `load_adapter` takes the place of a PEFT wrapper"
        )
    if not all(original(type(part).forward).__module__.startswith("fla.") for part in (model, model.get_decoder())):
        raise TypeError(f"{type(model).__name__} has a `forward` of its own, which the engine would not run")
    if len(devices := {str(parameter.device) for parameter in model.parameters()}) > 1 or "meta" in devices:
        raise ValueError(f"`model` must have all its weights on one device, got {sorted(devices)}")
    if model.training:
        raise ValueError("`model` is in training mode: call `model.eval()` first")


def copy_weights(model: CausalLM, weights: Mapping[str, Tensor]) -> None:
    """Checks all of `weights`, and then writes them in place, so that graphs stay valid."""
    own = model.state_dict()
    for name, x in weights.items():
        if name not in own:
            raise ValueError(f"`weights` holds `{name}`, which is not in the model's state dict")
        if type(x) not in (Tensor, torch.nn.Parameter) or x.is_meta:
            raise TypeError(f"`weights[{name!r}]` must be a whole tensor with values, got {type(x).__name__}")
        if x.shape != own[name].shape:
            raise ValueError(f"`weights[{name!r}]` has the shape {list(x.shape)}, not {list(own[name].shape)}")
    with torch.no_grad():
        for name, x in weights.items():
            own[name].copy_(x)


class ModelWatch:
    """Asks the runner's guard no more than needed: the model can change only between two calls of the engine."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._guard, self._model = runner, runner.guard, runner.model
        self._placement = (self._model.device, self._model.dtype)
        self._checked = self._guard.fingerprint
        self._has_noted = self._has_compared = False

    def poll(self, thorough: bool) -> bool:
        """Starts a call of the engine. Drops stale graphs, and returns whether states are stale too."""
        self._has_noted = self._has_compared = False
        with self._runner.mode(), HOOKS_LOCK:
            has_changed = self._guard.poll(thorough)
        if self._checked is not self._guard.fingerprint:
            self._runner.drop_graphs()
            check_model(self._model)
            if (placement := (self._model.device, self._model.dtype)) != self._placement:
                raise ValueError(f"`model` has gone from {self._placement} to {placement}: make a new engine")
            self._checked = self._guard.fingerprint
        return has_changed

    def check_mode(self) -> None:
        if self._model.training:
            check_model(self._model)

    def note_values(self) -> None:
        """Called before states are computed that may become snapshots. It does not wait for the device."""
        if not self._has_noted:
            with self._runner.mode():
                self._guard.note_values()
            self._has_noted = True

    def values_have_changed(self) -> bool:
        """Called before a snapshot is used. The first time in a call of the engine, it waits for the device."""
        if self._has_compared:
            return False
        self.note_values()
        self._has_compared = True
        return self._guard.values_have_changed()
