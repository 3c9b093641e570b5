"""Memory Attention (arXiv 2609.28399)."""

from typing import Any

from torch import Tensor, nn

from fla.layers.base.softmax import SoftmaxMixer
from fla.modules.norm import RMSNorm
from fla.modules.rotary import RotaryEmbedding
from fla.state.protocol import MixerState
from fla.utils.checks import INTEGERS, check_counts, check_tensor

__all__ = ["MemoryAttention"]


class MemoryAttention(SoftmaxMixer):
    """Softmax attention without a value projection: a value is the raw key plus the token's row of a table.

    So a call needs `input_ids` [B, T]. `SoftmaxMixer` describes the shared arguments.

    Args:
        vocab_size: The rows of the table. Required.
    """

    extra_inputs = ("input_ids",)
    context_parallel = True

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
        vocab_size: int | None = None,
    ) -> None:
        super().__init__(hidden_size, num_heads, num_kv_heads, layer_idx, window_size=window_size, qk_norm=qk_norm)
        check_counts(vocab_size=vocab_size)
        assert vocab_size is not None
        self.max_position_embeddings = max_position_embeddings
        self.q_proj = nn.Linear(hidden_size, self.q_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.m_proj = nn.Embedding(vocab_size, self.kv_dim)
        self.m_norm = RMSNorm(self.head_dim)
        self.o_proj = nn.Linear(self.q_dim, hidden_size, bias=False)
        if qk_norm:
            self.q_norm, self.k_norm = RMSNorm(self.head_dim), RMSNorm(self.head_dim)
        self.rotary: RotaryEmbedding = RotaryEmbedding(self.head_dim, rope_theta)

    @property
    def vocab_size(self) -> int:
        return self.m_proj.weight.shape[0]

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        output_attentions: bool | None = False,
        use_cache: bool | None = False,
        input_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        check_tensor("hidden_states", hidden_states, ("B", "T", self.hidden_size))
        check_tensor("input_ids", input_ids, hidden_states.shape[:2], hidden_states.device, INTEGERS)
        assert input_ids is not None
        kwargs["input_ids"] = input_ids[..., None]  # with three axes, it is packed as the hidden states are
        return super().forward(hidden_states, attention_mask, past_key_values, output_attentions, use_cache, **kwargs)

    def mix(self, x: Tensor, state: MixerState, input_ids: Tensor) -> Tensor:  # type: ignore[override]
        raw = self.k_proj(x)
        v = self.split_heads(raw) + self.split_heads(self.m_proj(input_ids[..., 0]), self.m_norm)
        q, k = self.split_heads(self.q_proj(x), self.q_norm), self.split_heads(raw, self.k_norm)
        q, k = self.rotary.rotate(q, k, state.positions(x))
        return self.o_proj(state.attend(q, k, v.to(raw.dtype), self.window_size).flatten(-2))
