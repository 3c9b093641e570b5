"""The token-by-token forms that have kernels of their own, and the plain PyTorch forms that take no `cu_seqlens`."""

from functools import partial

import pytest
import torch

import fla.ops
from fla.ops.core.ridge_steps import ridge_steps
from tests.ops.families.case import by_op, by_reference
from tests.ops.families.support import assert_matches_reference, exact, sample_on
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near
from tests.support.tolerances import OP_TOLERANCE

each_name = pytest.mark.parametrize("name", ["gated_oja_rule2", "gka", "iso_kdn", "triadic_gdn"])


def assert_decodes(name, sample, wrap=lambda function: function):
    case, dtype = BY_NAME[name], sample.tokens["v"].dtype
    with torch.no_grad():
        o, state = by_op(case, wrap(getattr(fla.ops, f"fused_recurrent_{name}")))(sample)
        wanted, wanted_state = by_reference(case)(sample.map(torch.Tensor.double))
    assert [x.dtype for x in (o, *state)] == [dtype, *[torch.float32] * len(state)]
    assert_near(o, wanted, OP_TOLERANCE[dtype])
    for found, value in zip(state, wanted_state, strict=True):
        assert_near(found, value, OP_TOLERANCE[torch.float32])


@each_name
def test_a_few_tokens_on_the_kernels(kernel_device, name):
    assert_decodes(name, sample_on(name, kernel_device, dtype=torch.float32, K=12, length=5, offsets=[0, 1, 1, 4]))


@each_name
def test_a_token_in_bfloat16_rounds_only_the_output(kernel_device, name):
    size = 128 if kernel_device.type == "cuda" else 16
    assert_decodes(name, sample_on(name, kernel_device, K=size, V=size, length=1, batch=3))


@each_name
def test_a_token_compiles_to_one_graph(kernel_device, name):
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert_decodes(name, sample_on(name, kernel_device, K=16, V=24, length=1, batch=2), compiled)


@pytest.mark.parametrize("offsets", [None, [0, 1, 1, 3]], ids=["dense", "packed"])
def test_the_gka_step_describes_its_outputs(kernel_device, offsets):
    q, k, v, gk = (sample_on("gka", kernel_device, length=3).tokens[name] for name in ("q", "k", "v", "gk"))
    cu_seqlens = offsets and torch.tensor(offsets, device=kernel_device)
    inputs = q, k, v, None, gk, None, None, None, cu_seqlens, 1.0, 0.02, 3
    torch.library.opcheck(ridge_steps.op, inputs, test_utils=("test_schema", "test_faketensor"))


def test_the_oja_step_normalises(kernel_device):
    tokens = sample_on("gated_oja_rule2", kernel_device, dtype=torch.float32, length=3).tokens
    unit = {name: torch.nn.functional.normalize(tokens[name], dim=-1) for name in "qk"}
    found, _ = fla.ops.fused_recurrent_gated_oja_rule2(**tokens, use_qk_l2norm_in_kernel=True)
    assert_near(found, fla.ops.naive_recurrent_gated_oja_rule2(**tokens | unit)[0], OP_TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    "form", ["naive_recurrent_gated_oja_rule2", "naive_chunk_triadic_gdn", "naive_recurrent_triadic_gdn"]
)
def test_naive_forms(form):
    case = BY_NAME[form.split("_", 2)[2]]
    assert_matches_reference(case, by_op(case, getattr(fla.ops, form)), exact(case, length=9, batch=2))
