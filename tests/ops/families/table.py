"""The table of op cases: the `CASES` and `SIGNATURES` of every `cases_*.py` file in this folder.

`SIGNATURES` gives the parameters that a function has in flash-linear-attention 0.6.2, without its `**kwargs`.
Where 0.6.2 inserted one among released ones, ours is keyword-only and not listed.
"""

from importlib import import_module
from pathlib import Path

FILES = [import_module(f"tests.ops.families.{file.stem}") for file in sorted(Path(__file__).parent.glob("cases_*.py"))]
CASES = [case for file in FILES for case in file.CASES]
BY_NAME = {case.name: case for case in CASES}
SIGNATURES = {name: parameters for file in FILES for name, parameters in file.SIGNATURES.items()}
