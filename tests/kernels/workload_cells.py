"""Launches the kernels of iso_kdn, gka, triadic_gdn and other small families, for `tests.support.ahead_of_time`."""

import torch

from fla import ops
from fla.modules.dynamic_conv import DynamicShortConvolution
from fla.ops.core.kalman_gain import kalman_gain
from fla.ops.core.ridge_solve import ridge_solve

OFFSETS = torch.tensor([0, 70])


def tokens(*channels):
    return torch.zeros(1, 70, 2, *channels, dtype=torch.bfloat16, requires_grad=True)


def run():
    """The widest tiles of each kernel, and none of the shared ones."""
    for workload in (ridge, triads, others):
        workload()


def ridge():
    x, gate, state = tokens(128), tokens(), torch.zeros(1, 2, 128, 128)
    ops.chunk_gka(x, x, x, gate, gate, gate, initial_state=(state, state), cu_seqlens=OFFSETS)[0].sum().backward()
    ridge_solve(x.float(), x.float(), gate, gate, state, OFFSETS, 0.02, 30)
    with torch.no_grad():
        ops.fused_recurrent_gka(x, x, x, gate, gate, gate, initial_state=(state, state))


def triads():
    inputs = *[tokens(128)] * 3, *[tokens(8)] * 3, tokens()
    ops.chunk_triadic_gdn(*inputs, cu_seqlens=OFFSETS)[0].sum().backward()
    with torch.no_grad():
        ops.fused_recurrent_triadic_gdn(*inputs)
        ops.chunk_triadic_gdn(*inputs[:3], *[tokens(2)] * 3, inputs[6], cu_seqlens=OFFSETS)


def others():
    x, gate = tokens(128), tokens()
    kalman_gain(x, gate, gate, torch.zeros(2), torch.zeros(256), None, OFFSETS, 1.0)[0].sum().backward()
    with torch.no_grad():
        ops.fused_recurrent_gated_oja_rule2(*[x] * 6, use_qk_l2norm_in_kernel=True)
    ops.fused_recurrent_slstm(tokens(4, 64).transpose(2, 3), x.new_zeros(2, 4, 64, 64))[0].sum().backward()
    streams, weights = tokens(4, 2048), tokens(4).float()
    ops.fused_hc_post(streams, ops.fused_hc_pre(streams, weights), weights, tokens(4, 4).float()).sum().backward()
    convolution = DynamicShortConvolution(256, 4, activation="silu", dtype=torch.bfloat16)
    convolution(x.flatten(2), cache=torch.zeros(1, 256, 4), cu_seqlens=OFFSETS)[0].sum().backward()
