"""The one-token kernels update chosen slots of a pool in place, and leave the others alone."""

import pytest
import torch
import torch.nn.functional as F

from fla.modules import ShortConvolution
from fla.ops.comba import COMBA
from fla.ops.delta_rule import DELTA_RULE
from fla.ops.gated_delta_rule import GATED_DELTA_RULE
from fla.ops.gdn2 import GDN2
from fla.ops.gla import GLA
from fla.ops.kda import KDA
from fla.ops.retention import RETENTION
from fla.ops.rwkv7 import RWKV7
from fla.ops.simple_gla import SIMPLE_GLA
from tests.support.compare import assert_near

SLOTS, UNUSED = [4, 0, 2], [1, 3]
# Each recurrence with its arguments: x is a vector, G a log decay by channel, g one by head, and b a write strength.
RECURRENCES = {
    "comba": (COMBA, "xxxxgb"),
    "delta_rule": (DELTA_RULE, "xxxb"),
    "gated_delta_rule": (GATED_DELTA_RULE, "xxxgb"),
    "gdn2": (GDN2, "xxxGxx"),
    "gla": (GLA, "xxxG"),
    "kda": (KDA, "xxxGb"),
    "retention": (RETENTION, "xxx"),
    "rwkv7": (RWKV7, "xGxxxx"),
    "simple_gla": (SIMPLE_GLA, "xxxg"),
}


def draw(kind, device):
    x = torch.randn((3, 1, 2, 20) if kind in "xG" else (3, 1, 2), device=device)
    return x / 4 if kind == "x" else x.sigmoid() if kind == "b" else F.logsigmoid(x)


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_recurrence_steps_its_slots(name, device):
    recurrence, kinds = RECURRENCES[name]
    inputs, before = [draw(kind, device) for kind in kinds], torch.randn(5, 2, 20, 20, device=device)
    wanted, state = recurrence.chunk(
        *(x.cpu().double() for x in inputs), initial_state=before[SLOTS].cpu().double(), output_final_state=True
    )
    pool = before.clone()
    assert recurrence.takes_slots
    assert_near(recurrence.step(*inputs, state=pool, slots=torch.tensor(SLOTS, device=device)), wanted, 1e-5)
    assert_near(pool[SLOTS], state, 1e-5)
    assert torch.equal(pool[UNUSED], before[UNUSED])


def test_slots_that_do_not_fit_are_refused():
    inputs, pool = [draw("x", "cpu") for _ in range(3)], torch.zeros(5, 2, 20, 20)
    with pytest.raises(ValueError, match="`slots`"):
        RETENTION.step(*inputs, state=pool, slots=torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="`output_state` cannot be given"):
        RETENTION.step(*inputs, state=pool, output_state=pool.clone(), slots=torch.tensor(SLOTS))


@torch.no_grad()
def test_a_convolution_steps_its_slots(kernel_device):
    convolution, x, before = ShortConvolution(12, 4, bias=True), torch.randn(3, 1, 12), torch.randn(5, 12, 4)
    window = torch.cat([before[SLOTS, :, 1:], x.mT], 2)
    wanted = F.silu((window * convolution.weight[:, 0]).sum(2) + convolution.bias)
    pool, x = before.to(kernel_device, copy=True), x.to(kernel_device)
    assert convolution.to(kernel_device).can_step_slots(x)
    assert_near(convolution.step_slots(x, pool, torch.tensor(SLOTS, device=kernel_device))[:, 0], wanted, 1e-6)
    assert torch.equal(pool[SLOTS].cpu(), window) and torch.equal(pool[UNUSED].cpu(), before[UNUSED])
    convolution.register_forward_hook(lambda *_: None)
    assert not convolution.can_step_slots(x)
