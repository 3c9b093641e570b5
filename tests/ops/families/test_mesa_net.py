"""MesaNet's solver, its gradient and its decoding."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from fla import ops
from fla.ops.mesa_net import MESA_NET
from tests.ops.families import cases_composed
from tests.ops.families.case import Sample, by_op, by_reference, results
from tests.ops.families.support import assert_matches_float64, chunked, exact, sample_on
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near


def test_mesa_net_with_all_its_iterations():
    case = BY_NAME["mesa_net"]
    sample = Sample.of(case, length=40, K=16)
    sample.shared["max_CG_iteration"] = 30
    actual = results(by_op(case, ops.chunk_mesa_net), sample)
    for name, value in results(by_reference(case), sample, torch.float64).items():
        assert_near(actual[name], value, 3e-5, name)


def test_mesa_net_normalises_on_request():
    q, k, *rest = exact(BY_NAME["mesa_net"], length=9).tokens.values()
    lamb, unit = torch.ones(2, 8), [3 * x / (9 * x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k)]
    actual = ops.chunk_mesa_net(3 * q, 3 * k, *rest, lamb, use_qk_l2norm_in_kernel=True)
    assert_close(actual, (ops.chunk_mesa_net(*unit, *rest, lamb)[0], None, None))


@pytest.mark.parametrize(
    ("name", "damping"), [("mesa_net_decoding_one_step", 1e-5), ("naive_mesa_net_decoding_one_step", 0)]
)
def test_mesa_net_decodes(name, damping):
    def solve(system, q):
        return cases_composed.descend(system, q, q / (system.diagonal(dim1=-2, dim2=-1) + damping), 2)

    sample = exact(BY_NAME["mesa_net"], length=1, batch=2)
    o, state = cases_composed.mesa_net(sample.state, **sample.arguments(), solve=solve)
    token = {key: x[:, 0] for key, x in sample.tokens.items()}
    actual = getattr(ops, name)(**token, **sample.shared, prev_h_kk=sample.state[0], prev_h_kv=sample.state[1])
    assert_close(actual, (o[:, 0], *state), rtol=0, atol=1e-12)


def test_the_exact_mesa_net():
    sample = exact(BY_NAME["mesa_net"], length=9, batch=2)
    o, state = cases_composed.mesa_net(sample.state, **sample.arguments(), solve=torch.linalg.solve)
    h_kk, h_kv = sample.state
    assert_close(
        ops.naive_mesa_net_exact(**sample.tokens, lamb=sample.shared["lamb"], h_kk_init=h_kk, h_kv_init=h_kv),
        (o, *state),
    )


# From another start, the damping stalls the iteration elsewhere, at a residual of about 1e-3.
@pytest.mark.parametrize(("length", "iterations", "tolerance"), [(1, 12, 1e-5), (3, 0, 1e-5), (1, 13, 3e-3)])
def test_mesa_net_continues_a_prompt(length, iterations, tolerance):
    sample = Sample.of(BY_NAME["mesa_net"], length=4 + length, batch=2)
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

    sample = Sample.of(BY_NAME["mesa_net"], length=1, batch=2, K=size)
    assert_near(decode(sample.map(lambda x: x.to(kernel_device))), decode(sample.map(torch.Tensor.double)), 1e-5)


def test_mesa_net_has_the_gradient_of_an_exact_solve():
    def by_solving(sample):
        return cases_composed.mesa_net(sample.state, **sample.arguments(), solve=lambda L, q: torch.linalg.solve(L, q))

    sample = exact(BY_NAME["mesa_net"], length=20)
    sample.tokens["q"] *= 1e4  # which makes the damping negligible
    sample.shared["max_CG_iteration"] = 12
    wanted = results(by_solving, sample)
    for name, value in results(by_op(BY_NAME["mesa_net"], ops.chunk_mesa_net), sample).items():
        assert_near(value, wanted[name], 1e-5, name)  # the root of the backward pass's damping


@pytest.mark.parametrize(("size", "loss_scale"), [(1.0, 2.0**-40), (1e3, 2.0**40)])
def test_mesa_net_beyond_the_range_of_float16(kernel_device, size, loss_scale):
    def compute(sample):
        o, state = chunked(BY_NAME["mesa_net"])(sample)
        return o * loss_scale, [part * loss_scale for part in state]

    sample = sample_on("mesa_net", kernel_device, length=80, K=16, H=1)
    sample.tokens |= {"q": sample.tokens["q"] * size**2, "k": sample.tokens["k"] * size}
    sample.shared |= {"lamb": sample.shared["lamb"] * size**2, "max_CG_iteration": 12}
    assert_matches_float64(
        "mesa_net", replace(sample, state=[sample.state[0] * size**2, sample.state[1] * size]), compute
    )
