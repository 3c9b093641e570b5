"""PaTH Attention: Position Encoding via Accumulating Householder Transformations (Yang et al., 2025)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.softmax import SoftmaxMixer
from fla.modules.convolution import ShortConvolution
from fla.modules.l2norm import l2norm
from fla.modules.norm import RMSNorm
from fla.ops.path_attn import path_attention
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["PaTHAttention"]

_RANK = 32


class PaTHAttention(SoftmaxMixer):
    """Softmax attention in which each token applies a Householder-like map, I - beta w w^T, to all earlier keys.

    The KV cache holds the untransformed k, and v, w, beta and any log gate. `SoftmaxMixer` describes the shared
    arguments.

    Args:
        use_forget_gate: Whether each head also has a forget gate, as in `ForgettingAttention`.
        use_qk_norm: Whether each head of the queries and keys passes an RMS norm.
        use_low_rank_w: Whether the projection to w has rank 32.
        use_w_shortconv: Whether a causal depthwise convolution follows it.
        conv_size: Kernel size of that convolution.
        conv_bias: Whether it has a bias.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        use_forget_gate: bool = False,
        use_qk_norm: bool = False,
        layer_idx: int | None = None,
        use_low_rank_w: bool = True,
        use_w_shortconv: bool = True,
        conv_size: int = 3,
        conv_bias: bool = False,
    ) -> None:
        super().__init__(hidden_size, num_heads, num_kv_heads, layer_idx)
        self.use_forget_gate, self.use_w_shortconv = use_forget_gate, use_w_shortconv

        self.q_proj = nn.Linear(hidden_size, self.q_dim, bias=False)
        self.k_proj = nn.Linear(hidden_size, self.kv_dim, bias=False)
        self.v_proj = nn.Linear(hidden_size, self.kv_dim, bias=False)
        self.o_proj = nn.Linear(self.q_dim, hidden_size, bias=False)
        self.maybe_q_norm = RMSNorm(self.head_dim) if use_qk_norm else nn.Identity()
        self.maybe_k_norm = RMSNorm(self.head_dim) if use_qk_norm else nn.Identity()
        self.w_proj: nn.Module = nn.Linear(_RANK if use_low_rank_w else hidden_size, self.kv_dim, bias=False)
        if use_low_rank_w:
            self.w_proj = nn.Sequential(nn.Linear(hidden_size, _RANK, bias=False), self.w_proj)
        if use_w_shortconv:
            self.w_conv1d = ShortConvolution(self.kv_dim, conv_size, bias=conv_bias)
        self.bt_proj = nn.Linear(hidden_size, self.num_kv_heads)
        if use_forget_gate:
            self.g_proj = nn.Linear(hidden_size, self.num_heads)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        w = state.conv(self.w_conv1d, self.w_proj(x), alone=True) if self.use_w_shortconv else self.w_proj(x)
        w, beta = l2norm(widen(self.split_heads(w))), 2 * widen(self.bt_proj(x)).sigmoid()
        g = F.logsigmoid(widen(self.g_proj(x))) if self.use_forget_gate else None
        view = state.kv_view((self.maybe_k_norm(k), v, w, beta, g), gathers_prefill=True)
        return self.o_proj(path_attention(self.maybe_q_norm(q), view).flatten(-2))
