"""Writes a file whole or not at all. Standard library only."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which then replaces `path` in one step. After an error `path` is as it was."""
    draft = path.with_name(f".{uuid.uuid4().hex}.{path.name}")  # writers may choose their format by the suffix
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
