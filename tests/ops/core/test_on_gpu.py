"""What only a GPU can show: size limits, graph capture, repeatability and the number of compilations."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fla.ops.gated_delta_rule import GATED_DELTA_RULE, chunk_gated_delta_rule
from fla.utils import hardware
from fla.utils.lru import LRUCache
from tests.ops.core.cases import FORMS, GRID, assert_matches_token_loop, make, run_by_name
from tests.ops.core.reference import expected, results
from tests.support.compare import assert_near
from tests.support.tolerances import OP_TOLERANCE

pytestmark = pytest.mark.gpu
PER_TOKEN = ("q", "k", "v", "g", "beta")
SHAPES = [{}, {"keys": 128, "values": 128}, {"heads": 48, "keys": 128, "values": 128}]  # the last fills a GPU


def large(batch, length, heads):
    q, k, v = (torch.randn(batch, length, heads, 128, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    g, beta = (torch.rand(batch, length, heads, device="cuda") for _ in range(2))
    return [q, k, v, -0.02 * g, beta.bfloat16()]


def run(inputs, do=None, **options):
    inputs = [x.detach().requires_grad_(do is not None) for x in inputs]
    o, state = chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, output_final_state=True, **options)
    return o.detach(), state.detach(), *(() if do is None else torch.autograd.grad(o, inputs, do))


@pytest.mark.huge
@pytest.mark.parametrize("share", [0, 1], ids=["apart", "fused"])
def test_a_batch_past_2_31_elements(monkeypatch, share):
    inputs = large(2049, 512, 16)
    if hardware.gpu(inputs[0].device).gluon:  # there the batch would choose other kernels than the row
        monkeypatch.setattr("fla.kernels.recurrence.schedule.occupancy", lambda plan: share)
        monkeypatch.setattr("fla.kernels.recurrence.schedule._known", LRUCache(2))
    last = [found[-1:].clone() for found in run(inputs, inputs[2])]
    alone = run([x[-1:] for x in inputs], inputs[2][-1:])
    assert all(torch.equal(a, b) for a, b in zip(last, alone, strict=True))


@pytest.mark.huge
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "int32 offsets"])
@pytest.mark.parametrize(("length", "heads"), [(524352, 32), (262208, 64)])
def test_a_sequence_past_2_31_elements(packed, length, heads):
    cut, inputs = length - 4096, large(1, length, heads)
    offsets = torch.tensor([0, length], dtype=torch.int32, device="cuda") if packed else None
    o, state, *gradients = run(inputs, inputs[2], cu_seqlens=offsets)
    ends = [o[:, cut:].clone(), state, *(x[:, cut:].clone() for x in gradients)]
    del o, gradients
    middle = run([x[:, :cut] for x in inputs])[1]
    joined = run([x[:, cut:] for x in inputs], inputs[2][:, cut:], initial_state=middle)
    for found, wanted in zip(ends, joined, strict=True):
        assert_near(found, wanted, 1e-3)


@pytest.mark.huge
@pytest.mark.parametrize("name", ["delta, channel", "probe, channel", "low rank, head"])
def test_the_other_updates_past_2_31_elements(name):
    """One tensor is q, k and the probe, and v is narrow, so that the gradients fit too."""
    kind = GRID[name]
    x = torch.empty(2049, 512, 16, 128, device="cuda", dtype=torch.bfloat16).normal_(0, 0.05)
    g = torch.empty_like(x if kind.by_channel else x[..., 0]).uniform_(-0.1, 0)
    g[-1, 300] = -30

    def last_rows(*inputs):
        x, v, g = inputs = [t.detach().requires_grad_() for t in inputs]
        probe, direction = None if kind.name == "delta" else x, x if kind.name == "low rank" else None
        o = run_by_name(kind, x, x, v, g=g, probe=probe, direction=direction)[0]
        return [t[-1:].clone() for t in (o, *torch.autograd.grad(o, inputs, v))]

    inputs = x, 20 * x[..., :8], g
    assert all(map(torch.equal, last_rows(*inputs), last_rows(*(t[-1:] for t in inputs))))


def test_many_sequences():
    rows = make("cuda", 2, batch=2048, heads=32, keys=16, values=16)
    wanted = expected(rows)
    packed = {name: rows[name].flatten(0, 1)[None] for name in PER_TOKEN}
    found = results(chunk_gated_delta_rule, rows | packed | {"cu_seqlens": torch.arange(0, 4097, 2, device="cuda")})
    for name, value in wanted.items():
        assert_near(found[name].view_as(value), value, OP_TOLERANCE[torch.bfloat16], name)

    state = rows["initial_state"].clone()
    o = torch.cat(
        [GATED_DELTA_RULE.step(**{n: rows[n][:, t, None] for n in PER_TOKEN}, state=state) for t in (0, 1)], 1
    )
    assert_near(o, wanted["o"], OP_TOLERANCE[torch.bfloat16])
    assert_near(state, wanted["state"], 1e-5)


def test_a_long_sequence_is_split_by_rule():
    assert_matches_token_loop(chunk_gated_delta_rule, make("cuda", 6200, heads=1, keys=128, values=128))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("function", FORMS.values(), ids=FORMS)
def test_replay_on_new_offsets(function, shape):
    arguments = make("cuda", 128, offsets=[0, 50, 128], **shape)
    leaves = [arguments[name].requires_grad_() for name in PER_TOKEN]

    def both_passes():
        o, state = function(**arguments, output_final_state=True)
        return o.detach(), state.detach(), *torch.autograd.grad(o, leaves, arguments["v"].detach())

    both_passes()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a copy to the host would fail here
        replayed = both_passes()
    arguments["cu_seqlens"][1] = 100
    graph.replay()
    assert all(torch.equal(a, b) for a, b in zip(replayed, both_passes(), strict=True))


@pytest.mark.parametrize("function", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("bad", [[0, 10**9, 70], [-(10**6), 5, 10**6], [70, 30, 0], [2**40, -(2**40), 3]], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_bad_offsets_stay_in_bounds(function, bad, shape):
    """An access that far out would end the CUDA context; compute-sanitizer also finds the near ones."""
    arguments = make("cuda", 70, offsets=[0, 30, 70], **shape)
    results(function, arguments | {"cu_seqlens": torch.tensor(bad, device="cuda")})
    assert_matches_token_loop(function, arguments)


@pytest.mark.parametrize("shape", [(8, 1024, 16), (2, 1024, 16), (1, 16384, 16)], ids=["whole", "apart", "split"])
def test_same_bits_on_a_full_gpu(shape):
    inputs = large(*shape)
    first = run(inputs, inputs[2])
    for _ in range(10):
        assert all(torch.equal(a, b) for a, b in zip(run(inputs, inputs[2]), first, strict=True))


def test_a_new_thread():
    inputs = large(8, 128, 16)
    run(inputs)  # so that the thread finds its memory in the allocator, and calls nothing that would give it a context
    first = run(inputs)
    with ThreadPoolExecutor(1) as pool:
        assert all(map(torch.equal, pool.submit(run, inputs).result(), first))


def test_cpu_tensors_take_the_cpu_path():
    assert assert_matches_token_loop(chunk_gated_delta_rule, make("cpu", 70))["o"].is_cpu
