"""Result files and plots. A file appears whole or not at all."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fla.utils.files import atomic_write


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """`atomic_write`, with a message in place of a traceback."""
    try:
        with atomic_write(path) as draft:
            yield draft
    except OSError as error:
        sys.exit(f"Cannot write {path}: {error.strerror}")


def _plain(value: Any) -> Any:
    """JSON has no NaN and no infinity: they become null."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, result: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(_plain(result), indent=1, ensure_ascii=False, default=str) + "\n", "utf-8")


@contextmanager
def plot(path: Path, panels: int = 1, width: float = 5.5) -> Iterator[Sequence[Any]]:
    """Axes side by side, each `width` inches wide, saved as a PNG file beside `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width * panels, 3.6), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    yield axes
    for panel in axes:
        if panel.get_legend_handles_labels()[0]:
            panel.legend(fontsize="small")
    with replacing(path.with_suffix(".png")) as draft:
        figure.savefig(draft, dpi=100)
