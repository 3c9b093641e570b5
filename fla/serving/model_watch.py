"""Keeps the engine consistent when its model changes, as in reinforcement learning."""

from fla.serving.lora import HOOKS_LOCK
from fla.serving.model_checks import check_model
from fla.serving.runner import Runner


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
