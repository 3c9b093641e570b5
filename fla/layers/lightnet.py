"""You Only Scan Once: Efficient Multi-dimension Sequential Modeling with LightNet (2024)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape
from fla.layers.base.linear import MultiHeadMixer, gated_output, low_rank, short_conv, warn_fixed_eps
from fla.layers.base.mixer import whole_size
from fla.modules.norm import FusedRMSNormGated
from fla.ops.lightnet import LIGHTNET
from fla.state.protocol import MixerState

__all__ = ["LightNetAttention"]


class LightNetAttention(MultiHeadMixer):
    """Linear attention in which each key channel passes a softmax over time.

    The state is [N, H, V, K], and the cache keeps that softmax's log sums in `ffn_state`. `LinearMixer` describes the
    shared arguments.

    Args:
        num_heads: Defaults to `hidden_size // expand_ratio`.
        expand_ratio: K. None means `hidden_size // num_heads`.
        norm_eps: Has no effect: checkpoints were trained with 1e-6.
    """

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        num_heads: int | None = None,
        expand_ratio: int | None = 128,
        use_short_conv: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        gate_low_rank_dim: int = 128,
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        layer_idx: int | None = None,
    ) -> None:
        heads = HeadShape.from_expand_ratio(hidden_size, num_heads, expand_ratio)
        super().__init__(hidden_size, heads, layer_idx, mode)
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.expand_ratio, self.elementwise_affine, self.norm_eps = expand_ratio, elementwise_affine, norm_eps
        self.gate_low_rank_dim = whole_size("`gate_low_rank_dim`", gate_low_rank_dim)
        warn_fixed_eps(self, 1e-6)

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias, activation=None)
            self.v_conv1d = short_conv(self.value_dim, conv_size, conv_bias, activation=None)
        self.g_proj = low_rank(self.hidden_size, self.gate_low_rank_dim, self.value_dim)
        self.g_norm = FusedRMSNormGated(self.value_dim, elementwise_affine, eps=1e-6)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def project(self, x: Tensor, state: MixerState) -> list[Tensor]:
        """Returns q, k and v. Only q passes SiLU."""
        q, k, v = super().project(x, state)
        return [q if self.use_short_conv else F.silu(q), k, v]

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        return self.output(state.recur(LIGHTNET, q, k, v, state_v_first=True), x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return gated_output(o.flatten(2), self.g_proj(x), self.g_norm, self.o_proj)
