"""Freezes a release: python -m tests.compat.freeze CHECKOUT NAME

CHECKOUT holds the released commit, whose own code writes the records into tests/compat/released/NAME.
"""

import argparse
import json
import sys
from pathlib import Path

from tests.compat.freeze import RELEASED


def write_table(path, table):
    """JSON with one entry on each line, so that it can be searched and compared."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in table.items())
    path.write_text(f"{{\n{lines}\n}}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("name")
    arguments = parser.parse_args()
    checkout, folder = arguments.checkout.resolve(), RELEASED / arguments.name
    if folder.exists():
        parser.error(f"{folder} exists, and a release is frozen only once")

    sys.path.insert(0, str(checkout))
    import fla

    if Path(fla.__file__).parents[1] != checkout:
        parser.error(f"`fla` was imported from {fla.__file__}, not from {checkout}")
    from tests.compat.freeze import names, pages, saved_files, scripts

    folder.mkdir(parents=True)
    write_table(folder / "names.json", names.describe_release(checkout))
    write_table(folder / "scripts.json", scripts.describe_release(checkout))
    pages.copy_samples(checkout, folder / "samples")
    saved_files.save_all(folder / "saved")
    saved_files.save_golden_logits(folder / "golden_logits.safetensors")


if __name__ == "__main__":
    main()
