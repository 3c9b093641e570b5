"""Mamba-2. Transformers are SSMs (Dao and Gu, 2024)."""

import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.mixer import whole_size
from fla.layers.mamba import ConvolvingMixer
from fla.modules import init
from fla.modules.activations import swiglu
from fla.modules.layernorm_gated import RMSNormGated
from fla.ops.simple_gla import SIMPLE_GLA
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["Mamba2"]


class Mamba2(ConvolvingMixer):
    """Linear attention with one decay for each head, whose queries and keys are shared within `n_groups` groups.

    No result depends on `chunk_size`. The recurrent state is float32 [N, heads, head_dim, state_size].
    """

    levels: ClassVar[int] = 0  # further outputs of `in_proj` for each head, which go to `scan`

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
    ) -> None:
        super().__init__(locals())
        inner, heads = count_heads(hidden_size, expand, head_dim, n_groups, state_size)
        if num_heads not in (None, heads):
            raise ValueError(f"`num_heads` must be `expand` * `hidden_size` / `head_dim` = {heads}, got {num_heads}")
        for name, bounds in (("A_init_range", A_init_range), ("dt_limit", dt_limit)):
            if not (isinstance(bounds, tuple | list) and len(bounds) == 2 and 0 <= bounds[0] <= bounds[1]):
                raise ValueError(f"`{name}` must be a pair with 0 <= low <= high, got {bounds!r}")
        conv_dim = inner + 2 * n_groups * state_size
        self.intermediate_size, self.num_heads, self.dt_limit = inner, heads, tuple(dt_limit)
        self.widths = [inner, conv_dim, heads, self.levels * heads]

        self.add_convolution(conv_dim)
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

    def reset_parameters(self) -> None:
        init.decay_rate(self.A_log, *self.A_init_range)
        init.step_bias(self.dt_bias, self.dt_min, self.dt_max, self.dt_init_floor)
        init.fill(self.D, 1)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        z, w, delta, levels = self.in_proj(x).split(self.widths, -1)
        u, k, q = self.convolve(w, state).split([self.intermediate_size, *[self.n_groups * self.state_size] * 2], -1)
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


def count_heads(hidden_size: int, expand: float, head_dim: int, n_groups: int, state_size: int) -> tuple[int, int]:
    """The inner width and its heads."""
    inner = int(expand * hidden_size)
    heads = whole_size("`expand` * `hidden_size` / `head_dim`", inner / whole_size("`head_dim`", head_dim))
    whole_size("the number of heads / `n_groups`", heads / whole_size("`n_groups`", n_groups))
    whole_size("`state_size`", state_size)
    return inner, heads
