"""What the table does not reach of the ops on the elementwise scan: the kernels' edges, and each op's own options."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fla.ops
from benchmarks.meters import peak_mib
from fla.modules.l2norm import l2norm
from fla.ops.comba import COMBA
from fla.ops.core.key_preconditioner import precondition
from fla.ops.core.linear_scan import running_softmax
from fla.ops.gdn2 import GDN2
from fla.ops.precond_gated_delta_rule import PRECOND_GATED_DELTA_RULE
from fla.ops.precond_kda import PRECOND_KDA
from tests.ops.families import cases_scan, loops
from tests.ops.families.case import Case, Sample, by_op, by_reference, results
from tests.ops.families.test_families import check, chunked, compare, exact
from tests.support.compare import assert_near

BY_NAME = {case.name: case for case in cases_scan.CASES}


def both(weights, decay, z):
    return torch.cat([weights, decay.to(weights.dtype)], -1), [z]


def normalized_atk(state, k, **arguments):
    scaled, state = cases_scan.atk(state, cases_scan.unit(k), **arguments)
    return torch.cat([scaled, cases_scan.unit(k)], -1), state


def call_normalized_atk(_, a, state):
    operands = (a["k"], a["log_g"], a["beta"], a["log_atk_scale"], state[0] if state else None, a.get("cu_seqlens"))
    scaled, final, normal = precondition(*operands, a["x"], a["eps"], True, ("g", "beta"))
    return torch.cat([scaled, normal], -1), [final]


SOFTMAX = Case(
    "running softmax",
    ("chunk_lightnet",),
    lambda d: {"x": 3 * d.normal(d.H, d.K)},
    lambda state, x: both(*loops.running_softmax(x, state[0] if state else None)),
    state=lambda d: [d.state(1, d.H, d.K)],
    call=lambda _, a, state: both(*running_softmax(a["x"], state[0] if state else None, a.get("cu_seqlens"))),
)
NORMALIZED_ATK = replace(BY_NAME["atk"], reference=normalized_atk, call=call_normalized_atk, variant="normalized")
SCANS = [BY_NAME["hgrn"], BY_NAME["mamba"], BY_NAME["rwkv4"], BY_NAME["atk"], NORMALIZED_ATK, SOFTMAX]
LARGE = [{"length": 1500, "offsets": [0, 1100, 1100, 1490], "H": 4}, {"length": 200, "batch": 8, "H": 16}]
each_scan = pytest.mark.parametrize("case", SCANS, ids=lambda case: case.name)


def on(device, sample):
    return sample.map(lambda x: x.to(device))


@each_scan
def test_packed_sequences_stay_apart(device, case):
    """An empty sequence, one of several chunks, and unused rows that hold NaN."""
    sample = Sample.of(case, length=80, offsets=[0, 3, 3, 72], K=3)
    wanted = results(by_reference(case), sample, torch.float64)
    for x in sample.tokens.values():
        x[:, 72:] = torch.nan
    compare(case, results(chunked(case), on(device, sample)), wanted, torch.float32)


@each_scan
@pytest.mark.parametrize("sizes", [{"length": 1, "batch": 2}, {"length": 5, "offsets": [0, 2, 2, 5]}], ids=str)
def test_kernels_on_a_few_tokens(kernel_device, case, sizes):
    check(case, chunked(case), on(kernel_device, Sample.of(case, K=3, **sizes)))


@each_scan
def test_kernels_from_no_state(kernel_device, case):
    check(case, chunked(case), on(kernel_device, replace(Sample.of(case, length=11, batch=2, K=3), state=[])))


@pytest.mark.parametrize("case", [BY_NAME["hgrn"], SOFTMAX], ids=lambda case: case.name)
def test_kernels_carry_the_state_between_tiles(kernel_device, case):
    check(case, chunked(case), on(kernel_device, Sample.of(case, length=600, K=1)))
    check(case, chunked(case), on(kernel_device, Sample.of(case, length=30, K=16)))  # half as many tokens in a run


@pytest.mark.parametrize("case", [BY_NAME["hgrn"], BY_NAME["atk"]], ids=lambda case: case.name)
def test_kernels_with_resets_among_weak_decays(kernel_device, case):
    sample = Sample.of(case, length=40, K=3)
    sample.tokens[case.gates[0]][:, 5::14], sample.tokens[case.gates[0]][:, 9::14] = -torch.inf, -1e4
    check(case, chunked(case), on(kernel_device, sample))


def test_mamba_without_a_skip_and_with_strong_decay(device):
    case = BY_NAME["mamba"]
    sample = Sample.of(case, length=20, K=3)
    sample.tokens["delta"] += 2
    check(case, chunked(case), on(device, replace(sample, shared={"A": sample.shared["A"] - 2})))


@pytest.mark.parametrize("size", [100, 1e30])
def test_rwkv4_does_not_overflow(device, size):
    case = BY_NAME["rwkv4"]
    sample = Sample.of(case, length=20, K=3)
    sample.tokens["k"] *= size / 2
    sample.tokens["k"][:, 7] = -torch.inf
    actual = results(chunked(case), on(device, sample))
    assert all(x.isfinite().all() for x in actual.values())
    if size == 100:
        wanted = by_reference(case)(sample.map(torch.Tensor.double))[0]
    else:  # only the largest key so far counts
        winner = sample.tokens["k"].cummax(1).indices
        p, q, _ = sample.state[0].unbind(1)
        wanted = sample.tokens["v"].gather(1, winner).where(sample.tokens["k"].gather(1, winner) > 0, p / q)
    assert_near(actual["o"], wanted, 1e-5)


def test_running_softmax_skips_masked_logits(device):
    logits = torch.tensor([-torch.inf, -torch.inf, 200, -torch.inf, 200], device=device).view(1, 5, 1, 1)
    weights, decay, z = running_softmax(logits.requires_grad_(), None, None)
    assert_near(weights.flatten()[2:], torch.tensor([1, 0, 0.5]), 1e-5)
    assert_near(decay.flatten()[2:].exp(), torch.tensor([0, 1, 0.5]), 1e-5)
    assert torch.autograd.grad(weights.sum() + decay.exp().sum() + z.sum(), logits)[0].isfinite().all()


class Checked(TorchDispatchMode):
    """Collects the calls of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fla":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@each_scan
def test_opcheck(kernel_device, case):
    with Checked() as mode:
        results(chunked(case), on(kernel_device, Sample.of(case, length=2, K=3)))
    assert len(mode.calls) == 2
    for op, args in mode.calls:
        args = tuple(x.detach() if torch.is_tensor(x) else x for x in args)
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 5e-3)], ids=str)
def test_unit_rows(device, dtype, tolerance):
    wide = torch.randn(2, 9, 3, 50, device=device).to(dtype)
    wide[0, 0] = 0
    x, upstream = wide[..., :20].requires_grad_(), wide[..., 20:40]
    exactly = x.detach().double().requires_grad_()
    y, wanted = l2norm(x), cases_scan.unit(exactly)
    assert_near(y, wanted, tolerance)
    assert_near(torch.autograd.grad(y, x, upstream)[0], torch.autograd.grad(wanted, exactly, upstream)[0], tolerance)


@pytest.mark.parametrize("case", cases_scan.NAIVE, ids=lambda case: case.name)
def test_naive_forms(case):
    for form in case.forms:
        check(case, by_op(case, getattr(fla.ops, form)), exact(case, length=9, batch=2))


def test_precond_kda_can_leave_the_norms_alone():
    case = cases_scan.NAIVE[-1]
    sample = exact(case, length=9)
    plain = replace(sample, shared=sample.shared | {"use_qk_l2norm_in_kernel": False})
    torch.testing.assert_close(by_op(case, fla.ops.chunk_precond_kda)(plain), by_reference(case)(sample))


@pytest.mark.filterwarnings("error")
def test_precond_defaults_and_transposed_state():
    case = BY_NAME["precond_gated_delta_rule"]
    sample = exact(case, length=9)
    q, k, v, g, beta, g_atk, _ = sample.tokens.values()
    matrix, moments = sample.state
    scale = torch.tensor([-0.2], dtype=torch.float64)
    o, state = cases_scan.precond(sample.state, q, k, v, g, beta, 0 * g_atk, 0 * g_atk + 1, log_atk_scale=scale)
    actual = fla.ops.fused_recurrent_precond_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta=beta,
        initial_state=matrix.mT,
        initial_A_state=moments,
        output_final_state=True,
        transpose_state_layout=True,
    )
    torch.testing.assert_close(actual, (o, state[0].mT, state[1]))
    assert fla.ops.chunk_precond_gated_delta_rule(**sample.tokens)[1:] == (None, None)


def test_comba_without_p_or_beta():
    q, k, v, _, g, beta = exact(cases_scan.NAIVE[0], length=9).tokens.values()
    wanted, _ = cases_scan.comba([], q, k, v, g, torch.ones_like(beta))
    torch.testing.assert_close(fla.ops.chunk_comba(q, k, v, None, g)[0], wanted)


@pytest.mark.parametrize(
    "sizes",
    [{"length": 150, "batch": 2}, {"length": 290, "offsets": [0, 3, 3, 280]}, {"length": 40}, {"length": 2}],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def test_atk_without_gradients(kernel_device, sizes, dtype, monkeypatch):
    """Then the tables of states lie in the output, if they fit."""
    monkeypatch.setattr("fla.kernels.families.key_preconditioner.SMALL_TABLE", 0)
    case = BY_NAME["atk"]
    sample = Sample.of(case, dtype=dtype, K=128 if kernel_device.type == "cuda" else 3, **sizes)
    with torch.no_grad():
        found, wanted = chunked(case)(on(kernel_device, sample)), chunked(case)(sample.map(torch.Tensor.double))
    for actual, expected in zip([found[0], *found[1]], [wanted[0], *wanted[1]], strict=True):
        assert_near(actual, expected, 1e-5 if dtype == torch.float32 else 5e-3)


def test_atk_traced_without_gradients_has_them(kernel_device):
    def scale(k, beta):
        return fla.ops.chunk_atk_fwd(k, beta, -beta)[0]

    k, beta = torch.randn(1, 40, 1, 3, device=kernel_device), torch.rand(1, 40, 1, device=kernel_device)
    graph = make_fx(scale)(k, beta)
    k.requires_grad_()
    assert_near(*(torch.autograd.grad(function(k, beta).sum(), k)[0] for function in (graph, scale)), 1e-6)


@pytest.mark.gpu
def test_atk_needs_little_besides_its_output():
    k, beta = (torch.rand(8, 4096, 16, *size, device="cuda", dtype=torch.bfloat16) for size in ([128], []))
    assert peak_mib(partial(fla.ops.chunk_atk_fwd, k, beta, -beta)) < 133


def test_atk_by_hand():
    case = BY_NAME["atk"]
    sample = exact(case, length=9, offsets=[0, 4, 9])
    k, beta, g, _, state = leaves = [*sample.tokens.values(), sample.shared["log_atk_scale"], *sample.state]
    o, (final,) = by_reference(case)(sample.map(torch.Tensor.requires_grad_))
    upstream = torch.randn_like(o), torch.randn_like(final)
    options = sample.shared | {"initial_A_state": state, "cu_seqlens": torch.tensor(sample.offsets)}
    with torch.no_grad():
        scaled, *workspaces = fla.ops.recompute_atk_fwd(k, beta, g, **options)
        gradients = fla.ops.chunk_atk_bwd(k, g, beta, upstream[0], *workspaces, **options, dat=upstream[1])
    torch.testing.assert_close((scaled, *gradients), (o, *torch.autograd.grad((o, final), leaves, upstream)))
    for name in ("x", "eps"):
        with pytest.raises(ValueError, match=f"`{name}` must be a positive"):
            fla.ops.chunk_atk_fwd(k, beta, g, **{name: 0})


@pytest.mark.parametrize(("name", "recurrence"), [("comba", COMBA), ("gdn2", GDN2)])
def test_in_place_step(name, recurrence):
    sample = exact(BY_NAME[name], length=2)
    wanted, (final,) = by_reference(BY_NAME[name])(sample)
    o = recurrence.step(*sample.tokens.values(), state=sample.state[0], **sample.shared)
    torch.testing.assert_close((o, sample.state[0]), (wanted, final))


@pytest.mark.parametrize(
    ("name", "recurrence"), [("precond_gated_delta_rule", PRECOND_GATED_DELTA_RULE), ("precond_kda", PRECOND_KDA)]
)
def test_precond_state_is_a_pair_for_layers(name, recurrence):
    sample = exact(BY_NAME[name], length=2)
    wanted = by_reference(BY_NAME[name])(sample)
    inputs = [sample.tokens.pop(key) for key in ("q", "k", "v", "g", "beta")]
    for form in (recurrence.chunk, recurrence.recurrent):
        actual = form(*inputs, **sample.arguments(), initial_state=tuple(sample.state), output_final_state=True)
        torch.testing.assert_close(actual, wanted)


@pytest.mark.gpu
@each_scan
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", LARGE, ids=["packed", "dense"])
def test_long_and_wide(case, dtype, sizes):
    """Against the PyTorch path in float64, which the table ties to the references."""
    sample = Sample.of(case, dtype=dtype, K=128, **sizes)
    sample = on("cuda", sample)
    compare(case, results(chunked(case), sample), results(chunked(case), sample, torch.float64), dtype)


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
