"""A gated MLP in training on Hopper, with the activation inside the matmuls beside it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla._compat.torch_internals import constant_when_compiled
from fla.modules.fused_blocks import TWO_MATMULS, adds_one, matmul_weights, norm_weights
from fla.modules.norm import RMSNorm
from fla.ops.core.custom_op import KernelOp
from fla.ops.nn import norm as _norm
from fla.utils import hardware
from fla.utils.precision import cast, matmul_dtype

WIDEST_INPUT = 2048  # beyond it the activation's share of the time is smaller than cuBLAS's lead


def gated_mlp(x: Tensor, gate: Any, up: Any, down: Any, activation: str) -> Tensor | None:
    """down(activation(gate(x)) * up(x)) for `x` [..., D], or None if the layers have to be called."""
    weights = _kernel_weights(x, [gate, up, down])
    if weights is None:
        return None
    return _GatedMLP.apply(cast(x, torch.bfloat16), None, None, *weights, None, activation)


def residual_gated_mlp(norm: Any, x: Tensor, residual: Tensor, gate: Any, up: Any, down: Any) -> Tensor | None:
    """s + `gated_mlp` of norm(s) with SiLU, for s = x + residual. The norm's output is not stored."""
    if norm_weights(norm, RMSNorm, x, residual, []) is None:
        return None
    return rms_residual_gated_mlp(x, residual, norm.weight, norm.eps, adds_one(norm), [gate, up, down], "silu")


def rms_residual_gated_mlp(
    x: Tensor, residual: Tensor, gain: Tensor | None, eps: float, plus_one: bool, layers: list[Any], activation: str
) -> Tensor | None:
    """`residual_gated_mlp` for any library's RMS norm. `layers` are the gate, up and down projections."""
    weights = _kernel_weights(x, layers)
    if weights is None or weights[2].shape[0] != x.shape[-1]:
        return None
    return _GatedMLP.apply(x, residual, gain, *weights, (eps, "silu", False, 1, plus_one), activation)


def _kernel_weights(x: Tensor, layers: list[Any]) -> list[Tensor] | None:
    """`matmul_weights`, if the kernels take them. That casts them under autocast, so `x` is checked first."""
    if not (torch.is_grad_enabled() and hardware.uses_kernels(x) and x.ndim > 0 and x.numel() > 0):
        return None
    if not (x.shape[-1] <= WIDEST_INPUT and matmul_dtype(x) == torch.bfloat16 and _runs_gluon(x.device)):
        return None
    weights = matmul_weights(x, layers)
    if weights is None:
        return None
    gate, up, down = weights
    width, depth = gate.shape
    fits = up.shape == gate.shape and down.shape[1] == width and x.shape[-1] == depth and min(down.shape) > 0
    is_aligned = width % 8 == depth % 8 == down.shape[0] % 8 == 0  # TMA needs rows of 16 bytes
    return weights if fits and is_aligned and gate.device == up.device == down.device == x.device else None


@constant_when_compiled
def _runs_gluon(device: torch.device) -> bool:
    from fla.kernels.common.triton_internals import has_gluon

    return hardware.gpu(device).gluon and has_gluon()


class _GatedMLP(torch.autograd.Function):
    """With a `residual`, it also takes the sum, its norm and the skip connection. The product is not stored."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        gain: Tensor | None,
        gate_weight: Tensor,
        up_weight: Tensor,
        down_weight: Tensor,
        norm_options: Any,
        activation: str,
    ) -> Tensor:
        ctx.norm_options, ctx.activation = norm_options, activation
        y = x
        if residual is not None:
            y, x = _norm.FORWARD(x, residual, None, gain, None, *ctx.norm_options, residual.dtype)
        gate, up, product = _FORWARD(cast(y, gate_weight.dtype), gate_weight, up_weight, activation)
        ctx.save_for_backward(x, gain, gate_weight, up_weight, down_weight, gate, up)
        # Autograd refuses in-place changes to the output of a custom function if that is a view.
        output = F.linear(product, down_weight)
        return output.detach() if residual is None else x + output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, gate_weight, up_weight, down_weight, gate, up = ctx.saved_tensors
        needs_x, _residual, _gain, needs_gate, needs_up, needs_down, *_ = ctx.needs_input_grad
        rows = cast(d_output, gate.dtype).reshape(-1, down_weight.shape[0])
        joined, product = _BACKWARD(x, rows, down_weight, gate, up, ctx.activation, needs_down)
        d_down = rows.T @ product if needs_down else None
        del product
        dx = d_gain = d_gate = d_up = None
        if needs_x or ctx.norm_options is not None:
            by_gate, by_up = joined.chunk(2, 1)
            dx = TWO_MATMULS(by_gate, gate_weight, by_up, up_weight).view(x.shape)
        if ctx.norm_options is not None:
            wider = None if x.dtype == gate.dtype else x.dtype
            dx, d_wider, _, d_gain, _, x = _norm.BACKWARD(
                x, None, dx, d_output, gain, None, *ctx.norm_options, wider, needs_gate or needs_up
            )
            dx = dx if wider is None else d_wider
        if needs_gate or needs_up:
            d_gate, d_up = (joined.T @ x.reshape(-1, x.shape[-1])).chunk(2)
        d_residual = None if ctx.norm_options is None else dx
        return dx, d_residual, None if gain is None else d_gain, d_gate, d_up, d_down, None, None


def _allocate_outputs(x: Tensor, gate_weight: Tensor, up_weight: Tensor, kind: str) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*x.shape[:-1], gate_weight.shape[0])
    return x.new_empty(shape), x.new_empty(shape), x.new_empty(shape)


def _allocate_gradients(
    x: Tensor, dy: Tensor, weight: Tensor, gate: Tensor, up: Tensor, kind: str, again: bool
) -> tuple[Tensor, Tensor | None]:
    """Those of the gate and of the up projection side by side, and with `again` the product.

    `x` is not read. It ties the op to the MLP's input, so that a second derivative is refused.
    """
    rows, width = dy.shape[0], gate.shape[-1]
    return gate.new_empty(rows, 2 * width), gate.new_empty(rows, width) if again else None


_FORWARD = KernelOp("gated_matmul_forward", "nn.gated_matmul:forward", _allocate_outputs, replay=True)
_BACKWARD = KernelOp("gated_matmul_backward", "nn.gated_matmul:backward", _allocate_gradients, replay=True)
