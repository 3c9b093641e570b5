"""The feed-forward module of Falcon-H1."""

from typing import Any

from torch import Tensor

from fla.modules.mlp import GatedMLP

__all__ = ["ScaledGatedMLP"]


class ScaledGatedMLP(GatedMLP):
    """A `GatedMLP` that multiplies its gate's input by `gate_scale`, and its output by `output_scale`."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        gate_scale: float = 1.0,
        output_scale: float = 1.0,
        fuse_swiglu: bool = True,
    ) -> None:
        super().__init__(hidden_size, intermediate_size=intermediate_size, fuse_swiglu=fuse_swiglu)
        self.gate_scale, self.output_scale = gate_scale, output_scale

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        return self._down(self.gate_proj(x) * self.gate_scale, self.up_proj(x)) * self.output_scale
