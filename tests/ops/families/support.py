"""Draws the inputs of a case, runs it, and compares the results."""

import pytest
import torch

import fla.ops
from tests.ops.families.case import Sample, by_op, by_reference, results
from tests.ops.families.table import BY_NAME, CASES
from tests.support.compare import assert_near
from tests.support.tolerances import OP_TOLERANCE, SUMMED

OFFSETS = [0, 1, 1, 67, 90]


def each_case(*needs, when=lambda case: True):
    cases = [case for case in CASES if when(case) and not set(needs) & set(case.lacks)]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def each_form(when=lambda function: True):
    pairs = [(case, getattr(fla.ops, form), f"{case.name}-{form}") for case in CASES for form in case.forms]
    return pytest.mark.parametrize(("case", "function"), [pytest.param(c, f, id=i) for c, f, i in pairs if when(f)])


def chunked(case):
    return by_op(case, getattr(fla.ops, case.forms[0]))


def packing(case, offsets=OFFSETS):
    return {"batch": 2} if "packing" in case.lacks else {"offsets": offsets}


def assert_same_results(case, actual, wanted, dtype, scales=None):
    """`scales` gives a result that may vanish a least norm, to which its error is then relative."""
    assert actual.keys() == wanted.keys()
    for name, value in wanted.items():
        tolerance = OP_TOLERANCE[dtype] * (SUMMED | case.slack).get(name, 1)
        if dtype == torch.float64 and value.norm() < 1e-3:
            # Terms of order one cancel here, as in the gradient of a query whose weights must sum to 1.
            torch.testing.assert_close(actual[name], value, rtol=0, atol=1e-13, msg=name)
        elif scales and name in scales and value.norm() < scales[name]:
            assert (actual[name] - value).norm() <= tolerance * scales[name], name
        else:
            assert_near(actual[name], value, tolerance, name)


def assert_matches_reference(case, compute, sample, scales=None):
    """Against the float64 reference: the output, the final state and every gradient."""
    dtype = sample.tokens.get("v", next(iter(sample.tokens.values()))).dtype
    has_state = bool(Sample.of(case, length=1).state)
    actual = results(compute, sample, through_state=has_state)
    assert actual["o"].dtype == dtype
    assert all(x.dtype == torch.promote_types(dtype, torch.float32) for n, x in actual.items() if n.startswith("state"))
    assert_same_results(case, actual, results(by_reference(case), sample, torch.float64, has_state), dtype, scales)


def exact(case, **sizes):
    """In float64, where a fault in the logic cannot hide behind rounding."""
    return Sample.of(case, **sizes).map(torch.Tensor.double)


def sample_on(name, device, **sizes):
    """In bfloat16, unless `sizes` has a dtype."""
    return Sample.of(BY_NAME[name], **{"dtype": torch.bfloat16} | sizes).map(lambda x: x.to(device))


def assert_matches_float64(name, sample, compute=None):
    """Against the PyTorch path in float64, which the table checks token by token."""
    compute = compute or chunked(BY_NAME[name])
    assert_same_results(
        BY_NAME[name], results(compute, sample), results(compute, sample, torch.float64), torch.bfloat16
    )


def on(device, sample):
    return sample.map(lambda x: x.to(device))
