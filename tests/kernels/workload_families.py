"""Launches the kernels of based, log_linear_attn and mesa_net, for `tests.support.ahead_of_time`."""

import torch

from fla import ops
from fla.ops import mesa_net
from tests.ops.families.support import sample_on
from tests.ops.families.table import BY_NAME


def run():
    """The widest tiles of each kernel, and none of the shared ones."""
    for name in ("based", "log_linear_attn"):
        sample = sample_on(name, "cpu", K=128, V=128, offsets=[0, 70])
        o = getattr(ops, BY_NAME[name].forms[0])(**sample.map(torch.Tensor.requires_grad_).arguments())
        o[0].sum().backward()
    sample = sample_on("mesa_net", "cpu", K=128)
    (q, k, _, g, beta), state = sample.tokens.values(), sample.state[0]
    mesa_net._SOLVE(q, k, g, beta, sample.shared["lamb"], state, torch.tensor([0, 70]), 30, False)
    mesa_net._STEP(state, state[:, :, 0], 30, 1e-5)
