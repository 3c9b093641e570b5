"""The token-by-token forms that have kernels of their own, and the plain PyTorch forms that take no `cu_seqlens`."""

import pytest
import torch

import fla.ops
from tests.ops.families.case import by_op, by_reference
from tests.ops.families.support import assert_matches_reference, exact, sample_on
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near
from tests.support.tolerances import OP_TOLERANCE


@pytest.mark.parametrize("name", ["gated_oja_rule2", "gka", "iso_kdn", "triadic_gdn"])
def test_a_few_tokens_on_the_kernels(kernel_device, name):
    case, sample = (
        BY_NAME[name],
        sample_on(name, kernel_device, dtype=torch.float32, K=12, length=5, offsets=[0, 1, 1, 4]),
    )
    with torch.no_grad():
        o, state = by_op(case, getattr(fla.ops, f"fused_recurrent_{name}"))(sample)
        wanted, wanted_state = by_reference(case)(sample.map(torch.Tensor.double))
    for found, value in zip([o, *state], [wanted, *wanted_state], strict=True):
        assert_near(found, value, OP_TOLERANCE[torch.float32])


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
