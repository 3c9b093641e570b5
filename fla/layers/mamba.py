"""Mamba: Linear-Time Sequence Modeling with Selective State Spaces (Gu and Dao, 2023)."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.linear import (
    LinearMixer,
    check_choice,
    constant,
)
from fla.layers.base.mixer import whole_size
from fla.layers.base.plan import TensorParallelPlan
from fla.modules import init
from fla.modules.activations import swiglu
from fla.modules.convolution import ShortConvolution
from fla.ops.mamba import MAMBA
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["Mamba"]


class ConvolvingMixer(LinearMixer):
    """Base of Mamba and Mamba-2, whose input passes one convolution before the state-space scan.

    Args:
        state_size: States of each inner channel.
        conv_kernel: Kernel size of the convolution.
        use_conv_bias: Whether it has a bias.
        hidden_act: Activation after it.
        use_bias: Whether the input and output projections have a bias.
        dt_min: Initial step sizes are log-uniform from here.
        dt_max: They are log-uniform up to here.
        dt_init_floor: Lower bound of the initial step sizes.
        backend: Has no effect.
    """

    no_weight_decay = ("A_log", "D", "dt_bias", "L")
    hidden_act: str
    conv1d: ShortConvolution

    @property
    def conv_activation(self) -> str | None:
        """The convolution's kernel applies SiLU itself, but no other activation."""
        return "silu" if self.hidden_act in ("silu", "swish") else None

    def convolve(self, x: Tensor, state: MixerState) -> Tensor:
        x = state.conv(self.conv1d, x, alone=True)
        return x if self.hidden_act in ("silu", "swish") else self.activations[self.hidden_act](x)


class Mamba(ConvolvingMixer):
    """A selective state-space layer: each inner channel has `state_size` states, each with a decay of its own.

        h <- exp(dt A) h + dt B u;    y = C h + D u

    The step size dt, B and C depend on the token. The state is float32 [N, intermediate_size, state_size].
    `ConvolvingMixer` and `LinearMixer` describe the shared arguments.

    Args:
        intermediate_size: Inner channels.
        dt_rank: Rank of the projection to dt. "auto" is `hidden_size / 16`, rounded up.
        dt_init: How that projection's weight starts: "random" or "constant".
        dt_scale: Multiplies that initial weight.
    """

    context_parallel = True

    def __init__(
        self,
        hidden_size: int = 2048,
        state_size: int = 16,
        conv_kernel: int = 4,
        use_conv_bias: bool = True,
        intermediate_size: int = 2048,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        use_bias: bool = False,
        hidden_act: str = "silu",
        layer_idx: int | None = None,
        backend: str = "cuda",
    ) -> None:
        super().__init__(hidden_size, layer_idx)
        check_steps(dt_min, dt_max)
        self.dt_min, self.dt_max, self.dt_init_floor, self.dt_scale = dt_min, dt_max, dt_init_floor, dt_scale
        self.use_conv_bias, self.use_bias, self.backend = use_conv_bias, use_bias, backend
        self.dt_init = check_choice("dt_init", dt_init, ("random", "constant"))
        self.hidden_act = check_choice("hidden_act", hidden_act, self.activations)
        self.intermediate_size = whole_size("`intermediate_size`", intermediate_size)
        self.state_size = whole_size("`state_size`", state_size)
        self.conv_kernel = whole_size("`conv_kernel`", conv_kernel)
        self.dt_rank = step_rank("dt_rank", dt_rank, hidden_size)

        self.conv1d = ShortConvolution(intermediate_size, self.conv_kernel, use_conv_bias, self.conv_activation)
        self.in_proj = nn.Linear(hidden_size, 2 * intermediate_size, bias=use_bias)
        self.x_proj = nn.Linear(intermediate_size, self.dt_rank + 2 * state_size, bias=False)
        self.dt_proj = nn.Linear(self.dt_rank, intermediate_size)
        self.A_log = nn.Parameter(torch.empty(intermediate_size, state_size))
        self.D = nn.Parameter(torch.empty(intermediate_size))
        self.out_proj = nn.Linear(intermediate_size, hidden_size, bias=use_bias)

        taps, size = partial(init.uniform, bound=conv_kernel**-0.5), dt_scale / math.sqrt(self.dt_rank)
        init.starts_as(self.conv1d, weight=taps, bias=taps)
        init.starts_as(
            self.dt_proj,
            weight=partial(init.uniform, bound=size) if dt_init == "random" else constant(size),
            bias=partial(init.step_bias, low=dt_min, high=dt_max, floor=dt_init_floor),
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        count_decays(self.A_log)
        init.fill(self.D, 1)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        u, z = self.in_proj(x).chunk(2, -1)
        u = self.convolve(u, state)
        delta, B, C = self.x_proj(u).split([self.dt_rank, self.state_size, self.state_size], -1)
        step = F.softplus(widen(self.dt_proj(delta)))
        y = state.recur(MAMBA, u, step, A=-widen(self.A_log).exp(), B=B, C=C, D=self.D)
        gated = swiglu(z, y) if self.hidden_act in ("silu", "swish") else y * self.activations[self.hidden_act](z)
        return self.out_proj(gated)

    def tp_plan(self) -> TensorParallelPlan:
        return TensorParallelPlan(
            counts=["intermediate_size"],
            by_head=["conv1d", "dt_proj", "A_log", "D"],
            output="out_proj",
            packed={"in_proj": [self.intermediate_size] * 2},
            summed=["x_proj"],
        )


def check_steps(dt_min: float, dt_max: float) -> None:
    if not 0 < dt_min <= dt_max:
        raise ValueError(f"the initial steps need 0 < `dt_min` <= `dt_max`, got {dt_min} and {dt_max}")


def count_decays(a_log: Tensor) -> None:
    """Sets the decay rates to 1, 2, 3, ... along the last axis."""
    init.fill(a_log, torch.arange(1, a_log.shape[-1] + 1, dtype=torch.float32, device="cpu").log())


def rank_or_auto(name: str, rank: int | str, auto: int) -> int:
    if rank != "auto" and not isinstance(rank, int | float):
        raise ValueError(f"`{name}` must be a number or 'auto', got {rank!r}")
    return auto if isinstance(rank, str) else whole_size(f"`{name}`", rank)


def step_rank(name: str, rank: int | str, hidden_size: int) -> int:
    return rank_or_auto(name, rank, math.ceil(hidden_size / 16))
