"""The table's hard inputs on the kernels, in bfloat16. The interpreter takes minutes for them."""

from dataclasses import replace

import pytest
import torch

from fla.ops.core.custom_op import Op
from tests.conftest import HAS_GPU
from tests.ops.families.case import Sample, by_reference, results
from tests.ops.families.support import assert_matches_reference, assert_same_results, chunked, each_case, packing
from tests.support.tolerances import REPEATED_KEYS, SUMMED

lengthy = pytest.mark.gpu if HAS_GPU else pytest.mark.slow


def draw(case, device, offsets):
    """Packed where the op allows, so that all these tests share their compiled kernels."""
    sizes = {"K": 64, "V": 64} | case.kernel_sizes | packing(case, offsets)
    return Sample.of(case, length=offsets[-1], dtype=torch.bfloat16, **sizes).map(lambda x: x.to(device))


@lengthy
@each_case("kernels")
def test_chunk_edges(kernel_device, case):
    assert_matches_reference(case, chunked(case), draw(case, kernel_device, [0, 1, 1, 64, 128, 193]))


@lengthy
@each_case("kernels", "state")
def test_split_equals_whole(kernel_device, case):
    sample = draw(case, kernel_device, [0, 90])
    packed = sample.offsets is not None

    def part(sample, start, end, state):
        return chunked(case)(replace(sample.span(start, end, state), offsets=[0, end - start] if packed else None))

    head, state = part(sample, 0, case.split_at, sample.state)
    tail, state = part(sample, case.split_at, 90, state)
    o, wanted = by_reference(case)(sample.map(torch.Tensor.double))
    if not wanted:  # a reference that keeps no state of its own
        state = []
    found, wanted = (
        {"o": output} | {f"state{n}": x for n, x in enumerate(parts) if x.is_floating_point()}
        for output, parts in ((torch.cat([head, tail], 1), state), (o, wanted))
    )
    assert_same_results(case, found, wanted, torch.bfloat16)


@lengthy
@each_case("kernels", when=lambda case: case.gates)
def test_extreme_gates(kernel_device, case):
    sample = draw(case, kernel_device, [0, 70, 80, 90, 100])
    for name in case.gates:
        for start, decay in ((0, -30.0), (60, 0.0), (80, -1e4), (90, -torch.inf)):
            sample.tokens[name][:, start:] = decay
    assert_matches_reference(case, chunked(case), sample)


@lengthy
@each_case("kernels", when=lambda case: "k" in Sample.of(case, length=1).tokens)
def test_repeated_keys(kernel_device, case):
    sample = draw(case, kernel_device, [0, 130])
    for name in {"k", "p", "a", "kk"} & set(sample.tokens):
        sample.tokens[name] = sample.tokens[name][:, :1].expand_as(sample.tokens[name]).contiguous()
    if "a" in sample.tokens and "b" in sample.tokens:
        sample.tokens["b"] = -0.85 * sample.tokens["a"]
    has_state = bool(sample.state)
    wanted = results(by_reference(case), sample, torch.float64, has_state)
    slack = {
        name: max(REPEATED_KEYS.get(name, 3), (SUMMED | case.slack).get(name, 1)) for name in wanted if name != "o"
    }
    # Where the weights sum to 1, equal keys leave the query with next to no gradient.
    scales = {"dq": wanted["dk"].norm()} if case.family in ("based", "rebased") else {}
    found = results(chunked(case), sample, through_state=has_state)
    if case.family == "iso_kdn":
        # The first precision's gradient is a multiple of the first token's `domega`: one number, which may vanish
        # beside its rounding. So `domega` is checked as a whole, and that multiple here.
        wanted["dstate1"] *= found["domega"][:, 0] / wanted["domega"][:, 0]
    assert_same_results(replace(case, slack=case.slack | slack), found, wanted, torch.bfloat16, scales)


def opcheck(case, sample, monkeypatch):
    """Each registered op that the family calls, forward or backward, with the arguments that it gets."""
    calls, call = {}, Op.__call__

    def noting(op, *inputs):
        calls.setdefault(op, [x.detach().clone() if torch.is_tensor(x) else x for x in inputs])
        return call(op, *inputs)

    with monkeypatch.context() as patch:
        patch.setattr(Op, "__call__", noting)
        results(chunked(case), sample)
    for op, inputs in calls.items():
        tracked = op.function is not None
        inputs = [x.requires_grad_(tracked) if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        torch.library.opcheck(op.op, tuple(inputs), test_utils=checks)
    return calls


@lengthy
@each_case("kernels")
def test_opcheck_on_the_kernels(kernel_device, case, monkeypatch):
    assert opcheck(case, draw(case, kernel_device, [0, 5, 12]), monkeypatch)


@each_case("kernels", "cpu op")
def test_opcheck(case, monkeypatch):
    assert opcheck(case, draw(case, "cpu", [0, 5, 12]), monkeypatch)
