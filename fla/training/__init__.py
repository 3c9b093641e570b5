"""Optimisers, a `Trainer` callback, and training with state."""

from typing import TYPE_CHECKING

from fla._compat.lazy import make_lazy

if TYPE_CHECKING:
    from fla.training.correction_bias import CorrectionBiasCallback  # noqa: F401
    from fla.training.initial_state import InitialState  # noqa: F401
    from fla.training.optimizers import MuonWithAdamW, parameter_groups  # noqa: F401
    from fla.training.shared_prompt import completion_log_probs  # noqa: F401

make_lazy(
    __name__,
    {
        "correction_bias": ("CorrectionBiasCallback",),
        "initial_state": ("InitialState",),
        "optimizers": ("MuonWithAdamW", "parameter_groups"),
        "shared_prompt": ("completion_log_probs",),
    },
)
