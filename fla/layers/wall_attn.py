"""Wall attention (Pai et al., 2026): softmax attention in which each channel of a key decays at a rate of its own."""

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.linear import constant
from fla.layers.base.softmax import GroupNormSoftmaxMixer
from fla.modules import init
from fla.modules.norm import GroupNorm
from fla.ops.wall_attn import wall_attention
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["WallAttention"]


class WallAttention(GroupNormSoftmaxMixer):
    """Softmax attention in which a data-dependent decay of each key channel takes the place of rotary positions.

    The KV cache holds k, v and the log gates, all undecayed. `SoftmaxMixer` describes the shared arguments.

    Args:
        use_scalar_gate: Whether each head also has a forget gate, as in `ForgettingAttention`.
        gate_init_bias: Initial bias of the gates' logits. The default starts them nearly open.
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
        use_scalar_gate: bool = False,
        gate_init_bias: float = 8.0,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(hidden_size, num_heads, num_kv_heads, layer_idx, window_size=window_size, qk_norm=qk_norm)
        self.use_output_gate, self.use_scalar_gate = use_output_gate, use_scalar_gate

        self.q_proj = nn.Linear(hidden_size, self.q_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(self.q_dim, hidden_size, bias=False)
        if qk_norm:
            self.q_norm = GroupNorm(self.num_heads, self.q_dim, is_rms_norm=True)
            self.k_norm = GroupNorm(self.num_kv_heads, self.kv_dim, is_rms_norm=True)
        self.g_proj = init.starts_as(nn.Linear(hidden_size, hidden_size), bias=constant(gate_init_bias))
        if use_scalar_gate:
            self.gs_proj = init.starts_as(nn.Linear(hidden_size, self.num_heads), bias=constant(gate_init_bias))
        if use_output_gate:
            self.o_gate_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        g = F.logsigmoid(widen(self.split_heads(self.g_proj(x))))
        g_scalar = F.logsigmoid(widen(self.gs_proj(x))) if self.use_scalar_gate else None
        view = state.kv_view((k, v, g, g_scalar), self.window_size, gathers_prefill=True)
        o = wall_attention(q, view, window=self.window_size).flatten(-2)
        return self.o_proj(o * self.o_gate_proj(x).sigmoid() if self.use_output_gate else o)
