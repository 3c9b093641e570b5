"""based, rebased, mesa_net and log_linear_attn: their bfloat16 kernels, and the forms that layers decode with."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from fla import ops
from fla.models.base.capture import HostTraffic
from fla.ops import based, mesa_net
from fla.ops.log_linear_attn import LOG_LINEAR_ATTN
from fla.ops.mesa_net import MESA_NET
from tests.ops.families import cases_composed
from tests.ops.families.case import Sample, by_op, results
from tests.ops.families.test_families import chunked, compare, exact
from tests.support.compare import assert_near

CASES = {case.name: case for case in cases_composed.CASES}
FAMILIES = ("based", "rebased", "mesa_net", "log_linear_attn")
BENCHMARKED = {"based": (16, 128), "rebased": (16, 128), "mesa_net": (128, 128), "log_linear_attn": (128, 64)}


def draw(name, device, **sizes):
    return Sample.of(CASES[name], dtype=torch.bfloat16, **sizes).map(lambda x: x.to(device))


def check(name, sample, compute=None):
    """Against the PyTorch path in float64, which the table checks token by token."""
    compute = compute or chunked(CASES[name])
    compare(CASES[name], results(compute, sample), results(compute, sample, torch.float64), torch.bfloat16)


def workload():
    """For `tests.support.ahead_of_time`: the widest tiles of each kernel, and none of the shared ones."""
    for name in ("based", "log_linear_attn"):
        sample = draw(name, "cpu", K=128, V=128, offsets=[0, 70])
        o = getattr(ops, CASES[name].forms[0])(**sample.map(torch.Tensor.requires_grad_).arguments())
        o[0].sum().backward()
    sample = draw("mesa_net", "cpu", K=128)
    (q, k, _, g, beta), state = sample.tokens.values(), sample.state[0]
    mesa_net._SOLVE(q, k, g, beta, sample.shared["lamb"], state, torch.tensor([0, 70]), 30, False)
    mesa_net._STEP(state, state[:, :, 0], 30, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_nan_in_other_rows_reaches_no_sequence(kernel_device, name):
    sample = draw(name, kernel_device, length=150, offsets=[0, 1, 1, 140], K=24, V=40)
    wanted = results(chunked(CASES[name]), sample, torch.float64)
    for x in sample.tokens.values():
        x[:, 140:] = torch.nan
    compare(CASES[name], results(chunked(CASES[name]), sample), wanted, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("layout", [{"batch": 2}, {"offsets": [0, 1, 1, 64, 900, 990]}], ids=["dense", "packed"])
def test_at_the_benchmark_sizes(name, layout):
    keys, values = BENCHMARKED[name]
    sample = draw(name, "cuda", length=1000, H=16, K=keys, V=values, **layout)
    sample.shared |= {"max_CG_iteration": 30} if name == "mesa_net" else {}
    check(name, sample)
    torch.testing.assert_close(*(results(chunked(CASES[name]), sample) for _ in range(2)), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("name", FAMILIES[1:])
def test_past_2_to_the_31_elements(name):
    keys, values = BENCHMARKED[name]
    sample = draw(name, "cuda", length=512, H=2048 // values, K=keys, V=values)
    function = partial(getattr(ops, CASES[name].forms[0]), **sample.shared)

    def last_row(rows):
        tokens = {key: x.expand(rows, *x.shape[1:]).contiguous() for key, x in sample.tokens.items()}
        leaves = [] if name == "mesa_net" else [x.requires_grad_() for x in tokens.values()]  # those would not fit
        o = function(**tokens)
        o = o if torch.is_tensor(o) else o[0]
        return [x[-1].clone() for x in (o, *(torch.autograd.grad(o, leaves, o) if leaves else ()))]

    for actual, wanted in zip(last_row(2049), last_row(2), strict=True):
        assert_near(actual, wanted, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_the_kernels_compile_into_one_graph(kernel_device, name):
    torch.compiler.reset()
    case, sample = CASES[name], draw(name, kernel_device, length=12, offsets=[0, 5, 12], V=8)
    compiled = torch.compile(partial(case.call, getattr(ops, case.forms[0])), fullgraph=True, backend="aot_eager")
    actual = results(lambda sample: compiled(sample.arguments(), sample.state), sample)
    torch.testing.assert_close(actual, results(chunked(case), sample))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["based", "rebased"])
def test_long_sequences_go_by_features(kernel_device, monkeypatch, name):
    monkeypatch.setattr(based, "_MOST_PAIRED", 64)
    monkeypatch.delattr(based, "_FORWARD")
    check(name, draw(name, kernel_device, H=1, V=48))


def test_polynomial_options_and_grouped_heads(kernel_device):
    def compute(sample):
        q, k, v = sample.tokens.values()
        both = ops.parallel_rebased(q[:, :, :1], k[:, :, :1], v, use_scale=False, return_both=True)
        return ops.parallel_based(q, k, v, -0.5, False), [*both, ops.parallel_rebased(q, k, v, 40.0)]

    check("based", draw("based", kernel_device, batch=2, length=20, K=16, V=16), compute)


@pytest.mark.parametrize("rate", [0.02, pytest.param(100, marks=pytest.mark.slow)])
def test_log_linear_attention_over_many_chunks(kernel_device, rate):
    sample = draw("log_linear_attn", kernel_device, length=450, V=8)
    sample.tokens["g"] *= rate
    check("log_linear_attn", sample)


@pytest.mark.slow
def test_log_linear_attention_with_groups_and_few_levels(kernel_device):
    sample = draw("log_linear_attn", kernel_device, length=8, batch=2, H=6, V=8)
    q, k, v, g, scales = sample.tokens.values()
    sample.tokens |= {"q": torch.cat([q, k], 2), "k": torch.cat([k, -q], 2), "level_scales": scales[..., :4]}
    check("log_linear_attn", replace(sample, shared={"scale": 0.5}))
    for offsets in (None, torch.tensor([0, 1, 8], device=kernel_device)):
        with pytest.raises(ValueError, match="`level_scales` has 3 levels"):
            ops.chunk_log_linear_attn(q[:1], k[:1], v[:1], g[:1], scales[:1, ..., :3], cu_seqlens=offsets)


def test_log_linear_attention_decodes_across_chunks():
    sample = exact(CASES["log_linear_attn"], length=270)
    sample.tokens["g"] /= 50
    ages, whole = (250, 127, 0, 60), ops.chunk_log_linear_attn(**sample.tokens)[0]

    def state_at(done):
        prompts = {name: torch.cat([x[:, : age + done] for age in ages], 1) for name, x in sample.tokens.items()}
        offsets = torch.tensor([0, *(age + done for age in ages)]).cumsum(0)
        return ops.chunk_log_linear_attn(**prompts, output_final_state=True, cu_seqlens=offsets)[1]

    def rows(x, start, end):
        return torch.cat([x[:, age + start : age + end] for age in ages])

    state = state_at(0)
    for start, end in ((0, 1), (1, 4), (4, 20)):
        tokens = [rows(x, start, end) for x in sample.tokens.values()]
        o, state = LOG_LINEAR_ATTN.recurrent(*tokens, initial_state=state, output_final_state=True)
        torch.testing.assert_close([o, *state], [rows(whole, start, end), *state_at(end)])
    with pytest.raises(ValueError, match="a sequence of 1036 tokens needs 12"):
        LOG_LINEAR_ATTN.recurrent(*tokens, initial_state=state._replace(offsets=state.offsets + 750))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_log_linear_attention_decodes_without_the_host(mode):
    tokens = Sample.of(CASES["log_linear_attn"], length=1, batch=2).tokens
    _, state = LOG_LINEAR_ATTN.chunk(**tokens, output_final_state=True)
    with mode(), HostTraffic() as traffic:
        _, after = LOG_LINEAR_ATTN.recurrent(**tokens, initial_state=state, output_final_state=True)
        with pytest.raises(RuntimeError, match="too long for its `level_scales`"):
            LOG_LINEAR_ATTN.recurrent(**tokens, initial_state=state._replace(offsets=state.offsets + 1023))
    assert traffic.found == []
    assert [(x.shape, x.dtype) for x in after] == [(x.shape, x.dtype) for x in state]


# From another start, the damping stalls the iteration elsewhere, at a residual of about 1e-3.
@pytest.mark.parametrize(("length", "iterations", "tolerance"), [(1, 12, 1e-5), (3, 0, 1e-5), (1, 13, 3e-3)])
def test_mesa_net_continues_a_prompt(length, iterations, tolerance):
    sample = Sample.of(CASES["mesa_net"], length=4 + length, batch=2)
    sample.tokens["k"] *= 3
    options = {"lamb": sample.shared["lamb"], "output_final_state": True, "max_CG_iteration": 12}
    with torch.no_grad():
        whole, wanted = MESA_NET.chunk(**sample.tokens, **options)
        _, state = MESA_NET.chunk(**sample.span(0, 4, []).tokens, **options)
        options |= {"initial_state": state, "decoding_iterations": iterations}
        o, state = MESA_NET.recurrent(**sample.span(4, None, []).tokens, **options)
    assert_near(o, whole[:, 4:], tolerance)
    torch.testing.assert_close(state, wanted)


@pytest.mark.parametrize("size", [7, 128])
def test_mesa_net_decodes_on_its_kernel(kernel_device, size):
    def decode(sample):
        token = {name: x[:, 0] for name, x in sample.tokens.items()}
        h_kk, h_kv = sample.state
        return ops.mesa_net_decoding_one_step(**token, **sample.shared, prev_h_kk=h_kk, prev_h_kv=h_kv)[0]

    sample = Sample.of(CASES["mesa_net"], length=1, batch=2, K=size)
    assert_near(decode(sample.map(lambda x: x.to(kernel_device))), decode(sample.map(torch.Tensor.double)), 1e-5)


def test_mesa_net_has_the_gradient_of_an_exact_solve():
    def by_solving(sample):
        return cases_composed.mesa_net(
            sample.state, **sample.arguments(), solve=lambda L, q: torch.linalg.solve(L.mT, q)
        )

    sample = exact(CASES["mesa_net"], length=20)
    sample.tokens["q"] *= 1e4  # which makes the damping negligible
    sample.shared["max_CG_iteration"] = 12
    wanted = results(by_solving, sample)
    for name, value in results(by_op(CASES["mesa_net"], ops.chunk_mesa_net), sample).items():
        assert_near(value, wanted[name], 1e-5, name)  # the root of the backward pass's damping


@pytest.mark.parametrize(("size", "loss_scale"), [(1.0, 2.0**-40), (1e3, 2.0**40)])
def test_mesa_net_beyond_the_range_of_float16(kernel_device, size, loss_scale):
    def compute(sample):
        o, state = chunked(CASES["mesa_net"])(sample)
        return o * loss_scale, [part * loss_scale for part in state]

    sample = draw("mesa_net", kernel_device, length=80, K=16, H=1)
    sample.tokens |= {"q": sample.tokens["q"] * size**2, "k": sample.tokens["k"] * size}
    sample.shared |= {"lamb": sample.shared["lamb"] * size**2, "max_CG_iteration": 12}
    check("mesa_net", replace(sample, state=[sample.state[0] * size**2, sample.state[1] * size]), compute)
