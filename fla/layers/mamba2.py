"""Mamba-2. Transformers are SSMs (Dao and Gu, 2024)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.linear import (
    check_choice,
)
from fla.layers.base.mixer import whole_size
from fla.layers.base.plan import TensorParallelPlan
from fla.layers.mamba import ConvolvingMixer, check_steps
from fla.modules import init
from fla.modules.activations import swiglu
from fla.modules.convolution import ShortConvolution
from fla.modules.layernorm_gated import RMSNormGated
from fla.ops.simple_gla import SIMPLE_GLA
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["Mamba2"]


class Mamba2(ConvolvingMixer):
    """Linear attention with one decay for each head, whose queries (C) and keys (B) are shared by groups of heads.

        S <- exp(dt A) S + dt u B^T;    y = S C + D u

    The state is float32 [N, H, head_dim, state_size]. `ConvolvingMixer` and `LinearMixer` describe the shared
    arguments.

    Args:
        num_heads: Must be None or `expand * hidden_size / head_dim`.
        expand: The layer has `expand * hidden_size` inner channels.
        n_groups: Groups of heads.
        conv_init: Bound of the convolution's uniform initial weights, or None for the default.
        A_init_range: Range of the uniform initial decay rates.
        D_has_hdim: Whether D has a value for each channel, rather than for each head.
        rmsnorm: Whether the output passes an RMS norm over each group.
        norm_before_gate: Whether that norm comes before the gate.
        dt_limit: Range to which dt is clamped.
        chunk_size: Has no effect.
        in_proj_scales: Five constant factors on the outputs of `in_proj`: the gate, u, B, C and dt.
    """

    levels: ClassVar[int] = 0  # further outputs of `in_proj` for each head, which go to `scan`
    context_parallel = True

    def __init__(
        self,
        num_heads: int | None = None,
        head_dim: int = 64,
        hidden_size: int = 2048,
        state_size: int = 128,
        expand: float = 2,
        n_groups: int = 1,
        conv_kernel: int = 4,
        conv_init: float | None = None,
        use_conv_bias: bool = True,
        hidden_act: str = "silu",
        A_init_range: Sequence[float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: Sequence[float] = (0.0, math.inf),
        use_bias: bool = False,
        norm_eps: float = 1e-5,
        chunk_size: int = 256,
        layer_idx: int | None = None,
        backend: str = "cuda",
        *,
        in_proj_scales: Sequence[float] | None = None,
    ) -> None:
        super().__init__(hidden_size, layer_idx)
        inner, heads = count_heads(hidden_size, expand, head_dim, n_groups, state_size)
        if num_heads not in (None, heads):
            raise ValueError(f"`num_heads` must be `expand` * `hidden_size` / `head_dim` = {heads}, got {num_heads}")
        for name, limits in (("A_init_range", A_init_range), ("dt_limit", dt_limit)):
            if not (isinstance(limits, tuple | list) and len(limits) == 2 and 0 <= limits[0] <= limits[1]):
                raise ValueError(f"`{name}` must be a pair with 0 <= low <= high, got {limits!r}")
        if in_proj_scales is not None and len(in_proj_scales) != 5:
            raise ValueError(f"`in_proj_scales` must have five factors, got {in_proj_scales!r}")
        check_steps(dt_min, dt_max)
        self.in_proj_scales = None if in_proj_scales is None else tuple(in_proj_scales)
        self.intermediate_size, self.num_heads, self.head_dim, self.n_groups = inner, heads, head_dim, n_groups
        self.dt_min, self.dt_max, self.dt_init_floor, self.dt_limit = dt_min, dt_max, dt_init_floor, tuple(dt_limit)
        self.expand, self.A_init_range, self.D_has_hdim = expand, A_init_range, D_has_hdim
        self.rmsnorm, self.norm_before_gate, self.norm_eps = rmsnorm, norm_before_gate, norm_eps
        self.conv_init, self.use_conv_bias, self.use_bias = conv_init, use_conv_bias, use_bias
        self.chunk_size, self.backend = chunk_size, backend
        self.hidden_act = check_choice("hidden_act", hidden_act, self.activations)
        self.state_size = whole_size("`state_size`", state_size)
        self.conv_kernel = whole_size("`conv_kernel`", conv_kernel)

        conv_dim = inner + 2 * n_groups * state_size
        self.conv1d = ShortConvolution(conv_dim, self.conv_kernel, use_conv_bias, self.conv_activation)
        self.in_proj = nn.Linear(hidden_size, sum(self.widths), bias=use_bias)
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.A_log = nn.Parameter(torch.empty(heads))
        self.D = nn.Parameter(torch.empty(inner if D_has_hdim else heads))
        if self.levels:
            self.L = nn.Parameter(torch.empty(heads, self.levels))
        if rmsnorm:
            self.norm = RMSNormGated(inner, norm_eps, inner // n_groups, norm_before_gate)
        self.out_proj = nn.Linear(inner, hidden_size, bias=use_bias)
        if conv_init is not None:
            init.starts_as(self.conv1d, weight=partial(init.uniform, bound=conv_init))
        self.reset_parameters()

    @property
    def widths(self) -> list[int]:
        """Widths of the outputs of `in_proj`: the gate, the convolution's input (u, B and C), dt and the levels."""
        conv_dim = self.intermediate_size + 2 * self.n_groups * self.state_size
        return [self.intermediate_size, conv_dim, self.num_heads, self.levels * self.num_heads]

    def reset_parameters(self) -> None:
        init.decay_rate(self.A_log, *self.A_init_range)
        init.step_bias(self.dt_bias, self.dt_min, self.dt_max, self.dt_init_floor)
        init.fill(self.D, 1)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        z, w, delta, levels = self.in_proj(x).split(self.widths, -1)
        convolved = [self.intermediate_size, *[self.n_groups * self.state_size] * 2]
        if self.in_proj_scales is not None:
            parts = zip((z, *w.split(convolved, -1), delta), self.in_proj_scales, strict=True)
            z, *inputs, delta = (part * scale for part, scale in parts)
            w = torch.cat(inputs, -1)
        u, k, q = self.convolve(w, state).split(convolved, -1)
        u = u.unflatten(-1, (self.num_heads, self.head_dim))
        q, k = (t.unflatten(-1, (self.n_groups, self.state_size)) for t in (q, k))
        step = F.softplus(widen(delta) + self.dt_bias)
        if self.dt_limit != (0, math.inf):
            step = step.clamp(*self.dt_limit)
        y = self.scan(state, q, k, (step[..., None] * u).to(u.dtype), -step * widen(self.A_log).exp(), levels)
        y = y.addcmul(self.D.view(self.num_heads, -1).to(u.dtype), u).flatten(-2)
        return self.out_proj(self.norm(y, z) if self.rmsnorm else swiglu(z, y))

    def scan(self, state: MixerState, q: Tensor, k: Tensor, v: Tensor, g: Tensor, levels: Tensor) -> Tensor:
        return state.recur(SIMPLE_GLA, q, k, v, g=g, scale=1.0, state_v_first=True)

    def tp_plan(self) -> TensorParallelPlan | None:
        inner, key_dim = self.intermediate_size, self.n_groups * self.state_size
        plan = TensorParallelPlan(
            counts=["num_heads", "intermediate_size"],
            by_head=["dt_bias", "A_log", "D"],
            output="out_proj",
            packed={"in_proj": [inner, inner, key_dim, key_dim, self.num_heads], "conv1d": [inner, key_dim, key_dim]},
        )
        if self.n_groups > 1:
            return plan.extended(counts=["n_groups"], by_head=["norm"])
        return replace(plan, whole_in_packed={"in_proj": [2, 3], "conv1d": [1, 2]}, norms_over_heads=["norm"])


def count_heads(hidden_size: int, expand: float, head_dim: int, n_groups: int, state_size: int) -> tuple[int, int]:
    """Checks the sizes, and returns the numbers of inner channels and of heads."""
    inner = int(expand * hidden_size)
    heads = whole_size("`expand` * `hidden_size` / `head_dim`", inner / whole_size("`head_dim`", head_dim))
    whole_size("the number of heads / `n_groups`", heads / whole_size("`n_groups`", n_groups))
    whole_size("`state_size`", state_size)
    return inner, heads
