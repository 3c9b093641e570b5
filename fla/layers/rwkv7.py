"""RWKV-7 "Goose" with Expressive Dynamic State Evolution (Peng et al., 2025)."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.linear import LinearMixer, constant
from fla.layers.base.mixer import whole_size
from fla.layers.base.rwkv import SHIFT, FeedForward, LoRA
from fla.modules import init
from fla.modules.l2norm import l2norm
from fla.modules.norm import GroupNorm
from fla.ops.rwkv7 import RWKV7
from fla.state.protocol import MixerState
from fla.utils.checks import check_tensor
from fla.utils.precision import widen

__all__ = ["RWKV7Attention", "RWKV7FeedForward"]


class RWKV7Attention(LinearMixer):
    """RWKV-7's time mixing: a delta rule with a decay and a learning rate for each key channel.

    Later layers blend the first layer's values into their own. So a call's fourth result is `v_first`
    [B, T, value_dim], which later layers must be given. The state is float32 [N, H, K, V]. `LinearMixer` describes the
    shared arguments.

    Args:
        num_heads: Used only if `head_dim` is None.
        decay_low_rank_dim: Rank of the map to the decay. All ranks default to a multiple of sqrt(hidden_size).
        a_low_rank_dim: Rank of the map to the learning rate.
        v_low_rank_dim: Rank of the map to the share of `v_first`.
        fuse_norm: Whether the erased key is normalised with an epsilon under the root.
        value_dim: Channels of all values, a multiple of `hidden_size`, which is the default.
        num_hidden_layers: Depth of the model, on which the initial values depend.
        first_layer_idx: Index of the layer that supplies `v_first`.
    """

    extra_inputs = ("v_first",)
    extra_outputs = ("v_first",)
    forward_order = "hidden_states attention_mask past_key_values use_cache output_attentions v_first cu_seqlens"
    context_parallel = True

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        head_dim: int | None = 64,
        num_heads: int | None = None,
        decay_low_rank_dim: int | None = None,
        gate_low_rank_dim: int | None = None,
        a_low_rank_dim: int | None = None,
        v_low_rank_dim: int | None = None,
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        layer_idx: int | None = None,
        fuse_norm: bool = False,
        value_dim: int | None = None,
        num_hidden_layers: int | None = None,
        *,
        first_layer_idx: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(hidden_size, layer_idx, mode, kwargs)
        self.decay_low_rank_dim = decay_low_rank_dim and whole_size("`decay_low_rank_dim`", decay_low_rank_dim)
        self.gate_low_rank_dim = gate_low_rank_dim and whole_size("`gate_low_rank_dim`", gate_low_rank_dim)
        self.a_low_rank_dim = a_low_rank_dim and whole_size("`a_low_rank_dim`", a_low_rank_dim)
        self.v_low_rank_dim = v_low_rank_dim and whole_size("`v_low_rank_dim`", v_low_rank_dim)
        self.elementwise_affine, self.norm_eps, self.fuse_norm = elementwise_affine, norm_eps, fuse_norm
        self.first_layer_idx = first_layer_idx
        self.num_heads = heads = count_heads(hidden_size, head_dim, num_heads)
        self.head_dim, self.value_dim = hidden_size // heads, hidden_size if value_dim is None else value_dim
        whole_size("`value_dim` / `hidden_size`", self.value_dim / hidden_size)
        self.is_first, index = layer_idx == first_layer_idx, layer_idx or 0
        self.num_hidden_layers = depth = num_hidden_layers or index + 1

        def lora(outputs: int, rank: int | None, factor: float, **options: Any) -> LoRA:
            return LoRA(hidden_size, outputs, rank or 32 * max(1, round(factor * hidden_size**0.5 / 32)), **options)

        # Each projection's share of the previous token.
        self.x_r = nn.Parameter(torch.empty(1, 1, hidden_size))
        self.x_w = nn.Parameter(torch.empty(1, 1, hidden_size))
        self.x_k = nn.Parameter(torch.empty(1, 1, hidden_size))
        self.x_v = nn.Parameter(torch.empty(1, 1, hidden_size))
        self.x_a = nn.Parameter(torch.empty(1, 1, hidden_size))
        self.x_g = nn.Parameter(torch.empty(1, 1, hidden_size))
        self.k_k = nn.Parameter(torch.empty(hidden_size))
        self.k_a = nn.Parameter(torch.empty(hidden_size))
        self.r_k = nn.Parameter(torch.empty(heads, self.head_dim))
        self.r_proj = _orthogonal(hidden_size, hidden_size)
        self.k_proj = _orthogonal(hidden_size, hidden_size, gain=0.1)
        self.v_proj = _orthogonal(hidden_size, self.value_dim)
        self.o_proj = init.starts_as(nn.Linear(self.value_dim, hidden_size, bias=False), weight=Tensor.zero_)
        self.w_lora = lora(hidden_size, decay_low_rank_dim, 2.5 * self.head_dim / 64)
        if not self.is_first:
            self.v_lora = lora(self.value_dim, v_low_rank_dim, 1.7 * self.head_dim / 64, activation=None)
            self.v_lora.set_bias_value(0.93 - 0.4 * _ramp(self.value_dim))
        self.a_lora = lora(hidden_size, a_low_rank_dim, 2.5 * self.head_dim / 64, activation=None)
        self.g_lora = lora(self.value_dim, gate_low_rank_dim, 5, bias=False, activation="sigmoid")
        self.g_norm = GroupNorm(heads, self.value_dim, elementwise_affine, bias=True, eps=self.head_dim * norm_eps)

        ramp, zigzag = _ramp(hidden_size), (2 * _ramp(self.head_dim) - 1).repeat(heads)
        zigzag = zigzag * zigzag.abs()
        self.w_lora.set_bias_value(-5.5 + 6 * ramp ** (1 + (index / max(depth - 1, 1)) ** 0.3) + 2.5 * zigzag)
        self.a_lora.set_bias_value(-0.39 + 0.3 * zigzag + 0.4 * ramp)
        init.starts_as(self.g_norm, weight=constant(((index + 1) / depth) ** 0.7))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        shallowness = 1 - (self.layer_idx or 0) / self.num_hidden_layers
        for power, mixes in ((0.2, (self.x_r, self.x_g)), (0.7, (self.x_k, self.x_v)), (0.9, (self.x_w, self.x_a))):
            for mix in mixes:
                _start_mix(mix, power * shallowness)
        init.fill(self.k_k, 0.76 - 0.1 * _ramp(self.hidden_size))
        init.fill(self.k_a, 1.02)
        init.fill(self.r_k, -0.04)

    def mix(self, x: Tensor, state: MixerState, v_first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        shift = state.recur(SHIFT, x)
        mixes = (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        x_r, x_w, x_k, x_v, x_a, x_g = (x.addcmul(shift, mix) for mix in mixes)
        r, k, v, rate = self.r_proj(x_r), self.k_proj(x_k), self.v_proj(x_v), self.a_lora(x_a).sigmoid()
        w = -math.exp(-0.5) * widen(self.w_lora(x_w)).sigmoid()
        if self.is_first or (v_first is None and self.layer_idx is None):
            v_first = v
        else:
            check_tensor("v_first", v_first, v.shape, v.device)
            v = v.lerp(v_first.to(v.dtype), self.v_lora(x_v).sigmoid())  # type: ignore[union-attr]
        erased, k = k * self.k_k, k.addcmul(k, (rate - 1) * self.k_a).to(k.dtype)
        r, w, k, v, erased, rate = (t.unflatten(-1, (self.num_heads, -1)) for t in (r, w, k, v, erased, rate))
        erased = (l2norm(erased) if self.fuse_norm else F.normalize(widen(erased), dim=-1)).to(k.dtype)
        o = state.recur(RWKV7, r, w, k, v, -erased, erased * rate, scale=1.0)
        bonus = ((widen(r) * k * self.r_k).sum(-1, keepdim=True) * v).flatten(-2)
        o = (self.g_norm(o.flatten(-2)) + bonus) * self.g_lora(x_g)
        return self.o_proj(o.to(v.dtype)), v_first  # type: ignore[return-value]


class RWKV7FeedForward(FeedForward):
    """RWKV-7's channel mixing: an MLP on a mixture of each token and the one before.

    `hidden_ratio` defaults to 4. `FeedForward` describes the shared arguments.

    Args:
        num_hidden_layers: Depth of the model, on which the initial mixture depends.
    """

    context_parallel = True

    def __init__(
        self,
        hidden_size: int,
        hidden_ratio: float | None = None,
        intermediate_size: int | None = None,
        hidden_act: str = "sqrelu",
        layer_idx: int | None = None,
        num_hidden_layers: int | None = None,
    ) -> None:
        super().__init__(hidden_size, hidden_ratio, intermediate_size, hidden_act, layer_idx, default_ratio=4)
        self.num_hidden_layers = num_hidden_layers
        self.power = (1 - (layer_idx or 0) / (num_hidden_layers or (layer_idx or 0) + 1)) ** 4

        self.value = nn.Linear(self.intermediate_size, self.hidden_size, bias=False)
        self.x_k = nn.Parameter(torch.empty(hidden_size))
        self.key = _orthogonal(hidden_size, self.intermediate_size)
        init.starts_as(self.value, weight=Tensor.zero_)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _start_mix(self.x_k, self.power)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        return self.value(self.act_fn(self.key(x.addcmul(self.shift(x, state), self.x_k))))


def count_heads(hidden_size: int, head_dim: int | None, num_heads: int | None) -> int:
    """Returns the number of heads. `num_heads` is used only if `head_dim` is None."""
    if head_dim is not None:
        return whole_size("`hidden_size` / `head_dim`", hidden_size / whole_size("`head_dim`", head_dim))
    heads = whole_size("without `head_dim`, `num_heads`", num_heads or 0)
    whole_size("`hidden_size` / `num_heads`", hidden_size / heads)
    return heads


def _orthogonal(inputs: int, outputs: int, gain: float = 1) -> nn.Linear:
    return init.starts_as(nn.Linear(inputs, outputs, bias=False), weight=partial(init.orthogonal, gain=gain))


def _ramp(size: int) -> Tensor:
    return torch.linspace(0, 1, size, dtype=torch.float32, device="cpu")


def _start_mix(mix: Tensor, power: float) -> None:
    init.fill(mix, 1 - _ramp(mix.shape[-1] + 1)[:-1] ** power)
