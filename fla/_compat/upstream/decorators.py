"""Decorators for other people's ops and autograd functions."""

import inspect
import warnings
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
import torch.utils.checkpoint
from packaging.version import Version
from torch import Tensor

import fla

Function = Callable[..., Any]


def input_guard(fn: Function | None = None, *, no_guard_contiguous: bool | Collection[str] = False) -> Any:
    """Makes the tensor arguments of `fn` contiguous, and runs it with the first one's device as the current one.

    Args:
        no_guard_contiguous: The names of the arguments that keep their strides, or True for all.
    """
    if fn is None:
        return partial(input_guard, no_guard_contiguous=no_guard_contiguous)
    parameters = inspect.signature(fn).parameters.values()
    by_place = {n: p.name for n, p in enumerate(parameters) if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)}

    def guarded(name: str | None, x: Any) -> Any:
        spared = no_guard_contiguous if isinstance(no_guard_contiguous, bool) else name in no_guard_contiguous
        return x.contiguous() if isinstance(x, Tensor) and not spared else x

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        with _device_of(first):
            positional = [guarded(by_place.get(place), x) for place, x in enumerate(args)]
            return fn(*positional, **{name: guarded(name, x) for name, x in kwargs.items()})

    return call


def _device_of(x: Tensor | None) -> AbstractContextManager[Any]:
    if x is None or x.device.type not in ("cuda", "xpu", "npu"):
        return nullcontext()
    return getattr(torch, x.device.type).device(x.device.index)


def contiguous(fn: Function) -> Function:
    """The earlier name of `input_guard`."""
    return input_guard(fn)


def checkpoint(fn: Function) -> Function:
    """Stores only the arguments of `fn`, and runs it again in the backward pass."""

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(partial(fn, **kwargs), *args, use_reentrant=False)

    return call


def deprecate_kwarg(
    old_name: str,
    version: str,
    new_name: str | None = None,
    warn_if_greater_or_equal_version: bool = False,
    raise_if_greater_or_equal_version: bool = False,
    raise_if_both_names: bool = False,
    additional_message: str | None = None,
) -> Callable[[Function], Function]:
    """Gives a `FutureWarning` for a call with the keyword `old_name`, and passes its value as `new_name`, if any.

    Args:
        version: The release of fla that drops the keyword. From it on, a call is silent unless the next two say else.
        raise_if_both_names: Whether a call with both keywords raises a `ValueError`. Otherwise the new one wins.
        additional_message: Appended to the warning or error.
    """
    is_due = Version(fla.__version__) >= Version(version)
    advice = [f"Use `{new_name}`." if new_name else "", additional_message or ""]

    def decorate(fn: Function) -> Function:
        when = f"was removed in {version}" if is_due else f"will be removed in {version}"
        message = " ".join(filter(None, [f"`{old_name}` of `{fn.__qualname__}` is deprecated, and {when}.", *advice]))

        @wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            if old_name in kwargs:
                if (is_due and raise_if_greater_or_equal_version) or (raise_if_both_names and new_name in kwargs):
                    raise ValueError(message)
                if new_name is not None:
                    kwargs.setdefault(new_name, kwargs.pop(old_name))
                if not is_due or warn_if_greater_or_equal_version:
                    warnings.warn(message, FutureWarning, stacklevel=2)
            return fn(*args, **kwargs)

        return call

    return decorate
