"""Bad arguments that only one family can get."""

import pytest
import torch

from fla import ops
from tests.ops.families.case import Draw

REFUSALS = {
    "`A_log` or `lower_bound`": lambda q, k, v: ops.chunk_gated_delta_rule(
        q, k, v, k[..., 0], k[..., 0], use_gate_in_kernel=True
    ),
    "`head_dim` must divide": lambda q, k, v: ops.fused_kda_gate(k, torch.ones(2), 3),
    "`g_bias` is the former": lambda q, k, v: ops.fused_kda_gate(k, torch.ones(2), k, g_bias=k),
    "`g_bias` by name": lambda q, k, v: ops.fused_kda_gate(k, torch.ones(2), 4, k),
    "`use_gate_in_kernel` cannot": lambda q, k, v: ops.chunk_retention(q, k, v, use_gate_in_kernel=True),
    "`output_attentions`": lambda q, k, v: ops.parallel_retention(q, k, v, None, True, torch.tensor([0, 4])),
    "`layer_idx` must not exceed": lambda q, k, v: ops.chunk_lightning_attn(q, k, v, 3, 2),
    "`num_layers`": lambda q, k, v: ops.chunk_lightning_attn(q, k, v, 0, 0),
    "`num_householder`": lambda q, k, v: ops.chunk_gated_delta_product(q, k, v, None, None, 0),
    r"`v` must have shape \[1, 8": lambda q, k, v: ops.chunk_gated_delta_product(q, k, v, None, None, 2),
    r"tuple \(S, z\)": lambda q, k, v: ops.chunk_lightnet(q, k, v, initial_state=q),
    "`q` has 1 heads": lambda q, k, v: ops.chunk_gsa(q[:, :, :1], k, v, k),
    "P odd": lambda q, k, v: ops.chunk_cyfa(q, k, v, *[q[..., 0]] * 3, torch.ones(2, 4, 4), *torch.ones(2, 8), 1, 1),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message](*Draw(length=4).qkv().values())
