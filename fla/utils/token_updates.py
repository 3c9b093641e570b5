"""Low-rank updates of a linear layer that differ by token, as the engine's adapters do."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fla.utils.modules import is_plain


class TokenUpdate(NamedTuple):
    """Adds `(x @ down.T).where(is_active, 0) @ up` to the output for x [tokens, inputs]."""

    down: Tensor  # [ranks, inputs]
    up: Tensor  # [ranks, outputs]
    is_active: Tensor  # [tokens, ranks]


class TokenUpdateHook:
    """A forward hook that says what it adds, so that a layer which reads the weights itself can add the same.

    Args:
        hook: The forward hook.
        update_of: Gives a module's update for the current call, or None if it has none.
    """

    def __init__(self, hook: Callable[..., Any], update_of: Callable[[nn.Module], TokenUpdate | None]) -> None:
        self.hook, self.update_of = hook, update_of

    def __call__(self, module: nn.Module, args: tuple[Tensor], y: Tensor) -> Any:
        return self.hook(module, args, y)


def token_updates(linear: nn.Module) -> list[TokenUpdate] | None:
    """All that a call of `linear` adds to the matmul with its weight, or None if it may do anything else."""
    hooks = []

    def is_update(hook: Any) -> bool:
        hooks.append(hook)
        return isinstance(hook, TokenUpdateHook)

    if not is_plain(linear, is_harmless=is_update) or linear.bias is not None:
        return None
    return [update for hook in hooks if (update := hook.update_of(linear)) is not None]
