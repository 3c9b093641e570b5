"""Launches each kernel of `fla.modules`, for `tests.support.ahead_of_time`."""

import torch

from fla.modules.activations import glu_linear, swiglu
from fla.modules.convolution import ShortConvolution, causal_conv1d, causal_conv1d_update
from fla.modules.fused_blocks import gated_norm_linear, linears
from fla.modules.fused_cross_entropy import cross_entropy_loss
from fla.modules.fused_linear_cross_entropy import fused_linear_cross_entropy_loss
from fla.modules.layernorm_gated import layernorm_fn
from fla.modules.mlp import GatedMLP
from fla.modules.norm import FusedRMSNormGated, rms_norm, rms_norm_gated
from fla.modules.rotary import rotate_pairs
from fla.state.batch import Batch
from fla.state.eager import EagerState


def leaf(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def differentiate(*outputs):
    outputs = [output for output in outputs if output is not None]
    torch.autograd.backward(outputs, [torch.zeros_like(output) for output in outputs])


def run_gated_mlp():
    differentiate(GatedMLP(128).bfloat16()(leaf(1, 70, 128)))


def run():
    x, weight, state = leaf(1, 70, 2048), leaf(2048, 4), leaf(2, 2048, 4)
    differentiate(*causal_conv1d(x, weight, activation="silu"))
    offsets = torch.tensor([0, 30, 70])
    differentiate(*causal_conv1d(x, weight, leaf(2048), x, state, True, "silu", cu_seqlens=offsets))
    with torch.no_grad():
        causal_conv1d_update(x[:, :2], state, weight=weight, activation="silu")

    differentiate(*rms_norm(x, leaf(2048), residual=x, prenorm=True))
    heads = leaf(70, 16, 128)
    differentiate(rms_norm_gated(heads, heads, leaf(128)))
    layers = [torch.nn.Linear(2048, width, False, dtype=x.dtype) for width in (128, 8)]
    differentiate(gated_norm_linear(FusedRMSNormGated(128), heads[None], heads[None], layers[0]))
    differentiate(*linears(x, layers, [ShortConvolution(128, 4)], EagerState(Batch(1, 70, offsets))))
    differentiate(swiglu(x, x))
    differentiate(layernorm_fn(x, leaf(2048), leaf(2048), x, group_size=256, norm_before_gate=False))
    for activation in ("gelu", "gelu_tanh"):
        differentiate(glu_linear(x, x, leaf(16, 2048), None, activation))
    for interleaved, pairs in ((False, 64), (True, 16)):
        table = torch.zeros(1, 70, pairs)
        differentiate(rotate_pairs(heads[None], table, table, interleaved))

    target = torch.zeros(4, dtype=torch.long)
    differentiate(cross_entropy_loss(leaf(4, 32000), target)[0])
    options = {"label_smoothing": 0.1, "logit_softcapping": 30, "use_l2warp": True, "num_chunks": 1}
    differentiate(fused_linear_cross_entropy_loss(leaf(4, 16), target, leaf(32000, 16), **options))
