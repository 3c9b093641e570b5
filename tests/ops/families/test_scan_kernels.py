"""The edge cases of the kernels for elementwise scans."""

from dataclasses import replace

import pytest
import torch

import fla.ops
from tests.ops.families import cases_scan
from tests.ops.families.case import Sample, by_op, by_reference, results
from tests.ops.families.scans import SCANS, SOFTMAX
from tests.ops.families.support import assert_matches_reference, assert_same_results, chunked, exact, on
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near
from tests.support.op_recorder import OpRecorder

LARGE = [{"length": 1500, "offsets": [0, 1100, 1100, 1490], "H": 4}, {"length": 200, "batch": 8, "H": 16}]
each_scan = pytest.mark.parametrize("case", SCANS, ids=lambda case: case.name)


@each_scan
def test_packed_sequences_stay_apart(device, case):
    """An empty sequence, one of several chunks, and unused rows that hold NaN."""
    sample = Sample.of(case, length=80, offsets=[0, 3, 3, 72], K=3)
    wanted = results(by_reference(case), sample, torch.float64)
    for x in sample.tokens.values():
        x[:, 72:] = torch.nan
    assert_same_results(case, results(chunked(case), on(device, sample)), wanted, torch.float32)


@each_scan
@pytest.mark.parametrize("sizes", [{"length": 1, "batch": 2}, {"length": 5, "offsets": [0, 2, 2, 5]}], ids=str)
def test_kernels_on_a_few_tokens(kernel_device, case, sizes):
    assert_matches_reference(case, chunked(case), on(kernel_device, Sample.of(case, K=3, **sizes)))


@each_scan
def test_kernels_from_no_state(kernel_device, case):
    assert_matches_reference(
        case, chunked(case), on(kernel_device, replace(Sample.of(case, length=11, batch=2, K=3), state=[]))
    )


@pytest.mark.parametrize("case", [BY_NAME["hgrn"], SOFTMAX], ids=lambda case: case.name)
def test_kernels_carry_the_state_between_tiles(kernel_device, case):
    assert_matches_reference(case, chunked(case), on(kernel_device, Sample.of(case, length=600, K=1)))
    assert_matches_reference(
        case, chunked(case), on(kernel_device, Sample.of(case, length=30, K=16))
    )  # half as many tokens in a run


@pytest.mark.parametrize("case", [BY_NAME["hgrn"], BY_NAME["atk"]], ids=lambda case: case.name)
def test_kernels_with_resets_among_weak_decays(kernel_device, case):
    sample = Sample.of(case, length=40, K=3)
    sample.tokens[case.gates[0]][:, 5::14], sample.tokens[case.gates[0]][:, 9::14] = -torch.inf, -1e4
    assert_matches_reference(case, chunked(case), on(kernel_device, sample))


@each_scan
def test_opcheck(kernel_device, case):
    with OpRecorder() as mode:
        results(chunked(case), on(kernel_device, Sample.of(case, length=2, K=3)))
    assert len(mode.calls) == 2
    for op, args in mode.calls:
        args = tuple(x.detach() if torch.is_tensor(x) else x for x in args)
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("case", cases_scan.NAIVE, ids=lambda case: case.name)
def test_naive_forms(case):
    for form in case.forms:
        assert_matches_reference(case, by_op(case, getattr(fla.ops, form)), exact(case, length=9, batch=2))


@pytest.mark.gpu
@each_scan
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", LARGE, ids=["packed", "dense"])
def test_long_and_wide(case, dtype, sizes):
    """Against the PyTorch path in float64, which the table ties to the references."""
    sample = Sample.of(case, dtype=dtype, K=128, **sizes)
    sample = on("cuda", sample)
    assert_same_results(case, results(chunked(case), sample), results(chunked(case), sample, torch.float64), dtype)


@pytest.mark.gpu
@pytest.mark.huge
@each_scan
def test_past_two_billion_elements(case):
    """Every row is the same, so the last must equal the first, in the output and in each gradient."""
    row = on("cuda", Sample.of(case, length=512, dtype=torch.bfloat16, H=4, K=128))
    rows, upstream = 2**31 // 512**2 + 1, None

    def first_and_last(count):
        nonlocal upstream
        tokens = {name: x.expand(count, *x.shape[1:]).contiguous().requires_grad_() for name, x in row.tokens.items()}
        o, (final,) = chunked(case)(Sample(tokens, row.shared, [x.expand(count, *x.shape[1:]) for x in row.state]))
        upstream = torch.randn_like(o[:1]) if upstream is None else upstream
        gradients = torch.autograd.grad(o, list(tokens.values()), upstream.expand_as(o))
        return [x[[0, -1]].detach() for x in (o, final, *gradients)]

    for wanted, actual in zip(first_and_last(1), first_and_last(rows), strict=True):
        assert_near(actual, wanted, 2e-3)
