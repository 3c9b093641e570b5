"""What every attention op must do."""

from itertools import pairwise

import pytest
import torch

from benchmarks.meters import peak_mib
from fla.ops.softmax import blockwise
from tests.ops.softmax.cases import BY_NAME, CASES, cut
from tests.support.compare import assert_near
from tests.support.tolerances import EXACT_FLOAT64

OF_QUERIES = ("q", "r", "g_cmp", "g_slc", "g_swa", "block_indices", "block_counts")


def each(cases=CASES):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def leaves(given):
    return {name: x.requires_grad_() for name, x in given.items() if x.is_floating_point() and "_idx" not in name}


def assert_matches_definition(case, given, spans, tolerance, convert=lambda x: x, **keywords):
    """The results and all gradients."""
    converted = {name: convert(x).detach() for name, x in given.items()}
    given = {name: x.cpu().to(given[name].dtype).detach() for name, x in converted.items()}
    ours, theirs = leaves(converted), leaves(given)
    found, wanted = [x.flatten(0, 1) for x in case.run(converted, **keywords)], case.expected(given, spans)
    used = len(wanted[0])
    assert found[0].dtype == converted["q"].dtype and not any(x[used:].any() for x in found)
    found, weights = [x[:used] for x in found], [torch.randn_like(x) for x in wanted]
    found += torch.autograd.grad(found, list(ours.values()), [w.to(x) for w, x in zip(weights, found, strict=True)])
    wanted += torch.autograd.grad(wanted, list(theirs.values()), weights)
    for name, x, y in zip(["result"] * len(weights) + list(ours), found, wanted, strict=True):
        assert_near(x, y, tolerance, name)


@each()
def test_rows(case, small_blocks):
    assert_matches_definition(case, case.inputs(2, 41), [(0, 0, 41), (1, 0, 41)], EXACT_FLOAT64)


@each()
def test_packed(case, small_blocks):
    """With an empty sequence, one of one token, two that share their rows, and NaN after the last."""
    bounds, given = [0, 1, 1, 20, 52, 55], case.inputs(1, 57)
    for x in cut({name: x for name, x in given.items() if name != "sink_bias"}, (0, slice(55, None))).values():
        x.fill_(torch.nan if x.is_floating_point() else -1)
    assert_matches_definition(
        case, given, [(0, *span) for span in pairwise(bounds)], EXACT_FLOAT64, cu_seqlens=torch.tensor(bounds)
    )


@each([case for case in CASES if case.history])
def test_fewer_queries_are_the_last(case, small_blocks):
    given = case.inputs(1, 60)
    wanted = case.expected(given, [(0, 0, 25), (0, 25, 60)])[0]
    dense = {name: x[:, 5:] if name in OF_QUERIES else x for name, x in given.items()}
    assert_near(case.run(dense)[0][0], case.expected(given, [(0, 0, 60)])[0][5:], EXACT_FLOAT64)
    last = [*range(22, 25), *range(56, 60)]
    packed = {name: x[:, last] if name in OF_QUERIES else x for name, x in given.items()}
    assert_near(
        case.run(packed, cu_seqlens=(torch.tensor([0, 3, 7]), torch.tensor([0, 25, 60])))[0][0],
        wanted[last],
        EXACT_FLOAT64,
    )


def test_path_returns_all_keys_for_fewer_queries():
    case, cu_keys = BY_NAME["path-keys"], torch.tensor([0, 5, 12])
    given = case.inputs(1, 12)
    found = case.run(given | {"q": given["q"][:, [4, 10, 11]]}, cu_seqlens=(torch.tensor([0, 1, 3]), cu_keys))[1]
    assert_near(found[0], case.expected(given, [(0, 0, 5), (0, 5, 12)])[1], EXACT_FLOAT64)


@each()
@pytest.mark.parametrize(
    ("where", "dtype", "tolerance"),
    [
        ("cpu", torch.bfloat16, 1.5e-2),
        pytest.param("cuda", torch.bfloat16, 1.5e-2, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float32, 2e-5, marks=pytest.mark.gpu),
    ],
)
def test_lower_precision(case, where, dtype, tolerance, small_blocks):
    def convert(x):
        return x.to(where, dtype if x.is_floating_point() else None)

    given = case.inputs(1, 50)
    assert_matches_definition(case, given, [(0, 0, 50)], tolerance, convert)
    assert_matches_definition(
        case, given, [(0, 0, 19), (0, 19, 50)], tolerance, convert, cu_seqlens=convert(torch.tensor([0, 19, 50]))
    )


@each()
@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_full_blocks_in_float32(case, where, request):
    """Against the op itself in float64 with small blocks, which the tests above tie to the reference."""
    given = {name: x.float() if x.is_floating_point() else x for name, x in case.inputs(1, 600).items()}
    found = case.run({name: x.to(where) for name, x in given.items()}, **({"C": 512} if "C" in case.options else {}))
    request.getfixturevalue("small_blocks")
    wanted = case.run({name: x.double() if x.is_floating_point() else x for name, x in given.items()})
    assert_near(found[0], wanted[0], 2e-5)


@each()
@pytest.mark.parametrize("shape", [(2, 0), (0, 3)])
def test_no_tokens(case, shape):
    given = case.inputs(*shape)
    q, o = given["q"].requires_grad_(), case.run(given)[0]
    assert o.shape == (*q.shape[:3], given["v"].shape[3]) and torch.autograd.grad(o.sum(), q)[0].shape == q.shape


@each()
def test_bad_input_is_named(case):
    given = case.inputs(1, 9)
    for name, x in given.items():
        if name != "q" and not (name.endswith("_idx") and "indices" in given):
            with pytest.raises(ValueError, match=f"`{name}`"):
                case.run(given | {name: x[None]})
            with pytest.raises(TypeError, match=f"`{name}`"):
                case.run(given | {name: x.long() if x.is_floating_point() else x.float()})
    with pytest.raises(ValueError, match="no multiple"):
        case.run(given | {"q": given["q"][:, :, :3]})
    for bounds in ([1, 9], [0, 5, 4], [0, 10]):
        with pytest.raises(ValueError, match="`cu_seqlens`"):
            case.run(given, cu_seqlens=torch.tensor(bounds))
    for name in (
        case.options.keys()
        - {"use_cache", "attend_current"}
        - ({"block_counts"} if "block_indices" in given else set())
    ):
        with pytest.raises((ValueError, TypeError), match=f"`{name}`"):
            case.run(given, **{name: "1" if name == "scale" else -1})


@each([case for case in CASES if "-" not in case.name or case.name == "attn-sink"])
def test_memory_is_linear_with_the_backward_pass(case, monkeypatch):
    monkeypatch.setattr(blockwise, "MOST_QUERIES", 64)

    def peak(length):
        given = {name: x.float() for name, x in case.inputs(1, length).items()}
        wanted, keywords = list(leaves(given).values()), {"C": 64} if "C" in case.options else {}
        return peak_mib(lambda: torch.autograd.grad(case.run(given, **keywords)[0].sum(), wanted), "cpu")

    length = 1024 if case.name == "attn" else 256  # the fused kernel's own tiles grow until then
    assert peak(4 * length) < 5 * peak(length)
