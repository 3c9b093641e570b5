"""Causal softmax attention with rotary positions."""

import math
from typing import Any, Literal

from torch import Tensor, nn

from fla.layers.base.mixer import Mixer, whole_size
from fla.modules.norm import GroupNorm, RMSNorm
from fla.modules.rotary import RotaryEmbedding
from fla.modules.scaled_rotary import ScaledRotaryEmbedding
from fla.state.protocol import MixerState

__all__ = ["Attention"]


class SoftmaxMixer(Mixer):
    """Called alone, it extends any cache that it is given, with or without `use_cache`."""

    def forward(  # type: ignore[override]  # softmax layers take the two switches in the other order
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        output_attentions: bool | None = False,
        use_cache: bool | None = False,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        return super().forward(hidden_states, attention_mask, past_key_values, True, output_attentions, **kwargs)

    def build_heads(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        window_size: int | None = None,
        *,
        head_dim: int | None = None,
        rope_theta: float | None = None,
        norm: Literal["head", "wide"] | None = None,
        norm_eps: float = 1e-5,
        linear: type[nn.Linear] = nn.Linear,
    ) -> None:
        """Checks and keeps the sizes, and makes the four projections, `q_norm` and `k_norm`, and `rotary`.

        A "head" norm has one weight for all heads, a "wide" norm one for each channel. No `rope_theta`, no rotary.
        """
        self.hidden_size, self.qk_norm = hidden_size, norm is not None
        self.num_heads = whole_size("`num_heads`", num_heads)
        self.num_kv_heads = whole_size("`num_kv_heads`", num_heads if num_kv_heads is None else num_kv_heads)
        whole_size("`num_heads` / `num_kv_heads`", num_heads / self.num_kv_heads)
        if head_dim is None:
            head_dim = whole_size("`hidden_size` / `num_heads`", hidden_size / num_heads)
        self.head_dim = whole_size("`head_dim`", head_dim)
        self.window_size = None if window_size is None else whole_size("`window_size`", window_size)
        width, self.kv_dim = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim

        self.q_proj = linear(hidden_size, width, bias=qkv_bias)
        self.k_proj = linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.v_proj = linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.o_proj = linear(width, hidden_size, bias=False)
        self.q_norm: nn.Module | None = None
        self.k_norm: nn.Module | None = None
        if norm == "head":
            self.q_norm, self.k_norm = RMSNorm(self.head_dim, eps=norm_eps), RMSNorm(self.head_dim, eps=norm_eps)
        elif norm == "wide":
            self.q_norm = GroupNorm(self.num_heads, width, eps=norm_eps, is_rms_norm=True)
            self.k_norm = GroupNorm(self.num_kv_heads, self.kv_dim, eps=norm_eps, is_rms_norm=True)
        self.wide_norms = norm == "wide"
        self.rotary = None if rope_theta is None else RotaryEmbedding(self.head_dim, rope_theta)

    def split_heads(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        """[B, T, heads * d] to [B, T, heads, d], through `norm` if there is one."""
        if norm is not None and self.wide_norms:
            x, norm = norm(x), None
        x = x.unflatten(-1, (-1, self.head_dim))
        return x if norm is None else norm(x)

    def project(self, x: Tensor, state: MixerState) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v in heads, normalised and rotated."""
        q, k = self.split_heads(self.q_proj(x), self.q_norm), self.split_heads(self.k_proj(x), self.k_norm)
        if self.rotary is not None:
            q, k = self.rotary.rotate(q, k, state.positions(x))
        return q, k, self.split_heads(self.v_proj(x))


class Attention(SoftmaxMixer):
    """A window of W shows W keys, the current one included. `max_position_embeddings` limits nothing.

    The first `rotary_dim` channels of each head are rotated: all by default, and none with 0.
    `use_output_gate` multiplies the heads by sigmoid(g_proj(x)).
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        window_size: int | None = None,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        layer_idx: int | None = None,
        *,
        head_dim: int | None = None,
        qk_norm_eps: float = 1e-5,
        rotary_dim: int | None = None,
        rope_scaling: dict[str, Any] | None = None,
        use_output_gate: bool = False,
    ) -> None:
        super().__init__(layer_idx)
        self.max_position_embeddings = max_position_embeddings
        sizes = (hidden_size, num_heads, num_kv_heads, qkv_bias, window_size)
        self.build_heads(*sizes, head_dim=head_dim, norm="head" if qk_norm else None, norm_eps=qk_norm_eps)
        if not (0 < rope_theta < math.inf and qk_norm_eps >= 0):
            raise ValueError(f"`rope_theta` and `qk_norm_eps` must be positive, got {rope_theta} and {qk_norm_eps}")
        turned = self.head_dim if rotary_dim is None else rotary_dim
        if not 0 <= turned <= self.head_dim or turned % 2:
            raise ValueError(f"`rotary_dim` must be even and at most the head's {self.head_dim} channels, got {turned}")
        if turned and rope_scaling:
            self.rotary = ScaledRotaryEmbedding(turned, rope_theta, rope_scaling)
        elif turned:
            self.rotary = RotaryEmbedding(turned, rope_theta)
        self.g_proj = nn.Linear(hidden_size, self.o_proj.in_features, bias=False) if use_output_gate else None

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        o = state.attend(*self.project(x, state), self.window_size).flatten(-2)
        return self.o_proj(o if self.g_proj is None else o * self.g_proj(x).sigmoid())
