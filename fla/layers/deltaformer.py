"""Understanding Transformer from the Perspective of Associative Memory (Zhong, Xu, Ao and Shi, 2025)."""

from torch import Tensor, nn

from fla.layers.base.softmax import SoftmaxMixer, rotary_or_none
from fla.modules.norm import RMSNorm
from fla.ops.deltaformer import attend_to_corrected, corrected_values
from fla.state.protocol import MixerState

__all__ = ["DeltaFormerAttention"]


class DeltaFormerAttention(SoftmaxMixer):
    """Softmax attention to corrected values: each value, less what the earlier corrected values predict for its token.

    The KV cache holds k and, for every query head, the corrected values. `SoftmaxMixer` describes the arguments.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(hidden_size, num_heads, num_kv_heads, layer_idx, qk_norm=qk_norm)
        self.q_proj = nn.Linear(hidden_size, self.q_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(self.q_dim, hidden_size, bias=False)
        if qk_norm:
            self.q_norm, self.k_norm = RMSNorm(self.head_dim), RMSNorm(self.head_dim)
        self.rotary = rotary_or_none(self.head_dim, rope_theta)
        self.b_proj = nn.Linear(hidden_size, self.num_heads)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        v = v.repeat_interleave(self.num_heads // self.num_kv_heads, 2)
        u = corrected_values(q, self.b_proj(x), v, state.kv_view((k, v), append=False, gathers_prefill=True))
        view = state.kv_view((k, u), gathers_prefill=self.num_kv_heads < self.num_heads)
        return self.o_proj(attend_to_corrected(q, view).flatten(-2))
