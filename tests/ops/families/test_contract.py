"""The checks that every row of the table must pass."""

import inspect
from dataclasses import replace
from functools import partial

import pytest
import torch

import fla.ops
from fla._catalog import OPS
from tests.ops.families.case import Sample, by_op, by_reference, results, separately
from tests.ops.families.support import (
    OFFSETS,
    assert_matches_reference,
    assert_same_results,
    chunked,
    each_case,
    each_form,
    exact,
    packing,
)
from tests.ops.families.table import CASES, SIGNATURES
from tests.ops.softmax import cases as softmax
from tests.support.compare import assert_near
from tests.support.tolerances import OP_TOLERANCE

OWN_TESTS = {"attnres", "deepseek_v4", "hc"}  # no recurrences; the first is tested in tests/models


def test_every_family_has_a_case():
    functions = [getattr(case.op, "func", case.op) for case in softmax.CASES]
    others = {function.__module__.rpartition(".")[2] for function in functions} | OWN_TESTS
    assert {case.family for case in CASES} == set(OPS) - others


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(fla.ops, name)).parameters.values()
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert (
        ", ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in positional) == SIGNATURES[name]
    )


@each_form()
def test_each_form(case, function):
    assert_matches_reference(case, by_op(case, function), Sample.of(case, length=90, **packing(case)))


@each_form(lambda function: "recurrent" in function.__name__)
def test_a_few_tokens_without_gradients(case, function):
    sample = exact(case, length=3, batch=2)
    with torch.no_grad():
        (o, state), (wanted, wanted_state) = by_op(case, function)(sample), by_reference(case)(sample)
    torch.testing.assert_close([o, *state], [wanted, *wanted_state])


@each_case()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(case, dtype):
    assert_matches_reference(case, chunked(case), Sample.of(case, batch=2, dtype=dtype))


@each_case("kernels")
def test_on_the_kernels(kernel_device, case):
    sizes = {"K": 64, "V": 64} | case.kernel_sizes | packing(case, [0, 20, 90])
    sample = Sample.of(case, length=90, dtype=torch.bfloat16, **sizes)
    assert_matches_reference(case, chunked(case), sample.map(lambda x: x.to(kernel_device)))


@each_case()
@pytest.mark.parametrize("length", [1, 63, 64, 65, 129])
def test_chunk_edges_from_no_state(case, length):
    assert_matches_reference(case, chunked(case), replace(exact(case, length=length), state=[]))


@each_case()
def test_no_tokens(case):
    sample = exact(case, length=0, batch=2)
    o, state = chunked(case)(sample)
    assert o.shape[:2] == (2, 0)
    torch.testing.assert_close(state[: len(sample.state)], sample.state)


@each_case("packing")
def test_packed_equals_separate(case):
    sample = exact(case, length=100, offsets=OFFSETS)  # the last ten rows belong to no sequence
    assert_same_results(case, results(chunked(case), sample), results(separately(chunked(case)), sample), torch.float64)


@each_case("packing")
def test_nan_stays_in_its_sequence(case):
    sample = exact(case, length=40, offsets=[0, 10, 20, 30])
    clean = results(chunked(case), sample)
    for x in sample.tokens.values():
        x.unflatten(1, (4, -1))[:, 1::2] = torch.nan
    for name, value in results(chunked(case), sample).items():
        if name == "o" or name[1:] in sample.tokens:
            kept, wanted = (x.unflatten(1, (4, -1))[:, ::2] for x in (value, clean[name]))
            torch.testing.assert_close(kept, wanted, msg=name)
        elif "state" in name:
            torch.testing.assert_close(value[::2], clean[name][::2], msg=name)


@each_case("state")
def test_split_equals_whole(case):
    def in_two(sample):
        head, state = chunked(case)(sample.span(0, case.split_at, sample.state))
        tail, state = chunked(case)(sample.span(case.split_at, None, state))
        return torch.cat([head, tail], 1), state

    sample = exact(case, length=150, batch=2)
    before = [part.clone() for part in sample.state]
    assert_same_results(case, results(in_two, sample), results(chunked(case), sample), torch.float64)
    torch.testing.assert_close(sample.state, before, rtol=0, atol=0)


@each_form(lambda function: "reverse" in inspect.signature(function).parameters)
def test_reverse(case, function):
    def flipped(sample):
        tokens = {name: x.flip(1) for name, x in sample.tokens.items()}
        o, state = by_reference(case)(replace(sample, tokens=tokens))
        return o.flip(1), state

    sample = exact(case, length=30, offsets=[0, 5, 5, 26])
    backwards = replace(sample, shared=sample.shared | {"reverse": True})
    assert_same_results(
        case, results(by_op(case, function), backwards), results(separately(flipped), sample), torch.float64
    )


@each_case(when=lambda case: case.gates)
@pytest.mark.parametrize("decay", [0.0, -30.0, -1e4, -torch.inf])
def test_extreme_gates(case, decay):
    sample = Sample.of(case)
    ordinary = results(chunked(case), sample)
    for name in case.gates:
        sample.tokens[name].fill_(decay)
    assert all(value.isfinite().all() for value in results(chunked(case), sample).values())
    # The gradient of a closed gate is all but zero, so its error is measured against that of an ordinary gate.
    scales = {f"d{name}": ordinary[f"d{name}"].norm() for name in case.gates}
    assert_matches_reference(case, chunked(case), sample, scales)


@each_case(when=lambda case: "k" in Sample.of(case, length=1).tokens)
def test_repeated_keys(case):
    sample = exact(case, length=130)
    sample.tokens["k"] = sample.tokens["k"][:, :1].expand_as(sample.tokens["k"])
    assert_matches_reference(case, chunked(case), sample)


@each_case()
def test_autocast(case):
    sample = Sample.of(case, length=20, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        o, state = chunked(case)(sample)
    wanted, wanted_state = chunked(case)(sample)
    assert [x.dtype for x in (o, *state)] == [x.dtype for x in (wanted, *wanted_state)]
    assert_near(o, wanted, OP_TOLERANCE[torch.bfloat16])


@each_case("compile")
def test_one_graph(case):
    torch.compiler.reset()
    sample = Sample.of(case, length=12, **({} if "packed compile" in case.lacks else packing(case, [0, 5, 12])))
    compiled = torch.compile(partial(case.call, getattr(fla.ops, case.forms[0])), fullgraph=True, backend="aot_eager")
    actual = results(lambda sample: compiled(sample.arguments(), sample.state), sample)
    assert_same_results(case, actual, results(chunked(case), sample), torch.float32)


@each_form()
def test_a_bad_tensor_is_named(case, function):
    sample = Sample.of(case, length=4, batch=2)
    for name, x in sample.arguments().items():
        for bad in (x[..., None, None], x.long(), x.tolist()) if torch.is_tensor(x) else ():
            with pytest.raises((TypeError, ValueError), match=f"`{name}k?`"):
                case.call(function, sample.arguments() | {name: bad}, sample.state)
    for n, part in enumerate(sample.state):
        with pytest.raises(ValueError, match=r"init|`state`"):
            case.call(function, sample.arguments(), [*sample.state[:n], part[:1], *sample.state[n + 1 :]])


@each_case("packing")
@pytest.mark.parametrize(("batch", "offsets"), [(2, [0, 4]), (1, [0, 5]), (1, [1, 4]), (1, [0, 3, 2, 4])], ids=str)
def test_bad_offsets(case, batch, offsets):
    with pytest.raises(ValueError, match="`cu_seqlens`"):
        chunked(case)(Sample.of(case, length=4, batch=batch, offsets=offsets))


@each_form()
@pytest.mark.filterwarnings("error")
def test_an_unknown_keyword_is_named(case, function):
    sample = Sample.of(case, length=4)
    with pytest.raises((TypeError, UserWarning), match="state_v_frist"):
        case.call(function, sample.arguments() | {"state_v_frist": True}, sample.state)
