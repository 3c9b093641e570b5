"""LightNet's state, and the running softmax that it shares with ABC."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from fla import ops
from fla.ops.core.linear_scan import running_softmax
from tests.ops.families import loops
from tests.ops.families.case import Sample, by_op, by_reference, results
from tests.ops.families.support import exact
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near


def test_lightnet_takes_either_layout_and_half_a_state():
    sample = exact(BY_NAME["lightnet"], length=9)
    memory, z = sample.state
    o, (final, last) = ops.chunk_lightnet(**sample.tokens, initial_state=(memory.mT, None), state_v_first=True)
    q, k, v = sample.tokens.values()
    weights, decay, _ = loops.running_softmax(k, None)
    assert final is None
    assert_close((o, last), (loops.recur([memory], q, weights, v, decay)[0], k.logsumexp(1, keepdim=True)))
    assert_close(*(ops.chunk_lightnet(**sample.tokens, initial_state=(first, z)) for first in (None, 0 * memory)))


@pytest.mark.parametrize("offsets", [None, [0, 33, 70]], ids=["dense", "packed"])
@pytest.mark.parametrize(("name", "logits"), [("lightnet", "k"), ("abc", "s")])
def test_extreme_logits(name, logits, offsets):
    case = BY_NAME[name]
    sample = replace(Sample.of(case, offsets=offsets), state=[])
    sample.tokens[logits] *= 100
    sample.tokens[logits][:, 5:9] = -torch.inf
    compute = by_op(case, getattr(ops, case.forms[0]))
    actual = results(compute, sample)
    assert all(value.isfinite().all() for value in actual.values())
    # Float32 holds a logit of 300 to within 2e-5.
    assert_near(actual["o"], by_reference(case)(sample.map(torch.Tensor.double))[0], 5e-5)


def test_running_softmax_skips_masked_logits(device):
    logits = torch.tensor([-torch.inf, -torch.inf, 200, -torch.inf, 200], device=device).view(1, 5, 1, 1)
    weights, decay, z = running_softmax(logits.requires_grad_(), None, None)
    assert_near(weights.flatten()[2:], torch.tensor([1, 0, 0.5]), 1e-5)
    assert_near(decay.flatten()[2:].exp(), torch.tensor([0, 1, 0.5]), 1e-5)
    assert torch.autograd.grad(weights.sum() + decay.exp().sum() + z.sum(), logits)[0].isfinite().all()
