"""Mamba-3: Improved Sequence Modeling using State Space Principles (Lahoti et al., 2026)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from fla.layers.base.mixer import Mixer, whole_size
from fla.layers.mamba import check_steps
from fla.layers.mamba2 import count_heads
from fla.modules import init
from fla.modules.activations import swiglu
from fla.modules.layernorm_gated import RMSNormGated
from fla.modules.norm import RMSNorm
from fla.ops.core.mamba3_scan import MAMBA3
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["Mamba3"]


class Mamba3(Mixer):
    """Mamba-2 with trapezoidal steps, a state that rotates by data-dependent angles, and no convolution.

    `allocate_inference_cache` describes the state.

    Args:
        hidden_size: Channels of the input and the output.
        state_size: States of each inner channel, an even number.
        expand: The layer has `expand * hidden_size` inner channels.
        head_dim: Inner channels of one head.
        n_groups: Groups of heads that share the projections to B and C.
        rope_fraction: Share of the states that rotate: 0.5 or 1.
        dt_min: Initial step sizes are log-uniform from here.
        dt_max: They are log-uniform up to here.
        dt_init_floor: Lower bound of the initial step sizes.
        A_floor: Lower bound of the decay rates.
        is_outproj_norm: Whether each head's output passes an RMS norm before its gate.
        is_mimo: Whether each token writes and reads the state `mimo_rank` times.
        mimo_rank: That number.
        chunk_size: Has no effect.
        use_bias: Whether the input and output projections have a bias.
        norm_eps: Epsilon of all norms.
        layer_idx: Index of the layer's entry in a cache.
        device: Device of the parameters.
        dtype: Their dtype.
    """

    no_weight_decay = ("D", "dt_bias")
    forward_order = "hidden_states attention_mask past_key_values use_cache output_attentions cu_seqlens"

    def __init__(
        self,
        hidden_size: int = 2048,
        state_size: int = 128,
        expand: float = 2,
        head_dim: int = 64,
        n_groups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        chunk_size: int = 64,
        use_bias: bool = False,
        norm_eps: float = 1e-5,
        layer_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(layer_idx)
        inner, heads = count_heads(hidden_size, expand, head_dim, n_groups, state_size)
        if rope_fraction not in (0.5, 1):
            raise ValueError(f"`rope_fraction` must be 0.5 or 1, got {rope_fraction}")
        check_steps(dt_min, dt_max)
        whole_size("`state_size` / 2", state_size / 2)
        self.hidden_size, self.num_heads, self.head_dim, self.n_groups = hidden_size, heads, head_dim, n_groups
        self.state_size, self.A_floor, self.dt_range = state_size, A_floor, (dt_min, dt_max, dt_init_floor)
        self.is_outproj_norm, self.is_mimo = is_outproj_norm, is_mimo
        self.mimo_rank = rank = whole_size("`mimo_rank`", mimo_rank) if is_mimo else 1
        key_dim, self.num_angles = rank * n_groups * state_size, int(state_size * rope_fraction) // 2
        # The outputs of `in_proj`: the gate, u, B, C, dt, the decay rate, the trapezoid's share and the angles.
        self.widths = [inner, inner, key_dim, key_dim, heads, heads, heads, self.num_angles]

        self.in_proj = nn.Linear(hidden_size, sum(self.widths), bias=use_bias)
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.D = nn.Parameter(torch.empty(heads))
        self.B_bias = nn.Parameter(torch.empty(heads, rank, state_size))
        self.C_bias = nn.Parameter(torch.empty(heads, rank, state_size))
        self.B_norm = RMSNorm(state_size, eps=norm_eps)
        self.C_norm = RMSNorm(state_size, eps=norm_eps)
        if is_mimo:
            self.mimo_x = nn.Parameter(torch.empty(heads, rank, head_dim))
            self.mimo_z = nn.Parameter(torch.empty(heads, rank, head_dim))
            self.mimo_o = nn.Parameter(torch.empty(heads, rank, head_dim))
        if is_outproj_norm:
            self.norm = RMSNormGated(inner, norm_eps, head_dim, norm_before_gate=True)
        self.out_proj = nn.Linear(inner, hidden_size, bias=use_bias)
        self.reset_parameters()
        self.to(device=device, dtype=dtype)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        init.step_bias(self.dt_bias, *self.dt_range)
        for name, parameter in self.named_parameters(recurse=False):
            if name != "dt_bias":
                init.fill(parameter, 1 / self.mimo_rank if name in ("mimo_x", "mimo_o") else 1)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int | None = None, device: Device = None, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, ...]:
        """Returns the `recurrent_state` of empty sequences: the angles, the state, the last key and the last input."""
        like, leading = self.B_norm.weight.to(device=device, dtype=dtype), (batch_size, self.num_heads)  # type: ignore[union-attr, arg-type]
        return (
            widen(like).new_zeros(*leading, self.num_angles),
            widen(like).new_zeros(*leading, self.head_dim, self.state_size),
            like.new_zeros(batch_size, self.mimo_rank, self.num_heads, self.state_size),
            like.new_zeros(*leading, self.head_dim),
        )

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        z, u, k, q, delta, rate, share, turn = self.in_proj(x).split(self.widths, -1)
        z, u = (t.unflatten(-1, (self.num_heads, self.head_dim)) for t in (z, u))
        q, k = self._heads(q, self.C_norm, self.C_bias), self._heads(k, self.B_norm, self.B_bias)
        step, share = F.softplus(widen(delta) + self.dt_bias), widen(share).sigmoid()
        g = -step * F.softplus(widen(rate)).clamp_min(self.A_floor)
        turn = math.pi * step[..., None] * widen(turn).tanh()[:, :, None]
        spread = self.mimo_x.flatten(1) if self.is_mimo else None
        y = state.recur(MAMBA3, u, q, k, turn, g, (1 - share) * step, share * step, spread=spread)
        z, v = z[..., None, :], u[..., None, :]
        if self.is_mimo:
            z, v = z * self.mimo_z, v * self.mimo_x
        y, z = (t.transpose(2, 3).flatten(-2) for t in (y + self.D[:, None, None] * v, z))  # [B, T, ranks, inner]
        y = self.norm(y, z) if self.is_outproj_norm else swiglu(z, y)
        y = (y * self.mimo_o.transpose(0, 1).flatten(1)).sum(2) if self.is_mimo else y.squeeze(2)
        return self.out_proj(y.to(u.dtype))

    def _heads(self, x: Tensor, norm: nn.Module, bias: Tensor) -> Tensor:
        """Normalises B or C, and adds each head's bias. Returns [B, T, heads, ranks, state_size]."""
        x = norm(widen(x).unflatten(-1, (self.mimo_rank, self.n_groups, self.state_size))).transpose(2, 3)
        return (x[:, :, :, None] + bias.unflatten(0, (self.n_groups, -1))).flatten(2, 3)
