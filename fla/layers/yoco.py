"""You Only Cache Once: Decoder-Decoder Architectures for Language Models (Sun et al., 2024)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.mixer import Mixer, whole_size
from fla.layers.base.softmax import SoftmaxMixer, skip_draws
from fla.modules.init import starts_as, xavier
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.modules.rotary import RotaryEmbedding, rotate_pairs
from fla.ops.simple_gla import SIMPLE_GLA
from fla.state.batch import Batch, check_mask
from fla.state.eager import EagerState
from fla.state.layer_cache import FLALayer
from fla.state.protocol import MixerState
from fla.utils.checks import check_tensor
from fla.utils.precision import widen

__all__ = ["YOCOCrossAttention", "YOCOGatedRetention", "YOCOSharedKVBuilder"]


class YOCORotaryEmbedding(RotaryEmbedding):
    """Interleaved rotary positions. With `rope_inv_freq="yoco"` the last frequency is 1 / theta exactly."""

    def __init__(self, dim: int, theta: float, rope_inv_freq: str) -> None:
        if rope_inv_freq not in ("fla", "yoco"):
            raise ValueError(f"`rope_inv_freq` must be 'fla' or 'yoco', got {rope_inv_freq!r}")
        super().__init__(dim, theta if rope_inv_freq == "fla" else theta ** (dim / max(dim - 2, 2)), interleaved=True)

    def rotate_one(self, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = self.tables(positions).to(x.dtype).unbind()
        return rotate_pairs(x, cos, sin, interleaved=True)


class YOCOGatedRetention(Mixer):
    """Linear attention with rotary positions and one data-dependent decay for each head. The state is [N, H, V, K].

    Args:
        mode: "chunk" or "fused_recurrent". Both give the same result.
        hidden_size: Channels of the input and the output.
        num_heads: Heads, which share `hidden_size`.
        rope_theta: Base of the rotary frequencies.
        rope_inv_freq: "fla", or "yoco" for frequencies whose last is exactly 1 / `rope_theta`.
        max_position_embeddings: Has no effect: positions are not limited.
        gate_logit_normalizer: Divides the log decay, so larger values forget more slowly.
        norm_eps: Epsilon of the output norm.
        fuse_norm: Has no effect.
        layer_idx: Index of the layer's entry in a cache.
    """

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 2048,
        num_heads: int = 32,
        rope_theta: float = 10000.0,
        rope_inv_freq: str = "fla",
        max_position_embeddings: int | None = None,
        gate_logit_normalizer: float = 16.0,
        norm_eps: float = 1e-6,
        fuse_norm: bool = True,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(layer_idx)
        if mode not in ("chunk", "fused_recurrent"):
            raise ValueError(f"`mode` must be 'chunk' or 'fused_recurrent', got {mode!r}")
        self.hidden_size, self.num_heads, self.gate_logit_normalizer = hidden_size, num_heads, gate_logit_normalizer
        self.head_dim = whole_size("`hidden_size` / `num_heads`", hidden_size / whole_size("`num_heads`", num_heads))

        self.q_proj = starts_as(nn.Linear(hidden_size, hidden_size, bias=False), weight=xavier)
        self.k_proj = starts_as(nn.Linear(hidden_size, hidden_size, bias=False), weight=xavier)
        self.v_proj = starts_as(nn.Linear(hidden_size, hidden_size, bias=False), weight=xavier)
        self.g_proj = starts_as(nn.Linear(hidden_size, hidden_size, bias=False), weight=xavier)
        self.gk_proj = starts_as(nn.Linear(hidden_size, num_heads, bias=False), weight=xavier)
        self.o_norm = FusedRMSNormGated(self.head_dim, elementwise_affine=False, eps=norm_eps)
        self.o_proj = starts_as(nn.Linear(hidden_size, hidden_size, bias=False), weight=partial(xavier, gain=0.5))
        self.rotary = YOCORotaryEmbedding(self.head_dim, rope_theta, rope_inv_freq)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        projections = (self.q_proj, self.k_proj, self.v_proj, self.g_proj)
        q, k, v, gate = (projection(x).unflatten(-1, (-1, self.head_dim)) for projection in projections)
        q, k = self.rotary.rotate(q, k, state.positions(x))
        g = F.logsigmoid(widen(self.gk_proj(x))) / self.gate_logit_normalizer
        return self.o_proj(self.o_norm(state.recur(SIMPLE_GLA, q, k, v, g=g, state_v_first=True), gate).flatten(-2))


class YOCOSharedKVBuilder(SoftmaxMixer):
    """Computes and caches the keys and values that all `YOCOCrossAttention` layers share.

    `SoftmaxMixer` describes the shared arguments.

    Args:
        rope_inv_freq: "fla", or "yoco" for frequencies whose last is exactly 1 / `rope_theta`.
        norm_eps: Epsilon of the norm of the input.
        fuse_norm: Has no effect.
    """

    extra_outputs = ("shared_v",)

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        rope_theta: float = 10000.0,
        rope_inv_freq: str = "fla",
        max_position_embeddings: int | None = None,
        norm_eps: float = 1e-6,
        fuse_norm: bool = True,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(hidden_size, num_heads, num_kv_heads, layer_idx)
        self.kv_norm = RMSNorm(hidden_size, eps=norm_eps)
        skip_draws(hidden_size, self.q_dim, qkv_bias)
        self.k_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        skip_draws(self.q_dim, hidden_size, False)
        self.rotary: YOCORotaryEmbedding = YOCORotaryEmbedding(self.head_dim, rope_theta, rope_inv_freq)

    def keys_and_values(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        x = self.kv_norm(x)
        return self.rotary.rotate_one(self.split_heads(self.k_proj(x)), positions), self.split_heads(self.v_proj(x))

    def mix(self, x: Tensor, state: MixerState) -> tuple[Tensor, Tensor]:
        k, v = self.keys_and_values(x, state.positions(x))
        state.keys(k, v)
        return k, v

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = False,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Returns k and v [B, cached + T, heads, d], in the columns of the mask, and the cache."""
        if "positions" in kwargs:  # the model has packed the tokens, and stores the result
            return *self.keys_and_values(hidden_states, kwargs["positions"]), None
        k, _, cache, v = super().forward(hidden_states, attention_mask, past_key_values, **kwargs)
        if cache is not None and cache.get_seq_length(self.layer_idx) > k.shape[1]:
            k, v = (self.split_heads(x) for x in cache[self.layer_idx]["attn_state"])
            if attention_mask is not None:  # the cache has each sequence's real tokens at its end
                count = attention_mask.to(k.device).bool().cumsum(1)[:, :, None, None]
                k, v = (x.take_along_dim((k.shape[1] - count[:, -1:] + count - 1).clamp_min(0), 1) for x in (k, v))
        return k, v, cache


class YOCOCrossAttention(SoftmaxMixer):
    """Causal attention to the keys and values of `YOCOSharedKVBuilder`. The queries are their last positions.

    `SoftmaxMixer` describes the shared arguments.

    Args:
        qk_norm: Whether each query head passes an RMS norm.
        rope_inv_freq: "fla", or "yoco" for frequencies whose last is exactly 1 / `rope_theta`.
    """

    extra_inputs = ("shared_k", "shared_v", "positions", "read")

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        window_size: int | None = None,
        rope_theta: float = 10000.0,
        rope_inv_freq: str = "fla",
        max_position_embeddings: int | None = None,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(hidden_size, num_heads, num_kv_heads, layer_idx, window_size=window_size, qk_norm=qk_norm)
        self.q_proj = nn.Linear(hidden_size, self.q_dim, bias=qkv_bias)
        skip_draws(hidden_size, self.kv_dim, qkv_bias)
        skip_draws(hidden_size, self.kv_dim, qkv_bias)
        self.o_proj = nn.Linear(self.q_dim, hidden_size, bias=False)
        if qk_norm:
            self.q_norm = RMSNorm(self.head_dim)
        self.rotary: YOCORotaryEmbedding = YOCORotaryEmbedding(self.head_dim, rope_theta, rope_inv_freq)

    def mix(  # type: ignore[override]
        self,
        x: Tensor,
        state: MixerState,
        shared_k: Tensor,
        shared_v: Tensor,
        positions: Tensor,
        read: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """`read` attends to a history that is stored elsewhere."""
        q = self.rotary.rotate_one(self.split_heads(self.q_proj(x), self.q_norm), positions)
        return self.o_proj((read or state.keys(shared_k, shared_v, self.window_size))(q).flatten(-2))

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        shared_k: Tensor,
        shared_v: Tensor,
        attention_mask: Tensor | None = None,
        output_attentions: bool | None = False,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Attends to `shared_k` and `shared_v` [B, S, H_kv, K]. Returns the output [B, T, D] and None."""
        if "state" in kwargs:
            return super().forward(hidden_states, shared_k=shared_k, shared_v=shared_v, **kwargs)
        check_tensor("hidden_states", hidden_states, ["B", "T", self.hidden_size])
        check_tensor("shared_k", shared_k, [len(hidden_states), "S", self.num_kv_heads, self.head_dim])
        check_tensor("shared_v", shared_v, shared_k.shape)
        seen, history = shared_k.shape[1] - hidden_states.shape[1], FLALayer()
        if seen < 0:
            raise ValueError(f"`shared_k` has {shared_k.shape[1]} positions for {hidden_states.shape[1]} queries")
        if attention_mask is not None:
            check_mask(attention_mask, len(shared_k), seen, hidden_states.shape[1])
        if seen:
            old = Batch.from_call(
                shared_k[:, :seen], None if attention_mask is None else attention_mask[:, :seen], 0, {}
            )
            state = EagerState(old, history, keep=True)
            state.keys(old.pack(shared_k[:, :seen]), old.pack(shared_v[:, :seen]), self.window_size)
            state.commit()
        batch = Batch.from_call(hidden_states, attention_mask, seen, kwargs)
        state, x = EagerState(batch, history), batch.pack(hidden_states)
        kwargs |= {"shared_k": batch.pack(shared_k[:, seen:]), "shared_v": batch.pack(shared_v[:, seen:])}
        return batch.unpack(self._run(x, state, kwargs | {"positions": state.positions(x)})[0]), None
