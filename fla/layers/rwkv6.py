"""RWKV-6. Eagle and Finch: RWKV with Matrix-Valued States and Dynamic Recurrence (Peng et al., 2024)."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fla.layers.base.linear import LinearMixer, check_choice
from fla.layers.base.mixer import whole_size
from fla.layers.base.rwkv import SHIFT, FeedForward, LoRA
from fla.modules import init
from fla.modules.norm import GroupNorm
from fla.ops.rwkv6 import RWKV6
from fla.state.protocol import MixerState
from fla.utils.precision import widen

if TYPE_CHECKING:  # added at run time by `fla._compat.upstream_names`
    from fla._compat.upstream.lerp import DDLerpLinear, LerpLinear  # noqa: F401

__all__ = ["LoRA", "RWKV6Attention", "RWKV6FeedForward"]


class Lerp(nn.Module):
    """Applies `linear` to a mixture of each token and the one before. With a `width` it learns the weights `mu`."""

    def __init__(self, linear: nn.Module, width: int | None = None) -> None:
        super().__init__()
        self.linear = linear
        if width is not None:
            self.mu = nn.Parameter(torch.zeros(width))

    def reset_parameters(self) -> None:
        if hasattr(self, "mu"):
            init.fill(self.mu, 0)

    def forward(self, x: Tensor, shift: Tensor, mu: Tensor | None = None) -> Tensor:
        return self.linear(x.addcmul(shift, self.mu if mu is None else mu))


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return init.starts_as(nn.Linear(inputs, outputs, bias=False), weight=init.xavier)


class RWKV6Attention(LinearMixer):
    """RWKV-6's time mixing: linear attention with a decay for each key channel, and a bonus for the current token.

    Each projection sees a data-dependent mixture of the token and the one before. The state is float32 [N, H, K, V].
    `LinearMixer` describes the shared arguments.

    Args:
        proj_low_rank_dim: Rank of the maps that predict those mixtures.
        gate_low_rank_dim: Rank of the map to the decay.
        fuse_norm: Has no effect.
    """

    forward_order = "hidden_states attention_mask past_key_values use_cache output_attentions cu_seqlens"

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        expand_k: float = 0.5,
        expand_v: float = 1.0,
        num_heads: int = 4,
        gate_fn: str = "swish",
        proj_low_rank_dim: int = 32,
        gate_low_rank_dim: int = 64,
        fuse_norm: bool = True,
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        layer_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(hidden_size, layer_idx, mode, kwargs)
        self.expand_k, self.expand_v, self.num_heads = expand_k, expand_v, whole_size("`num_heads`", num_heads)
        self.fuse_norm, self.elementwise_affine, self.norm_eps = fuse_norm, elementwise_affine, norm_eps
        self.gate_fn = check_choice("gate_fn", gate_fn, self.activations)
        self.proj_low_rank_dim = whole_size("`proj_low_rank_dim`", proj_low_rank_dim)
        self.gate_low_rank_dim = whole_size("`gate_low_rank_dim`", gate_low_rank_dim)
        self.key_dim, self.value_dim = int(hidden_size * expand_k), int(hidden_size * expand_v)
        self.head_k_dim = whole_size("`hidden_size` * `expand_k` / `num_heads`", self.key_dim / num_heads)
        self.head_v_dim = whole_size("`hidden_size` * `expand_v` / `num_heads`", self.value_dim / num_heads)

        down, up = _linear(hidden_size, 5 * proj_low_rank_dim), _linear(5 * proj_low_rank_dim, hidden_size)
        self.x_proj = nn.Sequential(Lerp(down, hidden_size), nn.Tanh(), up)
        self.x_bias = nn.Parameter(torch.zeros(5, hidden_size))
        self.r_proj = Lerp(_linear(hidden_size, self.key_dim))
        self.w_proj = Lerp(LoRA(hidden_size, self.key_dim, gate_low_rank_dim))
        self.k_proj = Lerp(_linear(hidden_size, self.key_dim))
        self.v_proj = Lerp(_linear(hidden_size, self.value_dim))
        self.g_proj = Lerp(_linear(hidden_size, self.value_dim))
        self.bonus = nn.Parameter(torch.zeros(num_heads, self.head_k_dim))
        self.g_norm = GroupNorm(num_heads, self.value_dim, elementwise_affine, bias=True, eps=norm_eps)
        self.o_proj = _linear(self.value_dim, hidden_size)

    def reset_parameters(self) -> None:
        init.fill(self.x_bias, 0)
        init.fill(self.bonus, 0)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        shift, (down, tanh, up) = state.recur(SHIFT, x), self.x_proj
        codes = tanh(down(x, shift)).unflatten(-1, (5, -1))
        # Each fifth of `up` serves one projection, so it is called with the other four fifths of its input zeroed.
        mus = up(codes.mT.diag_embed().movedim(2, -1).flatten(-2)) + self.x_bias
        projections = (self.r_proj, self.w_proj, self.k_proj, self.v_proj, self.g_proj)
        *inputs, gate = (project(x, shift, mu) for project, mu in zip(projections, mus.unbind(2), strict=True))
        r, w, k, v = (t.unflatten(-1, (self.num_heads, -1)) for t in inputs)
        o = state.recur(RWKV6, r, k, v, -widen(w).exp(), u=self.bonus, scale=1.0)
        return self.o_proj(self.g_norm(o.flatten(-2)) * self.activations[self.gate_fn](gate))


class RWKV6FeedForward(FeedForward):
    """RWKV-6's channel mixing: an MLP with a sigmoid gate, on mixtures of each token and the one before.

    `hidden_ratio` defaults to 3.5. `FeedForward` describes the arguments.
    """

    def __init__(
        self,
        hidden_size: int,
        hidden_ratio: float | None = None,
        intermediate_size: int | None = None,
        hidden_act: str = "sqrelu",
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(hidden_size, hidden_ratio, intermediate_size, hidden_act, layer_idx, default_ratio=3.5)
        self.value = nn.Linear(self.intermediate_size, self.hidden_size, bias=False)
        self.key = Lerp(nn.Linear(hidden_size, self.intermediate_size, bias=False), hidden_size)
        self.receptance = Lerp(nn.Linear(hidden_size, hidden_size, bias=False), hidden_size)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        shift = self.shift(x, state)
        return self.receptance(x, shift).sigmoid() * self.value(self.act_fn(self.key(x, shift)))
