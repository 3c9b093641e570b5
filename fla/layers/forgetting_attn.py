"""Forgetting Transformer: Softmax Attention with a Forget Gate (Lin, Nikishin, He and Courville, 2025)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.softmax import GroupNormSoftmaxMixer
from fla.modules.norm import GroupNorm
from fla.ops.forgetting_attn import forgetting_attention
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["ForgettingAttention"]


class ForgettingAttention(GroupNormSoftmaxMixer):
    """Softmax attention in which a forget gate for each head takes the place of rotary positions.

    A score is lowered by the log gates of the tokens after its key. The KV cache holds k, v and the log gates.
    `SoftmaxMixer` describes the arguments.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        window_size: int | None = None,
        use_output_gate: bool = False,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(hidden_size, num_heads, num_kv_heads, layer_idx, window_size=window_size, qk_norm=qk_norm)
        self.use_output_gate = use_output_gate

        self.q_proj = nn.Linear(hidden_size, self.q_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(self.q_dim, hidden_size, bias=False)
        if qk_norm:
            self.q_norm = GroupNorm(self.num_heads, self.q_dim, is_rms_norm=True)
            self.k_norm = GroupNorm(self.num_kv_heads, self.kv_dim, is_rms_norm=True)
        self.f_proj = nn.Linear(hidden_size, self.num_heads)
        if use_output_gate:
            self.g_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        view = state.kv_view((k, v, F.logsigmoid(widen(self.f_proj(x)))), self.window_size, gathers_prefill=True)
        o = forgetting_attention(q, view, window=self.window_size).flatten(-2)
        return self.o_proj(o * self.g_proj(x).sigmoid() if self.use_output_gate else o)
