"""The feed-forward half of a block."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla._compat.lazy import lazy_names
from fla.modules.activations import glu, glu_linear, powglu, powglu_linear
from fla.modules.fused_blocks import norm_two_linears
from fla.modules.fused_mlp import gated_mlp, residual_gated_mlp
from fla.utils.modules import is_plain

__all__ = ["GatedMLP", "SwiGLULinear"]
__getattr__ = lazy_names(__name__, "fla.modules.parallel", "SwiGLULinearParallel")


def project_gated(gate: Tensor, up: Tensor, projection: Any, activation: str) -> Tensor:
    """projection(activation(gate) * up), without storing the product where the projection allows it."""
    if torch.is_grad_enabled() and is_plain(projection):
        return glu_linear(gate, up, projection.weight, projection.bias, activation)
    return projection(glu(gate, up, activation))


class SwiGLULinear(nn.Module):
    """The fused end of a `GatedMLP`, as a module that a tensor-parallel plan can name."""

    is_split = False  # then it takes a weight that is a DTensor

    def forward(self, x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Returns silu(`x`) * `y` [..., D] through `weight` [outputs, D] and `bias` [outputs]."""
        return glu_linear(x, y, weight, bias, "silu")


class GatedMLP(nn.Module):
    """Maps x [..., D] to down_proj(silu(gate_proj(x)) * up_proj(x)) [..., D].

    Args:
        hidden_size: D.
        hidden_ratio: Without `intermediate_size`, the inner width is 2/3 of this times D, rounded up to a multiple of
            256. None means 4.
        intermediate_size: The inner width.
        hidden_act: "swish", or "powlu" for `powglu`.
        fuse_swiglu: Whether the backward pass computes the input of `down_proj` again, to save memory.
        powglu_power: The `power` of `powglu`.
    """

    def __init__(
        self,
        hidden_size: int,
        hidden_ratio: float | None = None,
        intermediate_size: int | None = None,
        hidden_act: str = "swish",
        fuse_swiglu: bool = True,
        powglu_power: float = 3.0,
    ) -> None:
        super().__init__()
        if hidden_act not in ("swish", "powlu"):
            raise ValueError(f"`hidden_act` must be 'swish' or 'powlu', got {hidden_act!r}")
        if hidden_ratio is None:
            hidden_ratio = 4
        if intermediate_size is None:
            # Two thirds, so that three matrices hold as many weights as the two of an ungated MLP.
            intermediate_size = 256 * math.ceil(int(hidden_size * hidden_ratio * 2 / 3) / 256)
        self.hidden_size = hidden_size
        self.hidden_ratio = hidden_ratio
        self.intermediate_size = intermediate_size
        self.hidden_act = hidden_act
        self.fuse_swiglu = fuse_swiglu
        self.powglu_power = powglu_power
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)
        self.swiglu_linear = SwiGLULinear()

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        """Returns [..., D] for `x` [..., D]. Blocks pass the mixer's keywords too, none of which affects an MLP."""
        output = gated_mlp(x, self.gate_proj, self.up_proj, self.down_proj, "silu") if self._fuses_whole() else None
        return self._down(self.gate_proj(x), self.up_proj(x)) if output is None else output

    def after_norm(self, norm: nn.Module, x: Tensor, residual: Tensor) -> Tensor | None:
        """s + self(norm(s)) for s = x + residual, without storing norm(s). None where that cannot be done."""
        if self._fuses_whole():
            output = residual_gated_mlp(norm, x, residual, self.gate_proj, self.up_proj, self.down_proj)
            if output is not None:
                return output
        results = norm_two_linears(norm, x, residual, self.gate_proj, self.up_proj)
        if results is None:
            return None
        gate, up, total = results
        return total + self._down(gate, up)

    def _fuses_whole(self) -> bool:
        if not (torch.is_grad_enabled() and self.hidden_act == "swish" and self.fuse_swiglu):
            return False
        return is_plain(self.swiglu_linear, SwiGLULinear) and not self.swiglu_linear.is_split

    def _down(self, gate: Tensor, up: Tensor) -> Tensor:
        down = self.down_proj
        if self.hidden_act == "swish":
            if not self.fuse_swiglu:
                return down(F.silu(gate) * up)
            is_split = type(down) is nn.Linear and getattr(self.swiglu_linear, "is_split", False)
            if is_split or (torch.is_grad_enabled() and is_plain(down)):
                return self.swiglu_linear(gate, up, down.weight, down.bias)
            return down(glu(gate, up, "silu"))
        if self.fuse_swiglu and is_plain(down):
            return powglu_linear(gate, up, down.weight, down.bias, self.powglu_power)
        return down(powglu(gate, up, self.powglu_power))
