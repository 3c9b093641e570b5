"""The model cases, for tests that run on each of them."""

import pytest

from tests.models.case import table

CASES = table()
PLAIN = [case for case in CASES if not case.variant]
WHOLE = [*PLAIN, *(case for case in CASES if case.whole_contract)]


def each(cases, *needs):
    cases = [case for case in cases if not set(needs) & set(case.lacks)]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def each_slowly(cases, *needs, quick=("gated_deltanet",)):
    """Like `each`, but only the `quick` types run outside the slow suite."""
    cases = [case for case in cases if not set(needs) & set(case.lacks)]
    marked = [pytest.param(case, marks=() if case.name in quick else pytest.mark.slow) for case in cases]
    return pytest.mark.parametrize("case", marked, ids=lambda case: case.name)
