"""The kernels of based, rebased, mesa_net and log_linear_attn, which take only bfloat16."""

from functools import partial

import pytest
import torch

from fla import ops
from tests.ops.families.case import results
from tests.ops.families.support import assert_matches_float64, assert_same_results, chunked, sample_on
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near

FAMILIES = ("based", "rebased", "mesa_net", "log_linear_attn")
BENCHMARKED = {"based": (16, 128), "rebased": (16, 128), "mesa_net": (128, 128), "log_linear_attn": (128, 64)}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_nan_in_other_rows_reaches_no_sequence(kernel_device, name):
    sample = sample_on(name, kernel_device, length=150, offsets=[0, 1, 1, 140], K=24, V=40)
    wanted = results(chunked(BY_NAME[name]), sample, torch.float64)
    for x in sample.tokens.values():
        x[:, 140:] = torch.nan
    assert_same_results(BY_NAME[name], results(chunked(BY_NAME[name]), sample), wanted, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("layout", [{"batch": 2}, {"offsets": [0, 1, 1, 64, 900, 990]}], ids=["dense", "packed"])
def test_at_the_benchmark_sizes(name, layout):
    keys, values = BENCHMARKED[name]
    sample = sample_on(name, "cuda", length=1000, H=16, K=keys, V=values, **layout)
    sample.shared |= {"max_CG_iteration": 30} if name == "mesa_net" else {}
    assert_matches_float64(name, sample)
    torch.testing.assert_close(*(results(chunked(BY_NAME[name]), sample) for _ in range(2)), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("name", FAMILIES[1:])
def test_past_2_to_the_31_elements(name):
    keys, values = BENCHMARKED[name]
    sample = sample_on(name, "cuda", length=512, H=2048 // values, K=keys, V=values)
    function = partial(getattr(ops, BY_NAME[name].forms[0]), **sample.shared)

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
    case, sample = BY_NAME[name], sample_on(name, kernel_device, length=12, offsets=[0, 5, 12], V=8)
    compiled = torch.compile(partial(case.call, getattr(ops, case.forms[0])), fullgraph=True, backend="aot_eager")
    actual = results(lambda sample: compiled(sample.arguments(), sample.state), sample)
    torch.testing.assert_close(actual, results(chunked(case), sample))
