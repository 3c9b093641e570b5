"""What IsoKDN has beside the table's contract."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fla.ops.core.kalman_gain import gain_in_pytorch, kalman_gain
from fla.ops.iso_kdn import chunk_iso_kdn, iso_kdn_gain, naive_iso_kdn_gain, naive_recurrent_iso_kdn
from tests.ops.families.case import by_op
from tests.ops.families.cases_kalman import iso_kdn
from tests.ops.families.support import assert_matches_reference, exact
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near

CASE = BY_NAME["iso_kdn"]


def test_the_naive_form_takes_keys_of_any_length():
    sample = exact(CASE, length=9, batch=2)
    sample.tokens["k"] *= 3 * torch.rand(2, 9, 2, 1)
    case = replace(CASE, reference=partial(iso_kdn, by_key_length=True))
    assert_matches_reference(case, by_op(CASE, naive_recurrent_iso_kdn), sample)


def test_the_gain_alone():
    _, k, _, *noise = exact(CASE, length=9).tokens.values()
    wanted = naive_iso_kdn_gain(F.normalize(k, dim=-1), *noise, None, True)
    torch.testing.assert_close(iso_kdn_gain(*noise, None, True), wanted)


def test_raw_gates():
    def reference(state, g, A_log, dt_bias, use_gate_in_kernel, **others):
        return iso_kdn(state, g=-A_log.exp()[:, None] * F.softplus(g + dt_bias.view(2, -1)), **others)

    shared = {"A_log": torch.randn(2).double() - 1, "dt_bias": torch.randn(16).double(), "use_gate_in_kernel": True}
    sample = replace(exact(CASE, length=20, offsets=[0, 3, 3, 18]), shared=shared)
    assert_matches_reference(replace(CASE, reference=reference), by_op(CASE, chunk_iso_kdn), sample)


def test_the_scan_crosses_its_blocks(kernel_device):
    """With raw gates, noise over eight orders of magnitude, an empty sequence and NaN in the unused rows."""
    g, noise = torch.randn(1, 300, 1, 6), 10 ** (8 * torch.rand(2, 1, 300, 1) - 6)
    g[:, 290:] = torch.nan
    tensors, cu_seqlens = (
        (g, *noise, torch.tensor([-2.0]), torch.randn(6), torch.rand(2, 1)),
        torch.tensor([0, 290, 290]),
    )
    upstream = torch.randn(1, 300, 1), torch.randn(2, 1)

    def run(function, device, dtype):
        leaves = [x.to(device, dtype).detach().requires_grad_() for x in tensors]
        outputs = function(*leaves, cu_seqlens.to(device), 0.5)[:2]
        return *outputs, *torch.autograd.grad(outputs, leaves, [dy.to(device, dtype) for dy in upstream])

    found, wanted = run(kalman_gain, kernel_device, torch.float32), run(gain_in_pytorch, "cpu", torch.float64)
    for index, (actual, value) in enumerate(zip(found, wanted, strict=True)):
        assert_near(actual.cpu(), value, 1e-5, str(index))


@pytest.mark.parametrize(
    ("name", "value"), [("lower_bound", -5.0), ("allow_neg_eigval", True), ("cp_context", object()), ("info_scale", 0)]
)
def test_refusals(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        chunk_iso_kdn(**exact(CASE, length=2).tokens, **{name: value})


@pytest.mark.parametrize("shape", [(1, 2, 0, 8), (1, 2, 2, 0)], ids=["heads", "channels"])
def test_an_empty_axis_is_refused(shape):
    x, noise = torch.zeros(shape), torch.ones(shape[:3])
    with pytest.raises(ValueError, match="needs heads and channels"):
        chunk_iso_kdn(x, x, x, x, noise, noise, info_scale=1.0)
