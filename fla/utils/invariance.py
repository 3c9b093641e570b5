"""A context in which kernels do not divide a sequence's work by what else is in its batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IS_ON = ContextVar("batch_invariant", default=False)


@contextmanager
def batch_invariant(enabled: bool = True) -> Iterator[None]:
    """Among calls of equal shapes, a sequence then gets the same bits whatever the other sequences are."""
    token = _IS_ON.set(enabled)
    try:
        yield
    finally:
        _IS_ON.reset(token)


def is_batch_invariant() -> bool:
    return _IS_ON.get()
