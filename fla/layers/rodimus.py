"""Rodimus*: Breaking the Accuracy-Efficiency Trade-Off with Efficient Attentions (He et al., 2024)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.attn import Attention
from fla.layers.base.linear import LinearMixer, check_choice, short_conv
from fla.layers.base.mixer import whole_size
from fla.layers.base.plan import TensorParallelPlan
from fla.layers.mamba import rank_or_auto
from fla.modules import init
from fla.modules.activations import swiglu
from fla.modules.norm import RMSNorm
from fla.ops.gla import GLA
from fla.state.eager import EagerState
from fla.state.protocol import MixerState
from fla.state.store import StateStore
from fla.utils.precision import widen

__all__ = ["RodimusAttention", "SlidingWindowSharedKeyAttention"]


class RodimusAttention(LinearMixer):
    """One head of gated linear attention inside a gated MLP, whose gates have a data-dependent temperature.

    The state is float32 [N, 1, about 2 * hidden_size, expand_ratio]. `LinearMixer` describes the shared arguments.

    Args:
        block_type: "rodimus" or "rodimus_plus". Called alone, the second leaves the cache as it is. Its third result
            is then `(cache, states)`, and the attention layer takes `states` as `rodimus_caches`.
        input_gate_low_rank: Rank of the input gate. "auto" is `hidden_size // 64`, but at least 16.
        expand_ratio: Channels of the query and the key.
        k_norm_eps: Smallest length by which the key is divided. Defaults to 1e-12.
        residual_in_fp32: Has no effect.
    """

    def __init__(
        self,
        block_type: str = "rodimus",
        mode: str = "chunk",
        hidden_size: int = 1024,
        input_gate_low_rank: int | str = "auto",
        expand_ratio: int = 64,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = True,
        norm_eps: float = 1e-5,
        k_norm_eps: float | None = None,
        residual_in_fp32: bool = True,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(hidden_size, layer_idx, mode)
        self.block_type = check_choice("block_type", block_type, ("rodimus", "rodimus_plus"))
        self.input_gate_low_rank, self.expand_ratio = input_gate_low_rank, expand_ratio
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.norm_eps, self.residual_in_fp32 = norm_eps, residual_in_fp32
        self.k_norm_eps = 1e-12 if k_norm_eps is None else k_norm_eps
        inner, keys = 8 * math.ceil(hidden_size / 4), whole_size("`expand_ratio`", expand_ratio)
        rank = rank_or_auto("input_gate_low_rank", input_gate_low_rank, max(hidden_size // 64, 16))

        self.residual_weight = nn.Parameter(torch.ones(inner))
        self.gate_proj = nn.Linear(hidden_size, inner, bias=False)
        self.up_proj = nn.Linear(hidden_size, inner, bias=False)
        self.activation_norm = RMSNorm(inner, eps=norm_eps)
        self.down_proj = nn.Linear(inner, hidden_size, bias=False)
        if use_short_conv:
            self.short_conv = short_conv(inner, conv_size, conv_bias)
        self.k_proj = nn.Linear(inner, keys, bias=False)
        self.q_proj = nn.Linear(inner, keys, bias=False)
        self.g_gate_proj = init.starts_as(nn.Linear(inner, keys), bias=init.step_bias)
        self.tau_gate_proj = init.starts_as(nn.Linear(inner, keys), bias=_start_temperature)
        i_gate_down, i_gate_up = nn.Linear(inner, rank, bias=False), nn.Linear(rank, inner)
        self.i_gate_proj = nn.Sequential(i_gate_down, i_gate_up, nn.Sigmoid())
        for gate in (self.g_gate_proj, self.tau_gate_proj, i_gate_down, i_gate_up):
            init.starts_as(gate, weight=init.xavier)

    def reset_parameters(self) -> None:
        init.fill(self.residual_weight, 1)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        u = self.up_proj(x)
        c = state.conv(self.short_conv, u, alone=True) if self.use_short_conv else u
        rate, temperature = F.softplus(widen(self.g_gate_proj(c))), widen(self.tau_gate_proj(c)).sigmoid()
        strength = rate.clamp_min(torch.finfo(rate.dtype).tiny) ** temperature  # at 0 its gradient is infinite
        k = (strength * F.normalize(widen(self.k_proj(c)), dim=-1, eps=self.k_norm_eps)).to(u.dtype)
        inputs = (self.q_proj(c), k, u * self.i_gate_proj(u), -rate * temperature)
        o = state.recur(GLA, *(t[:, :, None] for t in inputs), state_v_first=True).squeeze(2)
        return self.down_proj(
            self.activation_norm(swiglu(self.gate_proj(x), widen(o).addcmul(self.residual_weight, c)))
        )

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = False,
        output_attentions: bool | None = False,
        *,
        state: MixerState | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        cache, hands_over = past_key_values, self.block_type == "rodimus_plus" and state is None
        index: Any = self.layer_idx
        before = cache.layer(index).fork() if hands_over and isinstance(cache, StateStore) else None
        output, _, _ = super().forward(hidden_states, attention_mask, cache, use_cache, state=state, **kwargs)
        if before is None:
            return output, None, (cache, None) if hands_over else cache
        states = tuple(cache[index][key] for key in ("recurrent_state", "conv_state"))
        cache.layer(index).restore(before)
        return output, None, (cache, states)


class SlidingWindowSharedKeyAttention(Attention):
    """Softmax attention whose heads have their own values, but share one key.

    A call may pass `rodimus_caches`, the states that `RodimusAttention` handed over, to store them in the same entry of
    the cache. `SoftmaxMixer` describes the arguments.
    """

    extra_inputs = ("rodimus_caches",)
    context_parallel = False

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        window_size: int | None = 2048,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(
            hidden_size, num_heads, None, qkv_bias, qk_norm, window_size, rope_theta, max_position_embeddings, layer_idx
        )
        self.k_proj = nn.Linear(hidden_size, self.head_dim, bias=qkv_bias)

    def mix(self, x: Tensor, state: MixerState, rodimus_caches: tuple[Any, Any] | None = None) -> Tensor:
        if rodimus_caches is not None:
            assert isinstance(state, EagerState)  # the keyword comes only through `forward`
            recurrent_state, conv_state = rodimus_caches
            state.overwrite(recurrent_state=recurrent_state, conv_state=conv_state)
        return super().mix(x, state)

    def tp_plan(self) -> TensorParallelPlan | None:
        return None


@torch.no_grad()
def _start_temperature(bias: Tensor) -> None:
    bias.copy_(init.draw_uniform(bias, 1 / 16, 0.9).logit())
