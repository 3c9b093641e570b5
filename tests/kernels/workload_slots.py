"""The one-token kernels on a pool of slots."""

import torch

from fla.modules import ShortConvolution
from fla.ops.gated_delta_rule import GATED_DELTA_RULE


@torch.no_grad()
def steps():
    x, slots = torch.zeros(2, 1, 4, 128, dtype=torch.bfloat16), torch.tensor([2, 0])
    GATED_DELTA_RULE.step(x, x, x, x[..., 0].float(), x[..., 0], state=torch.zeros(3, 4, 128, 128), slots=slots)
    ShortConvolution(512, 4, dtype=x.dtype).step_slots(x.flatten(2), x.new_zeros(3, 512, 4), slots)
