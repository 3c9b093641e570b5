"""The norm and the gate in front of a projection: as a part of its kernel, or as a kernel of their own."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla.kernels.common.chain import launch_chained, wait_for_inputs
from fla.kernels.common.launch import power_of_two


class Norm(NamedTuple):
    """What happens to x [tokens, D] on its way into a projection.

    Attributes:
        kind: "rms", "zero_centered" (RMS, times 1 + weight), "layer", or "none" for a gate alone.
        weight: [D], or [group] if all groups share it.
        bias: Like `weight`.
        group: The channels that are normalised together, by default all.
        gate: [tokens, D].
        gating: "silu" or "sigmoid" for a gate after the norm, and "first" for a SiLU gate before it.
    """

    kind: str
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0
    group: int | None = None
    gate: Tensor | None = None
    gating: str = "silu"

    def arguments(self) -> tuple[Any, ...]:
        return self.weight, self.bias, self.gate, 0 if self.gate is None else self.gate.stride(0), float(self.eps)

    def constants(self, width: int) -> dict[str, Any]:
        period = width if self.weight is None else self.weight.numel()
        return {"NORM": self.kind, "GROUP": self.group or width, "PERIOD": period, "GATING": self.gating}


NO_NORM = Norm("none")


@triton.jit
def load_input(x, gate, column, mask, GATING: tl.constexpr):
    """The float32 tile that is normalised. `x` and `gate` point to rows."""
    tile = tl.load(x + column, mask, 0).to(tl.float32)
    if gate is not None and GATING == "first":
        opening = tl.load(gate + column, mask, 0).to(tl.float32)
        tile *= opening * tl.sigmoid(opening)
    return tile


@triton.jit
def load_gain(weight, column, NORM: tl.constexpr, PERIOD: tl.constexpr):
    gain = 1.0
    if weight is not None:
        gain = tl.load(weight + column % PERIOD).to(tl.float32)
        if NORM == "zero_centered":
            gain += 1
    return gain


@triton.jit
def finish_norm(tile, gain, bias, gate, column, mask, PERIOD: tl.constexpr, GATING: tl.constexpr):
    """Applies the weight, the bias and the gate to a normalised tile."""
    tile *= gain
    if bias is not None:
        tile += tl.load(bias + column % PERIOD).to(tl.float32)
    if gate is not None and GATING != "first":
        opening = tl.load(gate + column, mask, 0).to(tl.float32)
        tile *= opening * tl.sigmoid(opening) if GATING == "silu" else tl.sigmoid(opening)
    return tile


@triton.jit
def standardize(tile, mask, eps, GROUP: tl.constexpr, NORM: tl.constexpr):
    """Normalises a tile that is one whole group, with zeros outside `mask`."""
    if NORM == "layer":
        tile = tl.where(mask, tile - tl.sum(tile) / GROUP, 0)
    if NORM != "none":
        tile *= tl.rsqrt(tl.sum(tile * tile) / GROUP + eps)
    return tile


@triton.jit
def normalize_kernel(
    y, x, x_stride, weight, bias, gate, gate_stride, eps, D: tl.constexpr, BLOCK: tl.constexpr, NORM: tl.constexpr,
    GROUP: tl.constexpr, PERIOD: tl.constexpr, GATING: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program takes one group of one token."""
    token = (tl.program_id(0) // (D // GROUP)).to(tl.int64)
    column, mask = tl.program_id(0) % (D // GROUP) * GROUP + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < GROUP
    gain = load_gain(weight, column, NORM, PERIOD)
    if gate is not None:
        gate += token * gate_stride
    wait_for_inputs(CHAINED)
    tile = standardize(load_input(x + token * x_stride, gate, column, mask, GATING), mask, eps, GROUP, NORM)
    tl.store(y + token * D + column, finish_norm(tile, gain, bias, gate, column, mask, PERIOD, GATING), mask)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """Returns `x` [tokens, D] after `norm`."""
    if norm is NO_NORM:
        return x
    (tokens, width), y = x.shape, x.new_empty(x.shape)
    group = math.gcd(width, 1024) if norm.kind == "none" else norm.group or width
    norm, block = norm._replace(group=group), power_of_two(group)
    launch_chained(
        normalize_kernel, tokens * width // group, y, x, x.stride(0), *norm.arguments(), D=width, BLOCK=block,
        **norm.constants(width), num_warps=min(max(block // 256, 1), 8),
    )  # fmt: skip
    return y
