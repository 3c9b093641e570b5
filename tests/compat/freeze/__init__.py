"""Records what a release promises, for `tests/compat/test_released_*.py` to hold later commits to."""

from pathlib import Path

RELEASED = Path(__file__).parents[1] / "released"  # one folder for each release


def released(pattern):
    """The files or folders of all releases that match `pattern`."""
    return sorted(RELEASED.glob(f"*/{pattern}"))
