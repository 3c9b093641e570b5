"""Base class of the softmax-attention layers."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.mixer import Mixer, whole_size
from fla.modules.rotary import RotaryEmbedding
from fla.state.protocol import MixerState


class SoftmaxMixer(Mixer):
    """Base of the layers with a KV cache. Called alone, one extends any cache it is given, with or without `use_cache`.

    A subclass creates the projections, and sets `q_norm`, `k_norm` and `rotary` if it has them. These arguments mean
    the same in every layer that takes them.

    Args:
        hidden_size: Channels of the input and the output.
        num_heads: Query heads.
        num_kv_heads: Key and value heads, each shared by a group of query heads. Defaults to `num_heads`.
        head_dim: Channels of one head. Defaults to `hidden_size / num_heads`.
        qkv_bias: Whether the query, key and value projections have a bias.
        qk_norm: Whether each head of the queries and keys passes an RMS norm.
        window_size: Keys that a query sees, its own included. None means all earlier keys.
        rope_theta: Base of the rotary frequencies.
        max_position_embeddings: Has no effect: positions are not limited.
        use_output_gate: Whether the sigmoid of a projection of the input gates the output.
        layer_idx: Index of the layer's entry in a cache.
    """

    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None,
        layer_idx: int | None,
        *,
        head_dim: int | None = None,
        window_size: int | None = None,
        qk_norm: bool = False,
    ) -> None:
        super().__init__(layer_idx)
        self.hidden_size, self.qk_norm = hidden_size, bool(qk_norm)
        self.num_heads = whole_size("`num_heads`", num_heads)
        self.num_kv_heads = whole_size("`num_kv_heads`", num_heads if num_kv_heads is None else num_kv_heads)
        whole_size("`num_heads` / `num_kv_heads`", num_heads / self.num_kv_heads)
        if head_dim is None:
            head_dim = whole_size("`hidden_size` / `num_heads`", hidden_size / num_heads)
        self.head_dim = whole_size("`head_dim`", head_dim)
        self.q_dim, self.kv_dim = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.window_size = None if window_size is None else whole_size("`window_size`", window_size)
        self.q_norm: nn.Module | None = None
        self.k_norm: nn.Module | None = None
        self.rotary: RotaryEmbedding | None = None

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

    def split_heads(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        """Reshapes [B, T, H * head_dim] to [B, T, H, head_dim], and applies `norm` to each head."""
        x = torch.unflatten(x, -1, (-1, self.head_dim))
        return x if norm is None else norm(x)

    def project(self, x: Tensor, state: MixerState) -> tuple[Tensor, Tensor, Tensor]:
        """Returns q, k and v [B, T, heads, head_dim], with q and k normalised and rotated."""
        q, k = self.split_heads(self.q_proj(x), self.q_norm), self.split_heads(self.k_proj(x), self.k_norm)
        if self.rotary is not None:
            q, k = self.rotary.rotate(q, k, state.positions(x))
        return q, k, self.split_heads(self.v_proj(x))


class GroupNormSoftmaxMixer(SoftmaxMixer):
    """Its `q_norm` and `k_norm` are group norms over all heads, so each head has weights of its own."""

    def split_heads(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        return super().split_heads(x if norm is None else norm(x))


def skip_draws(inputs: int, outputs: int, bias: bool) -> None:
    """Draws and drops the weights of a projection that `Attention` has here, which keeps seeded runs reproducible."""
    nn.Linear(inputs, outputs, bias=bias)


def rotary_or_none(head_dim: int, rope_theta: float | None) -> RotaryEmbedding | None:
    """Rotary positions over the whole head, or none without a `rope_theta`."""
    return None if rope_theta is None else RotaryEmbedding(head_dim, rope_theta)
