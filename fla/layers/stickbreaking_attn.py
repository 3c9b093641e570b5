"""Scaling Stick-Breaking Attention (Tan, Yang, Courville, Panda and Shen, 2024)."""

from torch import Tensor, nn

from fla.layers.base.softmax import SoftmaxMixer
from fla.modules.norm import RMSNorm
from fla.ops.stickbreaking_attn import stickbreaking_attention
from fla.state.protocol import MixerState

__all__ = ["StickBreakingAttention"]


class StickBreakingAttention(SoftmaxMixer):
    """Attention in which each key, from the newest back, takes the share sigmoid(score) of the weight that is left.

    It needs no positions. The KV cache holds k and v. `SoftmaxMixer` describes the shared arguments.

    Args:
        attend_current: Whether a token sees its own key.
        norm_eps: Epsilon of the norms of `qk_norm`.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        attend_current: bool = False,
        norm_eps: float = 1e-6,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(hidden_size, num_heads, num_kv_heads, layer_idx, qk_norm=qk_norm)
        self.attend_current = attend_current

        self.q_proj = nn.Linear(hidden_size, self.q_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(self.q_dim, hidden_size, bias=False)
        if qk_norm:
            self.q_norm = RMSNorm(self.head_dim, eps=norm_eps)
            self.k_norm = RMSNorm(self.head_dim, eps=norm_eps)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        view = state.kv_view((k, v), gathers_prefill=True)
        o, _ = stickbreaking_attention(q, view, attend_current=self.attend_current)
        return self.o_proj(o.flatten(-2))
