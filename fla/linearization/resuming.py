"""Records a run's settings with its checkpoints, so that only the same run resumes from them."""

import json
from pathlib import Path
from typing import Any

from fla.utils.files import atomic_write


def holds_run(file: Path, settings: dict[str, Any]) -> bool:
    """Whether `file` records a run. Raises if that has other `settings`, which are values of JSON."""
    if not file.exists():
        return False
    earlier = json.loads(file.read_text())
    if name := next((name for name in settings if settings[name] != earlier.get(name)), None):
        raise ValueError(
            f"{file.parent} holds a run whose {name} was {earlier.get(name)}, not {settings[name]}. "
            "Repeat that run to resume it, or choose another folder"
        )
    return True


def record_run(file: Path, settings: dict[str, Any]) -> None:
    """Writes `settings` to `file`. Raises if it records another run."""
    if not holds_run(file, settings):
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as draft:
            draft.write_text(json.dumps(settings))


def latest_checkpoint(folder: Path) -> tuple[int, Path | None]:
    """Returns its step and its folder. `Trainer` writes its state last, so a checkpoint without it was cut short."""
    whole = [file.parent for file in folder.glob("checkpoint-*/trainer_state.json")]
    return max(((int(path.name.removeprefix("checkpoint-")), path) for path in whole), default=(0, None))
